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
Compares an optimizer's saved state with the live optimizer, and plans its load. Nothing here changes the optimizer.

The state may be ours, keyed by name, or what torch's own `optimizer.state_dict()` returned, keyed by number.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...engines.nesting import WRAPPER
from ...engines.optimizer import OptimizerState
from ...format.layout import HEADER
from ...format.tree import find
from ...transport.deliver import ReadItem
from ..context import LoadContext
from ..counterparts import check_counterparts, counterparts
from ..names import LOOSE
from ..place import place
from ..report import RETAKE
from .gradients import GRADIENTS, check_gradients
from .groups import Key, check_groups, rename_saved
from .initial import INITIAL, check_initial
from .live import MASTERS, SHARED, LiveOptimizer, is_trained
from .masters import SavedMasters
from .plan import OptimizerPlan
from .slots import SavedSlots
from .units import units_of


def check_state(live: LiveOptimizer, saved: Mapping[str, Any], is_noted: bool, ctx: LoadContext) -> OptimizerPlan:
    """Report or raise what does not fit in the well-formed state `saved`. For `is_noted`, see `check_initial`."""
    # 1. Take the state apart. What remains in `other` was added by the optimizer's class or by hooks.
    other = dict(saved)
    header, masters, shared = (dict(other.pop(key, {})) for key in (HEADER, MASTERS, SHARED))
    state, groups = dict(other.pop("state")), other.pop("param_groups")
    pending = other.pop(GRADIENTS, None)
    live.local.check_extras(header)
    if live.state.nesting != () or WRAPPER in other:
        _check_wrapper(live, other, ctx)
    if any(type(key) is int for group in groups for key in group["params"]):
        ctx.report.hint(
            "If this is one process's own `optimizer.state_dict()` from an FSDP run, it has only that process's "
            f"slices. {RETAKE}",
            live.path,
        )
        # torch keeps the entries that belong to no parameter beside the numbered ones.
        shared.update({key: state.pop(key) for key in list(state) if type(key) is str})

    # 2. Give each saved parameter its live name, and each live group its saved options.
    rename = rename_saved(groups, state, live)
    listed = [[rename[key] for key in group["params"] if key in rename] for group in groups]
    options, pairs = check_groups(live, groups, listed, ctx)
    is_noted = is_noted and header.get(INITIAL, {}) is not None
    for i, position in pairs.items():
        check_initial(live, i, options[i], find(header, (INITIAL, str(position))), is_noted, ctx)
    state = _without_dropped(live, {rename.get(key, key): slots for key, slots in state.items()}, "state", ctx)
    names = _check_names(live, listed, state, ctx)

    # 3. Check the tensors.
    new_options = [{**group, **options.get(i, {})} for i, group in enumerate(live.state.groups)]
    by_name = {name: state.get(name, {}) for name in names}
    slots, units = SavedSlots(live, by_name, header.get("irregular_slots", ()), new_options, ctx), units_of(live)
    for unit in units:
        unit.check(slots, ctx)
    saved_masters = _check_masters(live, {rename.get(key, key): value for key, value in masters.items()}, names, ctx)
    pending = pending and {rename.get(key, key): value for key, value in pending.items()}
    gradients = check_gradients(live, header, pending, in_blocks=False, ctx=ctx)

    def allocate(reads: list[ReadItem]) -> OptimizerState:
        return live.state._replace(
            slots=[
                dict(unit.slots)
                if unit.stepped.idle or slots.accepted.keys().isdisjoint(unit.names)
                else unit.allocate(slots, reads, ctx)
                for unit in units
            ],
            shared=place(shared, live.state.shared, reads, ctx, owner=live.local.optimizer),
            other=place(other, live.state.other, reads, ctx, owner=live.local.optimizer),
        )

    return OptimizerPlan(live, options, header, saved_masters, gradients, allocate, slots.fills)


def _check_wrapper(live: LiveOptimizer, other: dict[str, Any], ctx: LoadContext) -> None:
    """Check what a wrapper around other optimizers, such as Lookahead, keeps itself. See `engines/nesting.py`."""
    nesting, path, saved = live.state.nesting, (*live.path, WRAPPER), other.get(WRAPPER)
    if nesting == ():
        # The live optimizer is no wrapper, but a hook may add an entry of this name.
        if WRAPPER not in live.state.other:
            ctx.report.unexpected(path)
    elif saved is None and nesting:
        ctx.report.missing(path)
        other[WRAPPER] = live.state.other[WRAPPER]
    elif saved is None or (nesting and not isinstance(find(saved, nesting), Mapping)):
        ctx.report.mismatch(path, f"is not what `{live.name}` keeps: the state is another kind of optimizer's.")
    else:
        if nesting is None:
            live.state.other[WRAPPER] = counterparts(live.local.optimizer, saved, ctx)
        ctx.report.compare(other, live.state.other, live.path, builtin=False)
        check_counterparts(saved, live.state.other[WRAPPER], path, ctx)


def _without_dropped(live: LiveOptimizer, by_name: dict[Key, Any], part: str, ctx: LoadContext) -> dict[Key, Any]:
    """`by_name` without the frozen parameters that the engine has taken out of the optimizer, which count as skipped."""
    if not live.local.drops_frozen:
        return by_name
    stepped, kept = set().union(*live.groups), dict(by_name)
    for name in by_name:
        if name not in stepped and name in live.known and not is_trained(live.known[name]):
            ctx.report.skipped((*live.path, part, name))
            del kept[name]
    return kept


def _check_names(live: LiveOptimizer, listed: list[list[Key]], state: dict[Key, Any], ctx: LoadContext) -> set[str]:
    """Report the parameters that only one side has, and return those that both have."""
    known, path = live.known, (*live.path, "state")
    here = dict.fromkeys(name for group in live.groups for name in group)
    saved = dict.fromkeys(name for group in listed for name in group)
    ctx.report.names[path] = [*saved, *state]
    # Engines differ in whether their groups keep the parameters that are not trained, so those are never missed.
    missing = [name for name in here if name not in saved and is_trained(known[name])]
    unexpected = [name for name in state if name not in here or name not in saved] + [
        key for key in saved if key not in here and key not in state and (key not in known or is_trained(known[key]))
    ]
    for name in missing:
        ctx.report.missing((*path, name))
    for key in unexpected:
        ctx.report.unexpected((*path, key))
    if unexpected and any(name.startswith(LOOSE) for name in missing):
        ctx.report.hint(
            "A parameter gets its name from its model. Prepare the model, or pass it in the same call as the optimizer."
        )
    return here.keys() & saved.keys()


def _check_masters(live: LiveOptimizer, by_name: dict[Key, Any], names: set[str], ctx: LoadContext) -> SavedMasters:
    masters = SavedMasters((*live.path, MASTERS))
    ctx.report.names[masters.path] = by_name
    for name, saved in _without_dropped(live, by_name, MASTERS, ctx).items():
        if name not in names:
            ctx.report.unexpected((*masters.path, name))
        elif (entry := ctx.engine.partitioned.get(id(live.known[name]))) and entry.rounded:
            masters.add(saved, entry.shard, entry.rounded, (*masters.path, name), ctx)
        else:
            masters.unusable = True
    return masters
