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
"""Brings saved tensors to the shards that want them, from this process's own state or from the main process's."""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from typing import NamedTuple

import torch

from ..format.layout import Path
from ..geometry.boxes import Boxes, covers
from ..geometry.shard import SavedTensor, Shard
from ..objects.context import ReadItem
from ..objects.report import wrong_slice
from ..transport import stacks
from ..transport.call import Call
from ..transport.mover import Copy, Mover, Part, Postponed
from ..transport.plan import Run, alike, nbytes


def check_own_pieces(reads: Sequence[ReadItem], path: Path) -> None:
    """A process that reads for itself may have been given only pieces."""
    for saved, shard in reads:
        if not (saved.is_whole or saved.boxes == shard.boxes or all(covers(saved.boxes, box) for box in shard.boxes)):
            raise wrong_slice(saved, path)


class _Request(NamedTuple):
    """What a process asks the main process for, in columns, which stay small when the main process holds everyone's."""

    boxes: list[Boxes]
    indexes: array[int]
    dtypes: list[torch.dtype]


class _Plan(NamedTuple):
    """For the positions at which every process asks for the same saved tensor."""

    rounds: list[list[Run]]
    # For each group: whether all want the same of it, as under DDP, so that it leaves the main process once.
    to_all: list[bool]

    def others(self, total: int) -> list[int]:
        """The remaining positions. FSDP1's processes, for one, each step other parameters."""
        planned = (i for runs in self.rounds for _, run in runs for i in run)
        return sorted(set(range(total)).difference(planned))


def plan_deliveries(
    reads: Sequence[Sequence[ReadItem]], tensors: Sequence[SavedTensor], from_main: bool, call: Call, mover: Mover
) -> list[Callable[[], None]]:
    """For each target's `reads`, the function that fills them. `tensors` are those of this process's state."""
    comm = call.comm
    if not from_main:
        return [partial(mover.run, copies=_copies(wanted)) for wanted in reads]
    asked = comm.gather(pickle.dumps([_request(wanted) for wanted in reads]))
    with call.step():
        requests = list(zip(*map(pickle.loads, asked)))
        blob = pickle.dumps([_plan(*each, mover) for each in zip(reads, requests)])
    plans = pickle.loads(comm.broadcast(blob))
    if comm.rank:
        return [partial(_receive, plan, wanted, mover) for plan, wanted in zip(plans, reads)]
    return [partial(_send, *each, tensors, mover) for each in zip(plans, reads, requests)]


def _copies(reads: Iterable[ReadItem]) -> Iterator[Copy]:
    return (((shard, saved), shard.boxes, shard.dtype) for saved, shard in reads)


def _request(reads: Sequence[ReadItem]) -> _Request:
    indexes = array("q", [saved.index for saved, _ in reads])
    return _Request([shard.boxes for _, shard in reads], indexes, [shard.dtype for _, shard in reads])


def _plan(reads: Sequence[ReadItem], requests: Sequence[_Request], mover: Mover) -> _Plan:
    boxes, indexes, dtypes = zip(*requests)
    held, saved_dtypes = [saved.boxes for saved, _ in reads], [saved.dtype for saved, _ in reads]
    shared = [asked.count(asked[0]) == len(asked) for asked in zip(*indexes)]
    layouts = zip(held, saved_dtypes, *boxes, *dtypes)
    groups = alike(compress(layouts, shared), compress(count(), shared)).values()
    firsts = [group[0] for group in groups]
    sizes = [max(nbytes(reads[i][0].shape, column[i]) for column in (saved_dtypes, *dtypes)) for i in firsts]
    to_all = [len({(request.boxes[i], request.dtypes[i]) for request in requests}) == 1 for i in firsts]
    return _Plan(mover.rounds(zip(groups, sizes)), to_all)


def _send(
    plan: _Plan, reads: Sequence[ReadItem], requests: Sequence[_Request], tensors: Sequence[SavedTensor], mover: Mover
) -> None:
    peers = range(1, len(requests))

    def parts(runs: Sequence[Run], sources: Sequence[Shard], rank: int, to_all: bool) -> Iterator[Part]:
        boxes, _, dtypes = requests[rank]
        for source, (group, run) in zip(sources, runs):
            if plan.to_all[group] == to_all:
                yield source, stacks.stacked(boxes[run[0]], len(run)), dtypes[run[0]]

    def other_parts(rank: int) -> Iterator[Part]:
        boxes, indexes, dtypes = requests[rank]
        for i in plan.others(len(boxes)):
            yield tensors[indexes[i]], boxes[i], dtypes[i]

    errors = Postponed()
    for runs in plan.rounds:
        with errors:
            sources = [stacks.source([reads[i][0] for i in run]) for _, run in runs]
            sends = [mover.send(parts(runs, sources, rank, False), rank) for rank in peers]
            copies = (
                ((own, source), own.boxes, own.dtype) for own, source in zip(_destinations(runs, reads), sources)
            )
            mover.run([mover.broadcast(parts(runs, sources, 0, True)), *sends], copies)
    with errors:
        others = (reads[i] for i in plan.others(len(reads)))
        mover.run([mover.send(other_parts(rank), rank) for rank in peers], _copies(others))
    errors.raise_first()


def _receive(plan: _Plan, reads: Sequence[ReadItem], mover: Mover) -> None:
    errors = Postponed()
    for runs in plan.rounds:
        with errors:
            parts: dict[bool, list[Part]] = {True: [], False: []}
            for own, (group, _) in zip(_destinations(runs, reads), runs):
                parts[plan.to_all[group]].append((own, own.boxes, own.dtype))
            mover.run([mover.broadcast(parts[True]), mover.receive(parts[False], 0)])
    with errors:
        others = (reads[i][1] for i in plan.others(len(reads)))
        mover.run([mover.receive(((own, own.boxes, own.dtype) for own in others), 0)])
    errors.raise_first()


def _destinations(runs: Sequence[Run], reads: Sequence[ReadItem]) -> Iterator[Shard]:
    return (stacks.destination([reads[i][1] for i in run]) for _, run in runs)
