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
import os
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import StateMismatchError
from ..format import subclass
from ..format.layout import HEADER, Path, at, read_header
from ..format.placements import header_of, read_placements
from ..format.sharded import is_sharded, refuse_bare_part, unpack
from ..format.stored import LIBRARY, OPTIONAL
from ..format.tree import copy_to_cpu, find, is_dense, rebuild
from ..geometry.boxes import whole
from ..geometry.shard import CPU, Placement, SavedTensor, Shard
from ..objects.base import Section, Target
from ..objects.context import LoadContext
from ..objects.model import ModelTarget
from ..objects.optimizer import OptimizerTarget, refuse_raw_state
from ..objects.report import RETAKE, describe, wrong_slice
from ..targets import Targets, kind_of, leaves
from ..torch_adapter import module_versions
from .pretrained import convert


_NOT_IN_FILES = "was skipped and stays as it is, since this kind of checkpoint has no state that it can take."
_NO_TARGET = "was skipped, since this job has no such target. DeepSpeed takes the scheduler of its config by itself."


def check_arguments(state: Any, into: Any) -> None:
    if isinstance(state, (str, bytes, os.PathLike)):
        raise TypeError(
            "`load_from_state_dict` takes a dict, not a path. Read the file first, with "
            "`accelerate.utils.read_state_dict(path)`."
        )
    named = (
        [state[key] for key in into if key in state]
        if isinstance(state, Mapping) and isinstance(into, Mapping)
        else []
    )
    if any(kind_of(obj) for obj in [state, *named]):
        raise TypeError(
            "The first argument holds live objects, where their state should be. The order of the arguments is "
            "`load_from_state_dict(state_dict, into)`."
        )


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
        # The keys of models that their library does not save.
        self.unsaved: list[Path] = []


class Source:
    def __init__(self, state: Any, targets: Targets, ctx: LoadContext) -> None:
        self.ctx = ctx
        self.outline = Outline()
        self.tensors: list[SavedTensor] = []
        # The sharded saves that it is from.
        self.save_ids: list[str] = []
        # The targets for which it has `{}`, as a full state leaves on all but the main process.
        self.hollow: list[Path] = []
        self._seen: dict[int, tuple[SavedTensor, Any]] = {}
        # A dict of targets may be part of a larger checkpoint.
        self._open_ended = not targets.is_everything
        self._placements: list[tuple[Any, Placement]] = []
        self._split(targets.tree, state, (), {}, (), in_sharded=False)
        for tensor, placement in self._placements:
            if id(tensor) in self._seen and isinstance(self._seen[id(tensor)][0], SavedTensor):
                self._seen[id(tensor)][0].placement = placement

    def _split(
        self, node: Any, state: Any, path: Path, header: dict[str, Any], saved_path: Path, in_sharded: bool
    ) -> None:
        # A list of sharded dicts usually has one from each process. Against a list of targets it has one for each.
        if (isinstance(state, Mapping) or not isinstance(node, list)) and is_sharded(state):
            state, of_save = unpack(state, path, None if self.ctx.from_main else (self.ctx.rank, self.ctx.size))
            self.save_ids.append(str(of_save["save_id"]))
            self._placements += read_placements(of_save, state, path)
            in_sharded = True
        if isinstance(state, Mapping) and HEADER in state:
            refuse_bare_part(state, path)
            header, saved_path = read_header(state, path), ()
        self._placements += read_placements(header_of(state), state, path)
        if isinstance(node, Target):
            if isinstance(node, OptimizerTarget):
                refuse_raw_state(state, path)
            if isinstance(node, ModelTarget) and find(module_versions(state), (HEADER, LIBRARY)):
                state, unused, unsaved = convert(state, header_of(state), node.obj, path, self.ctx)
                self.outline.skipped.update({(*path, key): None for key in unused})
                self.outline.unsaved += [(*path, key) for key in unsaved]
            if is_empty(state) and not in_sharded:
                self.hollow.append(path)
            leaf = self._tensor if node.needs_values else self._saved
            self.outline.sections[path] = Section(rebuild(state, leaf, path), header, saved_path)
            return
        is_list = isinstance(node, list)
        if not isinstance(state, (list, tuple) if is_list else Mapping):
            raise StateMismatchError(
                at(path, f"The state should be a {type(node).__name__} here, and is {describe(state)}.")
            )
        children, saved = (dict(enumerate(node)), dict(enumerate(state))) if is_list else (node, state)

        def is_optional(key: Any) -> bool:
            return (*saved_path, key)[0] in header.get(OPTIONAL, ())

        for key, child in children.items():
            if child is not None and key in saved:
                self._split(child, saved[key], (*path, key), header, (*saved_path, key), in_sharded)
            elif is_optional(key):
                self.outline.skipped.update({target.path: _NOT_IN_FILES for target in leaves(child)})
            elif child is not None:
                self.outline.absent[(*path, key)] = header
        for key in saved if path or not self._open_ended else ():
            if key not in children and is_optional(key):
                self.outline.skipped[(*path, key)] = _NO_TARGET
            elif key not in children and key != HEADER:
                self.outline.unexpected.append((*path, key))

    def _saved(self, value: Any, path: Path) -> Any:
        seen = self._seen.get(id(value))
        if seen is not None:
            return seen[0]
        if not (is_dense(value) or isinstance(value, Shard)):
            return copy_to_cpu(value, path)
        if type(value) is torch.Tensor and value.is_cpu:
            # Nearly every tensor of a state, and no engine has anything to say about it.
            boxes = whole(value.shape)
            saved = SavedTensor(boxes[0][1], value.dtype, len(self.tensors), None, boxes, (value,))
        elif not isinstance(value, Shard) and (record := self.ctx.record(value, path)):
            return self._record(value, record, path)
        else:
            shard = value if isinstance(value, Shard) else self._shard(value, path)
            saved = SavedTensor(shard.shape, shard.dtype, len(self.tensors), None, shard.boxes, shard.views)
        if math.prod(saved.shape) == 1 and saved.is_whole:
            saved.number = saved.views[0].item()
        self.tensors.append(saved)
        self._seen[id(value)] = saved, value
        return saved

    def _record(self, tensor: torch.Tensor, record: tuple[Any, ...], path: Path) -> Any:
        if self.ctx.from_main and not all(part.is_complete for _, part in subclass.leaves(record)):
            raise StateMismatchError(at(path, f"is a DTensor, so this process has only its own slice. {RETAKE}"))
        self._seen[id(tensor)] = rebuild(record, self._saved, path), tensor
        return self._seen[id(tensor)][0]

    def _shard(self, tensor: torch.Tensor, path: Path) -> Shard:
        if tensor.is_meta:
            raise StateMismatchError(at(path, "is a meta tensor in the state, and has no data."))
        shard = self.ctx.shard(tensor, path, incoming=True)
        if self.ctx.from_main and not shard.is_complete:
            raise StateMismatchError(at(path, f"is a DTensor, so this process has only its own slice. {RETAKE}"))
        return shard

    def _tensor(self, value: Any, path: Path) -> Any:
        if not isinstance(value, Shard):
            return copy_to_cpu(value, path)
        if not value.is_complete:
            raise wrong_slice(value, path)
        return value.view(whole(value.shape)[0]).to(CPU, copy=True, memory_format=torch.contiguous_format)
