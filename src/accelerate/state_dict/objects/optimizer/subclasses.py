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
"""Slots that are tensor subclasses, as those of low-bit optimizers are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...engines.optimizer import SteppedTensor
from ...format.subclass import pair_parts
from ...format.tree import is_composite
from ...geometry.boxes import Shape
from ...transport.deliver import ReadItem
from ..place import can_copy_parts, place_subclass
from .slot_loader import SlotLoader


class SubclassSlotLoader(SlotLoader):
    def check_slots(self, unit: SteppedTensor, name: str, shape: Shape, slots: Mapping[str, Any], live: Any) -> None:
        # torch's own optimizers and flat partitions take only plain tensors.
        records = {} if self.recipe or unit.members is not None else _records(slots)
        for slot, record in records.items():
            if record.shape != shape and (
                slot in self.per_element or self.ctx.engine.tensors.is_distributed(unit.tensor)
            ):
                why = f"has shape {record.shape} in the state, and {tuple(shape)} here."
                self.ctx.report.mismatch((*self.path, name, slot), why)
        super().check_slots(unit, name, shape, _without(slots, records), live)

    def allocate_slots(
        self, unit: SteppedTensor, name: str, saved: Any, live: Any, reads: list[ReadItem]
    ) -> dict[str, Any]:
        ctx, records = self.ctx, _records(saved)
        slots = super().allocate_slots(unit, name, _without(saved, records), live, reads)
        for slot, record in records.items():
            path, slots[slot] = (*self.path, name, slot), live.get(slot)
            if can_copy_parts(record, slots[slot], ctx):
                reads += pair_parts(record, ctx.leaf(slots[slot], path))
            else:
                slots[slot] = place_subclass(record, unit.like, unit.like.device, path, reads, ctx)
        return {slot: slots[slot] for slot in saved} if records else slots


def _records(slots: Mapping[str, Any]) -> dict[str, Any]:
    return {slot: value for slot, value in slots.items() if is_composite(value)}


def _without(slots: Mapping[str, Any], records: dict[str, Any]) -> Mapping[str, Any]:
    return {slot: value for slot, value in slots.items() if slot not in records} if records else slots
