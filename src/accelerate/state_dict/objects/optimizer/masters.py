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
"""An optimizer's state has the master weights, unless the call stores them with their model."""

from __future__ import annotations

from typing import Any

from ...geometry.shard import SavedTensor, Shard
from ...transport.deliver import ReadItem
from ..context import Described, GetContext, LoadContext
from ..masters import where_they_round
from .live import MASTERS, LiveOptimizer
from .plan import OptimizerPlan


class LiveMasters(LiveOptimizer):
    def describe(self, ctx: GetContext) -> Described:
        described = super().describe(ctx)
        if masters := self.describe_masters(ctx):
            described.state[MASTERS] = masters
        return described

    def describe_masters(self, ctx: GetContext) -> dict[str, Shard]:
        partitioned = ctx.engine.partitioned
        masters = {
            name: entry
            for group in (self.groups if partitioned else ())
            for name in group
            if (entry := partitioned.get(id(self.known[name]))) and entry.rounded
        }
        in_call = {id(p) for model in (ctx.models if masters else ()) for p in ctx.index(model).parameters.values()}
        return {
            name: entry.shard.astype(entry.shard.dtype)
            for name, entry in masters.items()
            if id(entry.stand_in) not in in_call or (ctx.dtype and ctx.dtype.itemsize < entry.shard.dtype.itemsize)
        }


class MastersPlan(OptimizerPlan):
    has_unusable_masters = has_stale_masters = False

    def __init__(self, live: LiveOptimizer, saved: dict[str, Any], ctx: LoadContext) -> None:
        super().__init__(live, {key: value for key, value in saved.items() if key != MASTERS}, ctx)
        masters = {self.rename.get(key, key): master for key, master in saved.get(MASTERS, {}).items()}
        # Unlike `self.masters`, this is the same on every pipeline stage.
        self.has_masters = bool(masters)
        ctx.report.names[(*self.path, MASTERS)] = masters
        self.masters: list[tuple[SavedTensor, Shard, Shard]] = []
        for name, master in self.without_dropped(masters, MASTERS, ctx).items():
            self._check_master(name, master, ctx)

    def _check_master(self, name: Any, saved: Any, ctx: LoadContext) -> None:
        path = (*self.path, MASTERS, name)
        entry = ctx.engine.partitioned.get(id(self.live.known.get(name)))
        if name not in self.names:
            ctx.report.unexpected(path)
        elif entry is None or entry.rounded is None:
            self.has_unusable_masters = True
        elif ctx.report.fits(saved, entry.shard.shape, entry.shard.dtype, path):
            self.masters.append((saved, entry.shard, entry.rounded))

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        def on_skip() -> None:
            self.has_stale_masters = True

        reads = [(saved, where_they_round(master, weights, on_skip)) for saved, master, weights in self.masters]
        return super().allocate(ctx) + reads

    def commit(self, ctx: LoadContext) -> None:
        stale = self.has_masters and ctx.call.comm.maximum([self.has_stale_masters])[0]
        self.masters_loaded = bool(self.masters) and not stale
        super().commit(ctx)
        if stale or self.has_unusable_masters:
            ctx.report.skipped((*self.path, MASTERS))
            ctx.warnings.append(
                "The optimizer's master weights were skipped where they do not round to the model's current weights. "
                "For an exact resume, load the model first and the optimizer second."
                if stale
                else "The optimizer's master weights were skipped, since this job keeps none. The model has only the "
                "precision of the weights that it was given."
            )
