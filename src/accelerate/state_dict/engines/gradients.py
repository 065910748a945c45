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
Where the gradients of an optimizer's parameters lie in the middle of gradient accumulation.

To save communication, most engines let each process add up the gradients of its own batches, and average them over the
processes only before the step. ZeRO-2 and ZeRO-3 average after every batch, and FSDP does either. So a process may hold
two terms of a gradient, and the step would use

    reduced + weight * (the mean of local over the processes that hold the same elements)

`Gradients` says where those terms are, and `pipeline/gradients.py` adds them up. A load hands the sum back as one term.
That gives the same step, since the mean of equal values is that value.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ..geometry.shard import Shard
from .optimizer import LocalOptimizer
from .tensors import PlainTensors


class Gradient(NamedTuple):
    """What this process holds of one parameter's gradient. In fp16, both terms are multiplied by the loss scale."""

    # Its part of what has been averaged over the processes already.
    reduced: Shard | None = None
    # What its own batches have added since.
    local: Shard | None = None
    # Not 1 where the engine's reduction is no plain mean, as for experts or under sequence parallelism.
    weight: float = 1.0
    # Whether the live gradient is a sparse tensor, of which `local` shows a dense copy.
    is_sparse: bool = False

    @property
    def shard(self) -> Shard:
        """One of the terms. A result of `Gradients.allocate` has only one."""
        shard = self.reduced or self.local
        assert shard is not None
        return shard


class Gradients:
    """
    The gradients of one optimizer, for an engine that leaves them in each parameter's `grad`. A parameter's key is the
    `id` of what the exposed model shows for it.
    """

    def __init__(self, optimizer: LocalOptimizer, tensors: PlainTensors) -> None:
        self.tensors = tensors
        self.units = {id(unit.tensor): unit for unit in optimizer.units if unit.members is None}
        self._allocated: dict[int, torch.Tensor] = {}

    def loss_scale(self, header: dict[str, Any]) -> float:
        """What the engine itself multiplies the loss by, once the optimizer's `header` has been loaded."""
        return 1.0

    def read(self) -> dict[int, Gradient]:
        """The gradients that exist on this process. They may be left over from the last step."""
        return {
            key: self.unreduced(unit.tensor.grad) for key, unit in self.units.items() if unit.tensor.grad is not None
        }

    def unreduced(self, gradient: torch.Tensor) -> Gradient:
        dense = gradient.to_dense() if gradient.is_sparse else gradient
        return Gradient(local=self.tensors.shard(dense.detach()), is_sparse=gradient.is_sparse)

    def layout(self, keys: Collection[int]) -> dict[int, Shard]:
        """The shapes, dtypes and boxes that `allocate` would give, without the memory of a second set of gradients."""
        found = {}
        for key in filter(self.units.__contains__, keys):
            shard = self.tensors.shard(self.tensors.empty_like(self.units[key].like, self.units[key].like.dtype))
            found[key] = Shard(shard.shape, shard.dtype, shard.boxes)
        return found

    def allocate(self, keys: Collection[int]) -> dict[int, Gradient]:
        """Where to write the gradients of these parameters. This may be live memory, which the call leaves unchanged."""
        for key in filter(self.units.__contains__, keys):
            parameter, like = self.units[key].tensor, self.units[key].like
            live = parameter.grad
            if type(live) is not torch.Tensor or live.is_sparse or live.shape != like.shape:
                # In newer releases of torch, a parameter may ask for gradients in another dtype than its own.
                live = self.tensors.empty_like(like, getattr(parameter, "grad_dtype", None) or like.dtype)
            self._allocated[key] = live
        return {key: Gradient(local=self.tensors.shard(tensor)) for key, tensor in self._allocated.items()}

    def commit(self, sparse: Collection[int]) -> None:
        """Drop every live gradient, and go on accumulating from what was allocated. `sparse` gradients become so again."""
        for key, unit in self.units.items():
            new = self._allocated.get(key)
            unit.tensor.grad = new.to_sparse(1) if new is not None and key in sparse else new
