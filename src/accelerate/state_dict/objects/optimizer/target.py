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
"""Where a get and a load of an optimizer enter. The docstring of this package has the layout, and a map of the files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...engines.nesting import WRAPPER, find_entries, has_entries, unnest
from ...errors import StateMismatchError
from ...format.layout import FORMAT_VERSION, HEADER, at
from ...format.tree import find
from ..base import LoadPlan, Section, Target
from ..context import Described, GetContext, LoadContext
from ..report import RETAKE
from .check import check_state
from .flattened import is_flattened, unflattened
from .gradients import GRADIENTS, PendingGradients
from .initial import describe_initial, notes_changes
from .live import MASTERS, SHARED, LiveOptimizer
from .local import check_local_state, describe_local_state
from .masters import describe_masters
from .units import units_of


# Any of these keys marks what one of DeepSpeed's optimizers returns from its own `state_dict`.
_RAW_DEEPSPEED_KEYS = {"base_optimizer_state", "optimizer_state_dict", "zero_stage", "fp32_groups_flat"}


class OptimizerTarget(Target):
    kind = "optimizer"
    passed_as = "an optimizer"
    # After the model, whose weights decide which master weights can be used.
    load_order = 1
    local_keys = frozenset({"partitioning", "groups", "extras", "slots", SHARED, "other", MASTERS})
    optional_keys = frozenset({GRADIENTS})

    @classmethod
    def takes(cls, obj: object) -> bool:
        # DeepSpeed's wrappers are not torch optimizers. As custom objects they would give one process's partition.
        modules = (base.__module__ for base in type(obj).__mro__)
        return isinstance(obj, torch.optim.Optimizer) or "deepspeed.runtime.base_optimizer" in modules

    def describe(self, ctx: GetContext) -> Described:
        live = LiveOptimizer(self.obj, self.path, ctx)
        live.require_reshardable(ctx)
        slots: dict[str, dict[str, Any]] = {}
        irregular: set[str] = set()
        for unit in units_of(live):
            if unit.slots and not unit.stepped.idle:
                slots.update(zip(unit.names, unit.describe(irregular, ctx)))

        rest = {**live.state.other, "param_groups": live.state.groups}
        if live.state.shared:
            rest[SHARED] = live.state.shared
        header = {**live.local.extras(), **describe_initial(live)}
        if irregular:
            header["irregular_slots"] = sorted(irregular)
        if header:
            rest[HEADER] = {"version": FORMAT_VERSION, **header}
        described = ctx.describe(rest, self.path, convert_numpy=True)
        described.state = {"state": slots, **described.state}
        for group, names in zip(described.state["param_groups"], live.groups):
            group["params"] = names
        if masters := describe_masters(live, ctx):
            described.state[MASTERS] = masters
        if live.local.has_per_process_keys:
            described.per_process_keys.append((*self.path, "state"))
        ctx.gradients[self.path] = PendingGradients(live, ctx)
        return described

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = LiveOptimizer(self.obj, self.path, ctx)
        live.require_reshardable(ctx)
        _require_prepared(live, ctx)
        if is_flattened(section.state):
            section = section._replace(state=unflattened(section.state, live.groups))
        if live.state.nesting != () and find(section.state, (WRAPPER,)) is None:
            section = section._replace(state=_unnested(section.state, live))
        saved = self.dict_with(section, "param_groups")
        if not _is_well_formed(saved):
            raise StateMismatchError(
                at(self.path, "The state is damaged: it needs a dict `state`, and `param_groups` that list `params`.")
            )
        return check_state(live, saved, notes_changes(section.header, ctx), ctx)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        live = LiveOptimizer(self.obj, self.path, ctx)
        ctx.gradients[self.path] = PendingGradients(live, ctx)
        return describe_local_state(live, ctx)

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        live = LiveOptimizer(self.obj, self.path, ctx)
        _require_prepared(live, ctx)
        return check_local_state(live, saved, reason, ctx)

    def per_process_dict(self, state: Any) -> Any:
        # FSDP1 keeps no slots for a parameter that lies on other processes, just as if it never had a gradient.
        return find(state, ("state",))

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


def _require_prepared(live: LiveOptimizer, ctx: LoadContext) -> None:
    # An optimizer over DTensors was built after its model had been sharded, so `prepare` has nothing to replace.
    if ctx.engine.traits.discards_optimizer_state and live.prepared is None:
        if not any(ctx.engine.tensors.is_distributed(unit.tensor) for unit in live.local.units):
            raise ValueError(
                at(
                    live.path,
                    "This optimizer has not been prepared, and under FSDP and DeepSpeed `prepare` discards its "
                    "state. Call `accelerator.prepare` first, then load into the optimizer that it returns.",
                )
            )


def _unnested(state: Any, live: LiveOptimizer) -> Any:
    """`state` in our layout, if it is what the `state_dict` of a wrapper around other optimizers returned."""
    nesting = live.state.nesting
    if nesting is None and find_entries(state, len(live.local.units)) is None:
        groups = [{**options, "params": names} for options, names in zip(live.state.groups, live.groups)]
        return unnest(state, None, groups)
    return unnest(state, nesting, ()) if nesting and has_entries(find(state, nesting)) else state


def _is_well_formed(saved: Mapping[str, Any]) -> bool:
    """Whether `saved` has the containers that `check_state` reads without looking."""
    state, groups = saved.get("state"), saved["param_groups"]
    return (
        all(
            isinstance(part, Mapping)
            for part in (state, *(saved.get(key, {}) for key in (MASTERS, SHARED, GRADIENTS)))
        )
        and isinstance(groups, (list, tuple))
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple)) for group in groups)
        and all(type(key) in (int, str) for group in groups for key in group["params"])
    )
