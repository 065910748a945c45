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
"""Reads that were not planned, because a model's own load code has only just turned out to need them."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from ..geometry.boxes import covers
from ..geometry.shard import SavedTensor, Shard, whole_shard
from ..transport.deliver import ReadItem, plan_deliveries
from ..transport.gather import gather
from .context import LoadContext


def fetch_now(reads: Sequence[ReadItem], ctx: LoadContext) -> None:
    ctx.call.summon()
    fetch(reads, ctx)


def fetch(reads: Sequence[ReadItem], ctx: LoadContext) -> None:
    """Runs on every process, with its own `reads`."""
    tensors = ctx.tensors
    call = ctx.call
    sent: list[ReadItem] = []
    held: list[ReadItem] = []
    with call.step() as step:
        mover = ctx.runtime.mover(sends=ctx.from_main)
        names = {shard: name for name, shard in ctx.offered.items()}
        lacking: dict[Any, list[ReadItem]] = {}
        for source, to in reads:
            if ctx.from_main and isinstance(source, SavedTensor):
                sent.append((source, to))
            elif all(covers(source.boxes, box) for box in to.boxes):
                held.append((source, to))
            else:
                lacking.setdefault(names[source], []).append((source, to))
        request = {name: (each[0][0].shape, each[0][0].dtype) for name, each in lacking.items()}
        step.compare = "lacking" * bool(request)

    if request or step.differs:
        requests = map(pickle.loads, call.comm.all_gather(pickle.dumps(request)))
        asked = {name: Shard(*kind) for each in requests for name, kind in each.items()}
        pieces = {name: ctx.offered.get(name, blank).astype(blank.dtype) for name, blank in asked.items()}
        out = {name: each[0][1].views[0] for name, each in lacking.items() if each[0][1].is_whole}
        wholes = gather(pieces, call, all_processes=True, out=out)
        for name, each in lacking.items():
            whole = whole_shard(wholes[name])
            held += [(whole, to) for _, to in each if not (to.is_whole and to.views[0] is wholes[name])]
    deliveries = plan_deliveries([held], tensors, False, call, mover)
    if ctx.from_main:
        deliveries = plan_deliveries([sent], tensors, True, call, mover) + deliveries
    with call.step():
        for deliver in deliveries:
            deliver()
