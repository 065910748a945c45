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
Unties weights for which a pretrained model's files have different values, as transformers' `from_pretrained` does.

The config of a model such as FLAN-T5 ties its output layer to its embeddings, although the two were trained apart. The
output layer then needs a new parameter. An optimizer or an engine that exists already would never train that parameter,
so untying is refused unless the model alone has the old one.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...format.layout import at
from ...geometry.shard import SavedTensor, whole_shard
from ...torch_adapter import own_parameters
from ...transport.deliver import ReadItem
from ..context import LoadContext
from ..report import same_values
from .live import LiveModel
from .transformers_adapter import forget_tie


# In the header of a model's section: the weights to untie, each with the name of the weight that it is tied to.
UNTIE = "untie"


def differing_ties(saved: Mapping[str, Any], ties: Mapping[str, str]) -> dict[str, str]:
    """Those of `ties` for which the state has two different tensors."""

    def differ(a: Any, b: Any) -> bool:
        are_alike = isinstance(a, SavedTensor) and isinstance(b, SavedTensor) and a.shape == b.shape
        return are_alike and a is not b and not same_values(a, b)

    return {name: source for name, source in ties.items() if differ(saved.get(name), saved.get(source))}


class UntiePlan:
    """Takes the weights that are to be untied out of `saved`, and loads each into a parameter of its own."""

    def __init__(self, live: LiveModel, saved: dict[Any, Any], untie: Mapping[str, str], ctx: LoadContext) -> None:
        self.live, self.modules = live, dict(live.index.modules)
        self.saved: dict[str, SavedTensor] = {}
        self.new: dict[str, nn.Parameter] = {}
        for name, source in untie.items():
            if name not in live.weights or live.weights[name] is not live.weights.get(source):
                continue
            self.saved[name] = saved.pop(name)
            old, path = live.entries[name], (*live.path, name)
            if self._holder(name) is self._holder(source) or not self._is_only_in_model(name):
                ctx.report.mismatch(
                    path,
                    f"is tied to {source!r} here, but the files have different values for the two, and it cannot be "
                    "untied once an optimizer or an engine may have it. Load these weights before you make the "
                    "optimizer and call `prepare`, or build the model with `from_pretrained`.",
                )
            elif ctx.report.fits(self.saved[name], old.shape, old.dtype, path):
                why = f"was untied from {source!r}, as by `from_pretrained`, since the files have different values."
                ctx.warnings.append(at(path, why))

    def _holder(self, name: str) -> nn.Module:
        return self.modules[name[: name.rfind(".") + 1]]

    def _is_only_in_model(self, name: str) -> bool:
        live, holder = self.live, self._holder(name)
        parameter = live.entries[name]
        if type(parameter) is not nn.Parameter or live.engine.offloaded.swaps:
            return False
        if not live.engine.is_unmanaged(live.module):
            return False
        # An optimizer need not have been prepared, so only the collector knows of it. Each keeps its parameters in a
        # list, as DDP does, and as a script does that is about to make one.
        gc.collect()
        referrers = gc.get_referrers(parameter)
        # After `gc.freeze()` the collector sees no older object. It then misses the module's own dict too.
        sees_all = any(each is own_parameters(holder) for each in referrers)
        return sees_all and not any(isinstance(each, list) for each in referrers)

    def allocate(self) -> list[ReadItem]:
        for name in self.saved:
            old = self.live.entries[name]
            self.new[name] = nn.Parameter(torch.empty_like(self.live.with_memory(old)), old.requires_grad)
        return [(saved, whole_shard(self.new[name].detach())) for name, saved in self.saved.items()]

    def commit(self) -> None:
        for name, parameter in self.new.items():
            setattr(self._holder(name), name.rpartition(".")[2], parameter)
            for prefix, module in self.modules.items():
                if name.startswith(prefix):
                    forget_tie(module, name.removeprefix(prefix))
