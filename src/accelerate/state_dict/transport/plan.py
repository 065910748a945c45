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
What goes in which message, and when. These are pure functions, with no tensors and no communication.

Both ends of a transfer run them on the same boxes, and so arrive at the same messages without exchanging a word. From the
largest unit to the smallest:

    round     the tensors of one `Mover.run`. The stacks of a round are in memory at the same time.
    run       tensors that are alike and move as one stack, or a single tensor
    batch     the messages that share one staging buffer, which holds a bucket
    message   boxes of one dtype, end to end
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..geometry.boxes import Box, Boxes, Shape, split, volume
from .comm import BUCKET_BYTES


# The number of a group of tensors that are alike, and the positions of some of them.
Run = tuple[int, list[int]]

# On a device, processes that have no more than this for each other send it in a collective. See `Mover.run`.
FEW_BYTES = 64 << 10
# The size of a round of stacks, for each process. Small rounds reuse memory that is still in the CPU's cache.
_ROUND_BYTES = 1 << 20
# A tensor is small if this many fit in a round. With fewer, the round's messages and copies cost more than they save.
_TENSORS_IN_A_ROUND = 64


class Message(NamedTuple):
    dtype: torch.dtype
    numel: int
    # The boxes in order, each after its owner: the shard that it is a box of, or for a local copy a pair of shards.
    contents: list[tuple[Any, Box]]

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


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
    """`in_rounds`, with the sizes for a job of this many `processes`."""
    # No stack exceeds a bucket, so none of its boxes is ever cut.
    room = min(_ROUND_BYTES * processes, BUCKET_BYTES)
    return in_rounds(groups, room // _TENSORS_IN_A_ROUND, room)


class Schedule(NamedTuple):
    """
    The order of a transfer's buckets: round robin over the peers, so that any process can tell when its own are due.
    The main process's broadcasts and local copies count as peer 0, and go on alone once the others are done.
    """

    # The most buckets that any stream has, or any process's local copies.
    buckets: int
    # The most buckets of any peer but 0, and the highest peer that has any.
    peer_buckets: int
    last_peer: int

    def position(self, bucket: int, peer: int) -> int:
        """When it is the turn of bucket number `bucket` of `peer`."""
        return bucket + min(bucket, self.peer_buckets) * self.last_peer + peer

    @property
    def length(self) -> int:
        return self.position(self.buckets, 0)


def cut(parts: Iterable[tuple[object, Boxes, torch.dtype]], bucket_bytes: int, alone_bytes: int) -> Iterator[Message]:
    """
    Pack `parts` into messages of at most `bucket_bytes`. A box of `alone_bytes` or more shares none with others.

    Sender and receiver each cut their own list, and get the same messages. One dtype a message keeps every box aligned.
    """
    # The message that is being filled for each dtype, and its number of elements so far.
    filling: dict[torch.dtype, list[tuple[object, Box]]] = defaultdict(list)
    numels: dict[torch.dtype, int] = defaultdict(int)
    for owner, boxes, dtype in parts:
        for box in boxes:
            numel = math.prod(box[1])
            if numel * dtype.itemsize >= alone_bytes:
                for piece in split(box, bucket_bytes // dtype.itemsize):
                    yield Message(dtype, volume(piece), [(owner, piece)])
            elif numel:
                if (numels[dtype] + numel) * dtype.itemsize > bucket_bytes:
                    yield Message(dtype, numels.pop(dtype), filling.pop(dtype))
                numels[dtype] += numel
                filling[dtype].append((owner, box))
    for dtype, contents in filling.items():
        yield Message(dtype, numels[dtype], contents)


def batched(messages: Iterable[Message], room: int) -> Iterator[list[Message]]:
    """Batches of consecutive `messages` that have one dtype and together fit in `room` bytes, or else are alone."""
    batch: list[Message] = []
    used = 0
    for message in messages:
        if batch and (used + message.nbytes > room or message.dtype != batch[0].dtype):
            yield batch
            batch, used = [], 0
        batch.append(message)
        used += message.nbytes
    if batch:
        yield batch
