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
"""Fits saved per-parameter slots into the tensors that an optimizer steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...engines.optimizer import SteppedTensor
from ...format.tree import ATOMS, can_hold
from ...geometry.boxes import Shape
from ...geometry.shard import CPU, SavedTensor
from ...transport.deliver import ReadItem
from ..context import LoadContext
from ..place import place
from ..report import describe
from .live import LiveOptimizer
from .slots import COUNTERS, PER_ELEMENT, factored_shape, recipe_for


class SlotLoader:
    """Slots that exist are overwritten in place, so a load needs memory only for those that do not."""

    def __init__(self, live: LiveOptimizer, options: Sequence[Mapping[str, Any]], ctx: LoadContext) -> None:
        self.units, self.names, self.live = live.local.units, live.names, live.state.slots
        # Each group's options as they will be after the load.
        self.options = options
        self.path = (*live.path, "state")
        self.ctx = ctx
        self.recipe = recipe_for(live.local.optimizer)
        self.optimizer_name = live.name
        # For each parameter that is loaded: its saved slots, which are empty if it never had a gradient.
        self.saved: dict[str, Mapping[str, Any]] = {}
        self.slots: list[dict[str, Any]] = []
        # Writes to live tensors, which have to wait until every process has allocated.
        self.fills: list[tuple[torch.Tensor, Any]] = []

    def check(self, state: Mapping[Any, Any], listed: set[str], irregular: set[str]) -> None:
        self.per_element = PER_ELEMENT if self.recipe else PER_ELEMENT - irregular
        is_factored = self.recipe and self.optimizer_name == "Adafactor"
        required = [self.recipe.required(group) if self.recipe else frozenset() for group in self.options]
        allowed = self.recipe and self.recipe.allowed()
        for unit, names, live in zip(self.units, self.names, self.live):
            shapes = [unit.like.shape] if unit.members is None else [member.shape for member in unit.members]
            for name, shape in zip(names, shapes):
                if name not in listed:
                    continue
                needed = required[unit.group]
                if is_factored:
                    needed |= {"row_var", "col_var"} if len(shape) > 1 else {"variance"}
                slots = self._known_slots(name, state.get(name, {}), needed, allowed)
                if slots is not None:
                    self.saved[name] = slots
                    self.check_slots(unit, name, shape, slots, live)

    def check_slots(self, unit: SteppedTensor, name: str, shape: Shape, slots: Mapping[str, Any], live: Any) -> None:
        """For the parameter in `unit` that has this `name` and `shape`."""
        sliced, own_dtype = (
            unit.members is not None or self.ctx.engine.tensors.is_distributed(unit.tensor),
            unit.like.dtype,
        )
        # SGD's momentum is sparse for sparse gradients, and older releases leave it at `None`.
        always_dense = self.recipe and self.optimizer_name != "SGD"
        for slot, value in slots.items():
            if not (sliced or always_dense) and isinstance(value, torch.Tensor) and value.shape == shape:
                # It is sparse, since a dense one would be a `SavedTensor`.
                continue
            if slot in self.per_element and (value is not None or always_dense):
                # Third-party optimizers also keep low-bit state under the usual names.
                dtype = own_dtype if self.recipe or sliced else getattr(value, "dtype", own_dtype)
                self.ctx.report.fits(value, shape, dtype, (*self.path, name, slot))
            else:
                self._check_other(value, shape, sliced, live.get(slot), name, slot)

    def _known_slots(
        self, name: str, slots: Any, required: frozenset[str], allowed: frozenset[str] | None
    ) -> Mapping[str, Any] | None:
        report = self.ctx.report
        if type(slots) is not dict and not isinstance(slots, Mapping):
            report.mismatch((*self.path, name), f"should be a dict of slots, and is {describe(slots)}.")
            return None
        if not slots or allowed is None or required <= slots.keys() <= allowed:
            return slots
        for slot in sorted(slots.keys() - allowed, key=str):
            report.unexpected((*self.path, name, slot))
        for slot in sorted(required - slots.keys()):
            report.missing((*self.path, name, slot))
        return {slot: slots[slot] for slot in slots if slot in allowed} if required <= slots.keys() else None

    def _check_other(self, value: Any, shape: Sequence[int], sliced: bool, live: Any, name: str, slot: str) -> None:
        report, path = self.ctx.report, (*self.path, name, slot)
        if slot == "step" or (slot in COUNTERS and self.recipe):
            number = number_in(value)
            if number is None or type(number) is complex:
                report.mismatch(path, f"should be one number, and is {describe(value)}.")
            elif self.recipe and slot == "step" and not 0 <= number < 2**63:
                report.mismatch(path, f"should be a count, and is {number}.")
        elif factored := self.recipe and factored_shape(slot, tuple(shape)):
            report.fits(value, tuple(shape) if sliced else factored, torch.float32, path)
        elif type(value) is SavedTensor:
            if value.shape if sliced else isinstance(live, torch.Tensor) and live.shape == shape:
                report.fits(value, tuple(shape), value.dtype, path)
        elif sliced and type(value) not in ATOMS:
            report.mismatch(path, f"is {describe(value)}, which cannot be split between the processes.")
        else:
            report.compare({slot: value}, {slot: live}, path[:-1], builtin=False)

    def allocate(self) -> list[ReadItem]:
        reads: list[ReadItem] = []
        for unit, names, live in zip(self.units, self.names, self.live):
            if unit.idle or self.saved.keys().isdisjoint(names):
                self.slots.append(dict(live))
            else:
                self.slots.append(self.allocate_unit(unit, names, live, reads))
        return reads

    def allocate_unit(
        self, unit: SteppedTensor, names: Sequence[str], live: Any, reads: list[ReadItem]
    ) -> dict[str, Any]:
        return self.allocate_slots(unit, names[0], self.saved[names[0]], live, reads)

    def allocate_slots(
        self, unit: SteppedTensor, name: str, saved: Any, live: Any, reads: list[ReadItem]
    ) -> dict[str, Any]:
        """For a unit that is itself a parameter."""
        engine, shape = self.ctx.engine, unit.like.shape
        slots = {}
        for slot, value in saved.items():
            current: Any = live.get(slot)
            if type(value) is SavedTensor and value.shape == shape and (shape or slot not in COUNTERS):
                # Plain values take the place of quantized ones, as in torch's own load.
                current = None if self.ctx.engine.tensors.has_parts(current) else current
                # A distributed tensor is slow to tell its shape and dtype, and its shard has them.
                shard = engine.tensors.shard(current) if engine.tensors.is_distributed(current) else None
                if shard is None or shard.shape != value.shape or shard.dtype != value.dtype:
                    if not (
                        isinstance(current, torch.Tensor) and current.shape == shape and can_hold(current, value.dtype)
                    ):
                        current = engine.tensors.empty_like(unit.like, unit.like.dtype if self.recipe else value.dtype)
                    shard = engine.tensors.shard(current)
                slots[slot] = current
                reads.append((value, shard))
            elif slot in COUNTERS and number_in(value) is not None:
                slots[slot] = self.counter(unit, slot, value, current)
            else:
                slots[slot] = place(value, current, reads, self.ctx, unit.like.device)
        return slots

    def counter(self, unit: SteppedTensor, slot: str, saved: Any, live: Any) -> Any:
        number = number_in(saved)
        if isinstance(live, torch.Tensor) and live.numel() == 1:
            self.fills.append((live, number))
            return live
        if isinstance(live, (int, float)):
            return type(live)(number)
        if type(saved) is not SavedTensor and (unit.members is None or slot != "step" or not self.recipe):
            return saved
        # torch counts on the host, unless the step must not wait for it. ASGD always counts on the device.
        options = self.options[unit.group]
        on_device = options.get("fused") or options.get("capturable") or self.optimizer_name == "ASGD"
        shape, dtype = (saved.shape, saved.dtype) if type(saved) is SavedTensor else ((), torch.float32)
        # In a state that was cast to bfloat16 the count would stop at 256.
        if self.recipe and (dtype != torch.float64 or options.get("fused")):
            dtype = torch.float32
        return torch.full(shape, number, dtype=dtype, device=unit.like.device if on_device else CPU)

    def finish(self) -> list[dict[str, Any]]:
        """Each unit's new slots."""
        for tensor, number in self.fills:
            tensor.fill_(number)
        return self.slots


def number_in(value: Any) -> Any:
    return value.number if type(value) is SavedTensor else value if type(value) in (int, float) else None
