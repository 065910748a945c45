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
Chooses which process sends which box of a tensor in a gather. These are pure functions, which the main process runs.

Several processes may hold the same box, as the replicas of HSDP do, and it should travel only once. A box that no process
holds is an error, and must never be left as uninitialized memory in the result.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence

import torch

from ..geometry.boxes import Box, Boxes, Shape, alike, covers, unique_parts, whole


class Uncovered(Exception):
    """The processes' boxes of the tensor at `position` leave a gap."""

    def __init__(self, position: int) -> None:
        self.position = position


def choose_senders(shape: Shape, held: Sequence[Boxes]) -> list[Boxes] | None:
    """
    Given what each process has of a tensor: what each is to contribute so that every element arrives once, or `None` if
    the boxes leave a gap. Of several replicas the first is taken, so the main process's own if it has one.
    """
    if held[0] == whole(shape):
        return [held[0], *[()] * (len(held) - 1)]
    # The first rank that has each box.
    taken: dict[Box, int] = {}
    choice = [tuple(box for box in boxes if taken.setdefault(box, rank) == rank) for rank, boxes in enumerate(held)]
    if covers(tuple(taken), whole(shape)[0]):
        return choice
    # Replicas may be cut at different places, as when two pipeline stages each partition their copy of a tied weight.
    parts = dict(zip(taken, unique_parts(tuple(taken))))
    choice = [tuple(part for box in boxes for part in parts[box]) for boxes in choice]
    return choice if covers(sum(choice, ()), whole(shape)[0]) else None


def plan_gather(
    shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], offers: Sequence[bytes]
) -> tuple[list[list[int]], list[list[Boxes]]]:
    """Given each process's pickled boxes: the groups of tensors that are alike, and who contributes what to each."""
    groups = alike(zip(shapes, dtypes, *map(pickle.loads, offers)))
    choices = []
    for (shape, _, *held), positions in groups.items():
        choice = choose_senders(shape, held)
        if choice is None:
            raise Uncovered(positions[0])
        choices.append(choice)
    return list(groups.values()), choices


def orders_for(groups: list[list[int]], choices: Sequence[Sequence[Boxes]], size: int) -> list[bytes]:
    """What each process is told: the groups, and its own boxes of each."""
    # The groups are the same for all, so they are pickled once.
    listed = pickle.dumps(groups)
    return [pickle.dumps((listed, [choice[rank] for choice in choices])) for rank in range(size)]
