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
A model that is not reshardable: its weights are split in a way that cannot be mapped back to whole tensors.

Each process saves its own pieces under its own names, beside a text that says which piece each is. A load compares the
texts, and so accepts a piece only in the place that it came from.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...format import subclass
from ...format.layout import at
from ...format.tree import is_dense
from ...geometry.composite import Leaf
from ...geometry.shard import SavedTensor, Shard
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import GetContext, LoadContext
from ..local import describe_local_tensors, own_blocks, place_local_tensors
from .live import LiveModel, if_accepted
from .quantized import ScalesPlan


class _Piece(NamedTuple):
    """This process's part of a parameter or a buffer."""

    # Which part it is. This text is stored, so its wording must not change.
    place: str
    # Each block of its memory, as a tensor of its own.
    blocks: list[Leaf]


def _pieces(live: LiveModel) -> dict[str, _Piece]:
    tensors = live.engine.tensors
    # By the `id` of each tensor, so that tied names share their blocks.
    found: dict[int, _Piece] = {}
    for name, value in live.entries.items():
        if entry := live.engine.partitioned.get(id(value)):
            place = f"{entry.shard.boxes} of {entry.shard.shape} in {tensors.sharding_spec(value) or 'the whole'}"
            found[id(value)] = _Piece(place, [*own_blocks(entry.shard)])
        elif id(value) in live.own_tensors and is_dense(value):
            local = tensors.local(value)
            try:
                block = live.ctx.leaf(local, ()) if tensors.has_parts(local) else tensors.own_shard(local)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise type(error)(at((*live.path, name), str(error))) from None
            found[id(value)] = _Piece(f"{tuple(local.shape)} of {tensors.sharding_spec(value) or 'its own'}", [block])
    return {name: found[id(value)] for name, value in live.entries.items() if id(value) in found}


def describe_local_model(live: LiveModel, ctx: GetContext) -> dict[str, Any]:
    pieces = _pieces(live)
    others = {name: value for name, value in live.entries.items() if name not in pieces}
    scales = {name: others.pop(name) for layer in live.quantized.values() for name in layer.entries}
    return {
        "weights": {name: [piece.place, *piece.blocks] for name, piece in pieces.items()},
        "scales": ctx.describe(scales, live.path).state,
        "others": describe_local_tensors(others, live.path, ctx),
    }


class LocalModelPlan(LoadPlan):
    """Weights and buffers are written in place. The model's own `load_state_dict` gets the other entries, if any."""

    def __init__(self, live: LiveModel, saved: dict[str, Any], ctx: LoadContext) -> None:
        self.live = live
        pieces, weights = _pieces(live), saved["weights"]
        self.scales = ScalesPlan(live.quantized, {**weights, **saved["scales"]}, live.path, ctx)
        for name in self.scales.without_scales:
            ctx.report.mismatch((*live.path, name), "is quantized here, and the state lacks its scales.")
        self.others = {name: value for name, value in saved["others"].items() if name in live.entries}
        # By destination, so that a tied weight is written once.
        self.reads: dict[Shard, SavedTensor] = {}
        for name in live.entries:
            if name not in (weights if name in pieces else self.others):
                ctx.report.missing((*live.path, name))
            elif name in pieces:
                place, *blocks = weights[name]
                self._check_piece(name, _Piece(place, blocks), pieces[name], ctx)
        ctx.report.require_match(live.path, weights, pieces, has_match=not pieces.keys().isdisjoint(weights))
        known = {*live.entries, *(name for layer in live.quantized.values() for name in layer.entries)}
        for name in (*weights, *saved["scales"], *saved["others"]):
            if name not in known:
                ctx.report.unexpected((*live.path, name))

    def _check_piece(self, name: str, saved: _Piece, own: _Piece, ctx: LoadContext) -> None:
        path = (*self.live.path, name)
        if saved.place != own.place:
            both = f"The state has {saved.place}, and this process has {own.place}."
            ctx.report.mismatch(path, f"is bound to the partitioning that saved it. {both}")
            return
        for block, live_block in zip(saved.blocks, own.blocks, strict=True):
            if why := subclass.difference(block, live_block):
                ctx.report.mismatch(path, why)
            else:
                parts: list[ReadItem] = subclass.pair_parts(block, live_block)
                self.reads.update({to: part for part, to in parts})

    def values_to_check(self, ctx: LoadContext) -> list[ReadItem] | None:
        return self.scales.to_check or None

    def finish_check(self, ctx: LoadContext) -> None:
        self.scales.finish_check(ctx)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads = [(saved, to) for to, saved in self.reads.items()] + self.scales.allocate(ctx)
        self.others = place_local_tensors(self.others, self.live.entries.values(), self.live.path, reads, ctx)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        live, load = self.live, self.live.module.load_state_dict
        self.scales.commit()
        live.clear_caches()
        if self.others:
            state = {live.keys[name]: value for name, value in self.others.items()}
            with ctx.engine.exposed(live.module):
                load(state, **if_accepted(load, strict=False))

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.live.module)
