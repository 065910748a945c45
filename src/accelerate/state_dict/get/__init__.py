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
"""The pipeline of `Accelerator.get_state_dict`: describe, then gather or pack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..api import NOT_GIVEN
from ..engines import engine_class
from ..format.layout import HEADER, at, new_header
from ..format.placements import as_header, with_header
from ..format.sample import sample
from ..format.sharded import pack
from ..format.subclass import with_records, with_tensors
from ..format.tree import find
from ..objects.base import AbsentTarget, Target
from ..objects.context import GetContext
from ..objects.custom import CustomTarget
from ..objects.scaler import ENGINE_SCALES_LOSS
from ..objects.scheduler import warn_of_unsaved_schedulers
from ..targets import Targets, open_call
from ..transport import runtime_for
from ..transport.call import Call, without_autograd
from .floor import Floor
from .gather import gather
from .stages import Holdings


if TYPE_CHECKING:
    from ...accelerator import Accelerator


@without_autograd()
def get_state(
    accelerator: Accelerator,
    obj: Any,
    *,
    unwrap: bool,
    form: str | None,
    all_processes: bool | None,
    trainable_only: bool | None,
    dtype: torch.dtype | None,
    out: Any,
) -> tuple[Any, list[str]]:
    """The state of `obj`, and the warnings to give."""
    out = None if out is NOT_GIVEN else out
    form, all_processes, trainable_only = "full" if form is None else form, bool(all_processes), bool(trainable_only)

    def read_arguments(call: Call) -> Targets:
        _check_options(unwrap, form, all_processes, dtype, out)
        return Targets(obj, accelerator)

    options = f"{form=}, {all_processes=}, {trainable_only=}, {dtype=}"
    call, targets = open_call(accelerator, "get_state_dict", options, read_arguments)

    described, ctx = describe(accelerator, call, targets, trainable_only, dtype, form == "sharded")
    placements = as_header(ctx.placements)
    if form == "sharded":
        with call.step():
            state, fill = pack(described, ctx.scattered, ctx.rank, ctx.size, {"save_id": call.id, **placements}, out)
            fill(ctx.runtime.mover(sends=False))
    else:
        unite(described, ctx)
        if ctx.has_subclasses:
            with call.step():
                out = with_records(out)
        state = gather(with_header(described, placements), call, all_processes, out)
        if ctx.has_subclasses:
            with call.step():
                state = with_tensors(state)
    call.comm.leave()
    return state, ctx.warnings


def describe(
    accelerator: Accelerator,
    call: Call,
    targets: Targets,
    trainable_only: bool,
    dtype: torch.dtype | None,
    sharded: bool = False,
) -> tuple[Any, GetContext]:
    """This process's state, with a shard in place of each tensor. No data moves."""
    with call.step() as describing:
        ctx = GetContext(accelerator, call, targets.models, trainable_only, dtype=dtype)
        floor = Floor(ctx, sharded)
        described = _describe(targets.tree, floor)
        if targets.is_everything:
            warn_of_unsaved_schedulers(described, ctx)
        if not isinstance(targets.tree, Target) or targets.tree.has_header:
            scaling = {ENGINE_SCALES_LOSS: True} if ctx.engine.scales_loss else {}
            described[HEADER] = {**described.get(HEADER, {}), **new_header(ctx.size), **ctx.header, **scaling}
        if ctx.size > 1:
            describing.compare = Holdings(targets, described, ctx).summary + floor.summary
    if describing.differs or (floor.reasons and ctx.size > 1):
        # First, since what the processes go on to compare depends on which targets are bound.
        described = floor.settle(targets.all, described)
        with call.step():
            holdings = Holdings(targets, described, ctx)
        holdings.compare()
    return described, ctx


def unite(described: Any, ctx: GetContext) -> None:
    """Give the main process the entries that only others have."""
    ctx.call.union([{} if (found := find(described, p)) is None else found for p in ctx.scattered], to_all=False)


def check_dtype(dtype: Any) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` must be a floating-point `torch.dtype`, such as `torch.bfloat16`, not {dtype!r}.")


def _check_options(unwrap: bool, form: str, all_processes: bool, dtype: Any, out: Any) -> None:
    if not unwrap:
        raise ValueError("`unwrap=False` takes one model and no other option. All else gives the bare model's names.")
    if form not in ("full", "sharded"):
        raise ValueError(f"`form` must be 'full' or 'sharded', not {form!r}.")
    if form == "sharded" and all_processes:
        raise ValueError("`all_processes=True` gives everyone whole tensors, so it cannot go with `form='sharded'`.")
    check_dtype(dtype)
    if out is not None and not isinstance(out, (Mapping, list, tuple)):
        raise TypeError(f"`out` must be an earlier result of the same call, not a `{type(out).__name__}`.")


def _describe(node: Any, floor: Floor) -> Any:
    if isinstance(node, dict):
        return {
            key: _describe(child, floor)
            for key, child in node.items()
            if not isinstance(child, (type(None), AbsentTarget))
        }
    if isinstance(node, list):
        return [_describe(child, floor) for child in node]
    return None if node is None else floor.describe(node)
