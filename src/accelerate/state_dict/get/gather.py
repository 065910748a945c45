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

`gather` is the protocol. `_Receiver` is the main process's side of each step, and `_Sender` that of every other.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..format.layout import at
from ..geometry.shard import CPU, Shard, whole_shard
from ..transport import stacks
from ..transport.call import Call
from ..transport.mover import Copy, Mover, Part, run_rounds
from ..transport.plan import Run, Uncovered, nbytes, only_stacks, orders_for, plan_gather
from .result import Result, shards_of


def gather(described: Any, call: Call, all_processes: bool, out: Any, device: torch.device = CPU) -> Any:
    comm = call.comm
    to_all = all_processes and comm.size > 1

    # 1. The main process asks for the tensors that it does not hold whole.
    with call.step():
        mover = call.runtime.mover()
        side = (_Sender if comm.rank else _Receiver)(described, out, device, mover)
        request = side.ask(to_all)
    request = comm.broadcast(request)

    # 2. Each process offers the boxes that it holds of those.
    with call.step():
        offer = side.offer(request)
    offers = comm.gather(offer)

    # 3. The main process chooses a sender for each box. Memory for the result is allocated before any data moves.
    with call.step():
        orders = side.prepare(offers)
    order = comm.scatter(orders)

    # 4. The chosen boxes go to the main process.
    with call.step():
        side.transfer(order)
        state = side.result.state()

    # 5. From there the whole tensors go to everyone, if that was asked for.
    if to_all:
        with call.step():
            wholes = (whole_shard(side.result.tensor(shard)) for shard in side.result.paths)
            mover.run([mover.broadcast((whole, whole.boxes, whole.dtype) for whole in wholes)])
    return state


class _Receiver:
    def __init__(self, described: Any, out: Any, device: torch.device, mover: Mover) -> None:
        self.result, self.mover = Result(described, out, device), mover
        self.own = [shard for shard in self.result.paths if shard.is_whole]
        self.asked = [shard for shard in self.result.paths if not shard.is_whole]
        self.shapes, self.dtypes = [shard.shape for shard in self.asked], [shard.dtype for shard in self.asked]

    def ask(self, to_all: bool) -> bytes:
        # Processes that are to get the result need all of it but the tensors' data, which a pickle leaves out.
        outline = self.result.described if to_all else {}
        return pickle.dumps(([self.result.paths[shard] for shard in self.asked], self.shapes, self.dtypes, outline))

    def offer(self, request: bytes) -> bytes:
        self.places = [self.result.tensor(shard) for shard in self.own]
        return pickle.dumps([shard.boxes for shard in self.asked])

    def prepare(self, offers: Sequence[bytes]) -> list[bytes]:
        try:
            groups, self.choices = plan_gather(self.shapes, self.dtypes, offers)
        except Uncovered as error:
            raise RuntimeError(
                at(
                    self.result.paths[self.asked[error.position]],
                    "the processes' parts of this tensor do not add up to the whole. Each process must pass the same "
                    "object, sharded over the same processes.",
                )
            ) from None
        self.rounds = _rounds(groups, self.asked, self.dtypes, self.mover)
        # Tensors that arrive in a stack get their memory when it is cut up, which is several times as fast.
        for alone in (run[0] for runs in self.rounds for _, run in runs if len(run) == 1):
            self.result.tensor(self.asked[alone])
        return orders_for(groups, self.choices, len(offers))

    def transfer(self, order: bytes) -> None:
        run_rounds(self.rounds, self._receive)
        self.mover.fill(self.places, [shard.views[0] for shard in self.own])

    def _receive(self, runs: Sequence[Run]) -> None:
        members = [[self.asked[i] for i in run] for _, run in runs]
        device = self.result.device
        wholes = [stacks.room_for(m, device) if len(m) > 1 else whole_shard(self.result.tensor(m[0])) for m in members]

        def parts(rank: int) -> Iterator[Part]:
            for whole, (group, run) in zip(wholes, runs):
                yield whole, stacks.stacked(self.choices[group][rank], len(run)), whole.dtype

        def copies() -> Iterator[Copy]:
            for (whole, boxes, dtype), shards in zip(parts(0), members):
                yield (whole, stacks.source(shards)), boxes, dtype

        streams = [self.mover.receive(parts(rank), rank) for rank in range(1, self.mover.comm.size)]
        self.mover.run(streams, copies(), only_stacks(runs))
        for whole, shards in zip(wholes, members):
            if len(shards) > 1:
                self.result.take(shards, whole.views[0])


class _Sender:
    def __init__(self, described: Any, out: Any, device: torch.device, mover: Mover) -> None:
        self.out, self.device, self.mover = out, device, mover
        self.by_path = {path: shard for shard, path in shards_of(described)}

    def ask(self, to_all: bool) -> bytes:
        return b""

    def offer(self, request: bytes) -> bytes:
        paths, shapes, self.dtypes, outline = pickle.loads(request)
        self.result = Result(outline, self.out, self.device)
        self.asked = [
            shard if (shard := self.by_path.get(path)) and shard.shape == shape else Shard(shape, dtype)
            for path, shape, dtype in zip(paths, shapes, self.dtypes)
        ]
        return pickle.dumps([shard.boxes for shard in self.asked])

    def prepare(self, offers: Sequence[bytes]) -> list[bytes]:
        for shard in self.result.paths:
            self.result.tensor(shard)
        return []

    def transfer(self, order: bytes) -> None:
        groups, chosen = pickle.loads(order)

        def parts(runs: Sequence[Run]) -> Iterator[Part]:
            for group, run in runs:
                source = stacks.source([self.asked[i] for i in run])
                yield source, stacks.stacked(chosen[group], len(run)), self.dtypes[run[0]]

        rounds = _rounds(pickle.loads(groups), self.asked, self.dtypes, self.mover)
        run_rounds(rounds, lambda runs: self.mover.run([self.mover.send(parts(runs), 0)], brief=only_stacks(runs)))


def _rounds(
    groups: list[list[int]], asked: Sequence[Shard], dtypes: Sequence[torch.dtype], mover: Mover
) -> list[list[Run]]:
    """Both sides work these out for themselves, from the main process's shapes and dtypes."""
    return mover.rounds((group, nbytes(asked[group[0]].shape, dtypes[group[0]])) for group in groups)
