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
Turns a range of a flattened tensor, as a flat partition holds it, into boxes of the tensor.

A range may begin and end in the middle of a row. Elements 2 to 10 of a 3 by 4 matrix are three boxes:

    . . a a
    b b b b
    c c . .
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .boxes import Boxes, Shape, cached, strides_of, volume, whole
from .shard import Shard


# For each box of a range: its size, its strides, and how far into the range it starts.
_Places = list[tuple[Shape, Shape, int]]


@cached
def flat_range(shape: Shape, start: int, stop: int) -> Boxes:
    """The at most `2 * ndim - 1` boxes that hold elements `start` to `stop` of a flattened tensor, in that order."""
    if start >= stop:
        return ()
    if stop - start == math.prod(shape):
        return whole(shape)
    rest = shape[1:]
    row = math.prod(rest)

    def within(index: int) -> Boxes:
        """The boxes of the range in row `index`, which it covers only in part."""
        inner = flat_range(rest, max(start - index * row, 0), min(stop - index * row, row))
        return tuple(((index, *offset), (1, *size)) for offset, size in inner)

    # The rows from `first` up to `last` are whole, and make one box.
    first, last = -(-start // row), stop // row
    if first > last:
        return within(last)
    rows = (((first, *(0,) * len(rest)), (last - first, *rest)),) if first < last else ()
    return (within(first - 1) if start % row else ()) + rows + (within(last) if stop % row else ())


class FlatTensor:
    """A 1-D tensor that holds ranges of flattened tensors."""

    def __init__(self, flat: torch.Tensor) -> None:
        # Detached, it keeps this memory if the engine gives `flat` another.
        self.tensor, self.dtype, self.base = flat.detach(), flat.dtype, flat.storage_offset()
        # A tensor that is not contiguous can hold no range.
        self.length = flat.numel() if flat.stride() == (1,) else 0

    def shard(self, offset: int, shape: Shape, start: int, stop: int) -> Shard:
        """Elements `start` to `stop` of a flattened tensor of `shape`, which lie here from `offset` on."""
        if start >= stop:
            return Shard(shape, self.dtype)
        # `as_strided` makes each view in one call, but would not notice a range that leaves the tensor.
        if offset < 0 or offset + stop - start > self.length:
            raise RuntimeError(f"A flat partition of {self.length} elements does not hold the range given for it.")
        boxes, places = _places(shape, start, stop)
        return Shard(shape, self.dtype, boxes, FlatViews(self, offset, places))


class FlatViews(Sequence[torch.Tensor]):
    """The views of one range. Each is made only when it is asked for, since many shards are described but never read."""

    __slots__ = ("flat", "offset", "places")

    def __init__(self, flat: FlatTensor, offset: int, places: _Places) -> None:
        self.flat = flat
        self.offset = offset
        self.places = places

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: Any) -> Any:
        size, strides, position = self.places[i]
        return self.flat.tensor.as_strided(size, strides, self.flat.base + self.offset + position)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self.places)))


@cached
def _places(shape: Shape, start: int, stop: int) -> tuple[Boxes, _Places]:
    boxes = flat_range(shape, start, stop)
    positions = itertools.accumulate(map(volume, boxes), initial=0)
    return boxes, [(size, strides_of(shape), position) for (_, size), position in zip(boxes, positions)]
