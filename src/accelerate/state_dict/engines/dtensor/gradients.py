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
The gradients of DTensor parameters, and those that FSDP2 keeps out of sight.

FSDP2 adds each reduced gradient to the sharded parameter's `grad`. Under `no_sync` it reduces nothing, and the gradient
stays with the gathered parameter, which the optimizer does not know.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from ..gradients import Gradient, Gradients
from ..optimizer import LocalOptimizer
from ..tensors import PlainTensors
from . import adapter


class DTensorGradients(Gradients):
    def __init__(self, optimizer: LocalOptimizer, tensors: PlainTensors, modules: Iterable[nn.Module]) -> None:
        super().__init__(optimizer, tensors)
        # The parameters of this optimizer that FSDP2 manages.
        self._managed = {key: each for key, each in adapter.fsdp_parameters(modules) if key in self.units}

    def read(self) -> dict[int, Gradient]:
        found = super().read()
        for key, managed in self._managed.items():
            reduced = found[key].local if key in found else None
            if (unsharded := managed.unsharded_gradient()) is not None:
                own = self.unreduced(unsharded)
                found[key] = Gradient(reduced, own.local, own.weight * managed.weight())
            elif reduced:
                found[key] = Gradient(reduced)
        return found

    def unreduced(self, gradient: torch.Tensor) -> Gradient:
        if type(gradient) is not DTensor or Partial() not in gradient.placements:
            return super().unreduced(gradient)
        # Under sequence parallelism a norm's gradient is the sum of the processes' values: their mean times their number.
        mesh, placements = gradient.device_mesh, gradient.placements
        count = math.prod(mesh.size(axis) for axis, placement in enumerate(placements) if placement == Partial())
        as_replicas = tuple(Replicate() if placement == Partial() else placement for placement in placements)
        own = adapter.from_piece(self.tensors.local(gradient), mesh, as_replicas, gradient.shape, gradient.stride())
        return Gradient(local=self.tensors.shard(own), weight=count)

    def commit(self, sparse: Collection[int]) -> None:
        for managed in self._managed.values():
            managed.drop_unsharded_gradient()
        super().commit(sparse)
