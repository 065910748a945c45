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

from ..geometry.boxes import split
from ..geometry.extents import FileViews
from ..geometry.shard import Shard
from .tree import rebuild


_TENSORS = 64


def sample(tree: Any, skip_files: bool = False) -> str:
    """The shapes and first few values of some of the whole tensors among the shards in `tree`."""
    shards: list[Shard] = []
    rebuild(tree, lambda value, _: shards.append(value) if isinstance(value, Shard) and value.is_whole else None)
    if skip_files:
        shards = [shard for shard in shards if type(shard.views) is not FileViews]
    # Frozen tensors are equal in any two states, so sample many. A prime stride avoids picking one kind only.
    chosen = shards if len(shards) <= _TENSORS else [shards[i * 7919 % len(shards)] for i in range(_TENSORS)]
    return repr([(shard.shape, shard.view(next(split(shard.boxes[0], 8))).tolist()) for shard in chosen])


def plain_part(tree: Any) -> str:
    """The keys and the immutable values in `tree`, which `sample` leaves out."""
    return repr(rebuild(tree, lambda *_: None))
