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
Where DeepSpeed's ZeRO puts each parameter in the flat partitions of its processes.

A live job and a checkpoint on disk have the same layout, so the DeepSpeed engine and the reader of its files both take it
from here. This is arithmetic alone, and does not need DeepSpeed.

At stages 1 and 2, the parameters of a group are flattened and laid end to end in one buffer, which is cut into a
partition for each process. A parameter may so lie in one partition, or reach across several:

    process 0    a a a a a b
    process 1    b b c c c c

At stage 3, each parameter is cut by itself into pieces of one size, with padding (`.`) at the end. A process lays its
pieces of a sub-group end to end:

    process 0    a a a b b c c
    process 1    a a . b . c c
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter, which lie in a process's partition from `offset` on."""

    start: int
    stop: int
    offset: int


_ELSEWHERE = Span(0, 0, 0)


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """Where each of `sizes` starts if they are laid end to end, and then where the last one stops."""
    return list(itertools.accumulate(sizes, initial=0))


def span_in_group(position: int, numel: int, first: int, last: int) -> Span:
    """
    Stages 1 and 2: the part of a parameter in the partition that has elements `first` to `last` of the group's buffer.
    The parameter has `numel` elements, and starts at `position` in that buffer.
    """
    start, stop = max(first - position, 0), min(last - position, numel)
    return Span(start, stop, position + start - first) if start < stop else _ELSEWHERE


def spans_in_group(position: int, numel: int, bounds: Sequence[int]) -> dict[int, Span]:
    """The `span_in_group` of each rank that the parameter reaches. `bounds` is `end_to_end` of the partitions' sizes."""
    ranks = range(bisect.bisect(bounds, position) - 1, bisect.bisect_left(bounds, position + numel))
    return {rank: span_in_group(position, numel, bounds[rank], bounds[rank + 1]) for rank in ranks}


def piece_size(numel: int, processes: int) -> int:
    """Stage 3: the length of each process's piece of a parameter, with the padding."""
    return -(-numel // processes)


def span_of_piece(numel: int, size: int, rank: int, offset: int = 0) -> Span:
    """Stage 3: the part of a parameter in the piece of `rank`, which has `size` elements and lies at `offset`."""
    return Span(min(rank * size, numel), min((rank + 1) * size, numel), offset)
