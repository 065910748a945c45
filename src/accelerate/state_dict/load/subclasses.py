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
"""Loading tensor subclasses. Each is read as a record, and its parts move like any other tensors."""

from __future__ import annotations

from typing import Any

import torch

from ..format.layout import Path
from ..format.tree import is_composite, rebuild
from ..geometry.boxes import Shape
from ..objects.context import Placing
from ..objects.records import place_record
from .base import BaseLoad
from .source import BaseSource


class SubclassSource(BaseSource):
    def other_tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        if not self.ctx.engine.tensors.has_parts(tensor):
            return super().other_tensor(tensor, path)
        record = self.ctx.composite(tensor, path)
        for part in record.leaves().values():
            self.check_complete(part, path)
        return rebuild(record, self.saved, path)


class SubclassLoad(BaseLoad):
    stands_for_tensor = staticmethod(is_composite)

    def piece(self, tensor: torch.Tensor, path: Path, *keys: Any) -> Any:
        return (
            self.composite(tensor, (*path, *keys))
            if self.engine.tensors.has_parts(tensor)
            else self.shard(tensor, path, *keys)
        )

    def shape_of(self, saved: Any) -> Shape | None:
        return saved.shape if is_composite(saved) else super().shape_of(saved)

    def check_counterpart(self, saved: Any, live: Any, path: Path) -> None:
        if not is_composite(saved):
            super().check_counterpart(saved, live, path)
        elif self.engine.tensors.is_distributed(live) and self.shape_of(saved) != live.shape:
            self.report.mismatch(path, f"has shape {self.shape_of(saved)} in the state, and {live.shape} here.")

    def place_value(self, saved: Any, live: Any, path: Path, placing: Placing) -> Any:
        if not is_composite(saved):
            return super().place_value(saved, live, path, placing)
        device = live.device if isinstance(live, torch.Tensor) else placing.device
        return place_record(self, saved, live, device, path, placing.reads)
