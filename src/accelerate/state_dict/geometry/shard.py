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
The one description of a tensor, or of the part of it that a process holds.

An engine makes a `Shard` for each live tensor. A get copies out of its views and a load copies into them, and neither has
to know which engine that was.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch

from .boxes import Box, Boxes, Shape, covers, index_of, overlaps, whole
from .extents import Extent, FileViews, Piece, TensorFile, read


CPU = torch.device("cpu")
# How a DTensor is sharded: the names and the sizes of its mesh's axes, and for each axis the dimension that it splits
# with the stride factor, or `None` if it replicates.
Placement = tuple[tuple[str, ...], Shape, tuple[tuple[int, int] | None, ...]]


class Shard:
    """
    A tensor's whole `shape`, the `boxes` of it that this process holds, and for each a view of the memory that holds it.

    `dtype` is what the data travels as, and copies cast to and from the views. Where `write` is set, incoming data is
    handed to it, a bounded box at a time, in place of being copied into the views.
    """

    __slots__ = ("boxes", "dtype", "shape", "views", "write")

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        boxes: Boxes = (),
        views: Sequence[torch.Tensor] = (),
        write: Callable[[Box, torch.Tensor], None] | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.boxes = boxes
        self.views = views
        self.write = write

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles carry the description alone. The data goes through a `Mover`.
        return Shard, (self.shape, self.dtype)

    @property
    def is_whole(self) -> bool:
        return len(self.boxes) == 1 and self.boxes[0][1] == self.shape

    @property
    def is_complete(self) -> bool:
        """Whether its boxes add up to the whole."""
        return self.is_whole or covers(self.boxes, whole(self.shape)[0])

    def astype(self, dtype: torch.dtype) -> Shard:
        """The same memory, to travel as `dtype`. Nothing is cast yet."""
        return Shard(self.shape, dtype, self.boxes, self.views)

    def view(self, box: Box) -> torch.Tensor:
        """The data in `box`: a view if one of `boxes` contains it, and otherwise a copy put together from several."""
        if box in self.boxes:
            return self.views[self.boxes.index(box)]
        if type(self.views) is FileViews:
            boxes, pieces = self.unread_parts(box)
            views = list(map(read, pieces))
            return views[0] if len(views) == 1 else Shard(self.shape, self.dtype, boxes, views).view(box)
        if len(self.boxes) == 1:
            return self.views[0][index_of(box, self.boxes[0])]
        parts = overlaps(self.boxes, box)
        if len(parts) == 1:
            ((i, _),) = parts
            return self.views[i][index_of(box, self.boxes[i])]
        joined = torch.empty(box[1], dtype=self.dtype, device=CPU)
        for i, part in parts:
            joined[index_of(part, box)].copy_(self.views[i][index_of(part, self.boxes[i])])
        return joined

    def unread_parts(self, box: Box) -> tuple[Boxes, list[Piece]]:
        """For a shard that lies in files: the part of `box` in each piece that it overlaps, and that slice of the piece."""
        pieces = cast(FileViews, self.views).pieces
        if box in self.boxes:
            return (box,), [pieces[self.boxes.index(box)]]
        parts = overlaps(self.boxes, box)
        slices = [
            pieces[i] if part == self.boxes[i] else pieces[i][index_of(part, self.boxes[i])] for i, part in parts
        ]
        return tuple(part for _, part in parts), slices


class SavedTensor(Shard):
    """A tensor in the state being loaded. Only a process that was given that state has its data."""

    __slots__ = ("index", "number", "placement")

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        index: int,
        number: Any = None,
        boxes: Boxes = (),
        views: Sequence[torch.Tensor] = (),
        placement: Placement | None = None,
    ) -> None:
        # A load makes one of these for each tensor, on every process, so this spares the call to `Shard.__init__`.
        self.shape, self.dtype, self.boxes, self.views, self.write = shape, dtype, boxes, views, None
        # Its place among the tensors of the state, by which other processes ask for it.
        self.index = index
        # Its value, if it has one element. The checks need step counts and learning rates before any data moves.
        self.number = number
        # How it was sharded, if the state says so.
        self.placement = placement

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedTensor, (self.shape, self.dtype, self.index, self.number, (), (), self.placement)


def prepare_reads(reads: Iterable[tuple[Shard, Boxes]]) -> Iterator[None]:
    """
    Tell the files that shards lie in which boxes are about to be read, in that order. A local file checks them now, and
    a remote file plans its downloads. This yields now and then, so that a caller can let other processes know of it.
    """
    extents: dict[type[TensorFile], list[Extent]] = defaultdict(list)
    for shard, boxes in reads:
        if type(shard.views) is not FileViews:
            continue
        for box in boxes:
            for piece in shard.unread_parts(box)[1]:
                if type(piece) is Extent:
                    extents[type(piece.file)].append(piece)
    for kind, in_order in extents.items():
        yield from kind.prepare(in_order)


def new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    # torch parses separate sizes faster than a tuple of them.
    return torch.empty(*shape, dtype=dtype, device=device) if shape else torch.empty((), dtype=dtype, device=device)


def whole_shard(tensor: torch.Tensor) -> Shard:
    """The shard of a process that holds all of `tensor`."""
    boxes = whole(tensor.shape)
    return Shard(boxes[0][1], tensor.dtype, boxes, (tensor,))
