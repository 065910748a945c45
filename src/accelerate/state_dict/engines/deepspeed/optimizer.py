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
The optimizer inside DeepSpeed's wrapper, which steps master weights in place of the model's parameters.

Its state is read and written as a torch optimizer's would be, so that it can move to another engine. This hides where
DeepSpeed differs: groups that are empty between steps, step counts that are ints, and slots in a second optimizer.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ...geometry.slices import Slice
from ..base import swapped
from ..flat import Member
from ..optimizer import LocalOptimizer, OptimizerState, SteppedTensor, stepped_parameters
from . import adapter
from .extras import Extras
from .wrapper import Wrapper


class DeepSpeedOptimizer(LocalOptimizer):
    drops_frozen = True

    def __init__(
        self, wrapper: Wrapper, stand_ins: Mapping[int, nn.Parameter], slices: Mapping[int, Slice], extras: Extras
    ) -> None:
        """`stand_ins` and AutoTP's `slices` are by the `id` of the parameter."""
        self.wrapper, self.engine_state, self._stand_ins, self._slices = wrapper, extras, stand_ins, slices
        self._outer, inner = wrapper.outer, wrapper.inner
        self._conventions = adapter.conventions(inner)
        # At stage 0 in fp32 there are no masters, and the optimizer steps the parameters themselves.
        units = [
            SteppedTensor(weights if members is None else master, group, master, members)
            for group, master, weights, members in wrapper.partitions
        ] or stepped_parameters(inner)
        # `inner` keeps its slots under the masters, so reading and writing them goes through a second list of units.
        self._stepped = LocalOptimizer(inner, [unit._replace(tensor=unit.like) for unit in units])
        super().__init__(inner, [self._as_shown(self._with_slot_layout(unit)) for unit in units])
        # ZeRO-3 moves the parameters that are kept in fp32 into sub-groups of their own, which changes their order.
        dtypes = {partition.weights.dtype for partition in wrapper.partitions}
        self.ordered = len(dtypes) == 1 or not isinstance(self._outer, adapter.Stage3)

    def shown(self, member: Member) -> Member:
        """`member` as an exposed model shows its parameter: under its stand-in, and with its whole shape."""
        key = id(member.parameter)
        sliced, parameter = self._slices.get(key), self._stand_ins.get(key, member.parameter)
        shape = sliced.shape if sliced else member.shape
        return Member(parameter, shape, member.start, member.stop, member.offset, sliced=sliced)

    def _as_shown(self, unit: SteppedTensor) -> SteppedTensor:
        members = unit.members
        if members is None and id(unit.tensor) in self._slices:
            # At stage 0 a slice is stepped by itself, which makes it a flat partition with one member.
            members = [Member(unit.tensor, tuple(unit.tensor.shape), 0, unit.tensor.numel(), 0)]
        if members is None or not self._stand_ins:
            return unit
        return unit._replace(members=list(map(self.shown, members)))

    def _with_slot_layout(self, unit: SteppedTensor) -> SteppedTensor:
        """`unit` with a `like` that has the size and the dtype of its slots, where those are not its master's."""
        # Each `like` is expanded from one element, so that it takes no memory.
        if (members := adapter.whole_momentum(self._outer, unit.group)) is not None:
            like = unit.like.new_empty(()).expand(sum(member.stop for member in members))
            return unit._replace(like=like, members=members)
        if self._conventions.keeps_fp32 and unit.like.itemsize < 4:
            return unit._replace(like=torch.empty((), dtype=torch.float32, device="cpu").expand(unit.like.shape))
        return unit

    def _listed(self) -> AbstractContextManager[None]:
        """Lists each master in its group. Under ZeRO-3 the groups are empty, except while a sub-group is stepped."""
        if not isinstance(self._outer, adapter.Stage3):
            return nullcontext()
        masters: list[list[torch.Tensor]] = [[] for _ in self.optimizer.param_groups]
        for unit in self._stepped.units:
            masters[unit.group].append(unit.tensor)
        return swapped([(group, "params", listed) for group, listed in zip(self.optimizer.param_groups, masters)])

    def read(self) -> OptimizerState:
        # With partial offload some slots are in a second optimizer. Show them in the first while it is read.
        backups = adapter.backup_slots(self._outer)
        with self._listed(), swapped([(self.optimizer.state, key, state.get(key, {})) for state, key in backups]):
            state = self._stepped.read()
        if not self._conventions.counts_in_ints:
            return state
        steps = [slots.get("step") for slots in state.slots]
        if self._conventions.counts_per_group:
            # Give every parameter the count of its group's last parameter. A flat partition needs no such help, since it
            # is alone in its group while it is stepped.
            if all(unit.members is None for unit in self._stepped.units):
                last = {unit.group: step for unit, step in zip(self.units, steps) if step is not None}
                steps = [None if step is None else last[unit.group] for unit, step in zip(self.units, steps)]
            groups = [{k: v for k, v in group.items() if k != "step" or v != 0} for group in state.groups]
            state = state._replace(groups=groups)
        return state._replace(slots=list(map(_with_tensor_step, state.slots, steps)))

    def write(self, new: OptimizerState) -> None:
        if self._conventions.counts_in_ints:
            new = new._replace(slots=[{**s, "step": int(s["step"])} if "step" in s else s for s in new.slots])
        momentum = self._muon_momentum(new)
        if momentum:
            new = new._replace(slots=[{k: v for k, v in s.items() if k != adapter.MOMENTUM} for s in new.slots])
        with self._listed():
            self._stepped.write(new)
        for master, buffer in momentum:
            self.optimizer.state[master][adapter.MOMENTUM] = buffer
        for state, master in adapter.backup_slots(self._outer):
            slots = self.optimizer.state.pop(master, {})
            state[master] = _with_tensor_step(slots, slots.get("step"))
        adapter.relink_slots(self._outer)

    def _muon_momentum(self, new: OptimizerState) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """
        Each master with the momentum that Muon is to have for it. That has the dtype of the gradients, so it must not go
        through Muon's `load_state_dict`, which would cast it to the dtype of the master.
        """
        if not adapter.is_muon(self.optimizer):
            return []
        found = []
        for unit, slots in zip(self._stepped.units, new.slots):
            if adapter.MOMENTUM in slots:
                found.append((unit.tensor, slots[adapter.MOMENTUM]))
            elif (live := self.optimizer.state.get(unit.tensor, {}).get(adapter.MOMENTUM)) is not None:
                # The state is from before the first step. ZeRO-3 makes this buffer only once, so it has to stay.
                found.append((unit.tensor, live.zero_()))
        return found

    def extras(self) -> dict[str, Any]:
        return self.engine_state.get()

    def check_extras(self, header: dict[str, Any]) -> None:
        self.engine_state.check(header)

    def load_extras(self, header: dict[str, Any], masters_loaded: bool) -> None:
        self.engine_state.load(header, masters_loaded)


def _with_tensor_step(slots: dict[str, Any], step: float | None) -> dict[str, Any]:
    """torch's optimizers count their steps in a tensor."""
    return slots if step is None else {**slots, "step": torch.tensor(float(step), dtype=torch.float32)}
