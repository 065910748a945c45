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
"""Writes a saved state into an optimizer, once `check.py` or `local.py` has found that it fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.optimizer import OptimizerState
from ...geometry.shard import CPU
from ...torch_adapter import optimizer_load_hooks
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import LoadContext
from ..place import place
from .gradients import SavedGradients
from .groups import Options, merge_option
from .live import LiveOptimizer
from .masters import SavedMasters
from .recipes import is_builtin


@dataclass
class OptimizerPlan(LoadPlan):
    live: LiveOptimizer
    # The saved options, by the position of the live group that takes them.
    options: dict[int, Options]
    # The optimizer's own header, which has what an engine keeps beside the slots, such as DeepSpeed's loss scale.
    header: dict[str, Any]
    masters: SavedMasters
    gradients: SavedGradients
    # Makes the tensors of the new state, whose groups are still the live ones. Adds the reads that will fill them.
    allocate_state: Callable[[list[ReadItem]], OptimizerState]
    # Live tensors and the number to fill each with. `allocate_state` may add to the list.
    fills: Sequence[tuple[torch.Tensor, Any]] = ()

    @property
    def runs_user_code(self) -> bool:
        optimizer = self.live.local.optimizer
        return not is_builtin(optimizer) or any(optimizer_load_hooks(optimizer))

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.state = self.allocate_state(reads)
        self.options = place(self.options, dict(enumerate(self.state.groups)), reads, ctx, CPU)
        self.header = place(self.header, None, reads, ctx, CPU)
        return reads + self.masters.reads + self.gradients.allocate(ctx)

    def has_stale_data(self) -> bool:
        return bool(self.masters.stale)

    def mark_stale(self) -> None:
        # Each process has compared only its own partition, and all have to give the engine the same answer.
        self.masters.stale.add(self.masters.path)

    def commit(self, ctx: LoadContext) -> None:
        masters_loaded = self.masters.finish(ctx)
        for tensor, number in self.fills:
            tensor.fill_(number)
        claimed: set[int] = set()
        groups = [
            {**live, **{k: merge_option(live.get(k), v, claimed) for k, v in self.options.get(i, {}).items()}}
            for i, live in enumerate(self.state.groups)
        ]
        self.live.local.write(self.state._replace(groups=groups))
        self.live.local.load_extras(self.header, masters_loaded)
        self.gradients.commit(ctx)
