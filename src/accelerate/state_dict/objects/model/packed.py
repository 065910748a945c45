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
"""Weights of packed bytes, which load together with their scales or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from ...engines import bitsandbytes
from ...format.layout import Path, at
from ...format.subclass import difference
from ...geometry.boxes import Box
from ...geometry.shard import CPU, SavedTensor, Shard, whole_shard
from ...torch_adapter import own_parameters
from ...transport.deliver import ReadItem
from ..context import Context, LoadContext
from ..fetch import fetch_now
from ..names import ModelIndex
from ..place import place
from .subclasses import SubclassPlan, SubclassWeights


class Packed(NamedTuple):
    scales: bitsandbytes.Scales
    # What the keys of `scales` follow among the model's.
    prefix: str
    # By the model's names.
    entries: dict[str, torch.Tensor]


class PackedWeights(SubclassWeights):
    def chosen(self, entries: dict[str, Any], ctx: Context) -> dict[str, Any]:
        entries = super().chosen(entries, ctx)
        self.packed = _packed_weights(self.index, entries, self.path)
        # The scales are entries of a get. A load has a plan of its own for them.
        for name, tensor in (item for packed in self.packed.values() for item in packed.entries.items()):
            self.keys.setdefault(name, self.index.own(name))
            entries[name] = tensor
            if self.device:
                del entries[name]
        return entries

    def refuse_packed(self, entries: dict[str, Any]) -> None:
        pass

    def castable(self) -> dict[str, Shard]:
        kept = {name for weight, packed in self.packed.items() for name in (weight, *packed.entries)}
        return {name: shard for name, shard in super().castable().items() if name not in kept}


class PackedPlan(SubclassPlan):
    live: PackedWeights

    def __init__(self, live: PackedWeights, saved: dict[Any, Any], versions: list[Any], ctx: LoadContext) -> None:
        super().__init__(live, saved, versions, ctx)
        for name in (name for name in self._unsaved if name not in self.missing):
            ctx.report.mismatch((*live.path, name), "is quantized, and load code would write it without its scales.")

    def entries_of(self, saved: dict[Any, Any], ctx: LoadContext) -> dict[Any, Any]:
        live, saved = self.live, super().entries_of(saved, ctx)
        self.scales = ScalesPlan(live.packed, saved, live.path, ctx)
        self.scales.check_weights(saved, live.shards, ctx)
        self._unsaved = [name for name in live.packed if name not in saved]
        return saved

    def may_adapt(self, name: str, is_unfit: bool) -> bool:
        # Load code would quantize or dequantize, and could do so for each process's piece on its own.
        return name not in self.live.packed and super().may_adapt(name, is_unfit)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        return self.scales.allocate(ctx) + super().allocate(ctx)

    def after_write(self) -> None:
        self.scales.commit()
        super().after_write()


def _packed_weights(index: ModelIndex, entries: Mapping[str, Any], path: Path) -> dict[str, Packed]:
    """By the name of the weight among `entries`."""
    if not bitsandbytes.is_among(chain((module for _, module in index.modules), index.parameters.values())):
        return {}
    found = {}
    renamed = {id(value): name for name, value in entries.items()}
    for prefix, module in index.modules:
        if scales := bitsandbytes.scales_of(module):
            name = f"{prefix}weight"
            name = name if name in entries else renamed.get(id(index.parameters.get(name)), "")
            if name and (own := scales.entries()):
                prefix = name.removesuffix("weight")
                found[name] = Packed(scales, prefix, {prefix + key: tensor for key, tensor in own.items()})
            continue
        for name, parameter in own_parameters(module).items():
            if prefix + name in entries and bitsandbytes.has_scales(parameter):
                why = "is a weight of bitsandbytes outside its own layers, so its scales have no key."
                raise TypeError(at((*path, prefix + name), f"{why} Leave it out with `trainable_only=True`."))
    return found


class ScalesPlan:
    def __init__(self, packed: Mapping[str, Packed], saved: dict[Any, Any], path: Path, ctx: LoadContext) -> None:
        """Takes the scales out of `saved`, and reports what does not fit."""
        self.packed, self.path = packed, path
        # For each weight that the state has with its scales: those.
        self.saved: dict[str, dict[str, Any]] = {}
        # The weights that it has without any.
        self.bare: list[str] = []
        for name, (_, _, entries) in packed.items():
            own = {key: saved.pop(key) for key in entries if key in saved}
            absent = [key for key in (name, *entries) if key not in own and key not in saved]
            if not absent:
                self.saved[name] = own
            elif own:
                ctx.report.mismatch((*path, name), f"is quantized, and cannot be loaded in part: it lacks {absent}.")
            elif name in saved:
                self.bare.append(name)
            else:
                for key in entries:
                    ctx.report.missing((*path, key))
        self._check_scales(ctx)

    def _check_scales(self, ctx: LoadContext) -> None:
        settings: list[tuple[Packed, str, torch.Tensor]] = []
        reads: list[ReadItem] = []
        for name, own in self.saved.items():
            packed = self.packed[name]
            for key, value in own.items():
                if type(value) is SavedTensor and packed.scales.is_settings(key.removeprefix(packed.prefix)):
                    settings.append((packed, key, torch.empty(value.shape, dtype=value.dtype, device=CPU)))
                    reads.append((value, whole_shard(settings[-1][-1])))
                elif why := difference(value, packed.entries[key]):
                    ctx.report.mismatch((*self.path, key), why)
        if reads:
            fetch_now(reads, ctx)
        for (scales, _, entries), key, tensor in settings:
            try:
                was, now = scales.read_settings(tensor), scales.read_settings(entries[key])
            except (ValueError, TypeError, AttributeError):
                ctx.report.mismatch((*self.path, key), "is damaged: it does not say how the weight is packed.")
                continue
            if was != now:
                ctx.report.mismatch((*self.path, key), f"has the settings {was} in the state, and {now} here.")

    def check_weights(self, saved: Mapping[Any, Any], shards: Mapping[str, Shard], ctx: LoadContext) -> None:
        """No cast is allowed. And without its scales, a weight can only be the one that is here already."""
        reads: list[ReadItem] = []
        others: set[str] = set()
        for name in (*self.saved, *self.bare):
            if why := difference(saved[name], shards[name]):
                ctx.report.mismatch((*self.path, name), f"is quantized here, and {why}")
            elif name in self.bare:
                reads.append((saved[name], _comparing(shards[name], name, others)))
        if reads:
            fetch_now(reads, ctx)
        for name in sorted(others):
            why = (
                "is quantized, and the state has other bytes for it without their scales. Build the saved base model."
            )
            ctx.report.mismatch((*self.path, name), why)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.saved = place(self.saved, None, reads, ctx, CPU)
        return reads

    def commit(self) -> None:
        for name, own in self.saved.items():
            scales, prefix, _ = self.packed[name]
            scales.load({key.removeprefix(prefix): tensor for key, tensor in own.items()})


def _comparing(shard: Shard, name: str, others: set[str]) -> Shard:
    """A destination that writes nothing, and adds `name` to `others` if what arrives is not what `shard` has."""

    def write(box: Box, incoming: torch.Tensor) -> None:
        # As bytes, since packed ones may read as NaN.
        ours, theirs = (t.flatten().contiguous().view(torch.uint8) for t in (shard.view(box), incoming))
        if not torch.equal(ours, theirs.to(ours.device)):
            others.add(name)

    return Shard(shard.shape, shard.dtype, shard.boxes, shard.views, write)
