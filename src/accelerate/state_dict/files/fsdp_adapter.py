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
Reads the files that `save_fsdp_model` and `save_fsdp_optimizer` write with `use_dcp=False`, one for each process.

Each is a `torch.save` of that process's own state dict. A `DTensor` of FSDP2 and a `ShardedTensor` of FSDP1 both record
where their piece lies in the whole tensor, so the pieces can be joined for any other number of processes. The names of
their private fields are those of torch 2.13.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..format.layout import Path, show
from ..format.stored import StoredTensor
from ..format.tree import find, rebuild
from ..geometry.boxes import Box, Shape, volume
from ..geometry.extents import Extent, FileViews
from ..geometry.mesh import Split, place
from .archive import Archive
from .pickles import Stub
from .single import damaged, reading, require_file
from .storage import Location


def read_fsdp_ranks(first: Location) -> Any:
    """`first` is the file of process 0."""
    stem = first.name.removesuffix("0.bin")
    paths = [first.parent / f"{stem}{rank}.bin" for rank in range(len(first.parent.glob(f"{stem}*.bin")))]
    states = list(map(_outline, paths))

    def joined(value: Any, keys: Path) -> Any:
        values = [find(state, keys) for state in states]
        for path, other in zip(paths, values):
            if type(other) is not type(value):
                raise damaged(path, f"it lacks {show(keys)!r}, so the folder is mixed from different saves.")
        if isinstance(value, Stub):
            return _sharded(values, keys)
        if not isinstance(value, Extent):
            return value
        if keys[-1] == "step" and len({_tensor(each).item() for each in values}) > 1:
            raise ValueError("The processes' files have different step counts, so they are from different saves.")
        return _tensor(value)

    with reading(first):
        return rebuild(states[0], joined)


def _outline(path: Location) -> Any:
    require_file(path)
    file = path.open()
    return Archive(path, file, 0, file.size).outline()


def _tensor(extent: Extent) -> Any:
    return StoredTensor.of(extent).simplified()


def _sharded(tensors: Sequence[Stub], keys: Path) -> Any:
    """Each of `tensors` has the arguments of torch's `_rebuild_from_type_v2`, which end in the object's state."""
    _, dtype, shape, *_ = tensors[0].args[2]
    states = [tensor.args[3] for tensor in tensors]
    is_dtensor = states[0][0] is None
    found = _dtensor_pieces(states, shape) if is_dtensor else _sharded_tensor_pieces(states)
    # Replicas have the same boxes.
    pieces = {box: extent for box, extent in found if volume(box)}
    tensor = StoredTensor(shape, dtype, tuple(pieces), FileViews(list(pieces.values())))
    if (math.prod(shape) and not tensor.is_complete) or any(box[1] != each.shape for box, each in pieces.items()):
        raise ValueError(f"The pieces of {show(keys)!r} do not add up to the whole. Is a process's file missing?")
    return tensor.simplified()


def _dtensor_pieces(states: Sequence[Any], shape: Shape) -> Iterator[tuple[Box, Extent]]:
    coordinates = [slots["_spec"].mesh._coordinate_on_dim for _, slots in states]
    # How a mesh stores its own shape differs between releases.
    mesh_shape = [max(axis) + 1 for axis in zip(*coordinates)]
    for (_, slots), coordinate in zip(states, coordinates):
        local, placements = slots["_local_tensor"], slots["_spec"].placements
        if not isinstance(local, Extent) or any(hasattr(each, "reduce_op") for each in placements):
            raise NotImplementedError("It has a DTensor that is quantized, or is still to be reduced.")
        splits = tuple(
            Split(each.dim % len(shape), int(getattr(each, "split_factor", 1)), count, index)
            for each, count, index in zip(placements, mesh_shape, coordinate, strict=True)
            if hasattr(each, "dim")
        )
        local_shape, boxes, indexes = place(shape, splits)
        if local.layout.numel() and local.shape != local_shape:
            raise ValueError("Its pieces are those of another number of processes. Is a process's file missing?")
        yield from ((box, local[index]) for box, index in zip(boxes, indexes))


def _sharded_tensor_pieces(states: Sequence[Any]) -> Iterator[tuple[Box, Extent]]:
    for shards, *_ in states:
        for shard in map(_fields, shards):
            where = _fields(shard["metadata"])
            yield (tuple(where["shard_offsets"]), tuple(where["shard_sizes"])), shard["tensor"]


def _fields(stub: Stub) -> dict[str, Any]:
    """A class with `__slots__` pickles them as the second half of a pair."""
    return stub.state[1] if stub.state else vars(stub)
