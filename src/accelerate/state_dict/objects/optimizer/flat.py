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
"""The slots of a flat partition: split by parameter in a get, and put together again in a load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...engines.nesting import WRAPPER
from ...engines.optimizer import SteppedTensor
from ...format.tree import rebuild
from ...geometry.ranges import FlatTensor
from ...geometry.shard import SavedTensor, whole_shard
from ...transport.deliver import ReadItem
from ..context import Context, GetContext
from .live import LiveOptimizer
from .slot_loader import SlotLoader, number_in
from .slots import COUNTERS, PER_ELEMENT


# Their updates mix the elements of a tensor, so on a flat partition their state belongs to no parameter.
WHOLE_TENSOR_OPTIMIZERS = ("Adafactor", "LBFGS", "Muon")


class FlatSlots(LiveOptimizer):
    def refuse_undescribed(self, ctx: Context) -> None:
        super().refuse_undescribed(ctx)
        if (self.name in WHOLE_TENSOR_OPTIMIZERS or self._has_unnamed_tensors()) and any(
            unit.members is not None for unit in self.local.units
        ):
            raise self.unsplittable("its state")

    def _has_unnamed_tensors(self) -> bool:
        """Whether a wrapper keeps tensors outside the slots, where nothing tells which parameter they belong to."""
        sizes: list[int] = []
        if self.state.nesting:
            rebuild(self.state.other[WRAPPER], lambda value, _: sizes.append(getattr(value, "ndim", 0)))
        return self.state.nesting is None or any(sizes)

    def describe_slots(
        self, unit: SteppedTensor, name: str, slots: Mapping[str, Any], irregular: set[str], ctx: GetContext
    ) -> list[dict[str, Any]]:
        members = unit.members
        if members is None:
            return super().describe_slots(unit, name, slots, irregular, ctx)
        described: list[dict[str, Any]] = [{} for _ in members]
        for slot, value in slots.items():
            if value is None or (slot == "step" and type(value) in (int, float)):
                column: list[Any] = [value] * len(members)
            elif type(value) is torch.Tensor and value.is_floating_point() and value.shape == unit.like.shape:
                flat = FlatTensor(value.view(-1))
                column = [member.shard(flat) for member in members]
            elif slot in COUNTERS and isinstance(value, torch.Tensor):
                # A shard for each, or they would share one tensor and count each step many times over.
                counter = whole_shard(value.reshape(()))
                column = [counter.astype(counter.dtype) for _ in members]
            else:
                raise self.unsplittable(repr(slot))
            for entry, item in zip(described, column):
                entry[slot] = item
        return described


class FlatSlotLoader(SlotLoader):
    def check(self, state: Mapping[Any, Any], listed: set[str], irregular: set[str]) -> None:
        super().check(state, listed, irregular)
        for names in self.names:
            if len(names) > 1:
                self._check_shared_counters(names)

    def _check_shared_counters(self, names: Sequence[str]) -> None:
        """A flat partition has one step count for all of its parameters."""
        present = [name for name in names if self.saved.get(name)]
        if not present:
            return
        first = self.saved[present[0]]
        counters = {slot: number_in(value) for slot, value in first.items() if not _is_per_element(slot, value)}
        for name in present[1:]:
            slots = self.saved[name]
            if slots.keys() != first.keys() or any(number_in(slots[k]) != v for k, v in counters.items()):
                self.ctx.report.mismatch(
                    (*self.path, name),
                    f"has other slots or counts than {present[0]!r} ({counters}), but this engine steps the two as one "
                    "flat tensor. Load it under DDP or FSDP2, which keep parameters apart, or make the counts equal.",
                )
                return
        blank = [name for name in names if name in self.saved and not self.saved[name]]
        if blank:
            self.ctx.warnings.append(
                f"{len(blank)} parameters, such as {blank[0]!r}, have no saved optimizer state, but this engine steps "
                "them in one flat tensor with others that have. Their slots start at zero, with the others' step count."
            )

    def allocate_unit(
        self, unit: SteppedTensor, names: Sequence[str], live: Any, reads: list[ReadItem]
    ) -> dict[str, Any]:
        if unit.members is None:
            return super().allocate_unit(unit, names, live, reads)
        loaded = [(self.saved[name], member) for name, member in zip(names, unit.members) if name in self.saved]
        first = next((saved for saved, _ in loaded if saved), {})
        slots = {}
        for slot, value in first.items():
            current = live.get(slot)
            if not _is_per_element(slot, value):
                slots[slot] = value if number_in(value) is None else self.counter(unit, slot, value, current)
                continue
            reused = isinstance(current, torch.Tensor) and current.shape == unit.like.shape
            # Zeros, because the optimizer also steps the padding.
            slots[slot] = current if reused else self.ctx.engine.tensors.empty_like(unit.like, unit.like.dtype).zero_()
            flat = FlatTensor(slots[slot].view(-1))
            for saved, member in loaded:
                if saved:
                    reads.append((saved[slot], member.shard(flat)))
                elif reused:
                    self.fills += [(view, 0) for view in member.shard(flat).views]
        # With nothing saved for the parameters that are loaded, the others still need their state.
        return slots if first or len(loaded) == len(names) else dict(live)


def _is_per_element(slot: str, value: Any) -> bool:
    return type(value) is SavedTensor and slot not in COUNTERS and (bool(value.shape) or slot in PER_ELEMENT)
