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
Box geometry, free of tensors. A box is an `(offset, size)` pair that marks out a block of a tensor. Rows 4 and 5
of a 6 by 3 matrix are `((4, 0), (2, 3))`. Boxes are stored in checkpoints and hashed for each tensor, so they are plain
tuples.

A model has many tensors but few shapes, so results are cached. That also makes equal results one object, which pickles
once.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar


Shape = tuple[int, ...]
Box = tuple[Shape, Shape]
Boxes = tuple[Box, ...]
# What selects a box from a tensor, as in `tensor[index]`.
Index = slice | tuple[slice, ...]
Key = TypeVar("Key", bound=Hashable)

cached = lru_cache(maxsize=8192)


def alike(keys: Iterable[Key], positions: Iterable[int] | None = None) -> dict[Key, list[int]]:
    """The positions at which each distinct key occurs. Tensors that are alike are planned for once, as a group."""
    groups: dict[Key, list[int]] = defaultdict(list)
    for position, key in zip(itertools.count() if positions is None else positions, keys):
        groups[key].append(position)
    return groups


@cached
def whole(shape: Shape) -> Boxes:
    """The boxes of a process that holds all of a tensor."""
    return (((0,) * len(shape), tuple(shape)),)


@cached
def strides_of(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def volume(box: Box) -> int:
    return math.prod(box[1])


@cached
def intersect(a: Box, b: Box) -> Box | None:
    offset = tuple(map(max, a[0], b[0]))
    size = tuple(min(i + m, j + n) - start for i, m, j, n, start in zip(*a, *b, offset))
    return (offset, size) if all(n > 0 for n in size) else None


@cached
def index_of(inner: Box, outer: Box) -> Index:
    """What selects `inner` from a tensor that holds `outer`."""
    index = [slice(i - j, i - j + n) for i, n, j in zip(*inner, outer[0])]
    while index and inner[1][len(index) - 1] == outer[1][len(index) - 1]:
        index.pop()
    return index[0] if len(index) == 1 else tuple(index)


@cached
def overlaps(boxes: Boxes, box: Box) -> tuple[tuple[int, Box], ...]:
    """The part of `box` in each of `boxes` that it overlaps, after the position of that box in `boxes`."""
    parts = ((i, intersect(other, box)) for i, other in enumerate(boxes))
    return tuple((i, part) for i, part in parts if part is not None)


@cached
def covers(boxes: Boxes, box: Box) -> bool:
    """Whether each element of `box` is in exactly one of `boxes`."""
    if volume(box) == 0:
        return True
    parts = [part for _, part in overlaps(boxes, box)]
    # Count each box's corners with alternating signs. The parts fill the box exactly once if their counts add up to the
    # box's own. This takes linear time, where comparing the parts in pairs would be quadratic in the processes.
    cut = [dim for dim, n in enumerate(box[1]) if any(size[dim] != n for _, size in parts)]
    corners: Counter[Shape] = Counter()
    for sign, (offset, size) in [(-1, box), *((1, part) for part in parts)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corners[tuple(offset[dim] + end * size[dim] for dim, end in zip(cut, far))] += sign * (-1) ** sum(far)
    return not any(corners.values())


@cached
def unique_parts(boxes: Boxes) -> tuple[Boxes, ...]:
    """For each of `boxes`: the parts of it that none of the earlier ones has."""
    found = []
    for i, box in enumerate(boxes):
        parts = [box]
        for earlier in boxes[:i]:
            parts = [rest for part in parts for rest in _outside(part, earlier)]
        found.append(tuple(parts))
    return tuple(found)


def _outside(box: Box, other: Box) -> Iterator[Box]:
    """Boxes that hold the elements of `box` that are not in `other`."""
    common = intersect(box, other)
    if common is None:
        yield box
        return
    offset, size = box
    for dim, (start, n) in enumerate(zip(*common)):
        for low, high in ((offset[dim], start), (start + n, offset[dim] + size[dim])):
            if low < high:
                yield with_item(offset, dim, low), with_item(size, dim, high - low)
        offset, size = with_item(offset, dim, start), with_item(size, dim, n)


def split(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `limit` elements, along leading dimensions so that contiguous data stays so."""
    offset, size = box
    if math.prod(size) <= limit:
        yield box
        return
    dim = next(dim for dim, n in enumerate(size) if n > 1)
    step = max(limit // math.prod(size[dim + 1 :]), 1)
    for start in range(0, size[dim], step):
        yield from split(
            (with_item(offset, dim, offset[dim] + start), with_item(size, dim, min(step, size[dim] - start))), limit
        )


def with_item(values: Sequence[int], dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])
