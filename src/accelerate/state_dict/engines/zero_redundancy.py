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
"""torch's `ZeroRedundancyOptimizer`, which gives each parameter to one process and keeps its slots only there."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .optimizer import LocalOptimizer, OptimizerState, SteppedTensor, adopt_options, options_of, stepped_parameters


def is_zero_redundancy(optimizer: torch.optim.Optimizer) -> bool:
    # By name, because importing its package compiles TorchScript, which is slow.
    return "torch.distributed.optim.zero_redundancy_optimizer" in (cls.__module__ for cls in type(optimizer).__mro__)


class RedundancyFreeOptimizer(LocalOptimizer):
    """The outer optimizer has every parameter and the current options. An inner one steps this process's share."""

    has_per_process_keys = True

    def __init__(self, outer: torch.optim.Optimizer, units: Sequence[SteppedTensor]) -> None:
        inner = getattr(outer, "optim", None)
        if not isinstance(inner, torch.optim.Optimizer):
            raise NotImplementedError(
                "With `overlap_with_ddp=True`, `ZeroRedundancyOptimizer` spreads its state over the processes only "
                "once training has begun, and keeps it in an optimizer that has no `state_dict`. Turn that option off."
            )
        own = stepped_parameters(inner)
        self._outer, self._own = outer, LocalOptimizer(inner, own)
        stepped = {id(unit.tensor) for unit in own}
        super().__init__(inner, [unit._replace(idle=id(unit.tensor) not in stepped) for unit in units])

    def read(self) -> OptimizerState:
        state = self._own.read()
        slots = {id(unit.tensor): each for unit, each in zip(self._own.units, state.slots)}
        # A scheduler changes the outer groups, and the next step copies them to the inner ones.
        groups = list(map(options_of, self._outer.param_groups))
        return state._replace(groups=groups, slots=[slots.get(id(unit.tensor), {}) for unit in self.units])

    def write(self, new: OptimizerState) -> None:
        slots = {id(unit.tensor): each for unit, each in zip(self.units, new.slots)}
        self._own.write(new._replace(slots=[slots[id(unit.tensor)] for unit in self._own.units]))
        adopt_options(self._outer.param_groups, self.optimizer.param_groups)
