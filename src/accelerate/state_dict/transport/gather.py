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
Turns what each process described into the full form: whole tensors on the main process, or on all.

`plan_transfers` settles who sends which box, and a `Transfer` then moves the boxes. A get has one transfer. A stream plans
one for each batch of tensors at the start, and runs each when the user comes to it.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..format.layout import Path, at
from ..format.tree import join
from ..geometry.boxes import Boxes, Shape, alike
from ..geometry.shard import CPU, Shard, whole_shard
from . import stacks
from .call import Call
from .comm import BUCKET_BYTES
from .mover import Copy, Mover, Part, run_rounds
from .plan import Run, nbytes, only_stacks
from .result import Result, shards_of
from .senders import Uncovered, orders_for, plan_gather


# For tensors that are alike: the boxes that each process sends. A process that receives nothing knows only its own.
Choice = Sequence[Boxes] | Mapping[int, Boxes]


class _Request(NamedTuple):
    """What the main process asks of the others for one transfer."""

    # If all processes get the result: the described state, which a pickle carries without the tensors' data.
    outline: Any
    # For each tensor that has to move. They are columns, which pickle faster than a record for each tensor.
    paths: list[Path]
    shapes: list[Shape]
    dtypes: list[torch.dtype]


def gather(described: Any, call: Call, all_processes: bool, out: Any) -> tuple[Any, Result]:
    """
    `described` with a whole tensor on the host for each shard, and the `Result` that holds those tensors. A process that
    does not get the result has `{}`.
    """
    (transfer,) = plan_transfers(described, [described], call, all_processes, out, CPU)
    with call.step():
        transfer.allocate()
    with call.step():
        return transfer.run(), transfer.result


def merge_keys(call: Call, dicts: Sequence[Any], to_all: bool) -> None:
    """
    Add to each of `dicts` the entries that only other processes have in theirs, on the main process or on all.

    Every process passes equally many, with `None` for one that it lacks. A list counts as a dict with only keys. A shard
    among the entries arrives as a description, without its data. This takes one all-reduce if the keys are the same
    everywhere, and otherwise a gather, and with `to_all` a broadcast.
    """
    dicts = [{} if entries is None else entries for entries in dicts]
    differ = call.which_differ([repr(list(entries)) for entries in dicts]) if dicts else ()
    uneven = list(itertools.compress(dicts, differ))
    if not uneven:
        return

    def add(blob: bytes) -> None:
        for ours, theirs in zip(uneven, pickle.loads(blob)):
            join(ours, theirs)

    with call.step():
        blob = pickle.dumps(uneven if call.comm.rank else [])
    blobs = call.comm.gather(blob)
    with call.step():
        for blob in blobs:
            add(blob)
        blob = pickle.dumps(uneven if to_all and not call.comm.rank else [])
    if to_all:
        blob = call.comm.broadcast(blob)
        with call.step():
            add(blob)


def plan_transfers(
    described: Any, batches: Sequence[Any], call: Call, all_processes: bool, out: Any, device: torch.device
) -> list[Transfer]:
    """A transfer for each of the main process's `batches`, which are its `described` or dicts of some of its items."""
    comm = call.comm
    to_all = all_processes and comm.size > 1

    # 1. The main process asks for the tensors that have to move.
    with call.step():
        mover, request = call.runtime.mover(), b""
        if comm.rank == 0:
            transfers = [Transfer(Result(batch, out, device), mover, to_all) for batch in batches]
            request = pickle.dumps([transfer.ask() for transfer in transfers])
        else:
            held, transfers = {path: shard for shard, path in shards_of(described)}, []
    request = comm.broadcast(request)

    # 2. Each process offers the boxes that it holds of those.
    with call.step():
        if comm.rank:
            for asked in pickle.loads(request):
                transfers.append(Transfer(Result(asked.outline, out, device), mover, to_all))
                transfers[-1].look_up(held, asked)
        offer = pickle.dumps([shard.boxes for transfer in transfers for shard in transfer.asked])
    offers = comm.gather(offer)

    # 3. The main process chooses a sender for each box, and tells those who need to know.
    choices: Sequence[Choice]
    with call.step():
        orders = [b""]
        if comm.rank == 0:
            groups, choices = _choose(transfers, offers)
            orders = [pickle.dumps((groups, choices))] if to_all else orders_for(groups, choices, comm.size)
    order = comm.broadcast(orders[0]) if to_all else comm.scatter(orders)
    if comm.rank:
        groups, choices = pickle.loads(order)
        if not to_all:
            groups, choices = pickle.loads(groups), [{comm.rank: boxes} for boxes in choices]

    # 4. The groups span all the transfers, so give each transfer its share of them.
    group_of = {position: group for group, positions in enumerate(groups) for position in positions}
    in_order = map(group_of.__getitem__, itertools.count())
    for transfer in transfers:
        own = alike(itertools.islice(in_order, len(transfer.asked)))
        transfer.groups, transfer.choices = list(own.values()), [choices[group] for group in own]
    return transfers


def _choose(transfers: Sequence[Transfer], offers: Sequence[bytes]) -> tuple[list[list[int]], list[list[Boxes]]]:
    """`plan_gather`, with an error that names the tensor."""
    asked = [shard for transfer in transfers for shard in transfer.asked]
    try:
        return plan_gather([shard.shape for shard in asked], [shard.dtype for shard in asked], offers)
    except Uncovered as error:
        paths = [transfer.result.paths[shard] for transfer in transfers for shard in transfer.asked]
        raise RuntimeError(
            at(
                paths[error.position],
                "the processes' parts of this tensor do not add up to the whole. Each process must pass the same "
                "object, sharded over the same processes.",
            )
        ) from None


class Transfer:
    """One process's side of the movement of some tensors. Where it receives nothing, its `result` is empty."""

    def __init__(self, result: Result, mover: Mover, to_all: bool) -> None:
        self.result, self.mover, self.to_all = result, mover, to_all
        self.rank = mover.comm.rank
        # The tensors of the result that arrive, and those that the main process only has to copy.
        self.arriving: list[Shard] = []
        self.copied: list[Shard] = []
        for shard in result.paths:
            (self.arriving if to_all or not shard.is_whole else self.copied).append(shard)
        # What this process holds of each tensor that moves, and the dtype that it travels as.
        self.asked, self.dtypes = self.arriving, [shard.dtype for shard in self.arriving]
        # The positions in `asked` of tensors that are alike, and who sends what of them.
        self.groups: list[list[int]] = []
        self.choices: list[Choice] = []

    def ask(self) -> _Request:
        """Runs on the main process."""
        paths, shapes = [self.result.paths[shard] for shard in self.asked], [shard.shape for shard in self.asked]
        return _Request(self.result.described if self.to_all else {}, paths, shapes, self.dtypes)

    def look_up(self, held: Mapping[Path, Shard], request: _Request) -> None:
        """Runs on the other processes. A process that has no tensor of that shape at a path offers no boxes of it."""
        self.dtypes = request.dtypes
        self.asked = [
            shard if (shard := held.get(path)) and shard.shape == shape else Shard(shape, dtype)
            for path, shape, dtype in zip(request.paths, request.shapes, request.dtypes)
        ]

    def allocate(self) -> None:
        """Comes in a step before `run`, so that a lack of memory is known before any data moves."""
        sizes = [nbytes(self.asked[group[0]].shape, self.dtypes[group[0]]) for group in self.groups]
        self.rounds = self.mover.rounds(zip(self.groups, sizes))
        # Whether all of it is about one bucket for each process. See `brief` in `Mover.run`.
        self.is_small = sum(len(group) * size for group, size in zip(self.groups, sizes)) <= 2 * BUCKET_BYTES
        self.places = [self.result.tensor(shard) for shard in self.copied]
        # Tensors that arrive in a stack get their memory when it is cut up, which is several times as fast.
        for _, run in itertools.chain(*self.rounds):
            if len(run) == 1 and self.arriving:
                self.result.tensor(self.arriving[run[0]])

    def run(self) -> Any:
        """Move the data, and return this process's result."""
        run_rounds(self.rounds, self._move)
        self.mover.fill(self.places, [shard.views[0] for shard in self.copied])
        return self.result.state()

    def _move(self, runs: Sequence[Run]) -> None:
        """One round. For each run, `sources` has this process's part, and `wholes` the room for all of it."""
        mover, result, rank = self.mover, self.result, self.rank
        sources = [stacks.source([self.asked[i] for i in run]) for _, run in runs]
        members = [[self.arriving[i] for i in run] for _, run in runs if self.arriving]
        wholes = [stacks.room_for(m, result.device) if m[1:] else whole_shard(result.tensor(m[0])) for m in members]

        def parts(sender: int) -> Iterator[Part]:
            for shard, (group, run) in zip(sources if sender == rank else wholes, runs):
                yield shard, stacks.stacked(self.choices[group][sender], len(run)), self.dtypes[run[0]]

        copies: Iterator[Copy] = (
            ((whole, own), boxes, dtype) for whole, (own, boxes, dtype) in zip(wholes, parts(rank))
        )
        if self.to_all:
            streams = [mover.broadcast(parts(sender), sender) for sender in range(mover.comm.size)]
        elif rank:
            streams = [mover.send(parts(rank), 0)]
        else:
            streams = [mover.receive(parts(sender), sender) for sender in range(1, mover.comm.size)]
        mover.run(streams, copies, brief=self.is_small or only_stacks(runs))
        for whole, shards in zip(wholes, members):
            if len(shards) > 1:
                result.take(shards, whole.views[0])
