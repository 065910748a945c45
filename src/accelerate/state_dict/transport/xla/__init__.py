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
"""Moving data on XLA, which has no process group and compiles a graph for each shape."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...geometry.shard import CPU
from ..comm import Comm
from ..mover import Mover
from ..runtime import Runtime
from . import adapter
from .comm import XLAComm
from .mover import XLAMover


class XLARuntime(Runtime):
    is_lazy = True

    @classmethod
    def of_process(cls, device: torch.device, rank: int, size: int) -> Runtime:
        return cls(device, (XLAComm if size > 1 else Comm)(device, rank, size))

    def mover(self, sends: bool = True) -> Mover:
        return XLAMover(self.comm)

    def run_pending(self) -> None:
        adapter.run_pending()

    def rng_states(self) -> list[torch.Tensor]:
        seed, draws = adapter.get_generator(self.device)
        # In halves, because the seed is unsigned.
        return [torch.tensor([*divmod(seed, 1 << 32), draws], dtype=torch.int64, device=CPU)]

    def check_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        super().check_rng_states(states)
        for high, low, draws in (state.tolist() for state in states):
            if not (0 <= high < 1 << 32 and 0 <= low < 1 << 32 and 0 <= draws < adapter.MAX_DRAWS):
                raise ValueError("the seed or position of XLA's generator is out of range")

    def set_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        for high, low, draws in (state.tolist() for state in states):
            adapter.set_generator(self.device, high << 32 | low, draws)
