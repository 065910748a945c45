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

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import NotReshardableError, StateMismatchError
from ..format.layout import Path, at, show
from ..format.non_reshardable import reason_of, with_advice
from ..objects.base import CallPlan, LoadPlan, Target
from ..objects.context import LoadContext
from ..objects.local import NonReshardableTarget
from ..transport.deliver import ReadItem
from .replicas import apply_own_values
from .saved import Outline
from .targets import Targets


Plans = dict[Target, LoadPlan]


def check_models(targets: Targets, outline: Outline, ctx: LoadContext) -> tuple[Plans, dict[Target, list[ReadItem]]]:
    """
    Models come first, since their load can change the shapes that an optimizer has to fit. Also returns the reads for
    each model whose check needs the values of some tensors, as a dry run of its load hooks does.
    """
    _report_unmatched(targets, outline, ctx)
    apply_own_values(outline.sections, outline.own_values, ctx.rank)
    ctx.values.update({path: outline.sections[path].state for path in outline.new_values})
    plans = _check([target for target in targets.own if target.kind == "model"], outline, ctx)
    reads = {}
    for target, plan in plans.items():
        with _reporting(ctx):
            if (needed := plan.values_to_check(ctx)) is not None:
                reads[target] = needed
    return plans, reads


def check_the_rest(model_plans: Plans, targets: Targets, outline: Outline, ctx: LoadContext) -> Plans:
    """Once those values have arrived: a plan for each target that has something to load, in the order of loading."""
    for plan in model_plans.values():
        with _reporting(ctx):
            plan.finish_check(ctx)
    plans = model_plans | _check([target for target in targets.own if target.kind != "model"], outline, ctx)
    for why, unsaved in outline.unsaved.items():
        _excuse_unsaved(unsaved, why, ctx)
    if targets.on_some_ranks:
        # A process that lacks a target cannot know whether the others have anything to write to it. So every process
        # takes the steps of every target, if only to do nothing.
        plans = {target: plans.get(target, CallPlan(lambda: None)) for target in targets.all}
    return {target: plans[target] for target in sorted(plans, key=lambda target: target.load_order)}


def _check(targets: list[Target], outline: Outline, ctx: LoadContext) -> Plans:
    plans = {}
    for target in targets:
        if other := outline.other_count.get(target.path):
            outcome = "Every process gets the main process's." if other.can_load else "It was skipped."
            ctx.warnings.append(at(target.path, f"{other.reason} {outcome}"))
            if not other.can_load:
                target.refuse_count(other.reason, ctx)
                continue
        if section := outline.sections.get(target.path):
            reason = reason_of(section.state)
            checker = target if reason is None else NonReshardableTarget(target, reason)
            with _reporting(ctx):
                if plan := checker.check(section, ctx):
                    plans[target] = plan
    return plans


@contextmanager
def _reporting(ctx: LoadContext) -> Iterator[None]:
    try:
        yield
    except StateMismatchError as error:
        # The other targets are still checked, so that one error lists every problem.
        ctx.report.mismatch((), str(error))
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
    for path, contents in outline.found_instead.items():
        if any(show(key) in ctx.report.result.missing_keys for key in outline.absent if key[:-1] == path):
            ctx.report.hint(
                f"Under {show(path)!r}, the state has {contents}." if path else f"The state is {contents}."
            )
    for hint in outline.hints:
        ctx.report.hint(hint)
    if outline.absent and not outline.sections:
        ctx.report.hint("If this is the state of one object, pass that object as the second argument.")


def _excuse_unsaved(unsaved: list[Path], why: str | None, ctx: LoadContext) -> None:
    """A model's library leaves some keys out of its files. Those that no tied weight has supplied count as skipped."""
    result, keys = ctx.report.result, set(map(show, unsaved))
    if skipped := [key for key in result.missing_keys if key in keys]:
        result.missing_keys = [key for key in result.missing_keys if key not in keys]
        result.skipped_keys += skipped
        if why:
            ctx.warnings.append(
                f"{len(skipped)} entries, such as {skipped[0]}, were skipped and stay as they are, since {why}"
            )
