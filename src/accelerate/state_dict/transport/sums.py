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
Adds up tensors of which each process has a term, such as gradients that have not been reduced yet.

The tensors are laid end to end and cut into buckets. Each process fills in the boxes that it has and leaves zeros elsewhere,
the bucket is summed over all processes, and each process keeps the boxes that it wants. So no process has to know which
others hold the same boxes, and the memory that it takes is one bucket.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..geometry.boxes import Box, alike, index_of, overlaps, split, volume, whole
from ..geometry.shard import CPU, Shard
from .call import Call
from .comm import BUCKET_BYTES


class Sum(NamedTuple):
    # The boxes of the sum that this process wants, on the host. The sum is added to what they hold.
    total: Shard
    # This process's term is `term` times `factor`.
    term: Shard | None
    factor: float


def add_up(sums: Sequence[Sum], call: Call) -> None:
    """Every process passes `sums` whose totals have the same shapes and dtypes, in the same order."""
    # Each operation on a lazy device would compile a graph.
    device = CPU if call.runtime.is_lazy else call.comm.device
    for dtype, positions in alike(each.total.dtype for each in sums).items():
        own = [sums[position] for position in positions]
        room = min(BUCKET_BYTES // dtype.itemsize, sum(volume(whole(each.total.shape)[0]) for each in own))
        with call.step():
            bucket = torch.empty(room, dtype=dtype, device=device)
        with call.step():
            for windows in _windows(own, bucket):
                bucket.zero_()
                for each, box, window in windows:
                    if each.term:
                        for _, part in overlaps(each.term.boxes, box):
                            window[index_of(part, box)].copy_(each.term.view(part)).mul_(each.factor)
                call.comm.sum(bucket)
                for each, box, window in windows:
                    for _, part in overlaps(each.total.boxes, box):
                        each.total.view(part).add_(window[index_of(part, box)].to(CPU))


def _windows(sums: Sequence[Sum], bucket: torch.Tensor) -> Iterator[list[tuple[Sum, Box, torch.Tensor]]]:
    """For each filling of `bucket`: the boxes that it carries, each with the view of the bucket that holds the box."""
    windows: list[tuple[Sum, Box, torch.Tensor]] = []
    used = 0
    for each in sums:
        for box in split(whole(each.total.shape)[0], len(bucket)):
            if used + volume(box) > len(bucket):
                yield windows
                windows, used = [], 0
            _, size = box
            windows.append((each, box, bucket[used : used + volume(box)].view(size)))
            used += volume(box)
    yield windows
