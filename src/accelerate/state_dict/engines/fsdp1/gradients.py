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
The gradients of FSDP1's flat parameters.

A reduced gradient is laid out like this process's range of the flat parameter. What accumulates under `no_sync` is laid
out like the whole of it. With `use_orig_params`, several optimizers may each step some members of one flat parameter.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import nn

from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard
from ..dtensor.gradients import DTensorGradients
from ..gradients import Gradient
from ..optimizer import LocalOptimizer
from ..tensors import PlainTensors
from .adapter import FlatParameter


class FSDP1Gradients(DTensorGradients):
    """The base class serves the parameters that FSDP1 does not manage."""

    def __init__(
        self,
        optimizer: LocalOptimizer,
        tensors: PlainTensors,
        modules: Iterable[nn.Module],
        flats: Iterable[FlatParameter],
    ) -> None:
        super().__init__(optimizer, tensors, modules)
        self._own = {id(member.parameter) for unit in optimizer.units for member in unit.members or ()}
        self._flats = [flat for flat in flats if any(id(member.parameter) in self._own for member in flat.members)]
        self._new: dict[FlatParameter, torch.Tensor] = {}

    def read(self) -> dict[int, Gradient]:
        found = super().read()
        for flat in self._flats:
            reduced, local = (None if term is None else FlatTensor(term) for term in flat.gradients())
            if reduced or local:
                for member, whole in zip(flat.members, flat.unsharded_members()):
                    terms = member.shard(reduced) if reduced else None, whole.shard(local) if local else None
                    found[id(member.parameter)] = Gradient(*terms)
        return found

    def layout(self, keys: Collection[int]) -> dict[int, Shard]:
        found = super().layout(keys)
        for flat in self._flats:
            weights = FlatTensor(flat.local)
            found.update({id(member.parameter): member.shard(weights) for member in flat.members})
        return found

    def allocate(self, keys: Collection[int]) -> dict[int, Gradient]:
        found = super().allocate(keys)
        for flat in self._flats:
            if wanted := [member for member in flat.members if id(member.parameter) in keys]:
                self._new[flat] = torch.zeros_like(flat.local)
                new = FlatTensor(self._new[flat])
                found.update({id(member.parameter): Gradient(member.shard(new)) for member in wanted})
        return found

    def commit(self, sparse: Collection[int]) -> None:
        super().commit(sparse)
        for flat in self._flats:
            reduced, local = flat.gradients()
            new, live = self._new.get(flat), reduced if flat.is_sharded else local
            # Keep the gradients of another optimizer's members, which may just have been loaded too.
            for member, original in zip(flat.members, flat.originals):
                if id(member.parameter) not in self._own and original.grad is not None and live is not None:
                    new = torch.zeros_like(flat.local) if new is None else new
                    span = slice(member.offset, member.offset + member.stop - member.start)
                    new[span] = live[span]
            flat.set_gradient(new)
