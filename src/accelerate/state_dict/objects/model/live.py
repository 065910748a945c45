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
from ...format.layout import Path, at
from ...format.tree import is_dense
from ...geometry.shard import SavedTensor, Shard
from ...torch_adapter import EXTRA_STATE
from ...transport.deliver import ReadItem
from ..context import Context, Described, GetContext, LoadContext


class LiveModel:
    """A model's own `state_dict` by bare name, uncopied, and where its tensors' data is."""

    def __init__(self, model: nn.Module, path: Path, ctx: Context, device: torch.device | None = None) -> None:
        """A load passes the `device` that meta tensors are to go to."""
        self.path, self.engine, self.device = path, ctx.engine, device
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
        self.entries = self.chosen({name: own[key] for name, key in self.keys.items()}, ctx)
        # For the `id` of each meta tensor that a load is to materialize: that tensor, and the memory that it will get.
        self.materialized: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.pieces = self.find_pieces(ctx)
        self.shards: dict[str, Shard] = {name: each for name, each in self.pieces.items() if type(each) is Shard}

    def chosen(self, entries: dict[str, Any], ctx: Context) -> dict[str, Any]:
        """The entries that this call is about."""
        if ctx.trainable_only:
            entries = {name: value for name, value in entries.items() if self._is_trained(name, value)}
        self.refuse_packed(entries)
        return entries

    def refuse_packed(self, entries: dict[str, Any]) -> None:
        """Once an engine has sharded the weight, these layers leave its scales out of their `state_dict`."""
        kinds = {type(module) for _, module in self.index.modules}
        packing = {kind for kind in kinds if any(origin_of(base).startswith("bitsandbytes.") for base in kind.__mro__)}
        for prefix, module in self.index.modules if packing else ():
            if type(module) in packing and f"{prefix}weight" in entries:
                why = "is a weight of bitsandbytes, which has no meaning without its scales."
                raise TypeError(at((*self.path, f"{prefix}weight"), f"{why} Leave it out with `trainable_only=True`."))

    def describe(self, ctx: GetContext) -> Described:
        pieces = self.pieces
        if ctx.dtype is not None:
            floats = {name: shard for name, shard in self.castable().items() if shard.dtype.is_floating_point}
            cast = {shard: shard.astype(ctx.dtype) for shard in floats.values()}
            pieces = {**pieces, **{name: cast[shard] for name, shard in floats.items()}}
        described = ctx.describe({name: v for name, v in self.entries.items() if name not in pieces}, self.path)
        described.state = {name: pieces[name] if name in pieces else described.state[name] for name in self.entries}
        return described

    def castable(self) -> dict[str, Shard]:
        """The shards whose elements are their entries' values, so that another dtype can hold them."""
        return self.shards

    def _is_trained(self, name: str, value: Any) -> bool:
        if name.endswith(EXTRA_STATE):
            return True
        if id(value) not in self.own_tensors:
            value = self.index.parameters.get(name, self.index.buffers.get(name))
        return value.requires_grad if isinstance(value, nn.Parameter) else value is not None

    def find_pieces(self, ctx: Context) -> dict[str, Any]:
        """What `Context.piece` gives for each weight and buffer. Tied names share one."""
        partitioned, is_distributed = ctx.engine.partitioned, ctx.engine.tensors.is_distributed
        ctx.engine.tensors.check_placed(self.entries.values())
        by_tensor: dict[int, Any] = {}
        pieces = {}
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
                    tensor = self._writable(value, ctx, self.device) if self.device else value
                    by_tensor[key] = ctx.leaf(tensor, self.path, name)
            pieces[name] = by_tensor[key]
        return pieces

    def new_memory(self, tensor: torch.Tensor, device: torch.device, ctx: Context) -> torch.Tensor:
        """What a meta tensor is to become."""
        return ctx.engine.tensors.empty_like(tensor, tensor.dtype, device)

    def _writable(self, tensor: torch.Tensor, ctx: Context, device: torch.device) -> torch.Tensor:
        if tensor.is_meta:
            new = self.new_memory(tensor, device, ctx)
            self.materialized[id(tensor)] = tensor, new
            return new
        if tensor.is_inference() and not (
            ctx.engine.tensors.is_distributed(tensor) or ctx.engine.tensors.has_parts(tensor)
        ):
            # A load runs outside inference mode, where only an ordinary tensor on the same memory can be written.
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor

    def destination(self, saved: SavedTensor, shard: Shard) -> Shard:
        """Where `saved` goes if it is for `shard`."""
        return shard

    def incoming(self, saved: Any, path: Path, reads: list[ReadItem], ctx: LoadContext) -> Any:
        """What load code is given for a saved value that is no ordinary tensor."""
        return saved

    def spare(self, tensor: torch.Tensor, name: str, ctx: Context) -> torch.Tensor:
        """What a rehearsal shows for a tensor that has no shard. The checks have made sure that nothing writes it."""
        return tensor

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
