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
"""Checks the outline of a state against the targets of a load. Nothing here communicates, or changes a target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..errors import NotReshardableError, StateMismatchError
from ..format.bound import reason_of, with_advice
from ..format.layout import Path, show
from ..objects.base import CallPlan, LoadPlan, Target
from ..objects.context import LoadContext
from ..objects.non_reshardable import NonReshardableTarget
from ..transport.deliver import ReadItem
from .facts import verdict_of_checks
from .saved import Outline
from .targets import Targets


class Checks:
    """
    The checks of one load. Problems go to `ctx.report`.

    Models come first, since their load can change the shapes that an optimizer has to fit. A model's check may need the
    values of some tensors, as a dry run of its load hooks does. The rest waits in `finish` until those have arrived.
    """

    def __init__(self, targets: Targets, outline: Outline, ctx: LoadContext) -> None:
        self._targets, self._outline, self._ctx = targets, outline, ctx
        self._is_finished = False
        # A plan for each target that has something to load. After `finish`, they are in the order of loading.
        self.plans: dict[Target, LoadPlan] = {}
        # The reads that must come before `finish`, for each model that has to wait.
        self.reads: dict[Target, list[ReadItem]] = {}
        _report_unmatched(targets, outline, ctx)
        self._check(target for target in targets.own if target.kind == "model")
        for target, plan in self.plans.items():
            with self._reporting():
                if (reads := plan.values_to_check(ctx)) is not None:
                    self.reads[target] = reads

    def finish(self) -> str:
        """Run the remaining checks, unless that has been done. Returns a verdict for the processes to compare."""
        targets, ctx = self._targets, self._ctx
        if not self._is_finished:
            self._is_finished = True
            self.reads = {}
            for plan in self.plans.values():
                with self._reporting():
                    plan.finish_check(ctx)
            self._check(target for target in targets.own if target.kind != "model")
            _excuse_unsaved(self._outline.unsaved, ctx)
            if targets.one_sided:
                # A process that lacks a target cannot know whether the others have anything to write to it. So every
                # process takes the steps of every target, if only to do nothing.
                self.plans = {target: self.plans.get(target, CallPlan(lambda: None)) for target in targets.all}
            self.plans = dict(sorted(self.plans.items(), key=lambda item: item[0].load_order))
        return verdict_of_checks(self.plans, ctx.report)

    def _check(self, targets: Iterable[Target]) -> None:
        for target in targets:
            if section := self._outline.sections.get(target.path):
                reason = reason_of(section.state)
                checker = target if reason is None else NonReshardableTarget(target, reason)
                with self._reporting():
                    if plan := checker.check(section, self._ctx):
                        self.plans[target] = plan

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StateMismatchError as error:
            # The other targets are still checked, so that one error lists every problem.
            self._ctx.report.mismatch((), str(error))
        except NotReshardableError as error:
            raise NotReshardableError(with_advice(error)) from None


def _report_unmatched(targets: Targets, outline: Outline, ctx: LoadContext) -> None:
    """Report the targets that the state has nothing for, and the entries of the state that no target is for."""
    own = {target.path: target for target in targets.own}
    for path, header in outline.absent.items():
        if path in own:
            own[path].check_absent(header, ctx)
        elif any(target.path[: len(path)] == path != target.path for target in targets.all):
            ctx.report.missing(path)
    for path in outline.unexpected:
        ctx.report.unexpected(path)
    for path, warning in outline.skipped.items():
        if warning:
            ctx.skip(path, warning)
        else:
            ctx.report.skipped(path)
    if outline.absent and not outline.sections:
        ctx.report.hint("If this is the state of one object, pass that object as the second argument.")


def _excuse_unsaved(unsaved: list[Path], ctx: LoadContext) -> None:
    """A model's library leaves some keys out of its files. Those that no tied weight has supplied count as skipped."""
    result, keys = ctx.report.result, set(map(show, unsaved))
    if skipped := [key for key in result.missing_keys if key in keys]:
        result.missing_keys = [key for key in result.missing_keys if key not in keys]
        result.skipped_keys += skipped
        ctx.warnings.append(
            f"{len(skipped)} entries, such as {skipped[0]}, were skipped and stay as they are, since the model's "
            "library does not save them."
        )
