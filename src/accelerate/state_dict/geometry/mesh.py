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
"""Which boxes of a tensor a process holds, once the tensor has been split along the axes of a device mesh."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from .boxes import Boxes, Index, Shape, cached, index_of, whole


# The `(start, length)` runs of one dimension that a process holds, in the order that it holds them.
Runs = list[tuple[int, int]]


class Split(NamedTuple):
    """What one axis of a mesh does to a tensor."""

    dim: int
    # Above 1, the dimension is first cut into this many groups, and a process gets its chunk of each group.
    factor: int
    # The size of the axis, and this process's coordinate on it.
    chunks: int
    chunk: int


@cached
def place(shape: Shape, splits: tuple[Split, ...]) -> tuple[Shape, Boxes, tuple[Index, ...]]:
    """The local shape and boxes that `splits` leave a process with, and what selects each box from its local tensor."""
    runs: list[Runs] = [[(0, n)] for n in shape]
    for dim, factor, count, index in _unstrided(splits):
        groups = [_chunk(runs[dim], factor, i) for i in range(factor)]
        runs[dim] = [run for group in groups for run in _chunk(group, count, index)]
    local_shape = tuple(sum(length for _, length in held) for held in runs)
    starts = [itertools.accumulate((length for _, length in held), initial=0) for held in runs]
    # Each choice of one run in every dimension is a box.
    boxes, indexes = [], []
    for block in itertools.product(*map(zip, runs, starts)):
        size = tuple(length for (_, length), _ in block)
        boxes.append((tuple(start for (start, _), _ in block), size))
        indexes.append(index_of((tuple(local for _, local in block), size), whole(local_shape)[0]))
    return local_shape, tuple(boxes), tuple(indexes)


def _unstrided(splits: tuple[Split, ...]) -> list[Split]:
    """
    FSDP2 marks its split as strided where it came after tensor parallelism's, on the same dimension. Applying the two
    in their true order gives the rows that the model computes with. Reading the marks from left to right does not, if
    the sizes are uneven or if tensor parallelism's split is strided too, as that of a fused weight is.
    """
    for i, (dim, factor, count, index) in enumerate(splits):
        later = [split for split in splits[i + 1 :] if split.dim == dim]
        if factor > 1 and factor == math.prod(split.chunks for split in later):
            return [*splits[:i], *_unstrided(splits[i + 1 :]), Split(dim, 1, count, index)]
    return list(splits)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` gives as chunk `index` of `count`."""
    size = -(-sum(length for _, length in runs) // count)
    chunk, position = [], 0
    for start, length in runs:
        low, high = max(index * size - position, 0), min((index + 1) * size - position, length)
        if low < high:
            chunk.append((start + low, high - low))
        position += length
    return chunk
