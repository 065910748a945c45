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
"""Stage 0 in fp16 or bf16, where every process has all of the masters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...geometry.shard import whole_shard
from ..optimizer import LocalOptimizer, OptimizerState, Unit
from .wrapper import Flat, Master, Wrapper, back_to_back, members_between


class _Stage0(Wrapper):
    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.outer.optimizer

    @property
    def loss_scaler(self) -> Any:
        # Earlier releases keep these fields on the wrapper itself.
        scaler = getattr(self.outer, "loss_scale_config", self.outer)
        return scaler if scaler.dynamic_loss_scale else None


class Fused(_Stage0):
    """`FP16_Optimizer`, which has one flat master for each group."""

    @cached_property
    def flats(self) -> Sequence[Flat]:
        groups = zip(self.outer.fp16_groups, self.outer.fp32_groups_flat, self.outer.fp16_groups_flat)
        return [
            Flat(i, master, weights, members_between(parameters, back_to_back(parameters), 0, master.numel()))
            for i, (parameters, master, weights) in enumerate(groups)
        ]

    def refresh_weights(self) -> None:
        _copy_to_parameters(self.masters())


class Unfused(_Stage0):
    """`FP16_UnfusedOptimizer`, which has one master for each parameter."""

    def _pairs(self) -> Iterator[tuple[int, nn.Parameter, torch.Tensor]]:
        for i, (parameters, masters) in enumerate(zip(self.outer.fp16_groups, self.outer.fp32_groups)):
            for parameter, master in zip(parameters, masters):
                yield i, parameter, master

    def masters(self) -> Iterator[Master]:
        for _, parameter, master in self._pairs():
            rounded = whole_shard(parameter.detach()) if master.itemsize > parameter.itemsize else None
            yield Master(parameter, whole_shard(master.detach()), rounded)

    def layout(self, stand_ins: Mapping[int, nn.Parameter]) -> LocalOptimizer:
        return _MasterKeyedOptimizer(
            self.inner, [Unit(parameter, i, master) for i, parameter, master in self._pairs()]
        )

    def refresh_weights(self) -> None:
        _copy_to_parameters(self.masters())


class _MasterKeyedOptimizer(LocalOptimizer):
    """Each unit is a parameter of the model, and the optimizer keeps its slots under the master, which is `like`."""

    def write(self, new: OptimizerState) -> None:
        LocalOptimizer(self.optimizer, [unit._replace(tensor=unit.like) for unit in self.units]).write(new)


def _copy_to_parameters(masters: Iterator[Master]) -> None:
    # As in these wrappers' steps, which do not rely on a parameter still being a view of a flat buffer.
    for master in masters:
        master.parameter.data.copy_(master.shard.views[0])
