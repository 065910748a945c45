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
Warns if a load is about to override a learning rate or a weight decay that the user has changed in the script.

The saved options win, as in torch. They usually differ from the script's, since a schedule has moved them, so what is
compared is the value that each run *began* with. Most schedulers keep that as `initial_lr`. Where an option has changed
without leaving such a trace, as under `ReduceLROnPlateau`, the optimizer's header has its first value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...format.layout import FORMAT_VERSION, HEADER, at
from ...format.stored import OPTIONAL
from ...format.tree import find
from ...format.values import as_number
from ..context import LoadContext
from .live import LiveOptimizer


INITIAL = "initial_options"
_KEYS = ("lr", "weight_decay")


def describe_initial(live: LiveOptimizer) -> dict[str, Any]:
    """What the header needs: by the position of a group, the first values that the group itself no longer shows."""
    changed = {}
    for i, group in enumerate(live.state.groups):
        shown, began = _began_with(group, None), _began_with(group, _when_prepared(live, i))
        if lost := {key: value for key, value in began.items() if value != shown.get(key)}:
            changed[str(i)] = lost
    return {INITIAL: changed} if changed else {}


def forget_initial(state: dict[str, Any]) -> None:
    """
    For an optimizer's described `state` that has gained the groups of other pipeline stages. This process has no record of
    those, and its own have moved, so the header says that the first values are not known.
    """
    state[HEADER] = {"version": FORMAT_VERSION, **state.get(HEADER, {}), INITIAL: None}


def notes_changes(header: Mapping[str, Any], ctx: LoadContext) -> bool:
    """
    Whether the state with this `header` would have noted a change of the learning rate. Other tools note none. Their
    states have no header, or one that a reader has made. A reader's can look like ours only under DeepSpeed, whose own
    schedulers set the rate whatever the script says.
    """
    schedulers = ctx.accelerator._schedulers
    return bool(header) and OPTIONAL not in header and not any(map(ctx.engine.steps_scheduler, schedulers))


def check_initial(
    live: LiveOptimizer, i: int, saved: Mapping[str, Any], record: object, is_noted: bool, ctx: LoadContext
) -> None:
    """
    Compare the live group `i` with its `saved` options and their `record` in the header. `is_noted` is
    what `notes_changes` says of the state.
    """
    theirs = _began_with(saved if is_noted else {**saved, "lr": None}, record)
    if (when_prepared := _when_prepared(live, i)) is not None:
        for key, ours in _began_with(live.state.groups[i], when_prepared).items():
            # A rate may have been a float32 tensor in one of the runs.
            differs = key in theirs and not math.isclose(ours, theirs[key], rel_tol=1e-6)
            if differs and not _is_left_as_it_is(live.state.groups[i], saved, key):
                why = (
                    f"This script sets `{key}` to {ours:g}, but the saved run had {theirs[key]:g}, and the saved value "
                    "wins. To change it, set it after the load, in `optimizer.param_groups` and in the scheduler."
                )
                ctx.warnings.append(at(live.path, why))


def _is_left_as_it_is(group: Mapping[str, Any], saved: Mapping[str, Any], key: str) -> bool:
    """Whether the saved group has the live values of an option, as it does when the user has put them into the state."""
    return all(_number(group.get(name)) == _number(saved.get(name)) for name in (key, f"initial_{key}"))


def _number(value: object) -> float | None:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else as_number(value)


def _when_prepared(live: LiveOptimizer, i: int) -> dict[str, Any] | None:
    """The options of group `i` as `prepare` saw them. It has not seen a group that was added later."""
    return find(live.prepared._initial_options, (i,)) if live.prepared is not None else None


def _began_with(group: Mapping[str, Any], record: object) -> dict[str, float]:
    """For each option that is a number: `initial_lr`, or else the value in `record`, or else the present value."""
    found: dict[str, float] = {}
    for key in _KEYS:
        for value in (group.get(f"initial_{key}"), find(record, (key,)), group.get(key)):
            if (number := _number(value)) is not None:
                found.setdefault(key, number)
    return found
