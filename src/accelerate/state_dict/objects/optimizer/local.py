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
"""An optimizer whose state cannot be put together by name. Each process keeps that of the tensors that it steps."""

from __future__ import annotations

from typing import Any

import torch

from ...format.layout import Path
from ...transport.deliver import ReadItem
from ..context import Context, GetContext, LoadContext
from ..local import describe_local_tensors, own_blocks, place_local_tensors
from .live import MASTERS, SHARED
from .masters import LiveMasters, MastersPlan
from .slots import LOCAL_OPTIONS


class BoundOptimizer(LiveMasters):
    def refuse_undescribed(self, ctx: Context) -> None:
        pass

    def partitioning(self, ctx: Context) -> list[str]:
        """What each tensor that the optimizer steps is made of."""
        kind = type(self.local.optimizer)
        lines = [f"the `{self.name}` of {kind.__module__.partition('.')[0]}, with {len(self.groups)} groups"]
        for unit, names in zip(self.local.units, self.names):
            note = ctx.engine.tensors.sharding_spec(unit.tensor)
            lines.append(f"a tensor of shape {tuple(unit.like.shape)} in group {unit.group}")
            if unit.members is None:
                lines.append(f"{names[0]!r}" + (f" sharded as {note}" if note else ""))
            for name, (parameter, shape, start, stop, offset, _, sliced) in zip(names, unit.members or ()):
                note = sliced.blocks if sliced else ctx.engine.tensors.sharding_spec(parameter)
                whose = f"{name!r} {tuple(shape)}" + (f" sharded as {note}" if note else "")
                lines.append(f"elements {start} to {stop} of {whose} at {offset}")
        return lines

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        self.warn_of_accumulation(ctx)
        state = self.state
        options = {"groups": state.groups, "extras": self.local.extras()}
        return {
            **ctx.describe(options, self.path, convert_numpy=True).state,
            **describe_local_tensors(
                {"slots": state.slots, SHARED: state.shared, "other": state.other}, self.path, ctx
            ),
            MASTERS: {name: own_blocks(shard) for name, shard in self.describe_masters(ctx).items()},
        }


class BoundOptimizerPlan(MastersPlan):
    def __init__(self, live: BoundOptimizer, saved: dict[str, Any], ctx: LoadContext) -> None:
        """`saved` is this process's, and is from the same partitioning."""
        self.live, self.path, self.header = live, live.path, saved["extras"]
        live.local.check_extras(self.header)
        self.options = {}
        for i, (options, group) in enumerate(zip(saved["groups"], live.state.groups, strict=True)):
            self.options[i] = {key: value for key, value in options.items() if key not in LOCAL_OPTIONS}
            self.check_options(self.options[i], group, (*self.path, "param_groups", i), ctx)
        self.pieces = {key: saved[key] for key in ("slots", SHARED, "other")}
        if len(saved["slots"]) != len(live.local.units):
            ctx.report.mismatch(self.path, "The state is damaged: it lacks the slots of some tensors.")
        self.masters, self.has_masters = [], bool(saved[MASTERS])
        for name, blocks in saved[MASTERS].items():
            self._check_blocks(
                blocks, ctx.engine.partitioned.get(id(live.known[name])), (*self.path, MASTERS, name), ctx
            )

    def _check_blocks(self, blocks: list[Any], entry: Any, path: Path, ctx: LoadContext) -> None:
        if entry is None or entry.rounded is None:
            self.has_unusable_masters = True
            return
        for block, master, weights in zip(blocks, own_blocks(entry.shard), own_blocks(entry.rounded), strict=True):
            if ctx.report.fits(block, master.shape, master.dtype, path):
                self.masters.append((block, master, weights))

    def allocate_state(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        stepped: list[torch.Tensor] = [unit.tensor for unit in self.live.local.units]
        self.pieces = place_local_tensors(self.pieces, stepped, self.path, reads, ctx)
        self.shared, self.other = self.pieces[SHARED], self.pieces["other"]
        return reads

    def new_slots(self) -> list[dict[str, Any]]:
        return self.pieces["slots"]


def first_difference(saved: list[str], live: list[str]) -> str | None:
    """Of two accounts of a partitioning."""
    for was, now in zip([*saved, "nothing more"], [*live, "nothing more"]):
        if was != now:
            return f"this job's is another. The state has {was}, and this process has {now}."
    return None
