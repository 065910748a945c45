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
"""What goes in which message, and when. No tensors and no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..geometry.boxes import Box, Boxes, Shape, split
from .comm import BUCKET_BYTES


# A dtype, a number of elements, and the boxes in order, each with what it is a box of.
Message = tuple[torch.dtype, int, list[tuple[Any, Box]]]
# The number of a group of tensors that are alike, and the positions of some of them.
Run = tuple[int, list[int]]

# On a device, processes that have no more than this for each other send it in a collective. See `Mover.run`.
FEW_BYTES = 64 << 10
# The size of a round of stacks, for each process. Small rounds reuse memory that is still in the CPU's cache.
_ROUND_BYTES = 1 << 20
# A tensor is small if this many fit in a round. With fewer, the round's messages and copies cost more than they save.
_TENSORS_IN_A_ROUND = 64


def nbytes(shape: Shape, dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def in_rounds(groups: Iterable[tuple[list[int], int]], small_bytes: int, room: int) -> list[list[Run]]:
    """
    Given each group's positions, and the bytes of one of its tensors: the runs of positions that move as one stack.

    A stack is small tensors that are laid out alike, with a leading dimension added. A round's stacks exist at the same
    time, and fit in `room` together. A tensor that is alone in its run takes no room.
    """
    rounds: list[list[Run]] = [[]]
    left = room
    for group, (positions, each) in enumerate(groups):
        if len(positions) == 1 or not 0 < each <= min(small_bytes, room // 2):
            rounds[0] += [(group, [position]) for position in positions]
            continue
        start = 0
        while start < len(positions):
            if left < 2 * each:
                rounds.append([])
                left = room
            run = positions[start : start + left // each]
            rounds[-1].append((group, run))
            start, left = start + len(run), left - len(run) * each
    return rounds


def only_stacks(runs: Sequence[Run]) -> bool:
    """Whether a round of `in_rounds` is sure to be small."""
    return all(len(positions) > 1 for _, positions in runs)


def rounds_for(groups: Iterable[tuple[list[int], int]], processes: int) -> list[list[Run]]:
    # No stack exceeds a bucket, so none of its boxes is ever cut.
    room = min(_ROUND_BYTES * processes, BUCKET_BYTES)
    return in_rounds(groups, room // _TENSORS_IN_A_ROUND, room)


class Schedule(NamedTuple):
    """
    The order of a transfer's buckets: round robin over the peers, so that any process can tell when its own are due.
    The main process's broadcasts and local copies count as peer 0, and go on alone once the others are done.
    """

    # The most buckets of any stream or of any process's copies, and the most of any peer but 0.
    buckets: int
    peer_buckets: int
    last_peer: int

    def position(self, bucket: int, peer: int) -> int:
        return bucket + min(bucket, self.peer_buckets) * self.last_peer + peer

    @property
    def length(self) -> int:
        return self.position(self.buckets, 0)


def cut(parts: Iterable[tuple[Any, Boxes, torch.dtype]], bucket_bytes: int, alone_bytes: int) -> Iterator[Message]:
    """
    Pack `parts` into messages of at most `bucket_bytes`. A box of `alone_bytes` or more shares none with others.

    Sender and receiver each cut their own list, and get the same messages. One dtype a message keeps every box aligned.
    """
    filling: dict[torch.dtype, list[Any]] = {}
    # Only one side may list a part that has no boxes, so it must have no say in the order of the messages.
    for owner, boxes, dtype in (part for part in parts if part[1]):
        message = filling.get(dtype)
        if message is None:
            message = filling[dtype] = [0, [], bucket_bytes // dtype.itemsize, alone_bytes / dtype.itemsize]
        _, _, most, alone = message
        for box in boxes:
            count = math.prod(box[1])
            if count >= alone:
                for piece in split(box, most):
                    yield dtype, math.prod(piece[1]), [(owner, piece)]
            elif count:
                if message[0] + count > most:
                    yield dtype, message[0], message[1]
                    message[:2] = 0, []
                message[0] += count
                message[1].append((owner, box))
    for dtype, (count, contents, _, _) in filling.items():
        if count:
            yield dtype, count, contents


def batched(messages: Iterable[Message], room: int) -> Iterator[list[Message]]:
    """Runs of `messages` that have one dtype and together fit in `room` bytes, or else are alone."""
    batch: list[Message] = []
    used = 0
    for message in messages:
        size = message[1] * message[0].itemsize
        if batch and (used + size > room or message[0] != batch[0][0]):
            yield batch
            batch, used = [], 0
        batch.append(message)
        used += size
    if batch:
        yield batch
