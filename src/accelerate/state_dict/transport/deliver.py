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
Brings saved tensors to the live shards that are to get them.

If each process was given the state, that is a local copy. If only the main process was, it sends each process the boxes
that the process needs, and no others. `plan_deliveries` settles all of that first, so that the transfers themselves, which
overwrite live tensors, need no further decisions.
"""

from __future__ import annotations

import pickle
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..geometry.boxes import Boxes, alike, whole
from ..geometry.shard import SavedTensor, Shard, prepare_reads
from . import stacks
from .call import Call
from .mover import Mover, Part, into_destinations, run_rounds
from .plan import Run, nbytes, only_stacks


# A saved tensor, and the live shard that is to get its part of it.
ReadItem = tuple[Any, Shard]
# What one process needs of a saved tensor: some boxes, in the dtype that they travel as.
_Need = tuple[Boxes, torch.dtype]
_NOTHING: _Need = ((), torch.uint8)
# A key names a read on every process. It is the index of the saved tensor, plus this for each earlier read of that same
# tensor, as when weights that were tied load into weights that are not.
_REREAD = 1 << 32
_ROUND_SECONDS = 1


class _Schedule(NamedTuple):
    """How one target's tensors leave the main process. Its runs list the keys of reads."""

    rounds: list[list[Run]]
    # For each group: whether all processes need the same of it, as under DDP, so that one broadcast serves them.
    to_all: list[bool]


def plan_deliveries(
    reads: Sequence[Sequence[ReadItem]], tensors: Sequence[SavedTensor], from_main: bool, call: Call, mover: Mover
) -> list[Callable[[], None]]:
    """For each target's `reads`, the function that carries them out. `tensors` are those of this process's state."""
    if not from_main:
        with call.step():
            reads = [_in_saved_stacks(items, mover) for items in reads]
        _prepare(((saved, shard.boxes) for items in reads for saved, shard in items), call)
        return [partial(_copy, items, mover) for items in reads]
    comm = call.comm

    # 1. Each process asks for the boxes that it needs.
    with call.step():
        destinations = list(map(_by_key, reads))
        request = pickle.dumps(list(map(_request, destinations)))
    requests = comm.gather(request)

    # 2. The main process puts the reads in order, and tells the others.
    with call.step():
        planned = [_schedule(each, tensors, mover) for each in zip(*map(pickle.loads, requests))]
        blob = pickle.dumps([schedule for schedule, _ in planned])
    schedules = pickle.loads(comm.broadcast(blob))
    _prepare((read for schedule, _ in planned for read in _reads_on_main(schedule, tensors)), call)
    if comm.rank:
        return [partial(_receive, schedule, own, mover) for schedule, own in zip(schedules, destinations)]
    return [partial(_send, *each, own, tensors, mover) for each, own in zip(planned, destinations)]


def _prepare(reads: Iterable[tuple[Shard, Boxes]], call: Call) -> None:
    """
    Let the files that a state lies in check what this process will read, before any target is written. That reads the
    data from the disk, so it is done in rounds: a process with nothing to check must not wait long in one collective.
    """
    work = prepare_reads(reads)
    while True:
        with call.step() as step:
            deadline = time.monotonic() + _ROUND_SECONDS
            step.flag = any(time.monotonic() > deadline for _ in work)
        if not step.any_flag:
            return


def _reads_on_main(schedule: _Schedule, tensors: Sequence[SavedTensor]) -> Iterator[tuple[Shard, Boxes]]:
    """What the main process reads for all processes, in the order in which it sends it."""
    for runs in schedule.rounds:
        for saved in (tensors[key % _REREAD] for _, run in runs for key in run):
            yield saved, whole(saved.shape)


def _in_saved_stacks(reads: Sequence[ReadItem], mover: Mover) -> list[ReadItem]:
    """`reads`, with one in place of each run of small tensors that are neighbours in the stacks of a sharded save."""
    reads = [(saved, shard) for saved, shard in reads if shard.boxes]
    places = {i: rows for i, (saved, _) in enumerate(reads) if (rows := stacks.rows_of(saved))}
    if not places:
        return reads
    groups = [[i] for i in range(len(reads)) if i not in places]
    # Each group of neighbours, under what a read must have to come next in it: the same stacks and need, and the next rows.
    growing: dict[object, list[int]] = {}
    for i in sorted(places, key=lambda i: places[i].rows):
        place, (_, shard) = places[i], reads[i]
        kind = id(place.stacks), shard.boxes, shard.dtype
        if (group := growing.pop((kind, place.rows), None)) is None:
            groups.append(group := [])
        group.append(i)
        growing[kind, tuple([row + 1 for row in place.rows])] = group

    def size(saved: Shard, shard: Shard) -> int:
        return max(nbytes(saved.shape, saved.dtype), nbytes(saved.shape, shard.dtype))

    def joined(run: list[int]) -> ReadItem:
        source = stacks.saved_source(reads[run[0]][0], places[run[0]], len(run))
        return source, stacks.destination([reads[i][1] for i in run])

    runs = [run for each in mover.rounds((group, size(*reads[group[0]])) for group in groups) for _, run in each]
    # Live tensors may overlap, and then the later entry has to win, as it does in torch.
    return [joined(run) if len(run) > 1 else reads[run[0]] for run in sorted(runs, key=min)]


def _copy(reads: Sequence[ReadItem], mover: Mover) -> None:
    mover.run(copies=(((shard, saved), shard.boxes, shard.dtype) for saved, shard in reads))


def _by_key(reads: Sequence[ReadItem]) -> dict[int, Shard]:
    """The live shard of each read of which this process needs anything, by the read's key."""
    earlier: Counter[int] = Counter()
    destinations = {}
    for saved, shard in reads:
        if not shard.boxes:
            continue
        key = saved.index
        if key in destinations:
            earlier[key] += 1
            key += earlier[key] * _REREAD
        destinations[key] = shard
    return destinations


def _request(destinations: dict[int, Shard]) -> dict[_Need, array[int]]:
    """The keys of the reads, grouped by need. They are packed, since the main process holds all requests at once."""
    groups = alike([(shard.boxes, shard.dtype) for shard in destinations.values()], destinations)
    return {need: array("q", keys) for need, keys in groups.items()}


def _schedule(
    requests: Sequence[dict[_Need, array[int]]], tensors: Sequence[SavedTensor], mover: Mover
) -> tuple[_Schedule, Sequence[Sequence[_Need]]]:
    """Groups the reads that are alike on every process. Also returns what each process needs of each group."""
    keys = sorted(set().union(*(keys for request in requests for keys in request.values())))
    saved = [tensors[key % _REREAD] for key in keys]
    # For each process, what it needs of each of `keys`.
    columns = []
    for request in requests:
        by_key = {key: need for need, listed in request.items() for key in listed}
        columns.append([by_key.get(key, _NOTHING) for key in keys])
    groups = alike(zip([(tensor.shape, tensor.boxes, tensor.dtype) for tensor in saved], *columns), keys)
    needs, sizes = [], []
    for (shape, _, saved_dtype), *by_rank in groups:
        needs.append(by_rank)
        # A stack is built in the saved dtype, and travels in the dtypes that the processes ask for.
        sizes.append(max(nbytes(shape, dtype) for dtype in (saved_dtype, *(dtype for _, dtype in by_rank))))
    return _Schedule(mover.rounds(zip(groups.values(), sizes)), [len(set(each)) == 1 for each in needs]), needs


def _send(
    schedule: _Schedule,
    needs: Sequence[Sequence[_Need]],
    own: dict[int, Shard],
    tensors: Sequence[SavedTensor],
    mover: Mover,
) -> None:
    """The main process's side of a delivery. `own` has the shards that it fills for itself meanwhile."""

    def send_round(runs: Sequence[Run]) -> None:
        sources = [stacks.source([tensors[key % _REREAD] for key in run]) for _, run in runs]

        def parts(rank: int, to_all: bool) -> Iterator[Part]:
            for source, (group, run) in zip(sources, runs):
                if schedule.to_all[group] == to_all:
                    boxes, dtype = needs[group][rank]
                    yield source, stacks.stacked(boxes, len(run)), dtype

        sends = [mover.send(parts(rank, False), rank) for rank in range(1, mover.comm.size)]
        pairs = ((_destination(run, own), source) for source, (_, run) in zip(sources, runs) if run[0] in own)
        mover.run([mover.broadcast(parts(0, True)), *sends], into_destinations(pairs), only_stacks(runs))

    run_rounds(schedule.rounds, send_round)


def _receive(schedule: _Schedule, own: dict[int, Shard], mover: Mover) -> None:
    """Any other process's side of a delivery."""

    def parts(runs: Sequence[Run], to_all: bool) -> Iterator[Part]:
        for group, run in runs:
            if schedule.to_all[group] == to_all and run[0] in own:
                destination = _destination(run, own)
                yield destination, destination.boxes, destination.dtype

    def receive_round(runs: Sequence[Run]) -> None:
        mover.run([mover.broadcast(parts(runs, True)), mover.receive(parts(runs, False), 0)], brief=only_stacks(runs))

    run_rounds(schedule.rounds, receive_round)


def _destination(keys: Sequence[int], own: dict[int, Shard]) -> Shard:
    return stacks.destination([own[key] for key in keys])
