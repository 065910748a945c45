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
"""A cheap sign of whether processes hold the same tensors."""

from __future__ import annotations

from typing import Any

from .boxes import split, volume
from .shard import Shard
from .tree import rebuild


def sample(tree: Any) -> str:
    """The shape and first few values of the largest whole tensor among the shards in `tree`."""
    shards: list[Shard] = []
    rebuild(tree, lambda value, _: shards.append(value) if isinstance(value, Shard) and value.is_whole else None)
    if not shards:
        return ""
    largest = max(shards, key=lambda shard: volume(shard.boxes[0]))
    return repr((largest.shape, largest.view(next(split(largest.boxes[0], 16))).tolist()))
