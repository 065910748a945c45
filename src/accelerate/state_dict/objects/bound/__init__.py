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
"""Targets whose state is bound to its partitioning. Each process saves and loads its own, as it is."""

from __future__ import annotations

from typing import Any

from ...format.bound import BOUND, refusal
from ...format.layout import process_key
from ..base import LoadPlan, Section, Target
from ..context import GetContext, LoadContext
from ..custom import CustomTarget
from ..model import ModelTarget
from ..optimizer import OptimizerTarget
from ..optimizer.live import MASTERS, SHARED
from .model import BoundModel, BoundModelPlan
from .optimizer import BoundOptimizer, BoundOptimizerPlan
from .pieces import PiecesPlan, describe_pieces, first_difference


def describe_bound(target: Target, ctx: GetContext) -> Any:
    """This process's state, or `None` for a kind of target that cannot be bound."""
    obj, path = target.obj, target.path
    if isinstance(target, ModelTarget):
        return BoundModel(obj, path, ctx).describe(ctx)
    if isinstance(target, OptimizerTarget):
        live = BoundOptimizer(obj, path, ctx)
        return {"partitioning": live.partitioning(ctx), **live.describe(ctx)}
    return {"pieces": describe_pieces(obj.state_dict(), path, ctx)} if isinstance(target, CustomTarget) else None


def check_bound(target: Target, section: Section, ctx: LoadContext) -> LoadPlan:
    """Runs in place of `Target.check` for what `describe_bound` gave."""
    obj, path = target.obj, target.path
    if isinstance(target, ModelTarget):
        own = _own(target, section, ctx, "weights", "scales", "others")
        ctx.report.hint(f"The state was bound to its partitioning since: {section.state[BOUND]}")
        return BoundModelPlan(BoundModel(obj, path, ctx, ctx.device), own, ctx)
    if isinstance(target, OptimizerTarget):
        own = _own(target, section, ctx, "partitioning", "groups", "extras", "slots", SHARED, "other", MASTERS)
        live = BoundOptimizer(obj, path, ctx)
        target.check_prepared(live, ctx)
        if why := first_difference(own["partitioning"], live.partitioning(ctx)):
            raise refusal(section.state, path, why)
        return BoundOptimizerPlan(live, own, ctx)
    if isinstance(target, CustomTarget):
        return PiecesPlan(obj, _own(target, section, ctx, "pieces")["pieces"], path, ctx)
    raise target.wrong_section(section)


def _own(target: Target, section: Section, ctx: LoadContext, *keys: str) -> dict[str, Any]:
    """This process's entry, which must have these `keys`."""
    count, own = section.state.get("num_processes"), section.state.get(process_key(ctx.rank))
    if count != ctx.size:
        raise refusal(section.state, target.path, f"needs {count} processes, where there are {ctx.size}.")
    if not isinstance(own, dict) or own.keys() != set(keys):
        raise target.wrong_section(section)
    return own
