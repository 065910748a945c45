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
"""Turns what each process described into the full form: whole tensors on the main process, or on everyone."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from ..format.layout import at
from ..format.tree import find
from ..geometry.boxes import Boxes
from ..geometry.shard import Shard, whole_shard
from ..objects.context import GetContext
from ..transport import stacks
from ..transport.mover import Mover, Part, Postponed
from ..transport.plan import Run, Uncovered, alike, nbytes, orders_for, plan_gather
from .result import Result, shards_of


# The main process's shards for one run, and the boxes of one of them that each process contributes.
_Pieces = tuple[list[Shard], Sequence[Boxes]]


def gather(described: Any, ctx: GetContext, all_processes: bool, out: Any) -> Any:
    """The main process and the others take the same steps, with the same collectives between them."""
    shares = all_processes and ctx.size > 1
    _join_scattered(described, ctx)
    return (_contribute if ctx.rank else _collect)(described, ctx, shares, out)


def _collect(described: Any, ctx: GetContext, shares: bool, out: Any) -> Any:
    call, comm = ctx.call, ctx.call.comm
    # It asks for the tensors that it does not hold whole.
    with call.step():
        mover = ctx.runtime.mover()
        result = Result(described, out)
        own, split = _divide(result.paths, lambda shard: shard.is_whole)
        shapes, dtypes = [shard.shape for shard in split], [shard.dtype for shard in split]
        asking = pickle.dumps(
            ([result.paths[shard] for shard in split], shapes, dtypes, described if shares else None)
        )
    comm.broadcast(asking)
    with call.step():
        offer = pickle.dumps([shard.boxes for shard in split])
        # On the host, one call copies many small tensors. The rest are copied while messages are under way.
        views = {shard: shard.views[0] for shard in own}
        at_once, rest = _divide(own, lambda shard: views[shard].is_cpu and views[shard].nbytes < comm.alone_bytes)
        places = [result.tensor(shard) for shard in at_once]
        groups = list(alike((shard.shape, shard.dtype, views[shard].device) for shard in rest).values())
        local = _prepare(rest, groups, [[rest[group[0]].boxes] for group in groups], result, mover)
    offers = comm.gather(offer)

    with call.step():
        try:
            groups, choices = plan_gather(shapes, dtypes, offers)
        except Uncovered as error:
            raise RuntimeError(
                at(
                    result.paths[split[error.position]],
                    "the processes' parts of this tensor do not add up to the whole. Each process must pass the same "
                    "object, sharded over the same processes.",
                )
            ) from None
        remote = _prepare(split, groups, choices, result, mover)
        orders = orders_for(groups, choices, comm.size)
    comm.scatter(orders)

    with call.step():
        errors = Postponed()
        for theirs, ours in zip_longest(remote, local, fillvalue=[]):  # type: ignore[var-annotated]
            with errors:
                _assemble(theirs, ours, result, mover)
        errors.raise_first()
        mover.fill(places, [views[shard] for shard in at_once])
        state = result.state()
    if shares:
        _share(result, ctx, mover)
    return state


def _contribute(described: Any, ctx: GetContext, shares: bool, out: Any) -> Any:
    call, comm = ctx.call, ctx.call.comm
    with call.step():
        mover = ctx.runtime.mover()
        by_path = {path: shard for shard, path in shards_of(described)}
    asking = comm.broadcast(b"")
    with call.step():
        paths, shapes, dtypes, outline = pickle.loads(asking)
        shards = [
            shard if (shard := by_path.get(path)) and shard.shape == shape else Shard(shape, dtype)
            for path, shape, dtype in zip(paths, shapes, dtypes)
        ]
        offer = pickle.dumps([shard.boxes for shard in shards])
        result = Result(outline if shares else {}, out)
    comm.gather(offer)

    with call.step():
        for shard in result.paths:
            result.tensor(shard)
        state = result.state()
    listed, order = pickle.loads(comm.scatter([]))

    def parts(runs: Sequence[Run]) -> Iterator[Part]:
        for group, run in runs:
            yield stacks.source([shards[i] for i in run]), stacks.stacked(order[group], len(run)), dtypes[run[0]]

    with call.step():
        errors = Postponed()
        for runs in mover.rounds((g, nbytes(shapes[g[0]], dtypes[g[0]])) for g in pickle.loads(listed)):
            with errors:
                mover.run([mover.send(parts(runs), 0)])
        errors.raise_first()
    if shares:
        _share(result, ctx, mover)
    return state


def _divide(shards: Iterable[Shard], test: Callable[[Shard], bool]) -> tuple[list[Shard], list[Shard]]:
    passed: list[Shard] = []
    failed: list[Shard] = []
    for shard in shards:
        (passed if test(shard) else failed).append(shard)
    return passed, failed


def _prepare(
    shards: Sequence[Shard], groups: list[list[int]], choices: Sequence[Sequence[Boxes]], result: Result, mover: Mover
) -> list[list[_Pieces]]:
    """The main process's rounds. Tensors that are in no stack get their memory now, before anything is sent."""
    sizes = [nbytes(shards[group[0]].shape, shards[group[0]].dtype) for group in groups]
    rounds = [
        [([shards[i] for i in run], choices[group]) for group, run in runs]
        for runs in mover.rounds(zip(groups, sizes))
    ]
    for pieces in rounds:
        for members, _ in pieces:
            if len(members) == 1:
                result.tensor(members[0])
    return rounds


def _assemble(remote: list[_Pieces], local: list[_Pieces], result: Result, mover: Mover) -> None:
    """One round on the main process. Other processes have pieces of `remote`, and none of `local`."""
    pieces = remote + local
    wholes = [stacks.room_for(m) if len(m) > 1 else whole_shard(result.tensor(m[0])) for m, _ in pieces]

    def parts(rank: int) -> Iterator[Part]:
        for whole, (members, boxes) in zip(wholes, remote if rank else pieces):
            yield whole, stacks.stacked(boxes[rank], len(members)), whole.dtype

    copies = (((whole, stacks.source(m)), boxes, dtype) for (whole, boxes, dtype), (m, _) in zip(parts(0), pieces))
    mover.run([mover.receive(parts(rank), rank) for rank in range(1, mover.comm.size)], copies)
    for whole, (members, _) in zip(wholes, pieces):
        if len(members) > 1:
            result.take(members, whole.views[0])


def _share(result: Result, ctx: GetContext, mover: Mover) -> None:
    with ctx.call.step():
        wholes = (whole_shard(result.tensor(shard)) for shard in result.paths)
        mover.run([mover.broadcast((whole, whole.boxes, whole.dtype) for whole in wholes)])


def _join_scattered(described: Any, ctx: GetContext) -> None:
    """Give the main process the keys that only other processes have, with their tensors as shards that hold nothing."""
    call, comm = ctx.call, ctx.call.comm
    if comm.size == 1 or not comm.maximum([bool(ctx.scattered)])[0]:
        return
    with call.step():
        blob = pickle.dumps({path: find(described, path) for path in ctx.scattered if comm.rank})
    blobs = comm.gather(blob)
    with call.step():
        for blob in blobs[1:]:
            for path, entries in pickle.loads(blob).items():
                ours = find(described, path)
                for key, value in entries.items():
                    ours.setdefault(key, value)
