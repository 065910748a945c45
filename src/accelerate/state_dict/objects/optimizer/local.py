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
An optimizer whose state cannot be mapped back to whole parameters, such as 8-bit Adam on a ZeRO partition.

Each process saves the slots of the tensors that it steps, as they are, with an account of what those tensors are made of.
A load compares that account with its own, and so accepts only the partitioning that saved the state.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from ...engines.optimizer import OptimizerState
from ...format.non_reshardable import refusal
from ...format.tree import find
from ...transport.deliver import ReadItem
from ..context import Context, GetContext, LoadContext
from ..local import describe_local_tensors, own_blocks, place_local_tensors
from .gradients import GRADIENTS, check_gradients
from .groups import HARDWARE_OPTIONS, check_options
from .initial import INITIAL, check_initial, describe_initial
from .live import MASTERS, SHARED, LiveOptimizer
from .masters import SavedMasters, describe_masters
from .plan import OptimizerPlan


def describe_local_state(live: LiveOptimizer, ctx: GetContext) -> dict[str, Any]:
    state, extras = live.state, {**live.local.extras(), **describe_initial(live)}
    return {
        "partitioning": _partitioning(live, ctx),
        **ctx.describe({"groups": state.groups, "extras": extras}, live.path, convert_numpy=True).state,
        **describe_local_tensors({"slots": state.slots, SHARED: state.shared, "other": state.other}, live.path, ctx),
        MASTERS: {name: own_blocks(shard) for name, shard in describe_masters(live, ctx).items()},
    }


def check_local_state(live: LiveOptimizer, saved: dict[str, Any], reason: str, ctx: LoadContext) -> OptimizerPlan:
    """`saved` is what `describe_local_state` gave this process, and `reason` says why the state was saved so."""
    for was, now in zip_longest(saved["partitioning"], _partitioning(live, ctx), fillvalue="nothing more"):
        if was != now:
            why = f"this job's is another. The state has {was}, and this process has {now}."
            raise refusal(reason, live.path, why)
    live.local.check_extras(saved["extras"])
    options = {}
    for i, (saved_group, group) in enumerate(zip(saved["groups"], live.state.groups, strict=True)):
        options[i] = {key: value for key, value in saved_group.items() if key not in HARDWARE_OPTIONS}
        check_options(live, options[i], group, i, ctx)
        check_initial(live, i, options[i], find(saved["extras"], (INITIAL, str(i))), is_noted=True, ctx=ctx)
    if len(saved["slots"]) != len(live.local.units):
        ctx.report.mismatch(live.path, "The state is damaged: it lacks the slots of some tensors.")

    masters = SavedMasters((*live.path, MASTERS))
    for name, blocks in saved[MASTERS].items():
        if (entry := ctx.engine.partitioned.get(id(live.known[name]))) and entry.rounded:
            for block, master, weights in zip(blocks, own_blocks(entry.shard), own_blocks(entry.rounded), strict=True):
                masters.add(block, master, weights, (*masters.path, name), ctx)
        else:
            masters.unusable = True
    gradients = check_gradients(live, saved["extras"], saved.get(GRADIENTS), in_blocks=True, ctx=ctx)

    def allocate(reads: list[ReadItem]) -> OptimizerState:
        pieces = {key: saved[key] for key in ("slots", SHARED, "other")}
        placed = place_local_tensors(pieces, [unit.tensor for unit in live.local.units], live.path, reads, ctx)
        return live.state._replace(slots=placed["slots"], shared=placed[SHARED], other=placed["other"])

    return OptimizerPlan(live, options, saved["extras"], masters, gradients, allocate)


def _partitioning(live: LiveOptimizer, ctx: Context) -> list[str]:
    """What each tensor that the optimizer steps is made of. These lines are stored, so their wording must not change."""

    def sharded(spec: object) -> str:
        return f" sharded as {spec}" if spec else ""

    library, spec_of = type(live.local.optimizer).__module__.partition(".")[0], ctx.engine.tensors.sharding_spec
    lines = [f"the `{live.name}` of {library}, with {len(live.groups)} groups"]
    for unit, names in zip(live.local.units, live.names):
        lines.append(f"a tensor of shape {tuple(unit.like.shape)} in group {unit.group}")
        if unit.members is None:
            lines.append(f"{names[0]!r}{sharded(spec_of(unit.tensor))}")
        for name, member in zip(names, unit.members or ()):
            spec = member.sliced.blocks if member.sliced else spec_of(member.parameter)
            whose = f"{name!r} {tuple(member.shape)}{sharded(spec)}"
            lines.append(f"elements {member.start} to {member.stop} of {whose} at {member.offset}")
    return lines
