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
Turns a DTensor's mesh and placements into the boxes that this process holds, and makes new DTensors for a load.

It works on the local tensors throughout. An operation on the DTensor itself goes through DTensor's dispatch, which costs
more than moving a small tensor, and some such operations communicate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate

from ....utils import get_model_tp_size
from ...errors import NotReshardableError
from ...format import subclass
from ...format.tree import is_subclass
from ...geometry.boxes import Boxes, Index, Shape
from ...geometry.composite import Composite
from ...geometry.mesh import Split, place
from ...geometry.shard import Placement, SavedTensor, Shard
from ..base import Engine
from ..tensors import Part, PlainTensors
from . import adapter, pieces
from .meshes import Meshes, ShardingSpec, placement_of, sharding_spec_of


class _Geometry(NamedTuple):
    """Where this process's local tensor lies in a DTensor."""

    shape: Shape
    local_shape: Shape
    # There are several under a strided placement, and none on a process that is outside the mesh or has no rows.
    boxes: Boxes
    # What selects each of `boxes` from the local tensor.
    indexes: tuple[Index, ...]


class DTensors(PlainTensors):
    def __init__(self, engine: Engine) -> None:
        self._models, self._modules = list(map(engine.unwrapped, engine.models)), engine.modules
        self._accelerator = engine.accelerator
        self._resharded = False
        # A model has many tensors but few layouts. Tensors often share one `DTensorSpec` object, whose fields are slow to
        # hash, so its `id` is looked up first. Holding the object keeps that `id` from being reused.
        self._by_identity: dict[int, tuple[adapter.DTensorSpec, _Geometry]] = {}
        self._by_layout: dict[object, _Geometry] = {}

    def reshard(self) -> None:
        """
        Make each FSDP2 module show its DTensors. After a forward with no backward, a module may still hold gathered
        parameters, which the optimizer does not know and which would hide a load.
        """
        if self._resharded:
            return
        for module in self._modules:
            if isinstance(module, FSDPModule):
                module.reshard()
        self._resharded = True

    def drop_gathered_copies(self) -> None:
        """Like `reshard`, and also forget the parameters that FSDP2 has prefetched, which the next forward would use."""
        self.reshard()
        adapter.drop_prefetches(self._modules)

    def is_distributed(self, tensor: object) -> bool:
        return type(tensor) is DTensor

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return adapter.local_tensor(tensor) if type(tensor) is DTensor else tensor

    def shard(self, tensor: torch.Tensor) -> Shard:
        if type(tensor) is nn.Parameter or self._tensor_parallel_slices:
            self.check_reshardable([tensor])
            refuse_fsdp1_slices([tensor])
        if type(tensor) is not DTensor:
            return self.own_shard(tensor)
        local = adapter.local_tensor(tensor)
        if type(local) is not torch.Tensor or local.is_meta:
            # This raises for a local tensor that has no data to describe.
            local = self.own_shard(local).views[0]
        geometry = self._geometry_of(tensor, local)
        views = (local,) if len(geometry.boxes) == 1 else [local[index] for index in geometry.indexes]
        return Shard(geometry.shape, local.dtype, geometry.boxes, views)

    def _geometry_of(self, tensor: DTensor, local: torch.Tensor) -> _Geometry:
        spec = adapter.spec_of(tensor)
        if (known := self._by_identity.get(id(spec))) is None:
            # By the mesh's identity: an unpickled mesh equals the live one, yet has the coordinates of whoever saved it.
            key = (id(spec.mesh), spec.placements, spec.shape, adapter.split_order(spec))
            geometry = self._by_layout.get(key) or self._by_layout.setdefault(key, _geometry(tensor))
            known = self._by_identity[id(spec)] = spec, geometry
        _, geometry = known
        if geometry.boxes and local.shape != geometry.local_shape:
            raise NotReshardableError(
                f"is a DTensor whose local shape {tuple(local.shape)} does not follow from its placements "
                f"{tensor.placements}, which give {geometry.local_shape}"
            )
        return geometry

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        if type(tensor) is not DTensor:
            return super().empty_like(tensor, dtype, device)
        if is_subclass(local := adapter.local_tensor(tensor)):
            return adapter.with_local(tensor, super().empty_like(local, dtype, device))
        if dtype != tensor.dtype:
            return torch.empty_like(tensor, dtype=dtype, device=device)
        # This gives what `torch.empty_like` does, without DTensor's dispatch.
        return adapter.with_spec(torch.empty_like(local, device=device), adapter.spec_of(tensor))

    def materialize(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        super().materialize(tensor, new)
        if type(tensor) is DTensor:
            adapter.set_local_tensor(tensor, self.local(new))

    def placement(self, tensor: torch.Tensor) -> Placement | None:
        return placement_of(tensor) if type(tensor) is DTensor else None

    def sharder(self, held: Iterable[object]) -> Callable[[SavedTensor], torch.Tensor | None] | None:
        found = self._meshes(held)
        return found.empty if found.meshes else None

    def _meshes(self, held: Iterable[object]) -> Meshes:
        self.reshard()
        parameters = (parameter for model in self._models for parameter in model.parameters())
        return Meshes([getattr(self._accelerator.state, "device_mesh", None), *parameters, *held])

    def composite(self, tensor: torch.Tensor) -> Composite[Shard]:
        # A DTensor goes through this too, since it raises for a part that has no data.
        own = super().composite(tensor)
        if type(tensor) is not DTensor:
            return own
        geometry = self._geometry_of(tensor, self.local(tensor))
        return pieces.joined(subclass.take_apart(self.local(tensor)), geometry.shape, geometry.boxes, geometry.indexes)

    def empty_subclass_like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        local = super().empty_subclass_like(tensor, device)
        return adapter.with_spec(local, adapter.spec_of(tensor)) if type(tensor) is DTensor else local

    def empty_subclass(self, saved: Composite[Part], like: object, device: torch.device) -> torch.Tensor:
        if type(like) is not DTensor:
            return super().empty_subclass(saved, like, device)
        boxes = self._geometry_of(like, self.local(like)).boxes
        return adapter.with_local(like, subclass.empty(pieces.cut(saved, boxes), device))

    @cached_property
    def _tensor_parallel_slices(self) -> set[int]:
        """The ids of the parameters that transformers has split into plain tensors, as some of its releases do."""
        slices: set[int] = set()
        for model in self._models:
            size = get_model_tp_size(model)
            if isinstance(size, int) and size > 1 and not any(map(_is_tensor_parallel, model.parameters())):
                slices.update(map(id, model.parameters()))
        return slices

    def check_reshardable(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._tensor_parallel_slices and not self._tensor_parallel_slices.isdisjoint(map(id, parameters)):
            raise NotReshardableError(
                "This model is split for tensor parallelism into plain tensors, whose places in the whole are not "
                "known, as they are in the releases of transformers that make DTensors"
            )

    def sharding_spec(self, tensor: torch.Tensor) -> ShardingSpec | None:
        return sharding_spec_of(tensor) if type(tensor) is DTensor else None

    def from_sharding_spec(self, near: Iterable[object]) -> Callable[[torch.Tensor, ShardingSpec], DTensor | None]:
        return self._meshes(near).from_sharding_spec


def refuse_fsdp1_slices(parameters: Iterable[torch.Tensor]) -> None:
    """With `use_orig_params`, FSDP1 leaves a slice in each parameter, which would pass for a whole plain tensor."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter and adapter.is_fsdp1_slice(parameter):
            raise NotImplementedError(
                "This is one process's slice of an FSDP1 model that is neither prepared nor in this call. Pass "
                "that model too."
            )


def _is_tensor_parallel(parameter: torch.Tensor) -> bool:
    """Whether `parameter` is a DTensor over more than Accelerate's data-parallel and context-parallel dimensions."""
    if type(parameter) is not DTensor:
        return False
    return not all(name.startswith(("dp", "cp")) for name in parameter.device_mesh.mesh_dim_names or ("",))


def _geometry(tensor: DTensor) -> _Geometry:
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return _Geometry(shape, (), (), ())
    splits = {}
    for axis, placement in enumerate(tensor.placements):
        if split := adapter.split_of(placement, len(shape)):
            splits[axis] = Split(*split, mesh.size(axis), coordinate[axis])
        elif type(placement) is not Replicate:
            reason = f"is a DTensor placed as `{placement!r}`, so no process holds its values"
            # A `Partial` can be saved as each process has it. Other placements have fields of their own, which a
            # sharding spec would lose.
            if type(placement) is Partial:
                raise NotReshardableError(reason)
            raise NotImplementedError(f"{reason}. Redistribute it to `Shard` or `Replicate` first.")
    # The splits apply in the order of the mesh's axes, unless the spec gives another. A strided split says its own order.
    order = list(splits)
    if all(split.factor == 1 for split in splits.values()):
        explicit = [axis for entry in adapter.split_order(adapter.spec_of(tensor)) for axis in entry.mesh_dims]
        order = explicit if sorted(explicit) == order else order
    return _Geometry(shape, *place(shape, tuple(splits[axis] for axis in order)))
