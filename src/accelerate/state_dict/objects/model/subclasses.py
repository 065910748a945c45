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
"""A model's weights that are tensor subclasses. Their parts are written in place, with no cast."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...errors import StateMismatchError
from ...format import subclass
from ...format.layout import Path, at
from ...format.tree import is_composite, is_subclass
from ...geometry.shard import Shard
from ...transport.deliver import ReadItem
from ..context import Context, LoadContext
from ..place import place
from ..report import Report, same_values
from .live import LiveModel
from .plan import ModelPlan


class SubclassWeights(LiveModel):
    def find_pieces(self, ctx: Context) -> dict[str, Any]:
        pieces = super().find_pieces(ctx)
        for name in (name for name, piece in pieces.items() if self.device and is_composite(piece)):
            # A load writes plain values into a subclass that only wraps them.
            pieces[name] = subclass.plain_values(pieces[name]) or pieces[name]
        return pieces

    @cached_property
    def records(self) -> dict[str, Any]:
        return {name: piece for name, piece in self.pieces.items() if is_composite(piece)}

    def castable(self) -> dict[str, Shard]:
        values = {name: subclass.plain_values(record) for name, record in self.records.items()}
        return {**super().castable(), **{name: shard for name, shard in values.items() if shard}}

    def new_memory(self, tensor: torch.Tensor, device: torch.device, ctx: Context) -> torch.Tensor:
        if ctx.engine.tensors.has_parts(tensor):
            return ctx.engine.tensors.empty_subclass_like(tensor, device)
        return super().new_memory(tensor, device, ctx)

    def incoming(self, saved: Any, path: Path, reads: list[ReadItem], ctx: LoadContext) -> Any:
        if not is_composite(saved):
            return super().incoming(saved, path, reads, ctx)
        ctx.offered.update({("saved", self.path, path, where): part for where, part in saved.leaves().items()})
        counterpart = self.entries.get(path[0])
        return place(saved, self.materialized.get(id(counterpart), (None, counterpart))[1], reads, ctx)

    def spare(self, tensor: torch.Tensor, name: str, ctx: Context) -> torch.Tensor:
        # One that is left out of the load is not written, and may be most of the model.
        if not ctx.engine.tensors.has_parts(tensor) or (name not in self.entries and ctx.trainable_only):
            return super().spare(tensor, name, ctx)
        new = ctx.engine.tensors.empty_subclass_like(self.materialized.get(id(tensor), (None, tensor))[1])
        return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new

    def clear_caches(self) -> None:
        for local in filter(is_subclass, map(self.engine.tensors.local, self.entries.values())):
            subclass.clear_caches(local)


class SubclassPlan(ModelPlan):
    live: SubclassWeights

    def with_ties(self, saved: dict[Any, Any], report: Report) -> dict[Any, Any]:
        live = self.live
        saved = super().with_ties(_unwrapped(saved, live.shards, live.path), report)
        return _with_ties(saved, live.records, live.path, report)

    def fits(self, name: Any, saved: Any, report: Report) -> bool:
        if name not in self.live.records:
            return super().fits(name, saved, report)
        if why := subclass.difference(saved, self.live.records[name]):
            report.mismatch((*self.live.path, name), why)
            report.hint(
                "Nothing is quantized or dequantized in a load. Quantize the model as it was when it was saved."
            )
        return not why

    def may_adapt(self, name: str, is_unfit: bool) -> bool:
        # Load code would quantize or dequantize, and could do so for each process's piece on its own.
        return not (is_unfit and name in self.live.records) and super().may_adapt(name, is_unfit)

    def pairs(self) -> dict[Shard, Any]:
        pairs, records = super().pairs(), self.live.records
        # Load code is given whole new tensors instead.
        for name in (name for name in records if name in self.state and not self.runs_load_code):
            pairs.update({to: part for part, to in subclass.pair_parts(self.state[name], records[name])})
        return pairs

    def after_write(self) -> None:
        super().after_write()
        self.live.clear_caches()


def _unwrapped(saved: dict[Any, Any], plain: Mapping[str, Any], path: Path) -> dict[Any, Any]:
    """`saved` with the values themselves for each subclass that only wraps them, where the model has `plain` ones."""
    values = {}
    for name in (name for name, value in saved.items() if is_composite(value) and name in plain):
        try:
            values[name] = subclass.plain_values(saved[name]) or saved[name]
        except StateMismatchError as error:
            raise StateMismatchError(at((*path, name), str(error))) from None
    return {**saved, **values} if values else saved


def _with_ties(saved: dict[Any, Any], records: Mapping[str, Any], path: Path, report: Report) -> dict[Any, Any]:
    """A tied weight needs only one of its names."""
    first: dict[int, str] = {}
    for name, record in records.items():
        if name in saved and not subclass.difference(saved[name], record):
            twin = first.setdefault(id(record), name)
            if twin != name and not all(same_values(*pair) for pair in subclass.pair_parts(saved[twin], saved[name])):
                report.mismatch(
                    (*path, name), f"is tied to {twin!r} here, but the state has different values for the two."
                )
    tied = {name: saved[first[id(record)]] for name, record in records.items() if id(record) in first}
    return {**tied, **saved} if tied else saved
