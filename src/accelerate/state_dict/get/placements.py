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
"""Notes in the header how DTensors were sharded, for a load that has no live tensor to go by."""

from __future__ import annotations

from typing import Any

import torch

from ..format.layout import Path
from ..format.placements import as_header, with_header
from ..geometry.shard import Placement, Shard
from ..objects.base import PerProcessTarget, Target
from .base import BaseGet


class PlacementsGet(BaseGet):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.placements: dict[Path, Placement] = {}

    def describe_tensor(self, tensor: torch.Tensor, path: Path, seen: dict[int, tuple[Any, Any]]) -> Any:
        piece = super().describe_tensor(tensor, path, seen)
        if type(piece) is Shard and (placement := self.engine.tensors.placement(tensor)):
            self.placements[path] = placement
        return piece

    def describe_target(self, target: Target) -> Any:
        state = super().describe_target(target)
        if isinstance(target, PerProcessTarget):
            # A full state has only the main process's header, which says nothing about the others' tensors.
            self.forget_placements(target.path)
        return state

    def forget_placements(self, path: Path) -> None:
        self.placements = {where: each for where, each in self.placements.items() if where[: len(path)] != path}

    def result(self) -> Any:
        self.state = with_header(self.state, as_header(self.placements))
        return super().result()
