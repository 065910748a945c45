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
"""Shows the gradients in DeepSpeed's accumulators under the parameters and shapes that an exposed model has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch

from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard
from ..flat import Member
from ..gradients import Gradient, Gradients
from ..tensors import PlainTensors
from . import adapter, gradient_adapter, support
from .gradient_adapter import Accumulator
from .optimizer import DeepSpeedOptimizer


class DeepSpeedGradients(Gradients):
    def __init__(self, optimizer: DeepSpeedOptimizer, tensors: PlainTensors) -> None:
        super().__init__(optimizer, tensors)
        self._optimizer, self._engine = optimizer, optimizer.wrapper.engine
        # An older release can still be saved and loaded between two accumulations, when it has no gradients.
        self._problem = support.gradients_problem()
        if self._problem and adapter.is_accumulating(self._engine):
            raise NotImplementedError(self._problem)
        self._filled: dict[Accumulator, dict[int, torch.Tensor]] = defaultdict(dict)

    @cached_property
    def _accumulators(self) -> list[Accumulator]:
        wrapper = self._optimizer.wrapper
        return [] if self._problem else list(gradient_adapter.accumulators(wrapper.outer, wrapper.partitions))

    def loss_scale(self, header: dict[str, Any]) -> float:
        return 1.0 if self._problem else self._optimizer.engine_state.loss_scale(header)

    def read(self) -> dict[int, Gradient]:
        if adapter.has_just_stepped(self._engine):
            return {}
        return dict(
            self._gradient(accumulator, member, tensor)
            for accumulator in self._accumulators
            for member in accumulator.members
            if (tensor := accumulator.find(member)) is not None
        )

    def layout(self, keys: Collection[int]) -> dict[int, Shard]:
        # A load fills the same places that a backward pass does.
        live = self.read()
        return {key: each.shard for key, each in {**live, **self.allocate(set(keys) - live.keys())}.items()}

    def allocate(self, keys: Collection[int]) -> dict[int, Gradient]:
        if not keys:
            return {}
        if self._problem:
            raise NotImplementedError(self._problem)
        found = []
        for accumulator in self._accumulators:
            for member in accumulator.members:
                if id(self._optimizer.shown(member).parameter) in keys:
                    tensor = self._filled[accumulator][id(member.parameter)] = accumulator.allocate(member)
                    found.append(self._gradient(accumulator, member, tensor))
        return dict(found)

    def commit(self, sparse: Collection[int]) -> None:
        if adapter.has_just_stepped(self._engine):
            if not self._filled:
                return
            self._engine.set_gradient_accumulation_boundary(False)
        for accumulator in self._accumulators:
            accumulator.commit(self._filled[accumulator])

    def _gradient(self, accumulator: Accumulator, member: Member, tensor: torch.Tensor) -> tuple[int, Gradient]:
        """The key and the gradient of the `member` whose part of a gradient lies in `tensor`."""
        shown = self._optimizer.shown(member)
        shard = shown.shard(FlatTensor(tensor.view(-1)))
        if accumulator.is_reduced:
            return id(shown.parameter), Gradient(shard)
        weight = gradient_adapter.weight(self._engine, member.parameter)
        return id(shown.parameter), Gradient(local=shard, weight=weight)
