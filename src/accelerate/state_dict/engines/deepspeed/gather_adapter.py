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
Refreshes the whole parameters that ZeRO-3 keeps beside its partitions, which would otherwise hide a load. Like
`adapter.py`, this depends on DeepSpeed's insides, as of 0.20.3.

ZeRO-3 calls a parameter persistent if it stays gathered between steps. By default those are all that have at most 100,000
elements, so a model may have thousands.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ...geometry.boxes import alike
from ...transport.stacks import stack_of
from ..base import parameters_of
from .adapter import Outer, Stage3, ZeroParameter, is_partitioned, is_quantized


# The most that one collective gathers. It takes a few times this much memory.
_STACK_BYTES = 1 << 20


def regather(parameters: Iterable[ZeroParameter], outers: Sequence[Outer]) -> None:
    """
    Gather again the ZeRO-3 `parameters` that must stay gathered, and drop every other copy of their partitions.
    `outers` are those of the engines that have any of them. Called on every process.
    """
    offloads = [outer.parameter_offload if isinstance(outer, Stage3) else outer for outer in outers]
    offloads = [offload for offload in offloads if isinstance(offload, DeepSpeedZeRoOffload)]
    managed = parameters_of(offload.module for offload in offloads).values()
    everything: dict[int, ZeroParameter] = {id(p): p for p in (*managed, *parameters) if is_partitioned(p)}
    persistent = {id(parameter) for offload in offloads for parameter in offload.persistent_parameters}

    # 1. A forward pass with no backward pass leaves parameters that DeepSpeed is still fetching or counts as in use.
    def is_at_rest(parameter: ZeroParameter) -> bool:
        if parameter.ds_active_sub_modules or parameter.ds_status == ZeroParamStatus.INFLIGHT:
            return False
        return parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE or id(parameter) in persistent

    if not all(map(is_at_rest, everything.values())):
        for offload in offloads:
            offload.partition_all_parameters()

    # 2. Sort out what has to be gathered again, and release the rest.
    small, others = [], []
    for key, parameter in everything.items():
        nbytes = parameter.ds_numel * parameter.ds_tensor.itemsize
        if key in persistent and 0 < nbytes <= _STACK_BYTES and not is_quantized(parameter):
            small.append(parameter)
        else:
            if parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE:
                parameter.partition()
            # An open `GatheredParameters` block may write its copies back to the partitions when it ends.
            if key in persistent or vars(parameter).get("_ds_z3_gathered_param_context_depth"):
                others.append(parameter)
        # hpZ keeps a second partition for gathering within a node. It has the old values, and a step would drop it only
        # if the parameter is trained.
        parameter.ds_secondary_tensor = None

    # 3. DeepSpeed's own gather runs a collective for each parameter, so the small ones go in stacks instead.
    groups = alike((p.ds_process_group, p.ds_shape, p.ds_tensor.dtype) for p in small)
    for (_, shape, dtype), positions in groups.items():
        count = _STACK_BYTES // (shape.numel() * dtype.itemsize)
        for start in range(0, len(positions), count):
            _gather_stack([small[i] for i in positions[start : start + count]])
    if others:
        others[0].all_gather(others)
    # DeepSpeed gathers on a stream of its own, which does not wait for the copies that a load has queued.
    get_accelerator().synchronize()


def _gather_stack(parameters: Sequence[ZeroParameter]) -> None:
    """Gather `parameters`, which have one shape, dtype and process group, in one collective."""
    processes, shape = parameters[0].ds_process_group, parameters[0].ds_shape
    own = stack_of([parameter.ds_tensor for parameter in parameters], parameters[0].ds_tensor.dtype)
    own = own.to(get_accelerator().current_device_name())
    pieces = [torch.empty_like(own) for _ in range(dist.get_world_size(processes))]
    dist.all_gather(pieces, own, group=processes)
    # Side by side, the processes' pieces make a row for each parameter, which ends in padding.
    wholes = torch.cat(pieces, dim=1)[:, : shape.numel()].reshape(len(parameters), *shape)
    for parameter, whole in zip(parameters, wholes.unbind()):
        if parameter.ds_status == ZeroParamStatus.AVAILABLE:
            parameter.data.copy_(whole)
        else:
            # Each gets memory of its own, since safetensors refuses tensors that share theirs.
            parameter.data, parameter.ds_status = whole.clone(), ZeroParamStatus.AVAILABLE
