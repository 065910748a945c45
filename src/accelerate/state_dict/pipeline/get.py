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
"""`Accelerator.get_state_dict`: each process describes the state that it holds, and then the tensors are copied out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ..collector import collector_paused
from ..errors import NotReshardableError
from ..files import job
from ..format.layout import HEADER, new_header
from ..format.non_reshardable import with_advice
from ..format.placements import as_header, with_header
from ..format.tree import find
from ..objects.base import Target
from ..objects.context import Described, GetContext
from ..objects.local import NonReshardableTarget
from ..objects.optimizer.initial import forget_initial
from ..objects.scaler import ENGINE_SCALES_LOSS
from ..objects.scheduler import unsaved_schedules
from ..transport.call import Call, without_autograd
from ..transport.gather import gather, merge_keys
from .agree import Verdict, reconcile_ranks
from .facts import described_facts
from .gradients import add_gradients
from .pack import pack
from .replicas import add_own_values, replicas_of
from .stages import align_groups
from .targets import AbsentTarget, Node, Targets, open_call
from .writers import fingerprints, note_writers, trained_values


if TYPE_CHECKING:
    from ...accelerator import Accelerator


_HOOKS_PASSED_BY = (
    "Hooks from `register_save_state_pre_hook` write to the folder of `save_state`, and do not run here, so the state "
    "lacks whatever only they save, such as an EMA. Pass those objects to `accelerator.register_for_checkpointing`, "
    "and remove the hooks, or name the targets in a dict."
)


@dataclass(frozen=True)
class GetOptions:
    """The arguments of `Accelerator.get_state_dict` that must be the same on every process."""

    form: str = "full"
    all_processes: bool = False
    trainable_only: bool = False
    dtype: torch.dtype | None = None

    def check(self) -> None:
        if self.form not in ("full", "sharded"):
            raise ValueError(f"`form` must be 'full' or 'sharded', not {self.form!r}.")
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise TypeError(
                f"`dtype` must be a floating-point `torch.dtype`, such as `torch.bfloat16`, not {self.dtype!r}."
            )
        if self.form == "sharded" and self.all_processes:
            raise ValueError(
                "`all_processes=True` gives everyone whole tensors, so it cannot go with `form='sharded'`."
            )


@collector_paused()
@without_autograd()
def get(accelerator: Accelerator, obj: Any, options: GetOptions, unwrap: bool, out: Any) -> tuple[Any, list[str]]:
    """The state of `obj`, and the warnings to give."""
    # 1. Wait for every process, and make sure that all have made the same call.
    call, targets = open_call(accelerator, "get_state_dict", vars(options), obj, lambda: _check(options, unwrap, out))

    # 2. Describe the state, with a shard in place of each tensor. No data moves yet.
    described, ctx = describe_everywhere(accelerator, call, targets, options)

    # 3. Copy the tensors. In the sharded form each process keeps its own, and in the full form they are gathered.
    if options.form == "sharded":
        with call.step():
            state, contents = pack(described, call, out)
        if call.comm.size > 1:
            note_writers(state, contents, call.exchange(lambda: fingerprints(contents)), call.comm.rank)
    else:
        # The main process first learns of the entries that only others have. Both of these are collectives.
        merge_keys(call, [find(described.state, path) for path in described.per_process_keys], to_all=False)
        outline = with_header(described.state, as_header(described.placements))
        state, result = gather(outline, call, options.all_processes, out)
        job.note_snapshot(result.tensors())

    call.comm.leave()
    return state, ctx.warnings


def describe_everywhere(
    accelerator: Accelerator, call: Call, targets: Targets, options: GetOptions
) -> tuple[Described, GetContext]:
    """This process's part of the state, in a layout that all processes have agreed on."""
    with call.step() as step:
        ctx = GetContext(accelerator, call, targets.models, options.trainable_only, options.dtype)
        ctx.engine.before_get()
        parts = {target: _describe(target, options.form, ctx) for target in targets.own}
        described = _assemble(targets, parts, options.form, ctx)
        if targets.is_everything:
            ctx.warnings += unsaved_schedules(targets.own, described.state)
            if accelerator._save_model_state_pre_hook:
                ctx.warnings.append(_HOOKS_PASSED_BY)
        step.flag = any(ctx.gradients.values())
        if ctx.size > 1:
            replicas = {t: replicas_of(t, part, ctx) for t, part in parts.items() if not part.not_reshardable}
            step.compare = repr(described_facts(parts, replicas, ctx, thorough=False))

    # Usually the processes hold shards or replicas of the same tensors, and there is nothing more to do. But they may be
    # pipeline stages, or have values of their own, and state that cannot be resharded may make other targets so too.
    if step.differs or (ctx.size > 1 and any(part.not_reshardable for part in parts.values())):
        everyone = call.exchange(lambda: described_facts(parts, replicas, ctx, thorough=True))
        with call.step():
            verdict = reconcile_ranks(everyone)
            described = _apply_verdict(verdict, targets, parts, options.form, ctx)
            if verdict.own_values:
                own = [path for each in replicas.values() for path in each if path in verdict.own_values]
                add_own_values(described, own, ctx)

    # In the middle of gradient accumulation, the processes also average the gradients that they have so far.
    if step.any_flag:
        add_gradients(described, options.form, ctx)
    return described, ctx


def _check(options: GetOptions, unwrap: bool, out: Any) -> None:
    if not unwrap:
        raise ValueError("`unwrap=False` takes one model and no other option. All else gives the bare model's names.")
    options.check()
    if out is not None and not isinstance(out, (Mapping, list, tuple)):
        raise TypeError(f"`out` must be an earlier result of the same call, not a `{type(out).__name__}`.")
    # `out` is about to be overwritten. Waiting before the first collective lets the others wait without a device.
    job.wait_for_writes_of(out)


def _describe(target: Target, form: str, ctx: GetContext) -> Described:
    try:
        return target.describe(ctx)
    except NotReshardableError as error:
        return _describe_as_it_is(target, with_advice(error), form, ctx)


def _describe_as_it_is(target: Target, reason: str, form: str, ctx: GetContext) -> Described:
    """State that cannot be mapped back to whole tensors has no full form. The sharded form keeps each process's own."""
    if form == "full":
        raise NotImplementedError(reason)
    return NonReshardableTarget(target, reason).describe(ctx)


def _apply_verdict(
    verdict: Verdict, targets: Targets, parts: dict[Target, Described], form: str, ctx: GetContext
) -> Described:
    """Bring this process's description into line with what the processes have decided together."""
    for target, part in parts.items():
        if target.path in verdict.not_reshardable and not part.not_reshardable:
            parts[target] = _describe_as_it_is(target, verdict.not_reshardable[target.path], form, ctx)
        elif target.path in verdict.groups:
            if len(part.state["param_groups"]) != len(verdict.groups[target.path]):
                forget_initial(part.state)
            part.state["param_groups"] = align_groups(part.state["param_groups"], verdict.groups[target.path])
    ctx.warnings += verdict.warnings
    described = _assemble(targets, parts, form, ctx)
    return replace(
        described, per_process_keys=list(dict.fromkeys(described.per_process_keys + verdict.per_process_keys))
    )


def _assemble(targets: Targets, parts: Mapping[Target, Described], form: str, ctx: GetContext) -> Described:
    """Nest the targets' descriptions as the targets were nested, under one header."""
    whole, header = Described(_nested(targets.tree, parts)), new_header(ctx.size)
    for target, part in parts.items():
        if form == "sharded":
            whole.trained += trained_values(target, part, ctx)
        whole.per_process_keys += part.per_process_keys
        whole.placements.update(part.placements)
        for key, entries in part.header.items():
            header.setdefault(key, {}).update(entries)
    if ctx.engine.traits.scales_loss:
        header[ENGINE_SCALES_LOSS] = True
    if not isinstance(targets.tree, Target) or targets.tree.has_header:
        whole.state = {**whole.state, HEADER: {**whole.state.get(HEADER, {}), **header}}
    return whole


def _nested(node: Node, parts: Mapping[Target, Described]) -> Any:
    if isinstance(node, dict):
        return {
            key: _nested(child, parts) for key, child in node.items() if not isinstance(child, AbsentTarget | None)
        }
    if isinstance(node, list):
        return [_nested(child, parts) for child in node]
    return None if node is None else parts[node].state
