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
"""Decides which targets are bound to their partitioning. One process may be able to describe what another cannot."""

from __future__ import annotations

import pickle
from typing import Any

from ..errors import NotReshardableError
from ..format.bound import bind, with_advice
from ..format.layout import HEADER, Path, at
from ..format.tree import find
from ..objects.base import Target
from ..objects.bound import describe_bound
from ..objects.model import ModelTarget
from ..stages import AbsentTarget
from .placements import PlacementsGet
from .sharded import ShardedGet
from .stages import StagesGet
from .subclasses import SubclassGet


_DRIFTING = (
    "Its optimizer's state is bound, and such an optimizer moves apart the copies of a weight that pipeline stages or "
    "tensor-parallel processes share. Taken without the optimizer, the model has the first copy of each, and loads anywhere."
)


class Floor(ShardedGet, SubclassGet, StagesGet, PlacementsGet):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Why each bound target is.
        self.reasons: dict[Path, str] = {}

    def describe_target(self, target: Target) -> Any:
        try:
            return super().describe_target(target)
        except NotReshardableError as error:
            return self._bound(target, with_advice(error))

    def _bound(self, target: Target, reason: str) -> Any:
        path = target.path
        own = describe_bound(target, self) if self.options.form == "sharded" else None
        if own is None:
            raise NotImplementedError(reason)
        self.reasons[path] = reason
        self.scattered[:] = [where for where in self.scattered if where[: len(path)] != path] + [path]
        self.forget_placements(path)
        return bind(own, reason, self.rank, self.size)

    def compared(self) -> list[Target]:
        return [target for target in super().compared() if target.path not in self.reasons]

    def summary(self) -> str:
        return super().summary() + repr(list(self.reasons))

    def settle(self, differs: bool) -> None:
        """A target that is bound on one process becomes so on all. That comes first, since it decides what is compared."""
        differs = differs or (bool(self.reasons) and self.size > 1)
        if differs:
            everyone = self.call.comm.all_gather(pickle.dumps(self.reasons))
            with self.call.step():
                reasons = {path: why for blob in reversed(everyone) for path, why in pickle.loads(blob).items()}
                drifts = any(target.kind == "optimizer" and target.path in reasons for target in self.targets.all)
                for target in self.targets.all:
                    if target.path in reasons:
                        self._bind(target, reasons[target.path])
                    elif drifts and isinstance(target, ModelTarget) and self.engine.steps_copies(target.obj):
                        self._bind(target, at(target.path, _DRIFTING))
        super().settle(differs)

    def cannot_join(self, target: Target, reason: str) -> None:
        self._bind(target, with_advice(reason))

    def _bind(self, target: Target, reason: str) -> None:
        """For a target that this process has already described."""
        path = target.path
        if path in self.reasons:
            return
        if isinstance(target, AbsentTarget):
            self.reasons[path] = reason
            self.scattered.append(path)
        elif path:
            find(self.state, path[:-1])[path[-1]] = self._bound(target, reason)
        else:
            header = {HEADER: self.state[HEADER]} if target.has_header else {}
            self.state = {**self._bound(target, reason), **header}
