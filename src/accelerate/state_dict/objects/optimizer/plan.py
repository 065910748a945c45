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
"""Checks an optimizer's saved state against the live optimizer, and loads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...engines.nesting import WRAPPER
from ...engines.optimizer import OptimizerState
from ...errors import StateMismatchError
from ...format.layout import HEADER, Path, at
from ...format.tree import find
from ...geometry.shard import CPU
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import LoadContext
from ..counterparts import check_counterparts, counterparts
from ..names import LOOSE
from ..place import place
from ..report import RETAKE
from .groups import merge_option, pair_groups, rename_saved
from .live import SHARED, LiveOptimizer
from .slot_loader import SlotLoader
from .slots import LOCAL_OPTIONS, SCHEDULER_OPTIONS, is_builtin, recipe_for


class OptimizerPlan(LoadPlan):
    slot_loader: type[SlotLoader]
    # Whether the state had master weights, and all were used.
    masters_loaded = False

    def __init__(self, live: LiveOptimizer, saved: dict[str, Any], ctx: LoadContext) -> None:
        """Reports or raises what does not fit. `saved` is a well-formed state."""
        self.live, self.path = live, live.path
        # What the optimizer's class or hooks added is left in here.
        self.other = dict(saved)
        self.header = dict(self.other.pop(HEADER, {}))
        live.local.check_extras(self.header)
        state, groups = dict(self.other.pop("state")), self.other.pop("param_groups")
        self.shared = dict(self.other.pop(SHARED, {}))
        if live.state.nesting != () or WRAPPER in self.other:
            self._check_wrapper(ctx)
        if any(type(key) is int for group in groups for key in group["params"]):
            ctx.report.hint(
                "If this is one process's own `optimizer.state_dict()` from an FSDP run, it has only that process's "
                f"slices. {RETAKE}"
            )
            # torch keeps entries that belong to no parameter beside the numbered ones.
            self.shared.update({key: state.pop(key) for key in list(state) if type(key) is str})

        self.rename = rename = rename_saved(groups, state, live.groups, live.known, live.local.drops_frozen, self.path)
        saved_groups = [[rename[key] for key in group["params"] if key in rename] for group in groups]
        state = {rename.get(key, key): slots for key, slots in state.items()}
        pairs = self.pair_groups(saved_groups, groups, ctx)
        # The saved options for each live group.
        self.options = {i: self.options_of(groups[position], live.state.groups[i]) for i, position in pairs.items()}
        recipe = recipe_for(live.local.optimizer)
        if recipe and any(recipe.option not in options for options in self.options.values()):
            raise StateMismatchError(
                at(self.path, f"The state is another kind of optimizer's: `{live.name}` has `{recipe.option}`.")
            )
        for i, position in pairs.items():
            self.check_options(self.options[i], live.state.groups[i], (*self.path, "param_groups", position), ctx)
        state = self.without_dropped(state, "state", ctx)
        # The parameters that both sides have.
        self.names = self._check_names(saved_groups, state, ctx)
        options = [{**group, **self.options.get(i, {})} for i, group in enumerate(live.state.groups)]
        self.slots = self.slot_loader(live, options, ctx)
        self.slots.check(state, self.names, set(self.header.get("irregular_slots", ())))

    def pair_groups(self, names: list[list[Any]], saved: Sequence[Any], ctx: LoadContext) -> dict[int, int]:
        """For each live group that has one, the position of its `saved` group. `names` are their parameters."""
        return pair_groups(names, self.live.groups, self.path, ctx.report)

    def options_of(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """What the `live` group takes from the `saved` one."""
        return {key: value for key, value in saved.items() if key != "params" and key not in LOCAL_OPTIONS}

    def _check_wrapper(self, ctx: LoadContext) -> None:
        live, path, saved = self.live.state, (*self.path, WRAPPER), self.other.get(WRAPPER)
        if live.nesting == ():
            # A hook may add an entry of this name.
            if WRAPPER not in live.other:
                ctx.report.unexpected(path)
        elif saved is None and live.nesting:
            ctx.report.missing(path)
            self.other[WRAPPER] = live.other[WRAPPER]
        elif saved is None or (live.nesting and not isinstance(find(saved, live.nesting), Mapping)):
            ctx.report.mismatch(
                path, f"is not what `{self.live.name}` keeps: the state is another kind of optimizer's."
            )
        else:
            if live.nesting is None:
                live.other[WRAPPER] = counterparts(self.live.local.optimizer, saved, ctx)
            ctx.report.compare(self.other, live.other, self.path, builtin=False)
            check_counterparts(saved, live.other[WRAPPER], path, ctx)

    def check_options(self, saved: dict[str, Any], group: dict[str, Any], path: Path, ctx: LoadContext) -> None:
        optimizer = self.live.local.optimizer
        builtin, defaults = is_builtin(optimizer), getattr(optimizer, "defaults", {})
        # Any other key is the user's, and may hold anything.
        live = {
            key: value for key, value in group.items() if key in defaults or key in SCHEDULER_OPTIONS or key == "lr"
        }
        ctx.report.compare(saved, live, path, builtin)
        for key, value in live.items():
            # Flags come with new releases, and differ between torch's and DeepSpeed's versions of an optimizer.
            is_required = key == "lr" or (builtin and key in defaults and not isinstance(value, (bool, type(None))))
            if is_required and key not in saved:
                ctx.report.missing((*path, key))

    def without_dropped(self, by_name: dict[Any, Any], part: str, ctx: LoadContext) -> dict[Any, Any]:
        """Skip what was saved for parameters that the engine has taken out of the optimizer."""
        if not self.live.local.drops_frozen:
            return by_name
        known, stepped = self.live.known, set().union(*self.live.groups)
        kept = dict(by_name)
        for name in by_name:
            if name not in stepped and name in known and not _is_trained(known[name]):
                ctx.report.skipped((*self.path, part, name))
                del kept[name]
        return kept

    def _check_names(self, saved_groups: list[list[Any]], state: dict[Any, Any], ctx: LoadContext) -> set[str]:
        """Report the parameters that only one side has, and return those that both have."""
        known = self.live.known
        live = dict.fromkeys(name for group in self.live.groups for name in group)
        saved = dict.fromkeys(name for group in saved_groups for name in group)
        ctx.report.names[(*self.path, "state")] = [*saved, *state]
        # Engines differ in whether their groups keep the parameters that are not trained.
        missing = [name for name in live if name not in saved and _is_trained(known[name])]
        unexpected = [name for name in state if name not in live or name not in saved] + [
            name
            for name in saved
            if name not in live and name not in state and (name not in known or _is_trained(known[name]))
        ]
        for name in missing:
            ctx.report.missing((*self.path, "state", name))
        for name in unexpected:
            ctx.report.unexpected((*self.path, "state", name))
        if unexpected and any(name.startswith(LOOSE) for name in missing):
            ctx.report.hint(
                "A parameter gets its name from its model. Prepare the model, or pass it in the same call as the "
                "optimizer."
            )
        return live.keys() & saved.keys()

    def allocate_state(self, ctx: LoadContext) -> list[ReadItem]:
        reads, live = self.slots.allocate(), self.live.state
        self.shared = place(self.shared, live.shared, reads, ctx, owner=self.live.local.optimizer)
        self.other = place(self.other, live.other, reads, ctx, owner=self.live.local.optimizer)
        return reads

    def new_slots(self) -> list[dict[str, Any]]:
        return self.slots.finish()

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads = self.allocate_state(ctx)
        self.options = place(self.options, dict(enumerate(self.live.state.groups)), reads, ctx, CPU)
        self.header = place(self.header, None, reads, ctx, CPU)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        claimed: set[int] = set()
        groups = [
            {**live, **{k: merge_option(live.get(k), v, claimed) for k, v in self.options.get(i, {}).items()}}
            for i, live in enumerate(self.live.state.groups)
        ]
        self.live.local.write(
            OptimizerState(groups, self.new_slots(), self.shared, self.other, self.live.state.nesting)
        )
        self.live.local.load_extras(self.header, self.masters_loaded)
        if not ctx.accelerator.sync_gradients:
            ctx.warnings.append(
                "An optimizer was loaded in the middle of gradient accumulation. The gradients accumulated so far stay "
                "where they are. Load where `accelerator.sync_gradients` is true, or clear them."
            )


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and (torch.nn.parameter.is_lazy(parameter) or parameter.numel() > 0)
