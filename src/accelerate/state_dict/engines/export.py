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
"""What `save_model` writes: the weights as each engine's own gather names them. Names that share a shard are tied."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

import torch
from torch import nn

from ..geometry.shard import Shard
from .base import Engine


# By the name of an engine's class: the module with its `exported`.
_EXPORTS = {"FSDP1Engine": ".fsdp1.export", "DeepSpeedEngine": ".deepspeed.export"}


def exported_weights(engine: Engine, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
    if module := _EXPORTS.get(type(engine).__name__):
        return import_module(module, __package__).exported(engine, model, bare)
    return {bare(key): engine.shard(value) for key, value in own_tensors(engine, model).items()}


def own_tensors(engine: Engine, model: nn.Module) -> dict[str, torch.Tensor]:
    with engine.exposed(model):
        state = model.state_dict(keep_vars=True)
    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise TypeError(f"{others[0]!r} is not a tensor.")
    return state
