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
"""A model whose engine keeps master weights."""

from __future__ import annotations

from functools import cached_property

import torch

from ...geometry.shard import SavedTensor, Shard
from ..masters import unless_they_round
from .live import LiveModel


class MasterWeights(LiveModel):
    def destination(self, saved: SavedTensor, shard: Shard) -> Shard:
        """Masters that were just loaded outrank their own rounded weights."""
        return unless_they_round(shard, saved.dtype) if self._rounded.get(shard) == saved.dtype else shard

    @cached_property
    def _rounded(self) -> dict[Shard, torch.dtype]:
        entries = self.engine.partitioned.values() if self.engine.keeps_masters(self.module) else ()
        return {entry.shard: entry.rounded.dtype for entry in entries if entry.rounded}
