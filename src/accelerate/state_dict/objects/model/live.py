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
"""A model as this process holds it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ... import torch_adapter
from ...format import subclass
from ...format.layout import Path, at
from ...format.tree import is_dense
from ...geometry.shard import SavedTensor, Shard
from ...torch_adapter import EXTRA_STATE
from ..context import Context
from ..masters import unless_they_round
from .packed import packed_weights


class LiveModel:
    """A model's own `state_dict` by bare name, uncopied, and where its tensors' data is."""

    def __init__(self, model: nn.Module, path: Path, ctx: Context, device: torch.device | None = None) -> None:
        """A load passes the `device` that meta tensors are to go to."""
        self.path, self._engine = path, ctx.engine
        inner = ctx.engine.unwrapped(model)
        # A wrapper would drop what an overridden `state_dict` returns, and never call such a `load_state_dict`.
        self.module = inner if _overrides(inner, "state_dict") or _overrides(inner, "load_state_dict") else model
        self.index = index = ctx.index(self.module)
        with ctx.engine.exposed(self.module):
            own = self.module.state_dict(**if_accepted(self.module.state_dict, keep_vars=True))
        self.versions = torch_adapter.module_versions(own)
        # The model's own key for each bare name.
        self.keys = {index.bare(key): key for key in own}
        # The ids of its parameters and buffers. Any other tensor among the entries was made by a state-dict hook.
        self.own_tensors = set(map(id, [*index.parameters.values(), *index.buffers.values()]))
        self.entries = {name: own[key] for name, key in self.keys.items()}
        if ctx.trainable_only:
            self.entries = {name: value for name, value in self.entries.items() if self._is_trained(name, value)}
        # The scales of packed weights are entries of a get. A load has a plan of its own for them.
        self.packed = packed_weights(index, self.entries, path)
        for name, tensor in (item for packed in self.packed.values() for item in packed.entries.items()):
            self.keys.setdefault(name, index.own(name))
            self.entries[name] = tensor
            if device:
                del self.entries[name]
        # A record for each tensor subclass. Tied names share one.
        self.records: dict[str, Any] = {}
        # For the `id` of each meta tensor that a load is to materialize: that tensor, and the memory that it will get.
        self.materialized: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.shards = self._shards(ctx, device)

    def _is_trained(self, name: str, value: Any) -> bool:
        if name.endswith(EXTRA_STATE):
            return True
        if id(value) not in self.own_tensors:
            value = self.index.parameters.get(name, self.index.buffers.get(name))
        return value.requires_grad if isinstance(value, nn.Parameter) else value is not None

    def _shards(self, ctx: Context, device: torch.device | None) -> dict[str, Shard]:
        """A shard for each weight and buffer. Tied names share one."""
        partitioned, is_distributed = ctx.engine.partitioned, ctx.engine.is_distributed
        ctx.engine.check_placed(self.entries.values())
        by_tensor: dict[int, Any] = {}
        shards: dict[str, Shard] = {}
        for name, value in self.entries.items():
            key = id(value)
            if key not in by_tensor:
                if key in partitioned:
                    by_tensor[key] = partitioned[key].shard
                elif not (is_distributed(value) or is_dense(value)) or name.endswith(EXTRA_STATE):
                    continue
                elif partitioned and key not in self.own_tensors and value.is_meta:
                    raise NotImplementedError(
                        at(
                            (*self.path, name),
                            "a state-dict hook computes this from a parameter that the engine keeps in flat slices. "
                            "Hooks may rename or drop such parameters. Convert their values in the result instead.",
                        )
                    )
                else:
                    tensor = self._writable(value, ctx, device) if device else value
                    record = ctx.has_parts(tensor) and ctx.record(tensor, (*self.path, name))
                    # A load writes plain values into a subclass that only wraps them.
                    values = record and device and subclass.plain_values(record)
                    by_tensor[key] = values or record or ctx.shard(tensor, self.path, name)
            (self.records if type(by_tensor[key]) is tuple else shards)[name] = by_tensor[key]
        return shards

    def clear_caches(self) -> None:
        for local in filter(subclass.is_subclass, map(self._engine.local, self.entries.values())):
            subclass.clear_caches(local)

    def _writable(self, tensor: torch.Tensor, ctx: Context, device: torch.device) -> torch.Tensor:
        if tensor.is_meta:
            if ctx.has_parts(tensor):
                new = ctx.engine.empty_subclass(tensor, device)
            else:
                new = ctx.engine.empty_like(tensor, tensor.dtype, device)
            self.materialized[id(tensor)] = tensor, new
            return new
        if tensor.is_inference() and not (ctx.engine.is_distributed(tensor) or ctx.has_parts(tensor)):
            # A load runs outside inference mode, where only an ordinary tensor on the same memory can be written.
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor

    def destination(self, saved: SavedTensor, shard: Shard) -> Shard:
        """Where `saved` goes if it is for `shard`. Masters that were just loaded outrank their own rounded weights."""
        return unless_they_round(shard, saved.dtype) if self._rounded.get(shard) == saved.dtype else shard

    @cached_property
    def _rounded(self) -> dict[Shard, torch.dtype]:
        entries = self._engine.partitioned.values() if self._engine.keeps_masters(self.module) else ()
        return {entry.shard: entry.rounded.dtype for entry in entries if entry.rounded}

    @cached_property
    def load_code(self) -> list[tuple[str, str]]:
        """
        For each hook or override that runs in its `load_state_dict`: its module's prefix, and its Python module. Those of
        torch's distributed wrappers only keep the wrapper's books, and are left out.
        """
        found = [(prefix, origin_of(code)) for prefix, module in self.index.modules for code in _load_code(module)]
        if _overrides(self.module, "load_state_dict"):
            found.append(("", ""))
        return [(prefix, origin) for prefix, origin in found if not origin.startswith("torch.distributed.")]


def origin_of(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


def _load_code(module: nn.Module) -> Iterator[Any]:
    yield from torch_adapter.load_pre_hooks(module).values()
    yield from torch_adapter.load_post_hooks(module).values()
    if method := torch_adapter.own_load_method(module):
        yield method


def _overrides(model: nn.Module, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(nn.Module, method)


def if_accepted(method: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """An override need not take the options of torch's method."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}
