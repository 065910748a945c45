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
Master weights: the fp32 values that an engine updates, while the model computes with a rounded copy of them.

A state has both, the masters in the optimizer's part and the rounded weights in the model's. They may be loaded in either
order, or come from different saves. These two destinations keep a master exactly where it rounds to the model's weight.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..geometry.boxes import Box
from ..geometry.shard import Shard


def where_they_round(master: Shard, weights: Shard, on_skip: Callable[[], None]) -> Shard:
    """A destination for saved masters, which takes only those that round to the model's current `weights`."""

    def write(box: Box, incoming: torch.Tensor) -> None:
        current = weights.view(box)
        if torch.equal(incoming.to(current.dtype).to(current.device), current):
            master.view(box).copy_(incoming)
        else:
            on_skip()

    return Shard(master.shape, master.dtype, master.boxes, master.views, write)


def unless_they_round(master: Shard, dtype: torch.dtype) -> Shard:
    """
    A destination for weights of the model's own `dtype`, for when an optimizer's load has just restored the masters.
    Copying the weights over those would lose precision, so masters that round to the incoming weights are kept.
    """

    def write(box: Box, incoming: torch.Tensor) -> None:
        current = master.view(box)
        if not torch.equal(current.to(dtype), incoming.to(current.device)):
            current.copy_(incoming)

    return Shard(master.shape, dtype, master.boxes, master.views, write)
