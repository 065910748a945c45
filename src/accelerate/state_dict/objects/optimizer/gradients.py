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
In the middle of gradient accumulation, an optimizer's state also has the gradients that its next step is going to use:

    "pending_gradients": {name: tensor},
    "_accelerate": {"version": 2, "accumulation": {"length": 4, "batches": 1, "sparse": [name], "loss_scale": 1024.0}}

Each gradient is what one process would have from all the batches so far: averaged over the processes, not multiplied by
the loss scale, and in at least fp32. `length` is Accelerate's `gradient_accumulation_steps`, and `batches` how many of
those have been done. A script that accumulates by hand has a length of 1, and keeps its own count.

`engines/gradients.py` says where the live gradients are, and `pipeline/gradients.py` averages them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ...engines.gradients import Gradient, Gradients
from ...errors import StateMismatchError
from ...format.layout import GRADIENTS_VERSION, HEADER, at, process_key
from ...format.non_reshardable import reason_of
from ...geometry.boxes import Box
from ...geometry.shard import Shard
from ...torch_adapter import gradient_scale, has_spent_gradients
from ...transport.deliver import ReadItem
from ..context import Context, GetContext, LoadContext
from ..local import own_blocks
from .live import LiveOptimizer, is_trained


GRADIENTS = "pending_gradients"
ACCUMULATION = "accumulation"
_COUNTED_BY_HAND = (
    "These gradients were restored, but `accelerator.accumulate` had not counted their batches. If the script accumulates "
    "by hand, its own count has to go on too: save it, or count with `enumerate(dataloader, dataloader.batches_yielded)`."
)


@dataclass
class Accumulation:
    length: int
    batches: int
    # The parameters whose live gradients are sparse tensors. They are stored dense.
    sparse: list[str]
    # The scale of `accelerator.scaler`, if there is one.
    loss_scale: float | None


def _read_pending(live: LiveOptimizer, ctx: GetContext) -> dict[int, Gradient]:
    """The live gradients, unless they are only left over from the last step."""
    if live.prepared is not None and live.prepared._gradients_pending:
        return ctx.engine.gradients(live.local).read()
    # `accelerator.backward` has not run since the step, but the script may have called `loss.backward()` itself. It may
    # also keep the last step's gradients until its next batch, or zero them and keep the tensors.
    found = ctx.engine.gradients(live.local).read()
    if not found or (live.prepared is not None and has_spent_gradients(live.prepared)):
        return {}
    terms = (term for gradient in found.values() for term in (gradient.reduced, gradient.local) if term)
    return found if any(view.any() for term in terms for view in term.views) else {}


class PendingGradients:
    """The gradients of one optimizer in a get, as this process holds them."""

    def __init__(self, live: LiveOptimizer, ctx: GetContext) -> None:
        self.live = live
        self.batches = _batches_so_far(ctx.accelerator)
        found = _read_pending(live, ctx)
        self.by_name = {name: found[key] for name, key in _trained_keys(live).items() if key in found} if found else {}

    def __bool__(self) -> bool:
        return bool(self.batches or self.by_name)

    def scale(self, ctx: GetContext) -> float:
        """What the live gradients are multiplied by."""
        scaler = _scaler(ctx)
        own = gradient_scale(scaler, self.live.local.optimizer) if scaler else 1.0
        return own * ctx.engine.gradients(self.live.local).loss_scale({})

    def destinations(self, names: Collection[str], ctx: GetContext) -> dict[str, Shard]:
        """For each of `names` that this process has: the boxes that a load would fill here, which it therefore saves."""
        keys = {name: key for name, key in _trained_keys(self.live).items() if name in names}
        found = ctx.engine.gradients(self.live.local).layout(set(keys.values()))
        shards = {name: found[key] for name, key in keys.items()}
        return {name: Shard(shard.shape, _stored_dtype(shard.dtype), shard.boxes) for name, shard in shards.items()}

    def store(self, state: dict[str, Any], totals: dict[str, Shard], sparse: list[str], ctx: GetContext) -> None:
        """Add the averaged gradients, and the place in the accumulation, to the optimizer's described `state`."""
        scaler, length = _scaler(ctx), ctx.accelerator.gradient_accumulation_steps
        record = asdict(Accumulation(length, self.batches, sparse, scaler.get_scale() if scaler else None))
        state[HEADER] = {**state.get(HEADER, {}), "version": GRADIENTS_VERSION}
        if reason_of(state) is not None:
            # The state is not reshardable, so each process has an entry of its own. See `local.py`.
            own = state[process_key(ctx.rank)]
            own[GRADIENTS] = {name: own_blocks(total) for name, total in totals.items()}
            own["extras"][ACCUMULATION] = record
        else:
            state[GRADIENTS], state[HEADER][ACCUMULATION] = totals, record


@dataclass
class SavedGradients:
    """Replaces the live gradients with the saved ones. If the state has none, that clears them."""

    live: LiveOptimizer
    gradients: Gradients
    # What the engine itself will multiply the loss by after the load.
    engine_scale: float
    accumulation: Accumulation | None = None
    # By the name of a trained parameter: a saved tensor or, if the state is not reshardable, a list of blocks.
    by_name: dict[str, Any] = field(default_factory=dict)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        if not self.accumulation:
            return []
        keys = {name: id(self.live.known[name]) for name in self.by_name}
        destinations = self.gradients.allocate(set(keys.values()))
        scale, reads = self.engine_scale, []
        if scaler := _scaler(ctx):
            scale *= self.accumulation.loss_scale or scaler.get_scale()
        for name, saved in self.by_name.items():
            gradient: Gradient = destinations[keys[name]]
            pairs = [(saved, gradient.shard)]
            if type(saved) is list:
                blocks = own_blocks(gradient.shard)
                # ZeRO-1 and ZeRO-2 partition the slots alike, and yet keep other parts of the gradients.
                if [getattr(block, "shape", None) for block in saved] != [block.shape for block in blocks]:
                    why = "is bound to the engine and the stage that saved it, and this job keeps another part of it."
                    raise StateMismatchError(at((*self.live.path, GRADIENTS, name), why))
                pairs = list(zip(saved, blocks))
            reads += [(source, _scaled(shard, scale / gradient.weight)) for source, shard in pairs]
        return reads

    def commit(self, ctx: LoadContext) -> None:
        accelerator, saved, known = ctx.accelerator, self.accumulation, self.live.known
        self.gradients.commit({id(known[name]) for name in saved.sparse if name in known} if saved else ())
        if self.live.prepared is not None:
            self.live.prepared._gradients_pending = bool(self.by_name)
        if saved and saved.loss_scale and (scaler := _scaler(ctx)):
            # The gradients have been multiplied by this scale. The scaler's own state may be loaded later, or never.
            scaler.load_state_dict({**scaler.state_dict(), "scale": saved.loss_scale})
        if saved or self.live.prepared is not None:
            # The accumulation goes on from where the gradients are, or begins anew.
            batches = saved.batches if saved else 0
            if _batches_so_far(accelerator) != batches:
                accelerator.step = batches
            accelerator.gradient_state._set_sync_gradients(batches == 0)


def check_gradients(
    live: LiveOptimizer, header: dict[str, Any], by_name: Mapping[Any, Any] | None, in_blocks: bool, ctx: LoadContext
) -> SavedGradients:
    """
    `by_name` has the saved gradients under their live names, and is `None` if the state has no such entry. `in_blocks`
    says that the state is not reshardable, and has for each name a list of this process's own blocks.
    """
    gradients, path = ctx.engine.gradients(live.local), (*live.path, GRADIENTS)
    saved = SavedGradients(live, gradients, gradients.loss_scale(header))
    if by_name is None:
        return saved
    accumulation, length = _read_accumulation(header, live), ctx.accelerator.gradient_accumulation_steps
    if accumulation.length != length:
        why = (
            f"The state has gradients from after the optimizer's last step, with `gradient_accumulation_steps` of "
            f"{accumulation.length}, and this job has {length}."
        )
        # With a length of 1 there need not have been an accumulation. A GAN's generator leaves gradients in its critic.
        if ctx.report.strict and accumulation.length > 1:
            ctx.report.mismatch(path, f"{why} Keep that value, or pass `strict=False` to drop these gradients.")
        else:
            ctx.skip(path, f"{why} These gradients were dropped, and a new accumulation begins.")
        return saved

    if by_name and not accumulation.batches and live.prepared is not None:
        ctx.warnings.append(at(path, _COUNTED_BY_HAND))
    saved.accumulation, trained = accumulation, _trained_keys(live)
    ctx.report.names[path] = by_name
    for name, value in by_name.items():
        if name not in live.known:
            ctx.report.unexpected((*path, name))
        elif name not in trained:
            ctx.report.skipped((*path, name))
        else:
            like = ctx.replacements.get(trained[name], live.known[name])
            if in_blocks or ctx.report.fits(value, tuple(like.shape), like.dtype, (*path, name)):
                saved.by_name[name] = value
    return saved


def _read_accumulation(header: dict[str, Any], live: LiveOptimizer) -> Accumulation:
    match header.get(ACCUMULATION):
        case {
            "length": int(length),
            "batches": int(done),
            "sparse": list(names),
            "loss_scale": float() | None as scale,
        }:
            if 0 <= done < length and all(type(name) is str for name in names) and (scale is None or scale > 0):
                return Accumulation(length, done, names, scale)
    raise StateMismatchError(
        at(
            (*live.path, HEADER, ACCUMULATION),
            "is missing or damaged, and the pending gradients cannot load without it.",
        )
    )


def _trained_keys(live: LiveOptimizer) -> dict[str, int]:
    """For the name of each parameter that can have a gradient: the key under which the engine has that gradient."""
    return {name: id(live.known[name]) for group in live.groups for name in group if is_trained(live.known[name])}


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    # Without the loss scale, many gradients are too small for fp16.
    return torch.promote_types(dtype, torch.float32)


def _batches_so_far(accelerator: Any) -> int:
    """How many batches of the present accumulation have been through `accelerator.accumulate`."""
    return accelerator.step % accelerator.gradient_accumulation_steps


def _scaler(ctx: Context) -> torch.amp.GradScaler | None:
    scaler = ctx.accelerator.scaler
    return scaler if scaler is not None and scaler.is_enabled() else None


def _scaled(destination: Shard, factor: float) -> Shard:
    """Multiplies what is written to `destination` by `factor`, and only then rounds it to the destination's dtype."""
    if factor == 1:
        return destination

    def write(box: Box, incoming: torch.Tensor) -> None:
        destination.view(box).copy_(incoming * factor)

    return Shard(destination.shape, _stored_dtype(destination.dtype), destination.boxes, destination.views, write)
