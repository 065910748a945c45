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
"""A wrapper's optimizer layout, with the step counts of DeepSpeed's own optimizers and the engine's extras."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..optimizer import LocalOptimizer, OptimizerState
from .extras import Extras
from .wrapper import Wrapper


class DeepSpeedOptimizer(LocalOptimizer):
    drops_frozen = True

    def __init__(self, wrapper: Wrapper, stand_ins: Mapping[int, nn.Parameter], extras: Extras) -> None:
        self._wrapper = wrapper
        self._extras = extras
        self._layout = wrapper.layout(stand_ins)
        super().__init__(self._layout.optimizer, self._layout.units)
        if getattr(self.optimizer, "fp32_optimizer_states", False):
            # CPUAdam then keeps fp32 slots also for 16-bit masters.
            like = torch.empty((), dtype=torch.float32, device="cpu")
            self.units = [
                u if u.like.itemsize >= 4 else u._replace(like=like.expand(u.like.shape)) for u in self.units
            ]
        self.ordered = self._layout.ordered
        own = {cls.__name__ for cls in type(self.optimizer).__mro__ if cls.__module__.startswith("deepspeed.ops.")}
        self._counts_in_ints = bool(own)
        self._counts_per_group = bool(own & {"FusedAdam", "FusedLion"})

    def read(self) -> OptimizerState:
        state = self._layout.read()
        if not self._counts_in_ints:
            return state
        steps = [slots.get("step") for slots in state.slots]
        if self._counts_per_group:
            # They count on the last parameter of a group, and leave a `step` of 0 in the others and in the group.
            if all(unit.members is None for unit in self.units):
                last = {unit.group: step for unit, step in zip(self.units, steps) if step is not None}
                steps = [None if step is None else last[unit.group] for unit, step in zip(self.units, steps)]
            groups = [{k: v for k, v in group.items() if k != "step" or v != 0} for group in state.groups]
            state = state._replace(groups=groups)
        slots = [
            slots if step is None else {**slots, "step": torch.tensor(float(step), dtype=torch.float32)}
            for slots, step in zip(state.slots, steps)
        ]
        return state._replace(slots=slots)

    def write(self, new: OptimizerState) -> None:
        if self._counts_in_ints:
            slots = [{**slots, "step": int(slots["step"])} if "step" in slots else slots for slots in new.slots]
            new = new._replace(slots=slots)
        self._layout.write(new)
        self._wrapper.after_optimizer_load()

    def extras(self) -> dict[str, Any]:
        return self._extras.get()

    def check_extras(self, header: dict[str, Any]) -> None:
        self._extras.check(header)

    def load_extras(self, header: dict[str, Any], masters_loaded: bool) -> None:
        self._extras.load(header, masters_loaded)
