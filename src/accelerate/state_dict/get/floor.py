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
"""Decides which targets are bound to their partitioning. One process may be able to describe what another cannot."""

from __future__ import annotations

import pickle
from typing import Any

from ..errors import UndescribedError
from ..format.bound import bind
from ..format.layout import HEADER, Path, at
from ..format.sample import sample
from ..format.subclass import layout
from ..format.tree import find
from ..objects.base import AbsentTarget, Target
from ..objects.context import GetContext
from ..objects.model import ModelTarget


_UNEQUAL = (
    "The processes have quantized their pieces of a tensor differently, as when only some pieces fill whole blocks, so "
    "they cannot be joined exactly"
)
_DRIFTING = (
    "Its optimizer's state is bound, and such an optimizer moves apart the copies of a weight that pipeline stages or "
    "tensor-parallel processes share. Taken without the optimizer, the model has the first copy of each, and loads anywhere."
)


class Floor:
    def __init__(self, ctx: GetContext, sharded: bool) -> None:
        self.ctx, self.sharded = ctx, sharded
        # Why each bound target is.
        self.reasons: dict[Path, str] = {}
        # For each other target: what its sharded subclasses must have in common on all processes.
        self.joined: dict[Path, str] = {}

    def describe(self, target: Target) -> Any:
        ctx = self.ctx
        ctx.joined = {}
        try:
            state = target.describe(ctx)
        except UndescribedError as error:
            return self._bind(target, str(error))
        records = [(path, record[:6], layout(record)) for path, record in ctx.joined.items()]
        # The parts that are whole on each process, such as a table of codes, are only stored once.
        self.joined[target.path] = repr(records) + sample(ctx.joined) if records else ""
        return state

    def _bind(self, target: Target, reason: str) -> Any:
        ctx, path = self.ctx, target.path
        own = target.describe_bound(ctx) if self.sharded else None
        if own is None:
            raise NotImplementedError(reason)
        self.reasons[path] = reason
        ctx.scattered[:] = [where for where in ctx.scattered if where[: len(path)] != path] + [path]
        ctx.placements = {where: each for where, each in ctx.placements.items() if where[: len(path)] != path}
        return bind(own, reason, ctx.rank, ctx.size)

    @property
    def summary(self) -> str:
        return repr([list(self.reasons), list(filter(None, self.joined.values())), self.ctx.has_subclasses])

    def settle(self, targets: list[Target], described: Any) -> Any:
        """Runs on every process, if their summaries differ. A target that is bound on one becomes so on all."""
        ctx, call = self.ctx, self.ctx.call
        everyone = call.comm.all_gather(pickle.dumps((self.reasons, self.joined, ctx.has_subclasses)))
        with call.step():
            reasons, joined, have_subclasses = zip(*map(pickle.loads, everyone))
            ctx.has_subclasses = any(have_subclasses)
            drifts = any(t.kind == "optimizer" and t.path in each for t in targets for each in reasons)
            for target in targets:
                path = target.path
                reason = next((each[path] for each in reasons if path in each), None)
                if reason is None and len({each[path] for each in joined if path in each}) > 1:
                    reason = at(path, str(UndescribedError.because(_UNEQUAL)))
                if reason is None and drifts and isinstance(target, ModelTarget):
                    reason = at(path, _DRIFTING) if ctx.engine.steps_copies(target.obj) else None
                if reason is None or path in self.reasons:
                    continue
                if isinstance(target, AbsentTarget):
                    ctx.scattered.append(path)
                elif path:
                    find(described, path[:-1])[path[-1]] = self._bind(target, reason)
                else:
                    header = {HEADER: described[HEADER]} if target.has_header else {}
                    described = {**self._bind(target, reason), **header}
        return described
