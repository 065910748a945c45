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
"""The pipeline of `Accelerator.load_from_state_dict`: read, check, allocate, and only then write."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..api import LoadResult
from ..engines import engine_class
from ..errors import ProcessLostError, StateMismatchError, name_processes
from ..format.bound import is_bound
from ..format.layout import Path, show
from ..geometry.shard import CPU
from ..objects.base import CallPlan, LoadPlan, Target
from ..objects.context import LoadContext
from ..objects.report import check_own_pieces
from ..targets import Targets, open_call
from ..transport import runtime_for
from ..transport.call import Call, without_autograd
from .deliver import plan_deliveries
from .fetch import allow_fetching
from .pages import Pages
from .reconcile import ONE_STATE, reconcile
from .source import Outline, Source, check_arguments, is_empty
from .stages import join_reports


if TYPE_CHECKING:
    from ...accelerator import Accelerator


@without_autograd()
def load_state(
    accelerator: Accelerator, state: Any, into: Any, *, strict: bool, map_location: Any, trainable_only: bool
) -> tuple[LoadResult, list[str]]:
    """Load `state` into `into`. Also returns the warnings to give."""
    strict, trainable_only, given = bool(strict), bool(trainable_only), not is_empty(state)

    def read_arguments(call: Call) -> Targets:
        default_device(map_location, accelerator.device, accelerator.num_processes)
        check_arguments(state, into)
        is_main = call.comm.rank == 0
        call.flags = [given and is_main, given and not is_main, not given, state is None]
        return Targets(into, accelerator)

    options = f"{strict=}, {map_location=}, {trainable_only=}"
    call, targets = open_call(accelerator, "load_from_state_dict", options, read_arguments)
    device = default_device(map_location, accelerator.device, accelerator.num_processes)
    from_main = _main_is_source(call, given)

    with call.step():
        ctx = LoadContext(
            accelerator, call, targets.models, trainable_only, strict=strict, device=device, from_main=from_main
        )
        source = None if from_main and ctx.rank else Source(state, targets, ctx)
        pages = Pages(source.tensors if source else (), stacks=from_main)
        blob = pickle.dumps(source.outline) if source and from_main else b""
    if from_main:
        blob = call.comm.broadcast(blob)
    elif source:
        reconcile(source, targets, ctx)

    allow_fetching(ctx, source.tensors if source else ())
    with call.step() as checking:
        plans = _check(source.outline if source else pickle.loads(blob), targets, ctx)
        result = ctx.report.result
        checking.compare = repr([result.missing_keys, result.unexpected_keys])
    agree = not checking.differs or join_reports(ctx.report, call) or targets.one_sided
    with call.step() as allocating:
        ctx.report.raise_if_any()
        ctx.engine.before_load()
        mover = ctx.runtime.mover(sends=from_main)
        reads = {target: plan.allocate(ctx) for target, plan in plans.items()}
        for target in () if from_main else plans:
            check_own_pieces(reads[target], target.path)
        allocating.compare = repr([target.path for target in plans])
    if allocating.differs or not agree:
        raise StateMismatchError(
            f"The processes do not agree on what the state has, and nothing was loaded. {ONE_STATE}"
        )

    deliveries = plan_deliveries(list(reads.values()), source.tensors if source else (), from_main, call, mover)
    _write(plans, deliveries, ctx)
    pages.release()
    if ctx.runtime.is_lazy:
        # Otherwise what hooks and custom objects copied would become part of the first training step's graph.
        with call.step("Every target had been written by then."):
            ctx.runtime.run_pending()
    call.comm.leave()
    ctx.report.result.values = targets.values(ctx.values)
    return ctx.report.result, ctx.warnings


def default_device(map_location: Any, device: torch.device, num_processes: int) -> torch.device:
    """Where tensors with no live counterpart go."""
    if map_location is None:
        return device if num_processes > 1 else CPU
    if not isinstance(map_location, str) or map_location not in ("cpu", "on_device"):
        raise TypeError(f"`map_location` must be `None`, `'cpu'` or `'on_device'`, not {map_location!r}.")
    return device if map_location == "on_device" else CPU


def _main_is_source(call: Call, given: bool) -> bool:
    main_has, others_have, some_lack, some_none = call.flags
    if main_has and not others_have:
        return call.comm.size > 1
    if others_have and some_lack:
        lacking = [rank for rank, blob in enumerate(call.comm.all_gather(bytes([given]))) if not blob[0]]
        raise ValueError(
            f"No state was passed on {name_processes(lacking)}, but on others. Pass it on the main process alone, with "
            "`None` on all others, or pass it on every process."
        )
    if some_none:
        raise TypeError("`state_dict` is `None` on the main process, which needs the state to load.")
    return False


def _check(outline: Outline, targets: Targets, ctx: LoadContext) -> dict[Target, LoadPlan]:
    """A plan for each target that has something to load, in the order of loading."""
    report = ctx.report
    by_path = {target.path: target for target in targets.all}
    for path, header in outline.absent.items():
        if path in by_path:
            by_path[path].check_absent(header, ctx)
        elif any(inner[: len(path)] == path for inner in by_path):
            report.missing(path)
    for path in outline.unexpected:
        report.unexpected(path)
    for path, why in outline.skipped.items():
        if why:
            ctx.skip(path, why)
        else:
            report.skipped(path)
    if outline.absent and not outline.sections:
        report.hint("If this is the state of one object, pass that object as the second argument.")

    plans = {}
    # Models first, since their load can change the shapes that an optimizer has to fit.
    for target in sorted(targets.all, key=lambda target: target.kind != "model"):
        plan = None
        try:
            if target.path in outline.sections:
                section = outline.sections[target.path]
                plan = (target.check_bound if is_bound(section.state) else target.check)(section, ctx)
        except StateMismatchError as error:
            report.mismatch((), str(error))
        # A process that lacks a target cannot know whether the others have anything to write to it.
        if plan or targets.one_sided:
            plans[target] = plan or CallPlan(lambda: None)
    _excuse(outline.unsaved, ctx)
    return {target: plans[target] for target in sorted(plans, key=lambda target: target.load_order)}


def _excuse(unsaved: list[Path], ctx: LoadContext) -> None:
    """Those of `unsaved` that no tied weight has stood in for are skipped, not missing."""
    result, keys = ctx.report.result, set(map(show, unsaved))
    if skipped := [key for key in result.missing_keys if key in keys]:
        result.missing_keys = [key for key in result.missing_keys if key not in keys]
        result.skipped_keys += skipped
        ctx.warnings.append(
            f"{len(skipped)} entries, such as {skipped[0]}, were skipped and stay as they are, since the model's "
            "library does not save them."
        )


def _write(plans: dict[Target, LoadPlan], deliveries: list[Callable[[], None]], ctx: LoadContext) -> None:
    done: list[str] = []
    for (target, plan), deliver in zip(plans.items(), deliveries):
        name = show(target.path) or f"the {target.kind}"
        note = (
            f"This happened while loading {name}, which may be partly written. "
            f"Loaded by then: {', '.join(done) or 'nothing'}. The other targets are unchanged."
        )
        try:
            with ctx.call.step(note):
                deliver()
            with ctx.call.step(note):
                plan.commit(ctx)
        except ProcessLostError:
            raise
        except RuntimeError:
            # The engine's copies must follow what was written, also if that is only a part.
            plan.refresh(ctx)
            raise
        if target.needs_refresh:
            with ctx.call.step(note):
                plan.refresh(ctx)
        done.append(name)
