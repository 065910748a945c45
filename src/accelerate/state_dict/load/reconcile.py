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
"""Where each process reads for itself: making sure that they read the same save."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import StateMismatchError
from ..format.layout import HEADER
from ..format.sample import sample
from ..format.tree import find
from ..format.values import as_number
from ..objects.base import Target
from ..objects.context import LoadContext
from ..objects.custom import StepTarget, ValueTarget
from ..objects.model import ModelTarget
from ..objects.optimizer import OptimizerTarget
from ..objects.scaler import ScalerTarget
from ..objects.scheduler import SchedulerTarget
from .base import ONE_STATE, BaseLoad
from .source import BaseSource


class Reconciling(BaseLoad):
    def compare_sources(self, source: BaseSource) -> None:
        targets = self.targets
        sections = {
            path: section for path, section in source.outline.sections.items() if path not in targets.one_sided
        }
        if self.call.differs(repr([list(sections), source.hollow])):
            raise StateMismatchError(
                f"The processes were given states with different entries, and nothing was loaded. {ONE_STATE}"
            )
        states = {target: sections[target.path].state for target in targets.all if target.path in sections}
        if self.call.differs(self.compare_states(source, states)):
            self.warnings.append(
                "The processes were given states with different values, and each has loaded its own. If they should "
                "agree, check that each read the same file, or pass the state on the main process alone."
            )

    def compare_states(self, source: BaseSource, states: dict[Target, Any]) -> str:
        """Raise if the processes' `states` cannot be from one save. Returns a sample of what should be the same."""
        _compare_optimizers(_of(states, OptimizerTarget), _groups(states), self)
        weights, values = _of(states, ModelTarget, OptimizerTarget), _of(states, ValueTarget)
        return sample(weights) + repr(_plain(values)) + options_and_counters(states)


def options_and_counters(states: dict[Target, Any]) -> str:
    options = [
        {**group, "params": None, "param_names": None} for group in _groups(states) if isinstance(group, Mapping)
    ]
    return repr(_plain([options, _of(states, SchedulerTarget, ScalerTarget, StepTarget)]))


def _of(states: dict[Target, Any], *kinds: type[Target]) -> list[Any]:
    return [state for target, state in states.items() if isinstance(target, kinds)]


def _groups(states: dict[Target, Any]) -> list[Any]:
    return [group for state in _of(states, OptimizerTarget) for group in _items(find(state, ("param_groups",)))]


def _compare_optimizers(optimizers: Sequence[Any], groups: Sequence[Any], ctx: LoadContext) -> None:
    call = ctx.call
    steps, rates = list(map(_latest_step, optimizers)), [as_number(find(group, ("lr",))) for group in groups]
    if not call.differs(repr([steps, rates])):
        return
    if call.differs(repr(steps)):
        difference = "from different steps"
    else:
        # Pipeline stages, which have other parameters or no engine that keeps them equal, may each have their own rate.
        is_unmanaged = call.comm.maximum([any(map(ctx.engine.is_unmanaged, ctx.engine.models))])[0]
        if is_unmanaged or call.differs(repr([find(group, ("params",)) for group in groups])):
            return
        difference = "with different learning rates"
    raise StateMismatchError(
        f"The processes were given optimizer states {difference}, and nothing was loaded. Check that each read the "
        f"same file. {ONE_STATE}"
    )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else ()


def _plain(state: Any) -> Any:
    """The numbers and strings in `state`. Any other object might print its address, which no two processes share."""
    if isinstance(state, Mapping):
        return [_plain(value) for key, value in state.items() if key != HEADER]
    if isinstance(state, (list, tuple)):
        return list(map(_plain, state))
    return state if isinstance(state, str) else as_number(state)


def _latest_step(state: Any) -> float:
    slots = find(state, ("state",))
    steps = [find(entry, ("step",)) for entry in slots.values()] if isinstance(slots, Mapping) else []
    numbers = (getattr(step, "number", step) for step in steps)
    return max((float(number) for number in numbers if isinstance(number, (int, float))), default=0.0)
