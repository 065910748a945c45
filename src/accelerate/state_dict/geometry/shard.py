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

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .boxes import Box, Boxes, Shape, covers, index_of, overlaps, whole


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
        if len(self.boxes) == 1:
            held = self.boxes[0]
            return self.views[0] if held is box or held == box else self.views[0][index_of(box, held)]
        parts = overlaps(self.boxes, box)
        if len(parts) == 1:
            ((i, _),) = parts
            return self.views[i] if self.boxes[i] == box else self.views[i][index_of(box, self.boxes[i])]
        joined = torch.empty(box[1], dtype=self.dtype, device=CPU)
        for i, part in parts:
            joined[index_of(part, box)].copy_(self.views[i][index_of(part, self.boxes[i])])
        return joined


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
        super().__init__(shape, dtype, boxes, views)
        # Its place among the tensors of the state, by which other processes ask for it.
        self.index = index
        # Its value, if it has one element. The checks need step counts and learning rates before any data moves.
        self.number = number
        # How it was sharded, if the state says so.
        self.placement = placement

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedTensor, (self.shape, self.dtype, self.index, self.number, (), (), self.placement)


def new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    # torch parses separate sizes faster than a tuple of them.
    return torch.empty(*shape, dtype=dtype, device=device) if shape else torch.empty((), dtype=dtype, device=device)


def whole_shard(tensor: torch.Tensor) -> Shard:
    """The shard of a process that holds all of `tensor`."""
    boxes = whole(tensor.shape)
    return Shard(boxes[0][1], tensor.dtype, boxes, (tensor,))
