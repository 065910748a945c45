# Copyright 2026 The Accelerate state-dict fork authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""
A model as this process holds it: the entries of its own `state_dict`, and where the data of each tensor is.

The model's own `state_dict` is called so that its hooks and overrides decide what the entries are. The engine makes
sure that this gathers nothing. Nothing is copied, and no process waits for another.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...format import subclass
from ...format.layout import Path, at
from ...format.tree import is_dense, is_subclass
from ...geometry.shard import Shard
from ...torch_adapter import EXTRA_STATE, module_versions
from ..context import Context, LoadContext
from .quantized import quantized_layers
from .weights import PackedWeight, PlainWeight, SubclassWeight, Weight


class LiveModel:
    def __init__(self, model: nn.Module, path: Path, ctx: Context) -> None:
        self.path, self.ctx, self.engine = path, ctx, ctx.engine
        inner = ctx.engine.unwrapped(model)
        # A wrapper would drop what an overridden `state_dict` returns, and never call such a `load_state_dict`.
        self.module = inner if overrides(inner, "state_dict") or overrides(inner, "load_state_dict") else model
        self.index = index = ctx.index(self.module)
        with ctx.engine.exposed(self.module):
            own = self.module.state_dict(**if_accepted(self.module.state_dict, keep_vars=True))
        self.versions = module_versions(own)
        # For each bare name, the key in the model's own `state_dict`.
        self.keys = {index.bare(key): key for key in own}
        # The ids of the parameters and buffers. Any other tensor among the entries was made by a state-dict hook.
        self.own_tensors = set(map(id, [*index.parameters.values(), *index.buffers.values()]))
        # The entries that this call is about, by bare name.
        self.entries = {name: own[key] for name, key in self.keys.items()}
        if ctx.trainable_only:
            self.entries = {name: value for name, value in self.entries.items() if self._is_trained(name, value)}
        # The scales of quantized layers are entries of a get. A load leaves them to `ScalesPlan`.
        self.quantized = quantized_layers(index, self.entries, path)
        for layer in self.quantized.values():
            for name, tensor in layer.entries.items():
                self.keys.setdefault(name, index.own(name))
                self.entries[name] = tensor
                if isinstance(ctx, LoadContext):
                    del self.entries[name]
        # For the `id` of each meta tensor that a load is to materialize: that tensor, and the memory that it will get.
        self.materialized: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _is_trained(self, name: str, value: Any) -> bool:
        if name.endswith(EXTRA_STATE):
            return True
        if id(value) not in self.own_tensors:
            value = self.index.parameters.get(name, self.index.buffers.get(name))
        return value.requires_grad if isinstance(value, nn.Parameter) else value is not None

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The entries that move as tensors. That leaves out extra state, and lazy, sparse and pickled tensors."""
        weight_of = self.weight_of
        return {
            name: weight_of[id(value)]
            for name, value in self.entries.items()
            if id(value) in weight_of and not name.endswith(EXTRA_STATE)
        }

    @cached_property
    def weight_of(self) -> dict[int, Weight]:
        """Each of `weights` once, by the `id` of its tensor. Raises `NotReshardableError` if a place is not known."""
        ctx, partitioned, is_distributed = self.ctx, self.engine.partitioned, self.engine.tensors.is_distributed
        self.engine.tensors.check_reshardable(self.entries.values())
        device = ctx.device if isinstance(ctx, LoadContext) else None
        keeps_masters = device and partitioned and self.engine.keeps_masters(self.module)
        packed = {name for weight, layer in self.quantized.items() for name in (weight, *layer.entries)}
        found: dict[int, Weight] = {}
        for name, value in self.entries.items():
            key = id(value)
            if key in found or name.endswith(EXTRA_STATE):
                continue
            if entry := partitioned.get(key):
                rounded_dtype = entry.rounded.dtype if keeps_masters and entry.rounded else None
                found[key] = PackedWeight(entry.shard) if name in packed else PlainWeight(entry.shard, rounded_dtype)
            elif is_distributed(value) or is_dense(value):
                if partitioned and key not in self.own_tensors and value.is_meta:
                    why = (
                        "a state-dict hook computes this from a parameter that the engine keeps in flat slices. "
                        "Hooks may rename or drop such parameters. Convert their values in the result instead."
                    )
                    raise NotImplementedError(at((*self.path, name), why))
                leaf = ctx.leaf(self._writable(value, device) if device else value, self.path, name)
                if isinstance(leaf, Shard):
                    found[key] = PackedWeight(leaf) if name in packed else PlainWeight(leaf)
                elif device and (values := subclass.plain_values(leaf)):
                    # A subclass that only wraps its values, as in float8 training, is loaded like a plain tensor.
                    found[key] = PlainWeight(values)
                else:
                    found[key] = SubclassWeight(leaf)
        return found

    def _writable(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The tensor through which a load writes `tensor`. A meta tensor gets new memory on `device`."""
        tensors = self.engine.tensors
        if tensor.is_meta:
            if tensors.has_parts(tensor):
                new = tensors.empty_subclass_like(tensor, device)
            else:
                new = tensors.empty_like(tensor, tensor.dtype, device)
            self.materialized[id(tensor)] = tensor, new
            return new
        if tensor.is_inference() and not (tensors.is_distributed(tensor) or tensors.has_parts(tensor)):
            # A load runs outside inference mode, where only an ordinary tensor on the same memory can be written.
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor

    def with_memory(self, value: Any) -> Any:
        """`value`, or if that is a meta tensor which this load materializes, the tensor that it will become."""
        return self.materialized.get(id(value), (value, value))[1]

    def clear_caches(self) -> None:
        """Drop what tensor subclasses have derived from the values that a load has just replaced."""
        for local in filter(is_subclass, map(self.engine.tensors.local, self.entries.values())):
            subclass.clear_caches(local)


def overrides(model: nn.Module, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(nn.Module, method)


def if_accepted(method: Callable[..., object], **options: bool) -> dict[str, Any]:
    """Those of `options` that `method` takes. An override need not take the options of torch's method."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}
