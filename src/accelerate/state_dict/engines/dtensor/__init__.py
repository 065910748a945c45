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
"""FSDP2, HSDP and tensor parallelism, where a parameter is a `DTensor` that knows its own placement."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate

from ....utils import DistributedType, get_model_tp_size
from ...errors import NotReshardableError
from ...format import subclass
from ...format.tree import is_subclass
from ...geometry.boxes import Boxes, Shape
from ...geometry.composite import Composite
from ...geometry.mesh import place
from ...geometry.shard import Placement, SavedTensor, Shard
from ..base import Engine
from ..optimizer import LocalOptimizer
from . import adapter, pieces
from .meshes import Meshes, note_of, placement_of


# The whole shape, the local shape, this process's boxes, and what selects each from the local tensor.
_Geometry = tuple[Shape, Shape, Boxes, Any]


class DTensorEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.discards_optimizer_state = self.accelerator.distributed_type == DistributedType.FSDP
        self._resharded = False
        self._geometries: dict[Any, _Geometry] = {}
        # Many tensors share one spec, whose fields are slow to hash. Holding it keeps its `id` from being reused.
        self._by_spec: dict[int, tuple[Any, _Geometry]] = {}

    def is_distributed(self, tensor: Any) -> bool:
        return type(tensor) is DTensor

    @cached_property
    def _tensor_parallel_slices(self) -> set[int]:
        """Some releases of transformers split a model's parameters for tensor parallelism, and make no DTensors."""
        slices: set[int] = set()
        for model in map(self.unwrapped, self.models):
            size = get_model_tp_size(model)
            if isinstance(size, int) and size > 1 and not any(map(_is_tensor_parallel, model.parameters())):
                slices.update(map(id, model.parameters()))
        return slices

    def check_placed(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._tensor_parallel_slices and not self._tensor_parallel_slices.isdisjoint(map(id, parameters)):
            raise NotReshardableError(
                "This model is split for tensor parallelism into plain tensors, whose places in the whole are not "
                "known, as they are in the releases of transformers that make DTensors"
            )

    def _refuse_slices(self, parameters: Iterable[torch.Tensor]) -> None:
        """Raise for what looks like a whole parameter and is not."""
        for parameter in parameters:
            if type(parameter) is nn.Parameter and adapter.is_fsdp1_slice(parameter):
                raise NotImplementedError(
                    "This is one process's slice of an FSDP1 model that is neither prepared nor in this call. Pass "
                    "that model too."
                )

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        local = super().optimizer(optimizer)
        self._refuse_slices(unit.tensor for unit in local.units)
        return local

    def shard(self, tensor: torch.Tensor) -> Shard:
        if type(tensor) is nn.Parameter or self._tensor_parallel_slices:
            self.check_placed([tensor])
            self._refuse_slices([tensor])
        if type(tensor) is not DTensor:
            return super().shard(tensor)
        local = adapter.local_tensor(tensor)
        if type(local) is not torch.Tensor or local.is_meta:
            local = super().shard(local).views[0]
        shape, _, boxes, indexes = self.geometry_of(tensor, local)
        return Shard(shape, local.dtype, boxes, (local,) if len(boxes) == 1 else [local[i] for i in indexes])

    def geometry_of(self, tensor: DTensor, local: torch.Tensor) -> _Geometry:
        spec = adapter.spec_of(tensor)
        if (known := self._by_spec.get(id(spec))) is None:
            # By the mesh's identity: an unpickled one equals the live one, yet has the coordinates of whoever saved it.
            key = (id(spec.mesh), spec.placements, spec.shape, adapter.split_order(spec))
            geometry = self._geometries.get(key) or self._geometries.setdefault(key, _geometry(tensor))
            known = self._by_spec[id(spec)] = spec, geometry
        _, local_shape, boxes, _ = geometry = known[1]
        if boxes and local.shape != local_shape:
            raise NotReshardableError(
                f"is a DTensor whose local shape {tuple(local.shape)} does not follow from its placements "
                f"{tensor.placements}, which give {local_shape}"
            )
        return geometry

    def sharding_spec(self, tensor: torch.Tensor) -> Any:
        return note_of(tensor) if type(tensor) is DTensor else None

    def from_sharding_spec(self, near: Iterable[Any]) -> Callable[[torch.Tensor, Any], torch.Tensor | None]:
        return self._meshes(near).from_note

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return adapter.local_tensor(tensor) if type(tensor) is DTensor else tensor

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        if type(tensor) is not DTensor:
            return super().empty_like(tensor, dtype, device)
        if is_subclass(local := adapter.local_tensor(tensor)):
            return adapter.with_local(tensor, super().empty_like(local, dtype, device))
        if dtype != tensor.dtype:
            return torch.empty_like(tensor, dtype=dtype, device=device)
        # The same result without DTensor's dispatch, which costs more than moving a small tensor.
        return adapter.with_spec(torch.empty_like(local, device=device), adapter.spec_of(tensor))

    def composite(self, tensor: torch.Tensor) -> Composite[Shard]:
        # Also for a DTensor, since this raises for a part that has no data.
        own = super().composite(tensor)
        if type(tensor) is not DTensor:
            return own
        shape, _, boxes, indexes = self.geometry_of(tensor, self.local(tensor))
        return pieces.joined(subclass.take_apart(self.local(tensor)), shape, boxes, indexes)

    def empty_subclass_like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        local = super().empty_subclass_like(tensor, device)
        return adapter.with_spec(local, adapter.spec_of(tensor)) if type(tensor) is DTensor else local

    def empty_subclass(self, saved: Composite[Any], like: Any, device: torch.device) -> torch.Tensor:
        if type(like) is not DTensor:
            return super().empty_subclass(saved, like, device)
        boxes = self.geometry_of(like, self.local(like))[2]
        return adapter.with_local(like, subclass.empty(pieces.cut(saved, boxes), device))

    def materialize(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        super().materialize(tensor, new)
        if type(tensor) is DTensor:
            adapter.set_local_tensor(tensor, self.local(new))

    def placement(self, tensor: torch.Tensor) -> Placement | None:
        return placement_of(tensor) if type(tensor) is DTensor else None

    def sharder(self, held: Iterable[Any]) -> Callable[[SavedTensor], torch.Tensor | None] | None:
        found = self._meshes(held)
        return found.empty if found.meshes else None

    def _meshes(self, held: Iterable[Any]) -> Meshes:
        self._reshard()
        parameters = (parameter for model in self.models for parameter in model.parameters())
        return Meshes([getattr(self.accelerator.state, "device_mesh", None), *parameters, *held])

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        self._reshard()
        with super().exposed(model):
            yield

    def before_load(self) -> None:
        self._reshard()

    def _reshard(self) -> None:
        # After a forward with no backward, modules still hold gathered parameters that the optimizer does not know.
        for module in () if self._resharded else self._modules:
            if isinstance(module, FSDPModule):
                module.reshard()
        self._resharded = True


def _is_tensor_parallel(parameter: torch.Tensor) -> bool:
    """Whether it is a DTensor over more than Accelerate's data-parallel and context-parallel dimensions."""
    names = parameter.device_mesh.mesh_dim_names or ("",) if type(parameter) is DTensor else ()
    return not all(name.startswith(("dp", "cp")) for name in names)


def _geometry(tensor: DTensor) -> _Geometry:
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return shape, (), (), ()
    splits = {}
    for axis, placement in enumerate(tensor.placements):
        if type(placement) in adapter.SPLITTING:
            factor = getattr(placement, "split_factor", 1)
            splits[axis] = (placement.dim % len(shape), factor, mesh.size(axis), coordinate[axis])  # type: ignore[attr-defined]
        elif type(placement) is not Replicate:
            reason = f"is a DTensor placed as `{placement!r}`, so no process holds its values"
            # Other placements have fields of their own, which a note of the sharding would lose.
            if type(placement) is Partial:
                raise NotReshardableError(reason)
            raise NotImplementedError(f"{reason}. Redistribute it to `Shard` or `Replicate` first.")
    order = list(splits)
    if all(factor == 1 for _, factor, _, _ in splits.values()):
        explicit = [axis for entry in adapter.split_order(adapter.spec_of(tensor)) for axis in entry.mesh_dims]
        order = explicit if sorted(explicit) == order else order
    return shape, *place(shape, tuple(splits[axis] for axis in order))
