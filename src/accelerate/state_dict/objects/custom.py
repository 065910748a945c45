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
"""Any object with `state_dict` and `load_state_dict`, and the plain values in a dict of targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..api import PerProcess, has_state
from ..errors import StateMismatchError
from ..format.layout import HEADER, Path, at, process_key
from ..format.tree import find, from_numpy, is_dense, rebuild
from ..geometry.shard import CPU, SavedTensor, Shard
from .base import CallPlan, LoadPlan, PerProcessTarget, Section, StatePlan, Target
from .context import GetContext, LoadContext
from .report import describe


PLAIN_VALUES = (bool, int, float, complex, str)


class CustomTarget(Target):
    kind = "custom object"
    passed_as = "an object with `state_dict` and `load_state_dict`"
    load_order = 4
    has_header = False

    @classmethod
    def takes(cls, obj: Any) -> bool:
        return has_state(obj) and not isinstance(obj, type)

    def describe(self, ctx: GetContext) -> Any:
        return ctx.describe(self.obj.state_dict(), self.path, plain=False)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        live = ctx.counterparts(self.obj, section.state)
        if not section.saved_path and section.header and not (isinstance(live, Mapping) and HEADER in live):
            raise self.wrong_section(section)
        return self._plan(section.state, live, ctx)

    def _plan(self, state: Any, live: Any, ctx: LoadContext) -> LoadPlan:
        # Its keys are not compared with the live ones: a history may grow, and an average may not have begun.
        ctx.check_counterparts(state, live, self.path)
        return StatePlan(self.obj.load_state_dict, state, live, owner=self.obj)


class PerProcessCustomTarget(PerProcessTarget, CustomTarget):
    kind = "`PerProcess` object"
    passed_as = ""
    has_header = True

    @classmethod
    def takes(cls, obj: Any) -> bool:
        return isinstance(obj, PerProcess)

    def entry(self, ctx: GetContext) -> Any:
        def whole_only(value: Any, path: tuple[Any, ...]) -> Any:
            if isinstance(value, Shard) and not value.is_whole:
                raise TypeError(at(path, "is a DTensor, which spans processes. Pass its object without `PerProcess`."))
            return value

        path = (*self.path, process_key(ctx.rank))
        return rebuild(ctx.describe(self.obj.state_dict(), path, plain=False), whole_only, path)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        count = self.saved_count(section)
        if count != ctx.size:
            self.refuse_count(f"has state for each of {count} processes, and there are {ctx.size} now.", ctx)
            return None
        state, live = self.saved_entry(section, ctx.rank), self.obj.state_dict()
        load = ctx.engine.own_loader(self.obj.obj)
        if load is None:
            return self._plan(state, live, ctx)
        # The engine checks nothing, and would fail on another setup's state once the model had been written.
        path = (*self.path, process_key(ctx.rank))
        if not isinstance(state, Mapping) or live.keys() - state.keys():
            raise self.wrong_section(section._replace(state=state))
        ctx.report.compare(state, live, path, builtin=False)

        def same_shape(value: Any, where: Path) -> None:
            if is_dense(value) and (saved := find(state, where)) is not None:
                ctx.report.fits(saved, value.shape, value.dtype, (*path, *where))

        rebuild(live, same_shape)
        return StatePlan(load, state, live, CPU)


class ValueTarget(Target):
    """A bool, number or string. A load returns the saved one in `LoadResult.values`."""

    kind = "value"

    def describe(self, ctx: GetContext) -> Any:
        return from_numpy(self.obj)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        value = section.state.number if isinstance(section.state, SavedTensor) else from_numpy(section.state)
        if not isinstance(value, PLAIN_VALUES):
            raise StateMismatchError(
                at(self.path, f"should be a bool, number or string, and is {describe(section.state)}.")
            )
        ctx.values[self.path] = value
        return None


class StepTarget(Target):
    """The accelerator's count of batches within gradient accumulation."""

    kind = "step"
    load_order = 2

    def describe(self, ctx: GetContext) -> int:
        return self.obj.step

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        if type(section.state) is not int:
            raise StateMismatchError(at(self.path, f"should be an integer, and is {describe(section.state)}."))
        return CallPlan(lambda: self._set(section.state))

    def _set(self, step: int) -> None:
        self.obj.step = step
        self.obj.gradient_state._set_sync_gradients(step % self.obj.gradient_accumulation_steps == 0)
