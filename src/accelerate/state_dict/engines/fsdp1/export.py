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
"""The weights that FSDP1's own gather gives: under its names, and with buffers in the dtype that they began with."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ...geometry.shard import Shard
from ..export import own_tensors
from . import FSDP1Engine, adapter


def exported(engine: FSDP1Engine, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
    dtypes = {id(b): dtype for wrapper in engine.fsdp_modules for b, dtype in adapter.original_buffer_dtypes(wrapper)}
    shards = {}
    for key, value in own_tensors(engine, model).items():
        shard = engine.partitioned[id(value)].shard if id(value) in engine.partitioned else engine.shard(value)
        shards[key] = shard.astype(dtypes.get(id(value), shard.dtype))
    return shards
