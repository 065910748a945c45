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
"""A saved DTensor that has no live counterpart is sharded as it was, on a mesh of the job's or of its owner's."""

from __future__ import annotations

from typing import Any

import torch

from ..format.layout import Path
from ..format.placements import header_of, read_placements
from ..geometry.shard import Placement, SavedTensor
from ..objects.held import counterparts, held_by
from .base import BaseLoad
from .source import BaseSource


_NO_MESH = (
    "Tensors that were saved as DTensors were loaded whole, since they have no live counterpart and no one mesh of this "
    "job has the axes of theirs. To have them sharded, let their object make its tensors before the load."
)


class PlacementsSource(BaseSource):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.placements: list[tuple[Any, Placement]] = []

    def read(self, state: Any) -> None:
        super().read(state)
        for tensor, placement in self.placements:
            if id(tensor) in self.seen and isinstance(saved := self.seen[id(tensor)][0], SavedTensor):
                saved.placement = placement

    def split(self, node: Any, state: Any, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        super().split(node, state, path, header, saved_path)
        self.placements += read_placements(header_of(state), state, path)


class PlacementsLoad(BaseLoad):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # By the `id` of an owner.
        self._sharders: dict[int, Any] = {}

    def counterparts(self, obj: Any, saved: Any) -> Any:
        return counterparts(obj, saved, self)

    def new(self, saved: SavedTensor, live: Any, device: torch.device, owner: Any) -> torch.Tensor:
        # A plain counterpart of this shape says that it is whole in this job. Any other only holds the place.
        if saved.placement and getattr(live, "shape", None) != saved.shape:
            if id(owner) not in self._sharders:
                self._sharders[id(owner)] = self.engine.tensors.sharder(held_by(owner))
            if empty := self._sharders[id(owner)]:
                if (tensor := empty(saved)) is not None:
                    return tensor.to(device)
                if _NO_MESH not in self.warnings:
                    self.warnings.append(_NO_MESH)
        return super().new(saved, live, device, owner)
