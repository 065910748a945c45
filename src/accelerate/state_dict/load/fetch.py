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
import weakref
from collections.abc import Sequence
from typing import Any

from ..geometry.boxes import covers
from ..geometry.shard import SavedTensor, Shard, whole_shard
from ..objects.context import LoadContext
from ..transport.deliver import ReadItem, plan_deliveries
from ..transport.gather import gather
from .base import BaseLoad


class Fetching(BaseLoad):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # Weakly, since a cycle would keep the user's tensors alive until the next garbage collection.
        load = weakref.proxy(self)
        self.call.when_summoned = lambda: _fetch((), load.tensors, load)

    def fetch(self, reads: Sequence[ReadItem]) -> None:
        # Also where this process has all that it needs. If the load code runs collectives, all must stay in step.
        self.call.summon()
        _fetch(reads, self.tensors, self)


def _fetch(reads: Sequence[ReadItem], tensors: Sequence[SavedTensor], ctx: LoadContext) -> None:
    """Runs on every process, with its own `reads`. `tensors` are those of its state."""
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
