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
Where DeepSpeed keeps its state, as of 0.20.3. Its public `safe_get_*` and `safe_set_*` will not do: they hang with two
parameter groups, are wrong under `round_robin_gradients`, and cannot set the state of a fresh engine.

`outer` is `engine.optimizer`: one of `WRAPPERS`, or at stage 0 in fp32 the torch optimizer itself, or `None`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage12
from torch import nn

from ..base import stand_in
from ..optimizer import Member


OLDEST_RELEASE = "0.15.4"
STAGE_0 = (FP16_Optimizer, FP16_UnfusedOptimizer)
# `BF16_Optimizer` is ZeRO-1 with fp32 gradients. `DeepSpeedZeRoOffload` is what a ZeRO-3 engine has for no optimizer.
WRAPPERS = (*STAGE_0, Stage12, BF16_Optimizer, Stage3, DeepSpeedZeRoOffload)


class Partition(NamedTuple):
    """A tensor of master weights that this process steps."""

    group: int
    master: torch.Tensor
    # The same elements of the weights that the model computes with.
    weights: torch.Tensor
    # The parameters that lie in it, flattened. `None` if `weights` is itself one parameter.
    members: Sequence[Member] | None


def partitions(outer: Any) -> Iterator[Partition]:
    if isinstance(outer, FP16_UnfusedOptimizer):
        for i, pairs in enumerate(map(zip, outer.fp32_groups, outer.fp16_groups)):
            yield from (Partition(i, master, parameter, None) for master, parameter in pairs)
    elif isinstance(outer, FP16_Optimizer):
        for i, (master, parameters) in enumerate(zip(outer.fp32_groups_flat, outer.fp16_groups)):
            members = _members(parameters, _end_to_end(parameters), 0, master.numel())
            yield Partition(i, master, outer.fp16_groups_flat[i], members)
    elif isinstance(outer, Stage3):
        # Each parameter is split between the processes, and a sub-group lays this process's pieces end to end.
        for i, parameters in enumerate(outer.fp16_groups):
            rank = dist.get_rank(parameters[0].ds_process_group)
            offsets = itertools.accumulate((parameter.ds_tensor.ds_numel for parameter in parameters), initial=0)
            members = [_piece(parameter, rank, offset) for parameter, offset in zip(parameters, offsets)]
            master, weights = outer.fp32_partitioned_groups_flat[i], outer.fp16_partitioned_groups_flat[i]
            yield Partition(outer.sub_group_to_group_id[i], master, weights, members)
    for i, (weights, processes) in enumerate(split_weights(outer)):
        if isinstance(outer, BF16_Optimizer):
            master, parameters = outer.fp32_groups_flat_partition[i], outer.bf16_groups[i]
            places = _end_to_end(parameters)
        else:
            # `round_robin_gradients` shuffles the buffer. Releases without the offsets never pad between parameters.
            master, parameters = outer.single_partition_of_fp32_groups[i], outer.bit16_groups[i]
            stored, padded = outer.round_robin_bit16_groups[i], getattr(outer, "round_robin_bit16_offsets", None)
            places = dict(zip(map(id, stored), padded[i])) if padded else _end_to_end(stored)
        rank, size = dist.get_rank(processes), master.numel()
        yield Partition(i, master, weights[rank], _members(parameters, places, rank * size, (rank + 1) * size))


def split_weights(outer: Any) -> Iterable[tuple[Sequence[torch.Tensor], dist.ProcessGroup]]:
    """At stages 1 and 2 a group's weights are one buffer. For each: its pieces, and the processes that step them."""
    if isinstance(outer, BF16_Optimizer):
        return zip(outer.bf16_partitioned_groups, outer.real_dp_process_group)
    if isinstance(outer, Stage12):
        return zip(outer.parallel_partitioned_bit16_groups, outer.real_dp_process_group)
    return ()


def _end_to_end(parameters: Sequence[nn.Parameter]) -> dict[int, int]:
    return dict(zip(map(id, parameters), itertools.accumulate(map(torch.numel, parameters), initial=0)))


def _members(parameters: Sequence[nn.Parameter], offsets: dict[int, int], start: int, stop: int) -> list[Member]:
    """The members of elements `start` to `stop` of a buffer that has each parameter at the offset for its `id`."""
    members = []
    for parameter in parameters:
        offset = offsets[id(parameter)]
        first, last = max(start - offset, 0), min(stop - offset, parameter.numel())
        place = (first, last, offset + first - start) if first < last else (0, 0, 0)
        members.append(Member(parameter, tuple(parameter.shape), *place))
    return members


def _piece(parameter: Any, rank: int, offset: int) -> Member:
    # The last pieces end in padding, or are nothing else.
    size, total = parameter.ds_tensor.ds_numel, parameter.ds_numel
    return Member(parameter, tuple(parameter.ds_shape), min(rank * size, total), min((rank + 1) * size, total), offset)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether it is a ZeRO-3 parameter. Its own shape is then empty."""
    return "ds_tensor" in tensor.__dict__


def stand_in_for(parameter: Any) -> nn.Parameter:
    return stand_in(parameter.ds_shape, parameter.dtype, parameter.requires_grad)


def own_piece(parameter: Any) -> tuple[Member, torch.Tensor]:
    """This process's part of a ZeRO-3 parameter, and the flat tensor that holds it."""
    return _piece(parameter, dist.get_rank(parameter.ds_process_group), 0), parameter.ds_tensor


def loss_scaler(outer: Any) -> Any:
    """The object that has `cur_scale`, if the loss scale is dynamic."""
    if isinstance(outer, STAGE_0):
        # Earlier releases keep these fields on the wrapper itself.
        scaler = getattr(outer, "loss_scale_config", outer)
        return scaler if scaler.dynamic_loss_scale else None
    return outer.loss_scaler if isinstance(outer, (Stage12, Stage3)) and outer.loss_scaler.dynamic else None


def grad_scaler(engine: Any) -> Any:
    """The `GradScaler` of fp16 `torch_autocast`."""
    own = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return own or vars(engine).get("torch_autocast_z0_gradscaler")


def backup_slots(outer: Any) -> list[tuple[dict[Any, Any], torch.Tensor]]:
    """With partial offload, a torch Adam steps the masters that stay on the device. For each: that Adam's `state`."""
    backup = getattr(outer, "backup_optimizer", None)
    if backup is None:
        return []
    masters = outer.fp32_partitioned_groups_flat
    return [(backup.state, master) for i, master in enumerate(masters) if outer.subgroup_to_device[i] != "cpu"]


def relink_parameters(outer: Any) -> None:
    """Assigning to a parameter's `data` cuts it off from the flat buffer until the end of the next step."""
    if isinstance(outer, BF16_Optimizer):
        for parameters, flat in zip(outer.bf16_groups, outer.bf16_groups_flat):
            outer._update_storage_to_flattened_tensor(parameters, flat)
    elif isinstance(outer, Stage12):
        for group in range(len(outer.bit16_groups)):
            outer._update_model_bit16_weights(group)


def relink_slots(outer: Any) -> None:
    """`safe_get_full_optimizer_state` reads through views of the slots, which DeepSpeed takes once."""
    if isinstance(outer, (Stage12, BF16_Optimizer)):
        outer._hp_optimizer_states_linked = False
        # The old views would keep the memory of slots that the load has dropped.
        for parameter in itertools.chain(*(outer.bit16_groups if isinstance(outer, Stage12) else outer.bf16_groups)):
            if parameter._hp_mapping is not None:
                parameter._hp_mapping.optim_fragment = None
        if any(outer.optimizer.state.values()):
            outer._lazy_init_hp_params_optimizer_state()


def regather(parameters: Iterable[Any], outers: Sequence[Any]) -> None:
    """
    Drop every copy that was gathered from the ZeRO-3 partitions of `parameters`, and gather those that must stay again.
    `outers` are those of the engines that have any of them. Called on every process.
    """
    offloads = [outer.parameter_offload if isinstance(outer, Stage3) else outer for outer in outers]
    offloads = [offload for offload in offloads if isinstance(offload, DeepSpeedZeRoOffload)]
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


def is_in_use(parameter: torch.Tensor) -> bool:
    """Whether some engine's optimizer has taken `parameter` over, or its hooks are fetching it."""
    marks = parameter.__dict__
    return (
        marks.get("_hp_mapping") is not None
        or marks.get("_z3_optimizer") is not None
        or bool(marks.get("ds_active_sub_modules"))
        or marks.get("ds_status") == ZeroParamStatus.INFLIGHT
    )


def is_accumulating(engine: Any) -> bool:
    # Accelerate sets this before each backward pass, and steps at once if it is true.
    return engine._is_gradient_accumulation_boundary is False


def uses_tensor_parallelism(engine: Any) -> bool:
    # Training with AutoTP came with 0.16.4.
    return engine.mp_world_size > 1 or (hasattr(type(engine), "autotp_size") and engine.autotp_size() > 1)


def uses_deepcompile(engine: Any) -> bool:
    # Earlier releases keep no flag. There, compiling a ZeRO engine starts it if the config asks for it.
    asked = hasattr(type(engine), "is_deepcompile_enabled") and engine.is_deepcompile_enabled()
    return vars(engine).get("_deepcompile_active", asked and engine.is_compiled and engine.zero_optimization())
