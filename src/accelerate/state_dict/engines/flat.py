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
FSDP1 and ZeRO flatten parameters, lay them end to end, and give each process a range of the result: a flat partition.

The weights, the master weights and each of the optimizer's per-element slots have that same layout. So one `Member` finds
a parameter's part in any of them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..geometry.boxes import Shape
from ..geometry.ranges import FlatTensor
from ..geometry.shard import Shard
from ..geometry.slices import Slice


class Member(NamedTuple):
    """A parameter's place in a flat partition: its elements `start` to `stop` lie there from `offset` on."""

    # The parameter as `Engine.exposed` shows it, which is its stand-in if it has one.
    parameter: torch.Tensor
    # The shape of the whole parameter.
    shape: Shape
    # Equal if all of the parameter lies on other processes.
    start: int
    stop: int
    offset: int
    # The parameter's dimensions from slowest to fastest, if it was flattened in another order than row by row.
    order: Shape | None = None
    # Under tensor parallelism only this slice of the parameter was flattened, and `start` and `stop` count within it.
    sliced: Slice | None = None

    def shard(self, flat: FlatTensor) -> Shard:
        """This parameter's part of `flat`, which is laid out like the partition."""
        if self.sliced is not None:
            return self.sliced.place(flat.shard(self.offset, self.sliced.local_shape, self.start, self.stop))
        if self.order is None:
            return flat.shard(self.offset, self.shape, self.start, self.stop)
        # Find the boxes with the dimensions in their stored order, and then permute them back.
        stored = flat.shard(self.offset, tuple(self.shape[dim] for dim in self.order), self.start, self.stop)
        back = [self.order.index(dim) for dim in range(len(self.order))]
        boxes = tuple((tuple(o[i] for i in back), tuple(n[i] for i in back)) for o, n in stored.boxes)
        return Shard(self.shape, stored.dtype, boxes, [view.permute(back) for view in stored.views])
