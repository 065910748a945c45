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
"""The optimizer inside DeepSpeed's wrapper, which steps master weights in place of the model's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..base import swapped
from ..optimizer import LocalOptimizer, Member, OptimizerState, Unit
from . import adapter
from .extras import Extras
from .wrapper import Wrapper


class DeepSpeedOptimizer(LocalOptimizer):
    drops_frozen = True

    def __init__(self, wrapper: Wrapper, stand_ins: Mapping[int, nn.Parameter], extras: Extras) -> None:
        """`stand_ins` has those of ZeRO-3 parameters, by the `id` of the parameter."""
        self._outer, self._extras, inner = wrapper.outer, extras, wrapper.inner
        units = []
        for group, master, weights, members in wrapper.partitions:
            if members and stand_ins:
                members = [Member(stand_ins.get(id(member[0]), member[0]), *member[1:]) for member in members]
            units.append(Unit(weights if members is None else master, group, master, members))
        units = units or [Unit(p, i, p) for i, group in enumerate(inner.param_groups) for p in group["params"]]
        # The same, under the tensors by which `inner` knows them.
        self._stepped = LocalOptimizer(inner, [unit._replace(tensor=unit.like) for unit in units])
        if getattr(inner, "fp32_optimizer_states", False):
            # CPUAdam then keeps fp32 slots also for 16-bit masters.
            like = torch.empty((), dtype=torch.float32, device="cpu")
            units = [u if u.like.itemsize >= 4 else u._replace(like=like.expand(u.like.shape)) for u in units]
        super().__init__(inner, units)
        # ZeRO-3 puts the parameters that are kept in fp32 into sub-groups of their own.
        dtypes = {partition.weights.dtype for partition in wrapper.partitions}
        self.ordered = len(dtypes) == 1 or not isinstance(self._outer, adapter.Stage3)
        own = {cls.__name__ for cls in type(inner).__mro__ if cls.__module__.startswith("deepspeed.ops.")}
        self._counts_in_ints = bool(own)
        self._counts_per_group = bool(own & {"FusedAdam", "FusedLion"})

    def _listed(self) -> AbstractContextManager[None]:
        """Lists each master in its group. Under ZeRO-3 the groups are empty, except while a sub-group is stepped."""
        if not isinstance(self._outer, adapter.Stage3):
            return nullcontext()
        masters: list[list[torch.Tensor]] = [[] for _ in self.optimizer.param_groups]
        for unit in self._stepped.units:
            masters[unit.group].append(unit.tensor)
        return swapped([(group, "params", listed) for group, listed in zip(self.optimizer.param_groups, masters)])

    def read(self) -> OptimizerState:
        backups = adapter.backup_slots(self._outer)
        with self._listed(), swapped([(self.optimizer.state, key, state.get(key, {})) for state, key in backups]):
            state = self._stepped.read()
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
        return state._replace(slots=list(map(_with_tensor_step, state.slots, steps)))

    def write(self, new: OptimizerState) -> None:
        if self._counts_in_ints:
            new = new._replace(slots=[{**s, "step": int(s["step"])} if "step" in s else s for s in new.slots])
        with self._listed():
            self._stepped.write(new)
        for state, master in adapter.backup_slots(self._outer):
            slots = self.optimizer.state.pop(master, {})
            state[master] = _with_tensor_step(slots, slots.get("step"))
        adapter.relink_slots(self._outer)

    def extras(self) -> dict[str, Any]:
        return self._extras.get()

    def check_extras(self, header: dict[str, Any]) -> None:
        self._extras.check(header)

    def load_extras(self, header: dict[str, Any], masters_loaded: bool) -> None:
        self._extras.load(header, masters_loaded)


def _with_tensor_step(slots: dict[str, Any], step: Any) -> dict[str, Any]:
    """torch's optimizers count their steps in a tensor."""
    return slots if step is None else {**slots, "step": torch.tensor(float(step), dtype=torch.float32)}
