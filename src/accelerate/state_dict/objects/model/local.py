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
"""A model whose weights cannot be put together. Each process keeps its own pieces, under its own names."""

from __future__ import annotations

from typing import Any

from ...format import subclass
from ...format.layout import at
from ...format.tree import is_dense
from ...geometry.shard import Shard
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import Context, GetContext, LoadContext
from ..local import describe_local_tensors, own_blocks, place_local_tensors
from .live import if_accepted
from .packed import PackedWeights, ScalesPlan


class BoundModel(PackedWeights):
    def find_pieces(self, ctx: Context) -> dict[str, Any]:
        # For each weight and buffer: the shards or records of this process's part, and what part that is.
        self.blocks: dict[str, list[Any]] = {}
        self.places: dict[str, str] = {}
        engine, first = ctx.engine, {}  # type: ignore[var-annotated]
        for name, value in self.entries.items():
            if (twin := first.setdefault(id(value), name)) != name and twin in self.blocks:
                self.blocks[name], self.places[name] = self.blocks[twin], self.places[twin]
            elif entry := engine.partitioned.get(id(value)):
                self.blocks[name] = own_blocks(entry.shard)
                self.places[name] = (
                    f"{entry.shard.boxes} of {entry.shard.shape} in {engine.tensors.sharding_spec(value) or 'the whole'}"
                )
            elif id(value) in self.own_tensors and is_dense(value):
                local = engine.tensors.local(value)
                try:
                    self.blocks[name] = [
                        ctx.leaf(local, ()) if ctx.engine.tensors.has_parts(local) else engine.tensors.own_shard(local)
                    ]
                except (TypeError, ValueError, NotImplementedError) as error:
                    raise type(error)(at((*self.path, name), str(error))) from None
                self.places[name] = f"{tuple(local.shape)} of {engine.tensors.sharding_spec(value) or 'its own'}"
        return {}

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        others = {name: value for name, value in self.entries.items() if name not in self.blocks}
        scales = {name: others.pop(name) for packed in self.packed.values() for name in packed.entries}
        return {
            "weights": {name: [self.places[name], *blocks] for name, blocks in self.blocks.items()},
            "scales": ctx.describe(scales, self.path).state,
            "others": describe_local_tensors(others, self.path, ctx),
        }


class BoundModelPlan(LoadPlan):
    """Weights and buffers are written in place. The model's own `load_state_dict` gets the other entries, if any."""

    def __init__(self, live: BoundModel, saved: dict[str, Any], ctx: LoadContext) -> None:
        self.live, weights = live, saved["weights"]
        self.scales = ScalesPlan(live.packed, {**weights, **saved["scales"]}, live.path, ctx)
        for name in self.scales.bare:
            ctx.report.mismatch((*live.path, name), "is quantized here, and the state lacks its scales.")
        self.others = {name: value for name, value in saved["others"].items() if name in live.entries}
        self.reads: dict[Shard, Any] = {}
        for name in live.entries:
            if name not in (weights if name in live.blocks else self.others):
                ctx.report.missing((*live.path, name))
            elif name in live.blocks:
                self._check_weight(name, weights[name][0], weights[name][1:], ctx)
        known = {*live.entries, *(name for packed in live.packed.values() for name in packed.entries)}
        for name in (name for part in (weights, saved["scales"], saved["others"]) for name in part):
            if name not in known:
                ctx.report.unexpected((*live.path, name))

    def _check_weight(self, name: str, place: str, blocks: list[Any], ctx: LoadContext) -> None:
        live, path = self.live, (*self.live.path, name)
        if place != live.places[name]:
            both = f"The state has {place}, and this process has {live.places[name]}."
            ctx.report.mismatch(path, f"is bound to the partitioning that saved it. {both}")
            return
        for block, own in zip(blocks, live.blocks[name], strict=True):
            if why := subclass.difference(block, own):
                ctx.report.mismatch(path, why)
            else:
                self.reads.update({to: part for part, to in subclass.pair_parts(block, own)})

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads = [(saved, to) for to, saved in self.reads.items()] + self.scales.allocate(ctx)
        self.others = place_local_tensors(self.others, self.live.entries.values(), self.live.path, reads, ctx)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        live, load = self.live, self.live.module.load_state_dict
        self.scales.commit()
        live.clear_caches()
        if self.others:
            with ctx.engine.exposed(live.module):
                load(
                    {live.keys[name]: value for name, value in self.others.items()}, **if_accepted(load, strict=False)
                )

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.live.module)
