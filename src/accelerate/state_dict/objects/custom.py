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

import numpy as np

from ..api import PerProcess, has_state
from ..errors import StateMismatchError
from ..format.layout import HEADER, MAX_DEPTH, Path, at, process_key
from ..format.tree import find, from_numpy, is_dense, rebuild
from ..geometry.shard import CPU, SavedTensor
from ..transport.result import shards_of
from .base import CallPlan, LoadPlan, PerProcessTarget, Section, StatePlan, Target
from .context import Described, GetContext, LoadContext
from .counterparts import check_counterparts, counterparts
from .local import LocalStatePlan, describe_local_tensors
from .report import describe


PLAIN_VALUES = (bool, int, float, complex, str)


class CustomTarget(Target):
    """Its state is whatever its `state_dict` returns. Sharded tensors in there are gathered and resharded."""

    kind = "custom object"
    passed_as = "an object with `state_dict` and `load_state_dict`"
    load_order = 4
    # Its `load_state_dict` would not expect another key.
    has_header = False
    local_keys = frozenset({"pieces"})

    @classmethod
    def takes(cls, obj: object) -> bool:
        return has_state(obj) and not isinstance(obj, type)

    def describe(self, ctx: GetContext) -> Described:
        return ctx.describe(self.obj.state_dict(), self.path)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = counterparts(self.obj, section.state, ctx)
        # A header of its own marks a whole checkpoint, unless the object keeps one of our states as its own.
        if not section.saved_path and section.header and not (isinstance(live, Mapping) and HEADER in live):
            raise self.wrong_section(section)
        return _plan(self, section.state, live, ctx)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        return {"pieces": describe_local_tensors(self.obj.state_dict(), self.path, ctx)}

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        return LocalStatePlan(self.obj, saved["pieces"], self.path, ctx)


def _plan(target: Target, state: Any, live: Any, ctx: LoadContext) -> LoadPlan:
    # The saved keys are not compared with the live ones: a history may grow, and an average may not have begun.
    check_counterparts(state, live, target.path, ctx)
    return StatePlan(target.obj.load_state_dict, state, live, owner=target.obj)


class PerProcessCustomTarget(PerProcessTarget):
    """A custom object in a `PerProcess`, which keeps every process's state and not only the main one's."""

    kind = "`PerProcess` object"
    types = PerProcess
    load_order = CustomTarget.load_order
    local_keys = CustomTarget.local_keys

    def entry(self, ctx: GetContext) -> Any:
        state = ctx.describe(self.obj.state_dict(), (*self.path, process_key(ctx.rank))).state
        for shard, where in shards_of(state):
            if not shard.is_whole:
                why = "is a DTensor, which spans processes. Pass its object without `PerProcess`."
                raise TypeError(at((*self.path, process_key(ctx.rank), *where), why))
        return state

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        count = self.saved_count(section)
        if count != ctx.size:
            self.refuse_count(f"has state for each of {count} processes, and there are {ctx.size} now.", ctx)
            return None
        state, live = self.saved_entry(section, ctx.rank), self.obj.state_dict()
        # DeepSpeed's optimizers cannot load what their own `state_dict` returns, so the engine has a function that does.
        load = ctx.engine.own_loader(self.obj.obj)
        if load is None:
            return _plan(self, state, live, ctx)
        # That function checks nothing, and would fail on another set-up's state once the model had been written.
        path = (*self.path, process_key(ctx.rank))
        if not isinstance(state, Mapping) or live.keys() - state.keys():
            raise self.wrong_section(section._replace(state=state))
        ctx.report.compare(state, live, path, builtin=False)

        def check_shape(value: Any, where: Path) -> None:
            if is_dense(value) and (saved := find(state, where)) is not None:
                ctx.report.fits(saved, value.shape, value.dtype, (*path, *where))

        rebuild(live, check_shape)
        return StatePlan(load, state, live, CPU)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        return CustomTarget(self.obj, self.path).describe_local(ctx)

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        return CustomTarget(self.obj, self.path).check_local(saved, reason, ctx)


class ValueTarget(Target):
    """A bool, number or string, or a list of plain values. A load returns the saved one in `LoadResult.values`."""

    kind = "value"

    def describe(self, ctx: GetContext) -> Described:
        return Described(as_plain(self.obj))

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        # Hand-written checkpoints often have a tensor of one element for a number.
        value = rebuild(section.state, lambda value, _: value.number if _is_number(value) else value)
        is_list = isinstance(self.obj, (list, tuple))
        if is_list and isinstance(value, (list, tuple)) and not self.obj and not is_plain(value):
            # An empty list may also be one of targets, such as the optimizers of a job that has none.
            for position in range(len(value)):
                ctx.report.unexpected((*self.path, position))
        elif is_plain(value) and isinstance(as_plain(value), list if is_list else PLAIN_VALUES):
            ctx.values[self.path] = as_plain(value)
        else:
            wanted = "a list of plain values" if is_list else "a bool, number or string"
            raise StateMismatchError(at(self.path, f"should be {wanted}, and is {describe(section.state)}."))
        return None


def _is_number(saved: Any) -> bool:
    return isinstance(saved, SavedTensor) and saved.number is not None


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` has only bools, numbers, strings and `None`, in lists and dicts."""
    if isinstance(value, (Mapping, list, tuple)) and not has_state(value):
        items = value.values() if isinstance(value, Mapping) else value
        return depth < MAX_DEPTH and all(is_plain(item, depth + 1) for item in items)
    return value is None or isinstance(value, (*PLAIN_VALUES, np.generic))


def as_plain(value: Any) -> Any:
    """A copy of a value that `is_plain`, with lists for its tuples and Python's numbers for NumPy's."""
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items() if key != HEADER}
    return list(map(as_plain, value)) if isinstance(value, (list, tuple)) else from_numpy(value)


class StepTarget(Target):
    """`Accelerator.step`, which counts batches to tell when gradient accumulation ends. Its object is the accelerator."""

    kind = "step"
    load_order = 2

    def describe(self, ctx: GetContext) -> Described:
        return Described(self.obj.step)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        if type(section.state) is not int:
            raise StateMismatchError(at(self.path, f"should be an integer, and is {describe(section.state)}."))
        return CallPlan(lambda: self._set(section.state, ctx))

    def _set(self, step: int, ctx: LoadContext) -> None:
        accelerator, length = self.obj, self.obj.gradient_accumulation_steps
        # The optimizers' load has already set how many batches the pending gradients are from, and that has to stay. The
        # saved step may say otherwise, since its run may have had another accumulation length.
        batches = (accelerator.step if accelerator._optimizers else step) % length
        if step % length != batches:
            why = (
                f"By the saved count, {step % length} batches of an accumulation of {length} were done, but there are "
                f"gradients of {batches}. The next step comes after {length - batches} more."
            )
            ctx.warnings.append(at(self.path, why))
        accelerator.step = step if step % length == batches else batches
        accelerator.gradient_state._set_sync_gradients(batches == 0)
