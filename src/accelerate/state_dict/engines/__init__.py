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
Engines say where the data of a job's models and optimizers lives, so that the rest of the package does not have to know
which library spread it over the processes. An engine only describes data. `transport/` moves it.

    base.py       `Engine`: one process. Each other engine subclasses it, and overrides what differs.
    dtensor/      DDP, FSDP2, HSDP and tensor parallelism
    fsdp1/        FSDP1
    deepspeed/    ZeRO 0 to 3, AutoTP, mixtures of experts and pipelines
    xla.py        torch_xla, with or without SPMD

The other modules serve every engine: `tensors.py` describes one plain tensor, `optimizer.py` an optimizer,
`gradients.py` its gradients, and `flat.py` a parameter inside a flat partition. `nesting.py`, `zero_redundancy.py`,
`offload.py` and `bitsandbytes.py` handle optimizers and weights that any job may have.

To add an engine:

1. Make a folder here with a subclass of `Engine`. `base.py` lists what an engine has to say.
2. Keep the private names of the engine's library in that folder's `adapter.py`, which says which release they are from.
3. Give the engine a branch in `engine_class` below.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...utils import DistributedType
from ..transport.runtime import Runtime
from .base import Engine, modules_of


if TYPE_CHECKING:
    from ...accelerator import Accelerator


def engine_class(accelerator: Accelerator, models: Sequence[nn.Module] = ()) -> type[Engine]:
    """The engine for this job. Each is imported only when it is chosen, since its library may not be installed."""
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise NotImplementedError(
            "The state of a job under Megatron-LM cannot be described as whole tensors. Use `accelerator.save_state` "
            "and `accelerator.load_state`."
        )
    if accelerator.distributed_type == DistributedType.XLA:
        from .xla import XLAEngine

        return XLAEngine
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from .deepspeed import DeepSpeedEngine

        return DeepSpeedEngine
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return Engine
    from torch.distributed.fsdp import FullyShardedDataParallel

    # Users also wrap models and make DTensors by hand, so the launch configuration does not tell which engine is needed.
    if any(issubclass(kind, FullyShardedDataParallel) for kind in set(map(type, modules_of(models)))):
        from .fsdp1 import FSDP1Engine

        return FSDP1Engine
    from .dtensor import DTensorEngine

    return DTensorEngine


def runtime_for(accelerator: Accelerator) -> Runtime:
    """How this job's device moves data, for one call."""
    kind = engine_class(accelerator).runtime
    return kind.of_process(accelerator.device, accelerator.process_index, accelerator.num_processes)
