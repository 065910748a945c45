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
"""The weights that DeepSpeed's own gather gives: those that the model computes with, and not their masters."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ...geometry.shard import Shard, whole_shard
from ...torch_adapter import plain_entries
from ..export import own_tensors
from . import adapter
from .engine import DeepSpeedEngine, own_weights


def exported(engine: DeepSpeedEngine, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
    with engine.exposed(model):
        engine.check_placed(model.parameters())
    module, found = engine.accelerator.unwrap_model(model), engine.parameters
    parameters = [parameter for parameter in module.parameters() if id(parameter) in found.stand_ins]
    slices = {}
    for parameter in parameters:
        sliced, weights = found.slices.get(id(parameter)), own_weights(parameter)
        slices[id(found.stand_ins[id(parameter)])] = sliced.place(weights) if sliced else weights
    if any(map(adapter.is_partitioned, parameters)):
        # ZeRO-3's own gather walks the modules, and runs none of their hooks.
        with engine.exposed(module):
            tensors = dict(plain_entries(module))
    else:
        tensors = own_tensors(engine, module)
    return {
        name: slices.get(id(tensor)) or (whole_shard if id(tensor) in engine.partitioned else engine.shard)(tensor)
        for name, tensor in tensors.items()
    }
