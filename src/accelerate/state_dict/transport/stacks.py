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
Small tensors that are laid out alike move as one, with a leading dimension added. Slicing a tensor costs more than
copying a few kilobytes, and a stack is sliced once for each process, however many tensors it has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

import torch

from ..geometry.boxes import Box, Boxes, Shape, whole
from ..geometry.extents import FileViews, Rows
from ..geometry.shard import Shard, new_tensor
from .adapter import copy_all


# On a GPU, `copy_all` lacks kernels for some other dtypes.
_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _LazyStack(Shard):
    """A stack that gets its memory on first use. That is inside the mover, which outlasts a failure to allocate."""

    __slots__ = ("_make",)

    def __init__(
        self, shape: Shape, dtype: torch.dtype, boxes: Boxes, make: Callable[[], Sequence[torch.Tensor]]
    ) -> None:
        super().__init__(shape, dtype, boxes)
        self._make = make

    def view(self, box: Box) -> torch.Tensor:
        self.views = self.views or self._make()
        return super().view(box)


def stacked(boxes: Boxes, count: int) -> Boxes:
    """Where `boxes` of each of `count` tensors lie in their stack. A lone tensor is its own stack."""
    return boxes if count == 1 else tuple(((0, *offset), (count, *size)) for offset, size in boxes)


def source(members: Sequence[Shard]) -> Shard:
    """A stack to read from. Its `members` have one shape, one dtype and the same boxes."""
    first, count = members[0], len(members)
    if count == 1:
        return first

    def make() -> list[torch.Tensor]:
        return [stack_of([member.views[i] for member in members], first.dtype) for i in range(len(first.boxes))]

    return _LazyStack((count, *first.shape), first.dtype, stacked(first.boxes, count), make)


def rows_of(shard: Shard) -> Rows | None:
    """For a tensor of the sharded form, in memory or in files: where it lies in the stacks that it was saved in."""
    pieces = shard.views.pieces if type(shard.views) is FileViews else shard.views
    return pieces if type(pieces) is Rows else None


def saved_source(first: Shard, place: Rows, count: int) -> Shard:
    """
    Like `source`, for the tensor `first`, which lies at `place`, and those in the rows after it. This is a slice of the
    saved stacks, so nothing is read or copied.
    """
    slices = Rows(place.stacks, tuple(slice(row, row + count) for row in place.rows))
    return Shard((count, *first.shape), first.dtype, stacked(first.boxes, count), FileViews(slices))


def destination(members: Sequence[Shard]) -> Shard:
    """A stack to write to, a whole box at a time. Its `members` have one dtype and the same boxes."""
    first, count = members[0], len(members)
    if count == 1:
        return first
    boxes = stacked(first.boxes, count)

    def write(box: Box, data: torch.Tensor) -> None:
        i = boxes.index(box)
        if not any(member.write for member in members):
            unstack([member.views[i] for member in members], data)
            return
        for member, row in zip(members, data):
            if member.write:
                member.write(first.boxes[i], row)
            else:
                member.views[i].copy_(row)

    return Shard((count, *first.shape), first.dtype, boxes, (), write)


def room_for(members: Sequence[Shard], device: torch.device) -> Shard:
    """A whole stack on `device`, to put `members` together in."""
    shape, dtype = (len(members), *members[0].shape), members[0].dtype
    return _LazyStack(shape, dtype, whole(shape), lambda: [new_tensor(shape, dtype, device)])


def unstack(tensors: Sequence[torch.Tensor], stack: torch.Tensor) -> None:
    """Copy each row of `stack` into the same item of `tensors`."""
    # One copy between devices, and not one for each tensor.
    rows = stack.to(tensors[0].device).unbind()
    if stack.dtype in _COMMON_DTYPES:
        copy_all(tensors, rows)
    else:
        for tensor, row in zip(tensors, rows):
            tensor.copy_(row)


def fill_on_host(stack: torch.Tensor, views: Sequence[Sequence[torch.Tensor]], i: int) -> list[torch.Tensor]:
    """Copy item `i` of each of `views` to its row of `stack`. If that takes a cast or a device, return them instead."""
    tensors = [each[i] for each in views]
    if set(map(attrgetter("dtype", "is_cpu"), tensors)) != {(stack.dtype, True)}:
        return tensors
    torch.stack(tensors, out=stack)
    return []


def stack_of(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """`tensors` as the rows of a new tensor. If their dtypes or devices differ, it has `dtype` and the first's device."""
    if len(set(map(attrgetter("dtype", "device"), tensors))) > 1:
        tensors = [tensor.to(tensors[0].device, dtype) for tensor in tensors]
    # With `out`, autocast does not change the dtype.
    return torch.stack(tensors, out=tensors[0].new_empty(len(tensors), *tensors[0].shape))
