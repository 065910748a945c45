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
"""A tensor subclass is described and gathered as a record, and is put together again at the end."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from ..errors import NotReshardableError
from ..format.layout import Path, at
from ..format.sample import sample
from ..format.subclass import layout, to_stored
from ..geometry.boxes import Shape
from ..geometry.composite import Composite
from ..objects.base import Target
from .base import BaseGet


_UNEQUAL = (
    "The processes have quantized their pieces of a tensor differently, as when only some pieces fill whole blocks, so "
    "they cannot be joined exactly"
)


class SubclassGet(BaseGet):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.has_records = False
        # The current target's records that join the pieces of several processes.
        self._spread: dict[Path, Any] = {}
        # For each target: what those must have in common on all processes.
        self._joined: dict[Path, str] = {}

    def piece(self, tensor: torch.Tensor, path: Path, *keys: Any) -> Any:
        if not self.engine.tensors.has_parts(tensor):
            return self.shard(tensor, path, *keys)
        record, self.has_records = self.composite(tensor, (*path, *keys)), True
        if self.engine.tensors.is_distributed(tensor):
            self._spread[(*path, *keys)] = record
        return record

    def describe_target(self, target: Target) -> Any:
        self._spread = {}
        state = super().describe_target(target)
        records = [(path, to_stored(record)[:6], layout(record)) for path, record in self._spread.items()]
        # The parts that are whole on each process, such as a table of codes, are only stored once.
        self._joined[target.path] = repr(records) + sample(self._spread) if records else ""
        return state

    def summary(self) -> str:
        return super().summary() + repr([list(filter(None, self._joined.values())), self.has_records])

    def settle(self, differs: bool) -> None:
        if differs:
            everyone = self.call.comm.all_gather(pickle.dumps((self._joined, self.has_records)))
            with self.call.step():
                joined, have_records = zip(*map(pickle.loads, everyone))
                self.has_records = any(have_records)
                for target in self.targets.all:
                    if len({each[target.path] for each in joined if target.path in each}) > 1:
                        self.cannot_join(target, at(target.path, _UNEQUAL))
        super().settle(differs)

    def cannot_join(self, target: Target, reason: str) -> None:
        raise NotReshardableError(reason)

    @staticmethod
    def kind_of(piece: Any) -> tuple[Shape, torch.dtype] | None:
        return (piece.shape, piece.dtype) if isinstance(piece, Composite) else BaseGet.kind_of(piece)
