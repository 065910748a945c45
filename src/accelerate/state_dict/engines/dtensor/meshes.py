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
"""Notes how a DTensor is sharded, and makes one like it on the meshes that the job has when it is loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, empty

from ...geometry.boxes import Shape
from ...geometry.shard import Placement, SavedTensor
from . import adapter


def placement_of(tensor: DTensor) -> Placement:
    spec = adapter.spec_of(tensor)
    splits = tuple(
        (each.dim % len(spec.shape), int(getattr(each, "split_factor", 1)))
        if type(each) in adapter.SPLITTING
        else None
        for each in spec.placements
    )
    return tuple(spec.mesh.mesh_dim_names or ()), tuple(spec.mesh.shape), splits


def note_of(tensor: DTensor) -> tuple[Any, ...]:
    """This process's place in the mesh, what each axis does to the tensor, and the tensor's shape and stride."""
    splits = tuple(getattr(p, "reduce_op", split) for p, split in zip(tensor.placements, placement_of(tensor)[2]))
    return place_in(tensor.device_mesh), splits, tuple(tensor.shape), tuple(tensor.stride())


def place_in(mesh: DeviceMesh) -> tuple[Any, ...]:
    return tuple(mesh.mesh_dim_names or ()), tuple(mesh.shape), tuple(mesh.get_coordinate() or ())


class Meshes:
    """The meshes among `objects`, and those of the DTensors among them. Making a new one would have to communicate."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.meshes: set[DeviceMesh] = set()
        # For each shape, one tensor of each way in which it is sharded.
        self.examples: dict[Shape, dict[Any, DTensor]] = defaultdict(dict)
        for obj in objects:
            if type(obj) is DTensor:
                spec = adapter.spec_of(obj)
                self.examples[tuple(spec.shape)][spec.mesh, spec.placements] = obj
                obj = spec.mesh
            if type(obj) is DeviceMesh:
                self.meshes.add(obj)

    def from_note(self, local: torch.Tensor, note: tuple[Any, ...]) -> torch.Tensor | None:
        """Undoes `note_of`."""
        names, sizes, _ = note[0]
        for mesh in filter(None, (_with_axes(mesh, names, len(sizes)) for mesh in self.meshes)):
            if place_in(mesh) == note[0]:
                return adapter.from_piece(local, mesh, *note[1:])
        return None

    def empty(self, saved: SavedTensor) -> torch.Tensor | None:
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
        # The job is sharded in another way now, and so is whatever follows a parameter, as an average does.
        examples = list(self.examples[saved.shape].values())
        return torch.empty_like(examples[0], dtype=saved.dtype) if len(examples) == 1 else None


def _with_axes(mesh: DeviceMesh, names: tuple[str, ...], count: int) -> DeviceMesh | None:
    own = tuple(mesh.mesh_dim_names or ())
    if own == names:
        return mesh if mesh.ndim == count else None
    return mesh[names] if names and tuple(name for name in own if name in names) == names else None
