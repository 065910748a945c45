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
"""ZeRO-3: each parameter is flattened and split between processes, and a sub-group lays its pieces end to end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from ...geometry.boxes import Shape, cached
from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard
from ..base import stand_in, swapped
from ..optimizer import LocalOptimizer, Member, OptimizerState, Unit
from .wrapper import Flat, Wrapper


def is_partitioned(tensor: torch.Tensor) -> bool:
    return "ds_tensor" in tensor.__dict__


def stand_in_for(parameter: Any) -> nn.Parameter:
    shape, dtype = parameter.ds_shape, parameter.dtype
    found = _kept_stand_in(id(parameter), shape, dtype)
    if not (found.is_meta and found.dtype == dtype and found.shape == shape):
        # A hook changed it in an earlier call.
        _kept_stand_in.cache_clear()
        found = _kept_stand_in(id(parameter), shape, dtype)
    found.requires_grad = parameter.requires_grad
    return found


@cached
def _kept_stand_in(key: int, shape: Shape, dtype: torch.dtype) -> nn.Parameter:
    """It is slow to make and has no data, so it serves whichever parameter has this `id` in a later call."""
    return stand_in(shape, dtype, False)


def own_shard(parameter: Any) -> Shard:
    """This process's part of a parameter that has no master."""
    member = _member(parameter, dist.get_rank(parameter.ds_process_group), 0)
    return member.shard(FlatTensor(parameter.ds_tensor))


def _member(parameter: Any, rank: int, offset: int) -> Member:
    # The last pieces end in padding, or are nothing else.
    size, total = parameter.ds_tensor.ds_numel, parameter.ds_numel
    return Member(parameter, tuple(parameter.ds_shape), min(rank * size, total), min((rank + 1) * size, total), offset)


def regather(parameters: Iterable[Any], offloads: Sequence[Any]) -> None:
    """
    Drop every copy that was gathered from the partitions of `parameters`, and gather those that must stay again.
    `offloads` are the `DeepSpeedZeRoOffload`s that manage any of them. Called on every process.
    """
    managed = [parameter for offload in offloads for parameter in offload.module.parameters()]
    everything = {id(p): p for p in (*managed, *parameters) if is_partitioned(p)}
    persistent = {id(parameter) for offload in offloads for parameter in offload.persistent_parameters}
    # An open `GatheredParameters` block may write its copies back to the partitions when it ends.
    stay = [
        parameter
        for key, parameter in everything.items()
        if key in persistent or vars(parameter).get("_ds_z3_gathered_param_context_depth")
    ]
    for offload in offloads:
        offload.partition_all_parameters()
    for parameter in everything.values():
        if parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE:
            parameter.partition()
        # hpZ's copy. Releasing a parameter makes one from the old values, and a step drops only those that it trains.
        parameter.ds_secondary_tensor = None
    if stay:
        stay[0].all_gather(stay)


class Stage3Frozen(Wrapper):
    """`DeepSpeedZeRoOffload`, which takes the place of the optimizer where a ZeRO-3 engine has none."""

    @property
    def offload(self) -> Any:
        return self.outer


class Stage3(Stage3Frozen):
    """`DeepSpeedZeroOptimizer_Stage3`."""

    @property
    def offload(self) -> Any:
        return self.outer.parameter_offload

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.outer.optimizer

    @property
    def loss_scaler(self) -> Any:
        return self.outer.loss_scaler if self.outer.loss_scaler.dynamic else None

    @cached_property
    def flats(self) -> Sequence[Flat]:
        outer, flats = self.outer, []
        for i, parameters in enumerate(outer.fp16_groups):
            rank, offset, members = dist.get_rank(parameters[0].ds_process_group), 0, []
            for parameter in parameters:
                members.append(_member(parameter, rank, offset))
                offset += parameter.ds_tensor.ds_numel
            master, weights = outer.fp32_partitioned_groups_flat[i], outer.fp16_partitioned_groups_flat[i]
            flats.append(Flat(outer.sub_group_to_group_id[i], master, weights, members))
        return flats

    def layout(self, stand_ins: Mapping[int, nn.Parameter]) -> LocalOptimizer:
        units = []
        for flat in self.flats:
            members = [Member(stand_ins[id(member.parameter)], *member[1:]) for member in flat.members]
            units.append(Unit(flat.master, flat.group, flat.master, members))
        layout = _SubGroupOptimizer(self.inner, units)
        # Parameters that are kept in fp32 go into sub-groups of their own.
        layout.ordered = len({flat.weights.dtype for flat in self.flats}) == 1
        if getattr(self.outer, "backup_optimizer", None) is not None:
            layout.backup = self.outer.backup_optimizer
            layout.on_device = [
                unit.tensor for i, unit in enumerate(units) if self.outer.subgroup_to_device[i] != "cpu"
            ]
        return layout


class _SubGroupOptimizer(LocalOptimizer):
    """The groups of the optimizer are empty, except for the one sub-group that it is stepping."""

    # With partial offload, a torch Adam steps the masters that stay on the device and has their slots.
    backup: torch.optim.Optimizer
    on_device: Sequence[torch.Tensor] = ()

    def _listed(self) -> AbstractContextManager[None]:
        groups = self.optimizer.param_groups
        masters: list[list[torch.Tensor]] = [[] for _ in groups]
        for unit in self.units:
            masters[unit.group].append(unit.tensor)
        return swapped([(group, "params", listed) for group, listed in zip(groups, masters)])

    def read(self) -> OptimizerState:
        borrowed = [(self.optimizer.state, master, self.backup.state.get(master, {})) for master in self.on_device]
        with self._listed(), swapped(borrowed):
            return super().read()

    def write(self, new: OptimizerState) -> None:
        with self._listed():
            super().write(new)
        for master in self.on_device:
            slots = self.backup.state[master] = self.optimizer.state.pop(master, {})
            if "step" in slots:
                slots["step"] = torch.tensor(float(slots["step"]), dtype=torch.float32)
