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
Checks the saved slots of one parameter at a time.

A fresh optimizer has no state to compare a saved one with. For torch's and DeepSpeed's optimizers `recipes.py` says which
slots to expect. For any other optimizer, the checks go by a slot's name and by the live slot if there is one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ...engines.optimizer import SteppedTensor
from ...format.layout import Path
from ...format.tree import ATOMS
from ...geometry.boxes import Shape
from ...geometry.composite import Composite
from ...geometry.shard import CPU, SavedTensor
from ..context import LoadContext
from ..report import describe
from .live import LiveOptimizer
from .recipes import COUNTERS, PER_ELEMENT, factored_shape, recipe_for


# What an optimizer keeps for one parameter or flat partition. The values are whatever its class puts there.
Slots = dict[str, Any]


class SavedSlots:
    """The "state" entry of a saved optimizer, from its check until it has been written."""

    def __init__(
        self,
        live: LiveOptimizer,
        by_name: Mapping[str, Any],
        irregular: Collection[str],
        options: Sequence[Mapping[str, Any]],
        ctx: LoadContext,
    ) -> None:
        """
        `by_name` has the saved slots of each parameter that is to be loaded, and `irregular` the names of the slots that
        were saved without their parameter's shape. `options` are each group's, as they will be after the load.
        """
        self.by_name, self.options, self.ctx = by_name, options, ctx
        self.path, self.optimizer_name = (*live.path, "state"), live.name
        self.recipe = recipe = recipe_for(live.local.optimizer)
        self.per_element = PER_ELEMENT if recipe else PER_ELEMENT.difference(irregular)
        self.required = [recipe.required(group) if recipe else frozenset() for group in options]
        self.allowed = recipe.allowed() if recipe else None
        # The slots that will be loaded, by parameter name. They are empty for a parameter that never had a gradient.
        self.accepted: dict[str, Mapping[str, Any]] = {}
        # Live tensors and the number to fill each with. The writing has to wait until every process has allocated.
        self.fills: list[tuple[torch.Tensor, Any]] = []

    def check(self, unit: SteppedTensor, name: str, shape: Shape, live: Slots) -> None:
        """Check the parameter of this `name` and `shape`, which lies in `unit`. `live` are the unit's present slots."""
        slots = self._expected_slots(name, shape, unit.group) if name in self.by_name else None
        if slots is None:
            return
        self.accepted[name] = slots
        is_sharded = unit.members is not None or self.ctx.engine.tensors.is_distributed(unit.tensor)
        own_dtype, report = unit.like.dtype, self.ctx.report
        # SGD's momentum is sparse for sparse gradients, and older releases leave it at `None`.
        always_dense = self.recipe and self.optimizer_name != "SGD"
        for slot, value in slots.items():
            path = (*self.path, name, slot)
            match value:
                # Low-bit optimizers keep tensor subclasses. torch's optimizers and flat partitions take none.
                case Composite() if not self.recipe and unit.members is None:
                    if value.shape != shape and (slot in self.per_element or is_sharded):
                        report.mismatch(path, f"has shape {value.shape} in the state, and {tuple(shape)} here.")
                case torch.Tensor() if not (is_sharded or always_dense) and value.shape == shape:
                    # The tensor is sparse, since a dense one would have become a `SavedTensor`.
                    pass
                case _ if slot in self.per_element and (value is not None or always_dense):
                    # Third-party optimizers also keep low-bit state under the usual names, so any dtype will do.
                    dtype = own_dtype if self.recipe or is_sharded else getattr(value, "dtype", own_dtype)
                    report.fits(value, shape, dtype, path)
                case _:
                    self._check_other(slot, value, live.get(slot), tuple(shape), is_sharded, path)

    def _expected_slots(self, name: str, shape: Shape, group: int) -> Mapping[str, Any] | None:
        """The parameter's saved slots without those that the optimizer does not keep, or `None` if any is missing."""
        slots, required, allowed, report = self.by_name[name], self.required[group], self.allowed, self.ctx.report
        if type(slots) is not dict and not isinstance(slots, Mapping):
            report.mismatch((*self.path, name), f"should be a dict of slots, and is {describe(slots)}.")
            return None
        if self.recipe and self.optimizer_name == "Adafactor":
            required |= {"row_var", "col_var"} if len(shape) > 1 else {"variance"}
        if not slots or allowed is None or required <= slots.keys() <= allowed:
            return slots
        for slot in sorted(slots.keys() - allowed, key=str):
            report.unexpected((*self.path, name, slot))
        for slot in sorted(required - slots.keys()):
            report.missing((*self.path, name, slot))
        return {slot: slots[slot] for slot in slots if slot in allowed} if required <= slots.keys() else None

    def _check_other(self, slot: str, value: Any, live: Any, shape: Shape, is_sharded: bool, path: Path) -> None:
        """Check a slot that is not known to have one value for each element of its parameter."""
        report = self.ctx.report
        if slot == "step" or (slot in COUNTERS and self.recipe):
            number = number_in(value)
            if number is None or type(number) is complex:
                report.mismatch(path, f"should be one number, and is {describe(value)}.")
            elif self.recipe and slot == "step" and not 0 <= number < 2**63:
                report.mismatch(path, f"should be a count, and is {number}.")
        elif factored := self.recipe and factored_shape(slot, shape):
            report.fits(value, shape if is_sharded else factored, torch.float32, path)
        elif type(value) is SavedTensor:
            # Beside a sharded parameter, all but a scalar must have its shape. Elsewhere only the live slot can tell.
            if value.shape if is_sharded else isinstance(live, torch.Tensor) and live.shape == shape:
                report.fits(value, shape, value.dtype, path)
        elif is_sharded and type(value) not in ATOMS:
            report.mismatch(path, f"is {describe(value)}, which cannot be split between the processes.")
        else:
            report.compare({slot: value}, {slot: live}, path[:-1], builtin=False)

    def counter(self, unit: SteppedTensor, slot: str, saved: Any, live: Any) -> Any:
        """The `saved` count, such as `step`, in the type and on the device that the live optimizer counts with."""
        number = number_in(saved)
        if isinstance(live, torch.Tensor) and live.numel() == 1:
            self.fills.append((live, number))
            return live
        if isinstance(live, (int, float)):
            return type(live)(number)
        if type(saved) is not SavedTensor and (unit.members is None or slot != "step" or not self.recipe):
            return saved
        # torch counts on the host, unless the step must not wait for the host. ASGD always counts on the device.
        options = self.options[unit.group]
        on_device = options.get("fused") or options.get("capturable") or self.optimizer_name == "ASGD"
        shape, dtype = (saved.shape, saved.dtype) if type(saved) is SavedTensor else ((), torch.float32)
        # If the state was cast to bfloat16, a count in that dtype would stop at 256.
        if self.recipe and (dtype != torch.float64 or options.get("fused")):
            dtype = torch.float32
        return torch.full(shape, number, dtype=dtype, device=unit.like.device if on_device else CPU)


def number_in(value: object) -> Any:
    """The number that `value` is, or that it holds as a tensor of one element. Otherwise `None`."""
    return value.number if type(value) is SavedTensor else value if type(value) in (int, float) else None
