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
"""A learning-rate scheduler's own state, and how often it ticks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...scheduler import AcceleratedScheduler
from ..format.layout import HEADER, Path, at, show
from ..format.tree import dicts_with, find
from ..geometry.shard import CPU
from ..torch_adapter import has_scheduler
from .base import LoadPlan, Section, StatePlan, Target
from .context import Context, Described, GetContext, LoadContext
from .custom import as_plain, is_plain
from .report import Report, describe


# In the header: how often each scheduler stepped for each optimizer step. A prepared one steps once for each process.
TICKS = "scheduler_ticks"
# Lists with an item for each parameter group or inner scheduler.
_FIXED_LENGTH = ("base_lrs", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "_schedulers")
# The arguments that say how long a schedule or its phases are. They never change, and a load overwrites them.
_LENGTHS = ("T_max", "T_0", "total_steps", "total_iters", "total_size", "step_size", "milestones", "_milestones")
# Where `CyclicLR` has the attributes of its function, or `None`. Its load needs the key.
_SCALE_FN = "_scale_fn_custom"


class SchedulerTarget(Target):
    kind = "scheduler"
    types = (AcceleratedScheduler, LRScheduler)
    passed_as = "a scheduler"
    load_order = 2

    def _ticks(self, ctx: Context) -> int:
        """How many times it steps for each optimizer step."""
        prepared = [self.obj, *(s for s in ctx.accelerator._schedulers if getattr(s, "scheduler", None) is self.obj)]
        wrapper = next((s for s in prepared if isinstance(s, AcceleratedScheduler)), None)
        if wrapper is None or ctx.engine.steps_scheduler(wrapper):
            return 1
        return ctx.accelerator.num_processes if wrapper.step_with_optimizer and not wrapper.split_batches else 1

    def describe(self, ctx: GetContext) -> Described:
        described = ctx.describe(_without_code(self.obj.state_dict()), self.path, convert_numpy=True)
        described.header[TICKS] = {show(self.path): self._ticks(ctx)}
        return described

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = _without_code(self.obj.state_dict())
        if not isinstance(section.state, Mapping) or (live and not live.keys() & section.state.keys()):
            raise self.wrong_section(section)
        inner = getattr(self.obj, "scheduler", self.obj)
        closed = type(inner).__module__.startswith("torch.")
        saved = _without_code(dict(section.state))
        state = _fit(saved, live, closed, self.path, ctx.report)
        _warn_of_other_lengths(state, live, self.path, ctx)

        ticks = section.header.get(TICKS)
        then, now = ticks.get(show(section.saved_path)) if isinstance(ticks, Mapping) else None, self._ticks(ctx)
        if type(then) is int and then != now:
            ctx.warnings.append(
                at(
                    self.path,
                    f"The scheduler ticked {then} times for each optimizer step when it was saved, and ticks {now} "
                    "times now, so its schedule goes on at another pace. A prepared scheduler ticks once for each "
                    "process: rescale its position and length, or prepare it with "
                    "`Accelerator(step_scheduler_with_optimizer=False)` in both runs.",
                )
            )
        return StatePlan(self._load, state, live, CPU)

    def _load(self, state: dict[str, Any]) -> None:
        self.obj.load_state_dict(_with_inner_schedulers(state, self.obj.state_dict()))


def _warn_of_other_lengths(saved: Mapping[str, Any], live: Mapping[str, Any], path: Path, ctx: LoadContext) -> None:
    """A user who makes the run longer and resumes it expects the new length, and would get the saved one."""
    for where in dicts_with(live, "last_epoch"):
        for key in _LENGTHS:
            was, now = find(saved, (*where, key)), find(live, (*where, key))
            if was is not None and now is not None and is_plain([was, now]) and as_plain(was) != as_plain(now):
                why = (
                    f"The script sets this to {now}, and the saved run had {was}. The saved schedule goes on. To change "
                    "it, leave the scheduler out of the load, and step a new one as often as the saved one has stepped."
                )
                ctx.warnings.append(at((*path, *where, key), why))


def _without_code(state: Any) -> Any:
    """
    Some schedulers list their functions as state, and a warmup wrapper lists the scheduler that it hands over to. The
    new scheduler has its own of each, and files should not hold code.
    """
    if isinstance(state, LRScheduler):
        return _without_code(state.state_dict())
    if type(state) in (list, tuple):
        return type(state)(_without_code(item) for item in state)
    if type(state) is dict:
        return {
            key: _without_code(value)
            for key, value in state.items()
            if not (callable(value) or isinstance(value, Optimizer) or key == HEADER)
        }
    return state


def _with_inner_schedulers(saved: Any, live: Any) -> Any:
    """Load the schedulers in `live`, and put them in `saved` in place of their states. They drive the live optimizer."""
    if isinstance(live, LRScheduler) and type(saved) is dict:
        live.load_state_dict(_with_inner_schedulers(saved, live.state_dict()))
        return live
    if type(saved) in (list, tuple):
        return type(saved)(_with_inner_schedulers(item, find(live, (i,))) for i, item in enumerate(saved))
    if type(saved) is dict:
        return {key: _with_inner_schedulers(item, find(live, (key,))) for key, item in saved.items()}
    return saved


def _fit(
    saved: Mapping[str, Any], live: Mapping[str, Any], closed: bool, path: Path, report: Report
) -> dict[str, Any]:
    """What to load. `closed` says that the class has no attributes but those that a fresh one has."""
    state = dict(saved)
    # Private attributes and `verbose` come and go with torch's releases.
    for key in [*live, *saved]:
        if (key in live and key in saved) or str(key).startswith("_") or key == "verbose":
            continue
        if key in live:
            report.missing((*path, key))
            state[key] = live[key]
        elif closed:
            report.unexpected((*path, key))
            del state[key]
    # `_fit` looks into inner schedulers itself. Of another class's attributes, only the base class's are known.
    known = live.keys() - {"_schedulers", "lr_lambdas", "verbose"} if closed else {"last_epoch", "base_lrs"}
    report.compare(state, {key: value for key, value in live.items() if key in known}, path, builtin=closed)
    if _SCALE_FN in live and state.setdefault(_SCALE_FN, None) is not None and live[_SCALE_FN] is None:
        report.mismatch((*path, _SCALE_FN), f"should be None, and is {describe(state[_SCALE_FN])}.")
    for key in _FIXED_LENGTH:
        ours, theirs = live.get(key), state.get(key)
        if not isinstance(ours, list):
            continue
        if not isinstance(theirs, (list, tuple)) or len(theirs) != len(ours):
            found = f"{len(theirs)} items" if isinstance(theirs, (list, tuple)) else describe(theirs)
            report.mismatch((*path, key), f"has {found} in the state, and {len(ours)} items here.")
        elif key == "lr_lambdas" and not all(item is None or isinstance(item, Mapping) for item in theirs):
            report.mismatch((*path, key), "should be a list with `None` or a dict for each function.")
        elif key == "_schedulers" and not all(isinstance(item, Mapping) for item in theirs):
            report.mismatch((*path, key), "should be a list with a dict for each scheduler.")
        elif key == "_schedulers":
            state[key] = [_fit(a, b, closed, (*path, key, i), report) for i, (a, b) in enumerate(zip(theirs, ours))]
    return state


def unsaved_schedules(targets: Iterable[Target], described: Any) -> list[str]:
    """A message for each optimizer among `targets` with a scheduler that none of the other targets saves."""
    optimizers: list[Target] = []
    driven: list[Any] = []
    for target in targets:
        if target.kind == "optimizer":
            optimizers.append(target)
        elif target.kind != "model" and _has_schedule(find(described, target.path)):
            inner = getattr(target.obj, "scheduler", target.obj)
            # An object that saves a scheduler may not tell which optimizer that drives.
            driven += getattr(getattr(inner, "optimizer", None), "param_groups", [None])[:1]
    messages = []
    for target in optimizers:
        is_saved = any(group is None or any(group is own for own in target.obj.param_groups) for group in driven)
        # DeepSpeed's own scheduler is in the optimizer's header.
        if not is_saved and _is_scheduled(target.obj) and not _has_schedule(find(described, (*target.path, HEADER))):
            why = (
                "This optimizer has a scheduler that would not be saved, so a resumed run would start its schedule again. "
                "Pass the scheduler to `accelerator.register_for_checkpointing`, or name it among the targets in a dict."
            )
            messages.append(at(target.path, why))
    return messages


def _has_schedule(state: Any) -> bool:
    return next(dicts_with(state, "last_epoch"), None) is not None


def _is_scheduled(optimizer: Any) -> bool:
    """The scheduler may have been built on any of the wrappers that `prepare` and DeepSpeed add."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return has_scheduler(optimizer) or (inner is not optimizer and inner is not None and _is_scheduled(inner))
