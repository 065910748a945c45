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
"""What DeepSpeed's optimizer wrappers have in common. On its own it describes stage 0 in fp32, which has none."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard
from ..optimizer import LocalOptimizer, Member, Unit


# The most that refreshing the weights holds beside the state itself.
CHUNK_BYTES = 32 * 2**20


class Master(NamedTuple):
    """This process's part of a parameter's master weights."""

    parameter: nn.Parameter
    shard: Shard
    # The same part of the weights that the model computes with, if they are less precise.
    rounded: Shard | None


class Flat(NamedTuple):
    """This process's flat partition of some parameters of one group."""

    group: int
    master: torch.Tensor
    # The weights that the model computes with, laid out like `master`.
    weights: torch.Tensor
    members: Sequence[Member]


class Wrapper:
    """Describes the optimizer of one `deepspeed.DeepSpeedEngine`."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        # DeepSpeed's own object. Without a wrapper it is the torch optimizer, or `None`.
        self.outer = engine.optimizer

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.outer

    @property
    def loss_scaler(self) -> Any:
        """The object that has `cur_scale`, if the loss scale is dynamic."""
        return None

    @cached_property
    def flats(self) -> Sequence[Flat]:
        return ()

    def masters(self) -> Iterator[Master]:
        for flat in self.flats:
            master, weights = FlatTensor(flat.master), FlatTensor(flat.weights)
            rounds = flat.master.itemsize > flat.weights.itemsize
            for member in flat.members:
                yield Master(member.parameter, member.shard(master), member.shard(weights) if rounds else None)  # type: ignore[arg-type]

    def layout(self, stand_ins: Mapping[int, nn.Parameter]) -> LocalOptimizer:
        """The layout of `inner`. `stand_ins` has those of ZeRO-3 parameters, by the `id` of the parameter."""
        if self.flats:
            units = [Unit(flat.master, flat.group, flat.master, flat.members) for flat in self.flats]
        else:
            units = [Unit(p, i, p) for i, group in enumerate(self.inner.param_groups) for p in group["params"]]
        return LocalOptimizer(self.inner, units)

    def refresh_weights(self) -> None:
        """Derive the model's weights from the masters, as the end of a step does. Called on every process."""
        for flat in self.flats:
            master, weights = flat.master.detach(), flat.weights.detach()
            if master.data_ptr() != weights.data_ptr():
                # A cast between devices goes through a temporary of the size of the copy.
                size = CHUNK_BYTES // master.itemsize
                for target, source in zip(weights.split(size), master.split(size)):
                    target.copy_(source)

    def after_optimizer_load(self) -> None:
        """Bring what the wrapper derives from the slots of `inner` up to date."""


def members_between(parameters: Sequence[nn.Parameter], offsets: Sequence[int], start: int, stop: int) -> list[Member]:
    """The members of the partition `start:stop` of a flat buffer that has each of `parameters` at its offset."""
    members = []
    for parameter, offset in zip(parameters, offsets):
        first, last = max(start - offset, 0), min(stop - offset, parameter.numel())
        place = (first, last, offset + first - start) if first < last else (0, 0, 0)
        members.append(Member(parameter, tuple(parameter.shape), *place))
    return members


def back_to_back(parameters: Sequence[nn.Parameter]) -> list[int]:
    """The offsets of `parameters` in a flat buffer that has no gaps."""
    return [0, *itertools.accumulate(parameter.numel() for parameter in parameters[:-1])]
