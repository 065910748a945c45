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
"""Keeps the processes in step, and moves shards between them in bounded buckets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...utils import DistributedType
from .comm import Comm
from .group import TorchComm
from .runtime import Runtime


if TYPE_CHECKING:
    from ...accelerator import Accelerator


def runtime_for(accelerator: Accelerator) -> Runtime:
    device = accelerator.device
    if accelerator.distributed_type == DistributedType.XLA:
        from .xla import XLARuntime

        return XLARuntime(device, accelerator.process_index, accelerator.num_processes)
    return Runtime(device, TorchComm(device) if accelerator.num_processes > 1 else Comm(device))
