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
"""Chooses the engine. Each is imported only when a job uses it."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...utils import DistributedType, get_model_tp_size, model_has_dtensor
from ..transport.runtime import Runtime
from .base import Engine, modules_of


if TYPE_CHECKING:
    from ...accelerator import Accelerator


# The names of the jobs that an engine serves, its module and its class. The first match wins, and any other is refused.
_ENGINES = [
    (["XLA"], ".xla", "XLAEngine"),
    (["DeepSpeed"], ".deepspeed", "DeepSpeedEngine"),
    (["FSDP1"], ".fsdp1", "FSDP1Engine"),
    # Users also make DTensors by hand, whatever the launch configuration.
    (["FSDP", "tensor parallelism", "DDP"], ".dtensor", "DTensorEngine"),
    (["one process", "DDP"], ".base", "Engine"),
]
_LIBRARIES = {
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.XLA: "XLA",
}


def engine_class(accelerator: Accelerator, models: Sequence[nn.Module] = ()) -> type[Engine]:
    name = _job_name(accelerator, models)
    for names, module, kind in _ENGINES:
        if name in names:
            return getattr(import_module(module, __name__), kind)
    raise NotImplementedError(
        f"The state of a job under {name} cannot be described as whole tensors. Use `accelerator.save_state` and "
        "`accelerator.load_state`."
    )


def runtime_for(accelerator: Accelerator) -> Runtime:
    kind = engine_class(accelerator).runtime
    return kind.of_process(accelerator.device, accelerator.process_index, accelerator.num_processes)


def _job_name(accelerator: Accelerator, models: Sequence[nn.Module]) -> str:
    if accelerator.distributed_type in _LIBRARIES:
        return _LIBRARIES[accelerator.distributed_type]
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return "one process"
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    # By the models too, since users also wrap them by hand.
    kinds = set(map(type, modules_of(models)))
    if any(issubclass(kind, FullyShardedDataParallel) for kind in kinds):
        return "FSDP1"
    if accelerator.distributed_type == DistributedType.FSDP or any(issubclass(kind, FSDPModule) for kind in kinds):
        return "FSDP"
    return "tensor parallelism" if any(map(_is_tensor_parallel, models)) else "DDP"


def _is_tensor_parallel(model: nn.Module) -> bool:
    size = get_model_tp_size(getattr(model, "module", model))
    return (isinstance(size, int) and size > 1) or model_has_dtensor(model)
