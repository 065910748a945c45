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
Makes the sharded form of a described state. Each process copies its own pieces, and no tensor crosses processes.

`format/sharded.py` explains the layout, and reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..format import sharded
from ..format.layout import Path
from ..format.placements import as_header
from ..format.subclass import to_stored
from ..format.tree import is_composite, is_reusable, rebuild
from ..geometry.boxes import Boxes, volume
from ..geometry.composite import Composite
from ..geometry.shard import Shard, new_tensor
from ..objects.context import Described
from ..transport.call import Call
from ..transport.comm import BUCKET_BYTES
from ..transport.heap import populate
from ..transport.mover import Mover
from ..transport.stacks import fill_on_host
from .writers import Content


class _Stack(NamedTuple):
    """Shards with the same boxes and dtype. They are stored as the rows of one tensor for each box."""

    # The position of the first of those tensors in the sharded dict.
    first: int
    # How many shards may join, so that a stack of several is no larger than a bucket.
    room: int
    boxes: Boxes
    dtype: torch.dtype
    # For each shard in the stack, its views of those boxes.
    views: list[Sequence[torch.Tensor]]
    # Each place in the state that has one of those shards, as its row followed by its path.
    paths: list[Path]
    # Whether the shards are among `Described.trained`.
    is_trained: bool


def pack(described: Described, call: Call, out: Any) -> tuple[dict[str, Any], list[Content]]:
    """
    This process's sharded dict, and what each of its tensors holds. It takes over the tensors of the earlier result
    `out` that still fit.
    """
    state, stacks = _with_references(described.state, set(map(id, described.trained)))
    spares = iter(sharded.tensors_of(out, call.comm.rank))
    tensors: list[torch.Tensor] = []
    for stack in stacks:
        for _, box_size in stack.boxes:
            shape = (len(stack.views), *box_size)
            tensor: Any = next(spares, None)
            if not is_reusable(tensor, shape, stack.dtype):
                populate(tensor := new_tensor(shape, stack.dtype))
            tensors.append(tensor)
    _fill(tensors, stacks, call.runtime.mover(sends=False))
    header = {"save_id": call.id, **as_header(described.placements)}
    places = [(stack, box) for stack in stacks for box in stack.boxes]
    contents = [Content(tensor, stack.paths, box, stack.is_trained) for tensor, (stack, box) in zip(tensors, places)]
    own = sharded.new_dict(state, tensors, described.per_process_keys, call.comm.rank, call.comm.size, header)
    return own, contents


def _with_references(described: Any, trained: set[int]) -> tuple[Any, list[_Stack]]:
    """Give each shard a row in a stack. Returns the state with a reference to that row in its place, and the stacks."""
    stacks: list[_Stack] = []
    open_stacks: dict[tuple[bool, Boxes, torch.dtype], _Stack] = {}
    # Tied weights are one shard, and get one row.
    references: dict[Shard, tuple[object, ...]] = {}
    stack_of: dict[Shard, _Stack] = {}

    def leaf(value: Any, path: Path) -> Any:
        if type(value) is Shard:
            return reference_to(value, path)
        return to_stored(value.map(lambda part: reference_to(part, path))) if type(value) is Composite else value

    def reference_to(shard: Shard, path: Path) -> tuple[object, ...]:
        reference = references.get(shard)
        if reference is None:
            boxes, dtype, views = shard.boxes, shard.dtype, shard.views
            is_trained = id(shard) in trained
            key = is_trained, boxes, dtype
            stack = open_stacks.get(key)
            if stack is None or len(stack.views) == stack.room:
                first = stacks[-1].first + len(stacks[-1].boxes) if stacks else 0
                room = BUCKET_BYTES // max(sum(map(volume, boxes)) * dtype.itemsize, 1)
                stack = open_stacks[key] = _Stack(first, max(room, 1), boxes, dtype, [], [], is_trained)
                stacks.append(stack)
            reference = references[shard] = sharded.new_reference(shard, stack.first, len(stack.views))
            stack.views.append(views)
            stack_of[shard] = stack
        # Under each of its names, since a shard that is also under this process's own key is no replica.
        stack_of[shard].paths.append((reference[-1], *path))
        return reference

    return rebuild(described, leaf, stop=is_composite), stacks


def _fill(tensors: Sequence[torch.Tensor], stacks: Sequence[_Stack], mover: Mover) -> None:
    """Stack what is on the host in one call for each tensor, and leave what is on a device to the mover."""
    rows: list[torch.Tensor] = []
    sources: list[torch.Tensor] = []
    for stack in stacks:
        for i in range(len(stack.boxes)):
            if left := fill_on_host(tensors[stack.first + i], stack.views, i):
                rows += tensors[stack.first + i].unbind()
                sources += left
    mover.fill(rows, sources)
