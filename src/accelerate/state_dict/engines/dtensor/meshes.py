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
Says in plain values how a DTensor is sharded, and makes a DTensor like it on the meshes of the job that loads it.

There are two such descriptions, and both are stored, so they are plain tuples. A `Placement` is the same on every process,
and goes with a tensor that can be resharded. A `ShardingSpec` is one process's own, and goes with a piece that cannot.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, empty

from ...geometry.boxes import Shape
from ...geometry.shard import Placement, SavedTensor
from . import adapter


# The names of a mesh's axes, their sizes, and this process's coordinate on each.
_MeshPosition = tuple[tuple[str, ...], Shape, Shape]
# This process's position, what each axis does as `adapter.placement_for` takes it, and the whole shape and stride.
ShardingSpec = tuple[_MeshPosition, tuple[tuple[int, int] | str | None, ...], Shape, Shape]


def placement_of(tensor: DTensor) -> Placement:
    spec = adapter.spec_of(tensor)
    splits = tuple(adapter.split_of(each, len(spec.shape)) for each in spec.placements)
    return tuple(spec.mesh.mesh_dim_names or ()), tuple(spec.mesh.shape), splits


def sharding_spec_of(tensor: DTensor) -> ShardingSpec:
    splits = tuple(getattr(each, "reduce_op", adapter.split_of(each, tensor.ndim)) for each in tensor.placements)
    return _position_in(tensor.device_mesh), splits, tuple(tensor.shape), tuple(tensor.stride())


def _position_in(mesh: DeviceMesh) -> _MeshPosition:
    return tuple(mesh.mesh_dim_names or ()), tuple(mesh.shape), tuple(mesh.get_coordinate() or ())


class Meshes:
    """The meshes among `objects`, and those of the DTensors among them. Making a new mesh would communicate."""

    def __init__(self, objects: Iterable[object]) -> None:
        self.meshes: set[DeviceMesh] = set()
        # For each shape, one tensor of each way in which it is sharded.
        self.examples: dict[Shape, dict[object, DTensor]] = defaultdict(dict)
        for obj in objects:
            if type(obj) is DTensor:
                spec = adapter.spec_of(obj)
                self.examples[tuple(spec.shape)][spec.mesh, spec.placements] = obj
                obj = spec.mesh
            if type(obj) is DeviceMesh:
                self.meshes.add(obj)

    def from_sharding_spec(self, local: torch.Tensor, spec: ShardingSpec) -> DTensor | None:
        """Undoes `sharding_spec_of`, if this process has the same position in one of the meshes."""
        position, splits, shape, stride = spec
        names, sizes, _ = position
        for mesh in filter(None, (_with_axes(mesh, names, len(sizes)) for mesh in self.meshes)):
            if _position_in(mesh) == position:
                return adapter.from_piece(local, mesh, tuple(map(adapter.placement_for, splits)), shape, stride)
        return None

    def empty(self, saved: SavedTensor) -> torch.Tensor | None:
        """A new DTensor that is sharded as `saved` was, as far as this job's meshes allow. `None` if that is ambiguous."""
        assert saved.placement is not None
        names, sizes, splits = saved.placement
        meshes = set(filter(None, (_with_axes(mesh, names, len(sizes)) for mesh in self.meshes)))
        same_size = {mesh for mesh in meshes if tuple(mesh.shape) == sizes}
        # A stride factor is the size of another axis, so it does not carry over to other sizes.
        if same_size or any(split and split[1] > 1 for split in splits):
            meshes = same_size
        if len(meshes) == 1:
            placements = list(map(adapter.placement_for, splits))
            return empty(saved.shape, dtype=saved.dtype, device_mesh=meshes.pop(), placements=placements)
        # No one mesh fits, so the job is sharded in another way now. A tensor such as a moving average follows its
        # parameter, so shard it like the live tensors of its shape, if those all agree.
        examples = list(self.examples[saved.shape].values())
        return torch.empty_like(examples[0], dtype=saved.dtype) if len(examples) == 1 else None


def _with_axes(mesh: DeviceMesh, names: tuple[str, ...], count: int) -> DeviceMesh | None:
    """`mesh`, or its sub-mesh, with exactly the axes `names`. A mesh with no names fits if it has `count` axes."""
    own = tuple(mesh.mesh_dim_names or ())
    if own == names:
        return mesh if mesh.ndim == count else None
    return mesh[names] if names and tuple(name for name in own if name in names) == names else None
