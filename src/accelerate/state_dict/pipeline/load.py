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
`Accelerator.load_from_state_dict`: read, check, allocate, and only then write.

No target changes before the last part of `load`, so a state that does not fit, or a lack of memory, leaves the job as it was.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..api import LoadResult
from ..collector import collector_paused, collector_running
from ..errors import FILE_ERRORS, ProcessLostError
from ..files import job
from ..files.progress import progress_bar
from ..format.layout import show
from ..geometry.boxes import volume
from ..geometry.shard import CPU, SavedTensor, Shard, whole_shard
from ..objects.base import LoadPlan, Target
from ..objects.context import LoadContext
from ..objects.report import Report, check_own_pieces
from ..transport.call import Call, without_autograd
from ..transport.comm import BUCKET_BYTES
from ..transport.deliver import ReadItem, plan_deliveries
from ..transport.gather import gather, merge_keys
from ..transport.heap import HeapLimit
from .agree import main_is_source, require_same_save
from .check import Plans, check_models, check_the_rest
from .facts import given, report_facts, saved_facts, verdict_of_checks
from .pretrained.copies import check_copies
from .saved import SavedState, read_sections
from .stages import join_matches, join_reports
from .targets import kind_of, open_call


if TYPE_CHECKING:
    from ...accelerator import Accelerator


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `Accelerator.load_from_state_dict` that must be the same on every process."""

    strict: bool
    map_location: str | None
    trainable_only: bool


@collector_paused()
@without_autograd()
def load(accelerator: Accelerator, state: Any, into: Any, options: LoadOptions) -> tuple[LoadResult, list[str]]:
    """Load `state` into `into`. Also returns the warnings to give."""
    # 1. Wait for every process, make sure that all have made the same call, and learn which were given a state.
    call, targets = open_call(
        accelerator, "load_from_state_dict", vars(options), into, lambda: _check(state, into, options)
    )
    who_has_state = call.exchange(lambda: given(state))

    # 2. Cut the state into a section for each target. Either the main process reads for all, or each reads for itself.
    with call.step() as step:
        from_main = main_is_source(who_has_state)
        device = default_device(options.map_location, accelerator.device, accelerator.num_processes)
        ctx = LoadContext(
            accelerator, call, targets.models, options.trainable_only, Report(options.strict), device, from_main
        )
        saved = SavedState() if from_main and ctx.rank else read_sections(state, targets, ctx)
        pickled_outline = pickle.dumps(saved.outline) if from_main else b""
        if not from_main and ctx.size > 1:
            step.compare = repr(saved_facts(saved, targets, ctx, thorough=False))
            step.flag = saved.is_from_later_node()
    if step.any_flag:
        _count_processes_of_all_nodes(saved.random_states(targets), call)
    if step.differs:
        everyone = call.exchange(lambda: saved_facts(saved, targets, ctx, thorough=True))
        with call.step():
            ctx.warnings += require_same_save(everyone)

    # 3. Give every process the whole outline of the state: its keys, shapes and plain values, without tensor data.
    if from_main:
        pickled_outline = call.comm.broadcast(pickled_outline)
    elif saved.save_ids:
        merge_keys(call, saved.per_process_dicts(targets), to_all=True)

    # 4. Check each target against its section. Only load hooks and quantized weights need tensor data for that.
    with call.step() as step:
        outline = pickle.loads(pickled_outline) if from_main and ctx.rank else saved.outline
        plans, values_needed = check_models(targets, outline, ctx)
        step.flag = bool(values_needed)
    if step.any_flag:
        _deliver_values_to_check(plans, values_needed, saved.tensors, ctx)
    with call.step() as step:
        # The copies for a dry run are freed before anything else is allocated.
        values_needed.clear()
        plans = check_the_rest(plans, targets, outline, ctx)
        step.compare = verdict_of_checks(plans, ctx.report)
        step.flag = bool(outline.copies)
    if step.any_flag:
        check_copies(targets.own, outline.copies, ctx)
    # Pipeline stages each use some keys, so they judge the rest together.
    reports = call.exchange(lambda: report_facts(plans, ctx.report)) if step.differs else None

    # 5. Raise what the checks have found, or make room for everything. If the main process reads for all, a gather and
    # a broadcast then settle what it sends to whom.
    with call.step() as allocating:
        if reports:
            ctx.report.set_keys(*join_reports(reports, options.strict, bool(targets.on_some_ranks)))
            ctx.report.matched = join_matches(reports, targets.on_some_ranks)
        ctx.report.raise_if_any()
        ctx.engine.before_load()
        mover = call.runtime.mover(sends=from_main)
        reads = [_require_own_pieces(plan.allocate(ctx), target, ctx) for target, plan in plans.items()]
        allocating.flag = any(plan.gathers for plan in plans.values())
    deliveries = plan_deliveries(reads, saved.tensors, from_main, call, mover)

    # 6. Write the targets, one after the other.
    sizes = (volume(box) * shard.dtype.itemsize for items in reads for _, shard in items for box in shard.boxes)
    heap = HeapLimit(BUCKET_BYTES)
    with progress_bar("Loading the state", sizes) as mover.on_copy:
        for position, ((target, plan), deliver) in enumerate(zip(plans.items(), deliveries)):
            hooks_need_gather = allocating.any_flag and target.kind == "model"
            _write(target, plan, deliver, hooks_need_gather, _progress(target, list(plans)[:position]), ctx)
            heap.keep()
    # Weights alone, such as pretrained ones, are how a run starts. Anything more means that it has resumed.
    if any(target.kind != "model" for target in plans):
        job.note_progress()
    if call.runtime.is_lazy:
        # Otherwise what hooks and custom objects copied would become part of the first training step's graph.
        with call.step("Every target had been written by then."):
            call.runtime.run_pending()

    call.comm.leave()
    ctx.report.result.values = targets.values(ctx.values)
    return ctx.report.result, ctx.warnings


def _count_processes_of_all_nodes(random_states: list[dict[str, Any]], call: Call) -> None:
    """After `save_on_each_node`, each node has read its own folder. Only the last one shows the number of processes."""
    counts = call.exchange(lambda: max((state["num_processes"] for state in random_states), default=0))
    for state in random_states:
        state["num_processes"] = max(counts)


def _write(
    target: Target, plan: LoadPlan, deliver: Callable[[], None], gathers: bool, progress: str, ctx: LoadContext
) -> None:
    """Deliver the tensors, gather those that load hooks need whole, commit, and refresh the engine's copies."""
    try:
        with ctx.call.step(progress) as step:
            deliver()
            step.flag = plan.has_stale_data()
        if step.any_flag:
            plan.mark_stale()
        if gathers:
            with ctx.call.step(progress):
                _gather_pieces({target: plan}, ctx)
        with ctx.call.step(progress), collector_running() if plan.runs_user_code else nullcontext():
            plan.commit(ctx)
    except ProcessLostError:
        raise
    except (RuntimeError, *FILE_ERRORS):
        # A step raises on every process, so all come here. The engine's copies must follow a partial write too.
        plan.refresh(ctx)
        raise
    if target.needs_refresh:
        with ctx.call.step(progress):
            plan.refresh(ctx)


def _deliver_values_to_check(
    plans: Plans, needed: Mapping[Target, list[ReadItem]], tensors: Sequence[SavedTensor], ctx: LoadContext
) -> None:
    """Every process takes part, also one whose own checks need nothing, such as another pipeline stage."""
    with ctx.call.step() as step:
        mover = ctx.runtime.mover(sends=ctx.from_main)
        reads = [read for target, own in needed.items() for read in _require_own_pieces(own, target, ctx)]
        step.flag = any(plan.gathers for plan in plans.values())
    (deliver,) = plan_deliveries([reads], tensors, ctx.from_main, ctx.call, mover)
    with ctx.call.step():
        deliver()
    if step.any_flag:
        _gather_pieces(plans, ctx)


def _gather_pieces(plans: Plans, ctx: LoadContext) -> None:
    """Carry out the plans' `gathers`, which give load hooks whole tensors of which each process has only a piece."""
    call = ctx.call
    with call.step():
        pieces = {(t.path, key): piece for t, plan in plans.items() for key, piece in plan.own_pieces().items()}
        names = {piece: name for name, piece in pieces.items()}
        reads = [read for plan in plans.values() for read in plan.gathers]
        lacking = {names[piece]: to for piece, to in reads if not piece.is_complete}
    # Processes may ask for different tensors. Each offers its piece, if it has one, of all that any has asked for.
    requests = call.exchange(lambda: {name: Shard(to.shape, to.dtype) for name, to in lacking.items()})
    offer = {name: pieces.get(name, blank).astype(blank.dtype) for each in requests for name, blank in each.items()}
    wholes, _ = gather(offer, call, True, out={name: to.views[0] for name, to in lacking.items() if to.is_whole})
    with call.step():
        # A tensor that was passed as `out` has its values by now, and torch skips a copy of a tensor onto itself.
        copies = [(piece if piece.is_complete else whole_shard(wholes[names[piece]]), to) for piece, to in reads]
        ctx.runtime.mover(sends=False).run(copies=(((to, source), to.boxes, to.dtype) for source, to in copies))


def _require_own_pieces(reads: list[ReadItem], target: Target, ctx: LoadContext) -> list[ReadItem]:
    """Returns `reads`, or raises if this process reads for itself and was not given the pieces that they need."""
    if not ctx.from_main:
        check_own_pieces(reads, target.path)
    return reads


def _progress(target: Target, done: list[Target]) -> str:
    """What an error adds once writing has begun, since the job is then no longer as it was."""
    *loaded, current = (show(each.path) or f"the {each.kind}" for each in (*done, target))
    return (
        f"This happened while loading {current}, which may be partly written. "
        f"Loaded by then: {', '.join(loaded) or 'nothing'}. The other targets are unchanged."
    )


def default_device(map_location: str | None, device: torch.device, num_processes: int) -> torch.device:
    """Where saved tensors go that have no live counterpart to take a device from."""
    if map_location is None:
        return device if num_processes > 1 else CPU
    return device if map_location == "on_device" else CPU


def _check(state: Any, into: Any, options: LoadOptions) -> None:
    location = options.map_location
    if location is not None and not (isinstance(location, str) and location in ("cpu", "on_device")):
        raise TypeError(f"`map_location` must be `None`, `'cpu'` or `'on_device'`, not {location!r}.")
    if isinstance(state, (str, bytes, os.PathLike)):
        raise TypeError(
            "`load_from_state_dict` takes a dict, not a path. Read the file first, with "
            "`accelerate.utils.read_state_dict(path)`."
        )
    should_be_states = [state]
    if isinstance(state, Mapping) and isinstance(into, Mapping):
        should_be_states += [state[key] for key in into if key in state]
    if any(map(kind_of, should_be_states)):
        raise TypeError(
            "The first argument holds live objects, where their state should be. The order of the arguments is "
            "`load_from_state_dict(state_dict, into)`."
        )
