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
Makes the tensors that an object's own `load_state_dict` is given.

A saved tensor is whole and on the host, but its owner expects it on a device, and perhaps sharded. So each one is placed
like its counterpart: the value that the object's live state has under the same keys.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import NotReshardableError
from ..format import subclass
from ..format.layout import Path, at
from ..format.tree import ATOMS, find, is_composite, rebuild
from ..geometry.composite import Composite
from ..geometry.shard import CPU, SavedTensor
from ..transport.deliver import ReadItem
from .context import LoadContext
from .counterparts import held_by
from .report import wrong_slice


_NO_MESH = (
    "Tensors that were saved as DTensors were loaded whole, since they have no live counterpart and no one mesh of this "
    "job has the axes of theirs. To have them sharded, let their object make its tensors before the load."
)


def place(
    saved: Any,
    live: Any,
    reads: list[ReadItem],
    ctx: LoadContext,
    device: torch.device | None = None,
    owner: object = None,
) -> Any:
    """
    `saved` with a new, empty tensor for each saved one. The reads that will fill those are added to `reads`.

    A tensor with no counterpart in `live` goes on `device`. If it was saved as a DTensor it is sharded as it was then, on
    a mesh of the job or of `owner`, the object that is being loaded.
    """
    placer = _Placer(reads, ctx, device or ctx.device, owner)
    return rebuild(saved, lambda value, path: placer.place(value, find(live, path), path), stop=is_composite)


@dataclass
class _Placer:
    reads: list[ReadItem]
    ctx: LoadContext
    device: torch.device
    owner: object
    # A saved tensor that appears twice becomes one tensor again, wherever both are to be in the same place.
    made: dict[tuple[int, object], torch.Tensor] = field(default_factory=dict)

    def place(self, saved: Any, live: Any, path: Path) -> Any:
        is_tensor, is_array = isinstance(live, torch.Tensor), isinstance(live, np.ndarray)
        match saved:
            case SavedTensor():
                tensor = self._place_tensor(
                    saved, live, live.device if is_tensor else CPU if is_array else self.device
                )
                return tensor.numpy() if is_array else tensor
            case Composite():
                return place_subclass(
                    saved, live, live.device if is_tensor else self.device, path, self.reads, self.ctx
                )
            case torch.Tensor():
                # A sparse or quantized tensor, which has travelled pickled and already has its values.
                return saved.to(live.device if is_tensor else CPU if is_array else self.device)
        return _place_within(saved, live, self.device)

    def _place_tensor(self, saved: SavedTensor, live: Any, device: torch.device) -> torch.Tensor:
        tensors = self.ctx.engine.tensors
        is_sharded = isinstance(live, torch.Tensor) and tensors.needs_same_sharding(live, saved.shape)
        key = (id(saved), id(live) if is_sharded else device)
        if key not in self.made:
            self.made[key] = tensors.empty_like(live, saved.dtype) if is_sharded else self._new(saved, live, device)
            self.reads.append((saved, tensors.shard(self.made[key])))
        return self.made[key]

    def _new(self, saved: SavedTensor, live: Any, device: torch.device) -> torch.Tensor:
        """A tensor for `saved`, whose counterpart `live` is absent or is not sharded."""
        # A plain counterpart of the saved shape says that the tensor is whole in this job. Any other is a placeholder.
        if saved.placement and getattr(live, "shape", None) != saved.shape and self._sharder:
            if (tensor := self._sharder(saved)) is not None:
                return tensor.to(device)
            self.ctx.warnings.append(_NO_MESH)
        if not (self.ctx.from_main or saved.is_complete):
            # This comes before allocating, since nothing but the file vouches for the shape.
            raise wrong_slice(saved, ())
        return torch.empty(saved.shape, dtype=saved.dtype, device=device)

    @cached_property
    def _sharder(self) -> Callable[[SavedTensor], torch.Tensor | None] | None:
        return self.ctx.engine.tensors.sharder(held_by(self.owner))


def can_copy_parts(saved: Composite[SavedTensor], live: Any, ctx: LoadContext) -> bool:
    """Whether `live` is a tensor of the `saved` subclass with the same settings, so that only its parts need new values."""
    if ctx.engine.tensors.has_parts(live) and not live.is_meta:
        with suppress(NotReshardableError):
            return not subclass.difference(saved, ctx.leaf(live, ()))
    return False


def place_subclass(
    saved: Composite[SavedTensor], like: Any, device: torch.device, path: Path, reads: list[ReadItem], ctx: LoadContext
) -> torch.Tensor:
    """A new tensor of the `saved` subclass, which is sharded as `like` is if that is a distributed tensor."""
    tensors = ctx.engine.tensors
    for part in saved.leaves().values():
        if not (ctx.from_main or part.is_complete or tensors.is_distributed(like) or tensors.has_parts(like)):
            raise wrong_slice(part, path)
    try:
        # Copying the layout of a matching tensor also works for a class that cannot cut itself into shards.
        is_alike = can_copy_parts(saved, like, ctx)
        new = tensors.empty_subclass_like(like, device) if is_alike else tensors.empty_subclass(saved, like, device)
    except ValueError as error:
        raise type(error)(at(path, str(error))) from None
    reads += subclass.pair_parts(saved, ctx.leaf(new, path))
    return new


def _place_within(saved: Any, live: Any, device: torch.device) -> Any:
    """
    For an object that has travelled pickled, such as a dataclass in a custom object's state: `saved` with each tensor
    inside it where its counterpart inside `live` is, or else on `device`.
    """
    moved = {}
    # This holds on to what has been seen, since a mapping may make its values on demand, and their ids would be used again.
    seen: dict[int, Any] = {}
    for tensor, counterpart in _tensors(saved, live, seen):
        home = counterpart.device if isinstance(counterpart, torch.Tensor) and not counterpart.is_meta else device
        if tensor.device != home:
            data = tensor.detach().to(home)
            new = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
            moved[id(tensor)] = new.requires_grad_(tensor.requires_grad)
    # `deepcopy` takes these for copies that it has already made.
    return copy.deepcopy(saved, moved) if moved else saved


def _tensors(saved: Any, live: Any, seen: dict[int, Any]) -> Iterator[tuple[torch.Tensor, Any]]:
    """Each tensor inside `saved`, with whatever `live` has in the same place."""
    if type(saved) in ATOMS or id(saved) in seen:
        return
    seen[id(saved)] = saved
    if isinstance(saved, torch.Tensor):
        yield saved, live
        return
    counterparts = _members(live)
    for key, member in _members(saved).items():
        yield from _tensors(member, counterparts.get(key), seen)


def _members(value: Any) -> dict[tuple[str, Any], Any]:
    """The attributes and items of `value`. A class, function or module is never copied, and so has none."""
    if isinstance(value, (type, FunctionType, ModuleType)):
        return {}
    members = {("attribute", name): member for name, member in getattr(value, "__dict__", {}).items()}
    for cls in type(value).__mro__:
        slots = (name for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType)
        members.update({("attribute", name): getattr(value, name, None) for name in slots if "__slots__" in vars(cls)})
    if isinstance(value, (Mapping, list, tuple, deque)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        members.update({("item", key): item for key, item in items})
    return members
