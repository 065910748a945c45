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
The master weights in the wrapper that DeepSpeed puts around an optimizer, at any stage.

The optimizer steps the masters, and each step ends by copying them over the model's weights. So the masters are the true
values: a get reads them, and a load writes them and then refreshes the weights as a step would.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist

from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard, whole_shard
from . import adapter


# The most that refreshing the weights holds beside the state itself.
_CHUNK_BYTES = 32 * 2**20


class Master(NamedTuple):
    """This process's part of a parameter's master weights."""

    parameter: torch.Tensor
    shard: Shard
    # The same part of the weights that the model computes with, if they are less precise.
    rounded: Shard | None


class Wrapper:
    """`outer` is the wrapper of one engine, and `inner` the torch optimizer in it."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine) -> None:
        self.engine, self.outer = engine, engine.optimizer

    @property
    def inner(self) -> torch.optim.Optimizer:
        return adapter.inner_optimizer(self.outer)

    @cached_property
    def partitions(self) -> list[adapter.Partition]:
        return list(adapter.partitions(self.outer))

    def masters(self) -> Iterator[Master]:
        for _, master, weights, members in self.partitions:
            rounds = master.itemsize > weights.itemsize
            if members is None:
                yield Master(weights, whole_shard(master.detach()), whole_shard(weights.detach()) if rounds else None)
                continue
            precise, rounded = FlatTensor(master), FlatTensor(weights)
            for member in members:
                yield Master(member.parameter, member.shard(precise), member.shard(rounded) if rounds else None)

    def parameters(self) -> list[torch.Tensor]:
        """The parameters that this optimizer trains."""
        if self.partitions:
            return [master.parameter for master in self.masters()]
        return [p for group in self.inner.param_groups for p in group["params"] if p.requires_grad]

    def refresh_weights(self) -> None:
        """Derive the model's weights from the masters, as the end of a step does. Called on every process."""
        if isinstance(self.outer, adapter.STAGE_0):
            # Copy to each parameter, as a step at stage 0 does, since a parameter may no longer be a view of the flat buffer.
            for own in self.masters():
                own.parameter.data.copy_(own.shard.views[0])
            return
        for _, master, weights, _ in self.partitions:
            if master.data_ptr() != weights.data_ptr():
                # A cast between devices goes through a temporary of the size of the copy.
                size = _CHUNK_BYTES // master.itemsize
                for destination, source in zip(weights.detach().split(size), master.detach().split(size)):
                    destination.copy_(source)
        # Each process now sends its piece to the others. DeepSpeed's `update_lp_params` would do that with an
        # all-gather, which on gloo makes a second copy of the whole group. A broadcast works in place.
        for pieces, processes in adapter.split_weights(self.outer):
            if len(pieces) == 1:
                continue
            for owner, piece in enumerate(pieces):
                for chunk in piece.detach().split(_CHUNK_BYTES // piece.itemsize):
                    dist.broadcast(chunk, group=processes, group_src=owner)
        adapter.relink_parameters(self.outer)
