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
"""Who sends what, and in which message. No tensors and no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .boxes import Box, Boxes, Shape, covers, split, whole


# A dtype, a number of elements, and the boxes in order, each with what it is a box of.
Message = tuple[torch.dtype, int, list[tuple[Any, Box]]]


class Uncovered(Exception):
    """The processes' boxes of the tensor at `position` leave a gap or overlap."""

    def __init__(self, position: int) -> None:
        self.position = position


def choose_senders(shapes: Sequence[Shape], held: Sequence[Sequence[Boxes]]) -> list[Sequence[Boxes]]:
    """
    `held[rank][i]` is what that process has of tensor `i`. Returns, in the same arrangement, what each is to contribute
    so that every element arrives once. Of several replicas the first is taken, so the hub's own if it has one.
    """
    choices: dict[Any, tuple[Boxes, ...]] = {}
    columns = []
    for position, layout in enumerate(zip(shapes, *held)):
        choice = choices.get(layout)
        if choice is None:
            taken: dict[Box, int] = {}
            choice = tuple(
                tuple(box for box in boxes if taken.setdefault(box, rank) == rank)
                for rank, boxes in enumerate(layout[1:])
            )
            if not covers(tuple(taken), whole(layout[0])[0]):
                raise Uncovered(position)
            choices[layout] = choice
        columns.append(choice)
    return list(zip(*columns)) if columns else [() for _ in held]


def wanted_by_all(requests: Sequence[Sequence[Sequence[Any]]]) -> list[int]:
    """The positions at which every process's request is the same. A request is given as its parallel columns."""
    first, *others = requests
    positions: Sequence[int] = range(min(len(request[0]) for request in requests))
    for request in others:
        for ours, theirs in zip(first, request):
            positions = [i for i in positions if ours[i] == theirs[i]]
    return list(positions)


def cut(parts: Iterable[tuple[Any, Boxes, torch.dtype]], bucket_bytes: int, alone_bytes: int) -> Iterator[Message]:
    """
    Pack `parts` into messages of at most `bucket_bytes`. A box of `alone_bytes` or more shares none with others.

    Sender and receiver each cut their own list, and get the same messages. One dtype a message keeps every box aligned.
    """
    filling: dict[torch.dtype, list[Any]] = {}
    for owner, boxes, dtype in parts:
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
        nbytes = message[1] * message[0].itemsize
        if batch and (used + nbytes > room or message[0] != batch[0][0]):
            yield batch
            batch, used = [], 0
        batch.append(message)
        used += nbytes
    if batch:
        yield batch
