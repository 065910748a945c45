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
from typing import TYPE_CHECKING

import torch

from ...utils import DistributedType
from .base import Engine


if TYPE_CHECKING:
    from ...accelerator import Accelerator


def engine_class(accelerator: Accelerator, models: Sequence[torch.nn.Module] = ()) -> type[Engine]:
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise NotImplementedError(
            "Megatron-LM's tensor and pipeline slices cannot be described as whole tensors. Use "
            "`accelerator.save_state` and `accelerator.load_state`."
        )
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from .deepspeed import DeepSpeedEngine

        return DeepSpeedEngine
    if accelerator.distributed_type == DistributedType.XLA:
        from .xla import XLAEngine

        return XLAEngine
    # Users also shard models by hand, whatever the launch configuration.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        from .dtensor import DTensorEngine
        from .fsdp1 import FSDP1Engine

        return FSDP1Engine if FSDP1Engine.wraps_any(models) else DTensorEngine
    return Engine
