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
"""Tensor parallelism in plain tensors: a process holds some blocks of a weight, joined into a smaller tensor."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from .boxes import Box, Shape, index_of, overlaps, strides_of
from .shard import Shard


class Slice(NamedTuple):
    """Where the tensor that this process holds lies in the whole one."""

    shape: Shape
    local_shape: Shape
    # Each block as a box of the local tensor, with its offset in the whole.
    blocks: tuple[tuple[Box, Shape], ...]

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape and all(local == offset for (local, _), offset in self.blocks)

    def place(self, local: Shard) -> Shard:
        """A part of the local tensor, such as ZeRO's partition of it, as a part of the whole."""
        boxes, views = [], []
        for (local_offset, block_size), offset in self.blocks:
            shift = tuple(map(operator.sub, offset, local_offset))
            for i, (start, size) in overlaps(local.boxes, (local_offset, block_size)):
                boxes.append((tuple(map(operator.add, start, shift)), size))
                views.append(local.views[i][index_of((start, size), local.boxes[i])])
        return Shard(self.shape, local.dtype, tuple(boxes), views)


def merged_offsets(size: Shape, start: int, strides: Shape, shape: Shape) -> Iterator[Shape]:
    """
    A tensor of `shape` has been viewed with its first dimension split into several, such as heads and their rows. The
    block of that view with this `size`, `start` and `strides` is one or more boxes of the tensor. Yields their offsets.
    """
    for index in itertools.product(*map(range, size[: len(size) - len(shape)])):
        position = start + sum(map(operator.mul, index, strides))
        yield tuple(position // stride % n for stride, n in zip(strides_of(shape), shape))
