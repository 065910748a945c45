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
"""Reads the state that a process was given into one section for each target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import StateMismatchError
from ..format.layout import HEADER, Path, at, read_header
from ..format.tree import copy_to_cpu, is_dense, rebuild
from ..geometry.boxes import Boxes, Shape, whole
from ..geometry.shard import CPU, SavedTensor, Shard
from ..objects.base import Section, Target
from ..objects.context import LoadContext
from ..objects.report import RETAKE, describe, wrong_slice
from ..targets import Targets


def is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, Mapping) and not state)


class Outline:
    """A state without its tensors' data, which is all that the checks need."""

    def __init__(self) -> None:
        self.sections: dict[Path, Section] = {}
        # For each target with no section: the nearest header.
        self.absent: dict[Path, dict[str, Any]] = {}
        self.unexpected: list[Path] = []
        # What only the state or only the targets have, where that is no fault: each with its warning, if it needs one.
        self.skipped: dict[Path, str | None] = {}


class BaseSource:
    def __init__(self, targets: Targets, ctx: LoadContext) -> None:
        self.targets, self.ctx = targets, ctx
        self.outline = Outline()
        self.tensors: list[SavedTensor] = []
        # The targets for which it has `{}`, as a full state leaves on all but the main process.
        self.hollow: list[Path] = []
        # By the `id` of each tensor of the state: what stands for it, and the tensor, which keeps that `id` taken.
        self.seen: dict[int, tuple[Any, Any]] = {}

    def read(self, state: Any) -> None:
        self.split(self.targets.tree, state, (), {}, ())

    def split(self, node: Any, state: Any, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        """Walks the targets at `node` and their `state` together. See `Section` for `header` and `saved_path`."""
        if isinstance(state, Mapping) and HEADER in state:
            header, saved_path = read_header(state, path), ()
        if isinstance(node, Target):
            self.outline.sections[path] = Section(self.state_for(node, state), header, saved_path)
            return
        is_list = isinstance(node, list)
        if not isinstance(state, (list, tuple) if is_list else Mapping):
            raise StateMismatchError(
                at(path, f"The state should be a {type(node).__name__} here, and is {describe(state)}.")
            )
        children, saved = (dict(enumerate(node)), dict(enumerate(state))) if is_list else (node, state)
        for key, child in children.items():
            if child is not None and key in saved:
                self.split(child, saved[key], (*path, key), header, (*saved_path, key))
            elif child is not None:
                self.note_absent(child, (*path, key), header, (*saved_path, key))
        # A dict of targets may be part of a larger checkpoint.
        for key in saved if path or self.targets.is_everything else ():
            if key not in children and key != HEADER:
                self.note_unexpected((*path, key), header, (*saved_path, key))

    def note_absent(self, node: Any, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        self.outline.absent[path] = header

    def note_unexpected(self, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        self.outline.unexpected.append(path)

    def state_for(self, target: Target, state: Any) -> Any:
        target.check_raw(state)
        if is_empty(state):
            self.hollow.append(target.path)
        return rebuild(state, self._tensor if target.needs_values else self.saved, target.path)

    def saved(self, value: Any, path: Path) -> Any:
        seen = self.seen.get(id(value))
        if seen is not None:
            return seen[0]
        if not (is_dense(value) or isinstance(value, Shard)):
            return copy_to_cpu(value, path)
        if type(value) is torch.Tensor and value.is_cpu:
            # Nearly every tensor of a state, and no engine has anything to say about it.
            boxes = whole(value.shape)
            saved = self._listed(boxes[0][1], value.dtype, boxes, (value,))
        elif isinstance(value, Shard):
            saved = self._listed(value.shape, value.dtype, value.boxes, value.views)
        else:
            saved = self.other_tensor(value, path)
        self.seen[id(value)] = saved, value
        return saved

    def _listed(self, shape: Shape, dtype: torch.dtype, boxes: Boxes, views: Sequence[torch.Tensor]) -> SavedTensor:
        saved = SavedTensor(shape, dtype, len(self.tensors), None, boxes, views)
        if math.prod(shape) == 1 and saved.is_whole:
            saved.number = views[0].item()
        self.tensors.append(saved)
        return saved

    def other_tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        """What stands for a tensor that is on a device, or of another class."""
        if tensor.is_meta:
            raise StateMismatchError(at(path, "is a meta tensor in the state, and has no data."))
        shard = self.ctx.shard(tensor, path, incoming=True)
        self.check_complete(shard, path)
        return self._listed(shard.shape, shard.dtype, shard.boxes, shard.views)

    def check_complete(self, shard: Shard, path: Path) -> None:
        if self.ctx.from_main and not shard.is_complete:
            raise StateMismatchError(at(path, f"is a DTensor, so this process has only its own slice. {RETAKE}"))

    def _tensor(self, value: Any, path: Path) -> Any:
        if not isinstance(value, Shard):
            return copy_to_cpu(value, path)
        if not value.is_complete:
            raise wrong_slice(value, path)
        return value.view(whole(value.shape)[0]).to(CPU, copy=True, memory_format=torch.contiguous_format)
