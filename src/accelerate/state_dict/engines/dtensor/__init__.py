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
FSDP2, HSDP and tensor parallelism, where a parameter is a `DTensor` that knows its own placement.

So nearly all of this engine is `DTensors`, in `tensors.py`. It also serves DDP, since users make DTensors by hand in any
job that has a process group.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn

from ....utils import DistributedType
from ..base import Engine, Traits
from ..optimizer import LocalOptimizer
from .gradients import DTensorGradients
from .tensors import DTensors, refuse_fsdp1_slices


class DTensorEngine(Engine):
    @cached_property
    def traits(self) -> Traits:
        return Traits(discards_optimizer_state=self.accelerator.distributed_type == DistributedType.FSDP)

    @cached_property
    def tensors(self) -> DTensors:
        return DTensors(self)

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        self.tensors.reshard()
        with super().exposed(model):
            yield

    def before_load(self) -> None:
        self.tensors.drop_gathered_copies()

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        local = super().optimizer(optimizer)
        refuse_fsdp1_slices(unit.tensor for unit in local.units)
        return local

    def gradients(self, optimizer: LocalOptimizer) -> DTensorGradients:
        return DTensorGradients(optimizer, self.tensors, self.modules)
