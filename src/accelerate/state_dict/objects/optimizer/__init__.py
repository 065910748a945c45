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
"""An optimizer's state, keyed by parameter name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...engines.nesting import WRAPPER, find_entries, has_entries, unnest
from ...errors import StateMismatchError
from ...format.bound import refusal
from ...format.layout import at
from ...format.tree import find
from ..base import LoadPlan, Section, Target
from ..context import Described, GetContext, LoadContext
from ..report import RETAKE
from .experts import ExpertGroups
from .flat import FlatSlotLoader, FlatSlots
from .live import MASTERS, SHARED, LiveOptimizer
from .local import BoundOptimizer, BoundOptimizerPlan, first_difference
from .masters import LiveMasters, MastersPlan
from .plan import OptimizerPlan
from .slot_loader import SlotLoader
from .subclasses import SubclassSlotLoader


_RAW_DEEPSPEED_KEYS = {"base_optimizer_state", "optimizer_state_dict", "zero_stage", "fp32_groups_flat"}


class Live(
    LiveMasters,
    FlatSlots,
    LiveOptimizer,
):
    """Each base adds a way in which an optimizer's state is kept to the last one."""


class Slots(
    SubclassSlotLoader,
    FlatSlotLoader,
    SlotLoader,
):
    """Likewise."""


class Plan(
    ExpertGroups,
    MastersPlan,
    OptimizerPlan,
):
    """Likewise."""

    slot_loader = Slots


class OptimizerTarget(Target):
    kind = "optimizer"
    passed_as = "an optimizer"
    # After the model, whose weights decide which master weights can be used.
    load_order = 1
    local_keys = frozenset({"partitioning", "groups", "extras", "slots", SHARED, "other", MASTERS})

    @classmethod
    def takes(cls, obj: Any) -> bool:
        # DeepSpeed's wrappers are not torch optimizers. As custom objects they would give one process's partition.
        modules = (base.__module__ for base in type(obj).__mro__)
        return isinstance(obj, torch.optim.Optimizer) or "deepspeed.runtime.base_optimizer" in modules

    def describe(self, ctx: GetContext) -> Described:
        return Live(self.obj, self.path, ctx).describe(ctx)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        live = BoundOptimizer(self.obj, self.path, ctx)
        return {"partitioning": live.partitioning(ctx), **live.describe_local(ctx)}

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        live = BoundOptimizer(self.obj, self.path, ctx)
        self.check_prepared(live, ctx)
        if why := first_difference(saved["partitioning"], live.partitioning(ctx)):
            raise refusal(reason, self.path, why)
        return BoundOptimizerPlan(live, saved, ctx)

    def per_process_dict(self, state: Any) -> Any:
        # FSDP1 keeps no slots for a parameter that lies on other processes, just as if it never had a gradient.
        return find(state, ("state",))

    def check_prepared(self, live: LiveOptimizer, ctx: LoadContext) -> None:
        if ctx.engine.traits.discards_optimizer_state and not live.is_prepared:
            if not any(ctx.engine.tensors.is_distributed(unit.tensor) for unit in live.local.units):
                raise ValueError(
                    at(
                        self.path,
                        "This optimizer has not been prepared, and under FSDP and DeepSpeed `prepare` discards its "
                        "state. Call `accelerator.prepare` first, then load into the optimizer that it returns.",
                    )
                )

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = Live(self.obj, self.path, ctx)
        self.check_prepared(live, ctx)
        if live.state.nesting != () and find(section.state, (WRAPPER,)) is None:
            section = section._replace(state=self._unnested(section.state, live))
        return Plan(live, self._well_formed(section), ctx)

    def check_raw(self, state: Any) -> None:
        """Recognize one process's own `optimizer.state_dict()` from an engine that shards it."""
        by_key = find(state, ("state",))
        entries = by_key.items() if isinstance(by_key, Mapping) else ()
        numbered = [slots for key, slots in entries if type(key) is int and isinstance(slots, Mapping)]
        if isinstance(state, Mapping) and _RAW_DEEPSPEED_KEYS & state.keys():
            engine = "DeepSpeed"
        elif any(hasattr(value, "device_mesh") for entry in numbered for value in entry.values()):
            engine = "FSDP"
        else:
            return
        raise StateMismatchError(
            at(
                self.path,
                f"This is one process's own `optimizer.state_dict()` from {engine}, which has only that process's slices "
                f"and no names. {RETAKE}",
            )
        )

    def _unnested(self, state: Any, live: LiveOptimizer) -> Any:
        """`state` in our layout, if it is what a wrapper's own `state_dict` returned."""
        nesting = live.state.nesting
        if nesting is None and find_entries(state, len(live.local.units)) is None:
            groups = [{**options, "params": names} for options, names in zip(live.state.groups, live.groups)]
            return unnest(state, None, groups)
        return unnest(state, nesting, ()) if nesting and has_entries(find(state, nesting)) else state

    def _well_formed(self, section: Section) -> dict[str, Any]:
        saved = self.dict_with(section, "param_groups")
        state, groups = saved.get("state"), saved["param_groups"]
        if not (
            all(isinstance(part, Mapping) for part in (state, saved.get(MASTERS, {}), saved.get(SHARED, {})))
            and isinstance(groups, (list, tuple))
            and all(isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple)) for group in groups)
            and all(type(key) in (int, str) for group in groups for key in group["params"])
        ):
            raise StateMismatchError(
                at(self.path, "The state is damaged: it needs a dict `state`, and `param_groups` that list `params`.")
            )
        return dict(saved)
