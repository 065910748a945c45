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
Reads the state that a process was given, and cuts it into one section for each target.

Whatever its source, a section comes out in the full form's layout, with a `SavedTensor` in place of each tensor. Sharded
dicts are unpacked on the way, and the files of a pretrained model get the names of the live model.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import StateMismatchError
from ..format.layout import HEADER, Path, at, read_header, show
from ..format.placements import header_of, read_placements
from ..format.sharded import is_sharded, refuse_bare_part, unpack
from ..format.stored import LATER_NODE, OPTIONAL, MappedTensor, StoredTensor, UnreadableEntry
from ..format.subclass import leaves
from ..format.tree import copy_to_cpu, find, is_dense, rebuild
from ..geometry.boxes import Boxes, Shape, whole
from ..geometry.shard import CPU, Placement, SavedTensor, Shard
from ..objects.base import Section, Target
from ..objects.context import LoadContext
from ..objects.custom import as_plain, is_plain
from ..objects.model import ModelTarget
from ..objects.model.ties import UNTIE, differing_ties
from ..objects.report import RETAKE, describe, wrong_slice
from ..objects.rng import RNGTarget
from .pretrained import convert, is_pretrained
from .replicas import PER_PROCESS, OwnValues, differences, section_of, take_own_values
from .targets import Node, Targets, has_only_values, targets_in


_NOT_IN_FILES = "was skipped and stays as it is, since this kind of checkpoint has no state that it can take."
_NO_TARGET = "was skipped, since this job has no such target."
_OWN_SCHEDULER = f"{_NO_TARGET} DeepSpeed takes the scheduler of its config by itself."


class OtherCount(NamedTuple):
    """A target that differed between the processes that saved it, in a job with another number of them."""

    reason: str
    # Whether only plain values differed, for which the main process's will do.
    can_load: bool


@dataclass
class Outline:
    """All that the checks need of a state. Pickling it leaves out the tensors' data, so it is cheap to broadcast."""

    sections: dict[Path, Section] = field(default_factory=dict)
    # The targets, or dicts of targets, that the state has nothing for. Each comes with the nearest header above it.
    absent: dict[Path, dict[str, Any]] = field(default_factory=dict)
    # For the dict or list that lacks any of those: what it does have, in words.
    found_instead: dict[Path, str] = field(default_factory=dict)
    # The entries of the state that no target is for.
    unexpected: list[Path] = field(default_factory=list)
    # What only one side has, where that is no fault. Each comes with its warning, if it needs one.
    skipped: dict[Path, str | None] = field(default_factory=dict)
    # The keys of pretrained models that their library leaves out of its files, by the reason to give.
    unsaved: dict[str | None, list[Path]] = field(default_factory=dict)
    # For each model whose `modules_to_save` get a base model's values: their entries, and the original of each.
    copies: dict[Path, dict[str, str]] = field(default_factory=dict)
    # Likely causes, in case the load fails.
    hints: list[str] = field(default_factory=list)
    # The sections with plain values that have no target, since the job has `None` or nothing in their place so far.
    new_values: list[Path] = field(default_factory=list)
    # The values that differed between the processes, if there are as many now.
    own_values: OwnValues = field(default_factory=dict)
    # If there are not: the targets that differed.
    other_count: dict[Path, OtherCount] = field(default_factory=dict)


@dataclass
class SavedState:
    """The state that this process was given. It is empty on a process for which the main process reads."""

    outline: Outline = field(default_factory=Outline)
    # Every tensor of the state. Other processes ask for one by its position here.
    tensors: list[SavedTensor] = field(default_factory=list)
    # The targets whose state is `{}`. A full get returns that on the other ranks, so this usually means that a rank
    # passed its own empty result.
    empty_targets: list[Path] = field(default_factory=list)
    # The id of each sharded save that is part of the state.
    save_ids: list[str] = field(default_factory=list)
    # Likewise for the sharded saves that `read_state_dict` has put together, and that its tensors still lie in.
    folder_ids: set[str] = field(default_factory=set)

    def shared_sections(self, targets: Targets) -> dict[Target, Any]:
        """The saved state of each target that every process has."""
        sections = self.outline.sections
        shared = [target for target in targets.all if target.path not in targets.on_some_ranks]
        return {target: sections[target.path].state for target in shared if target.path in sections}

    def is_from_later_node(self) -> bool:
        return any(section.header.get(LATER_NODE) for section in self.outline.sections.values())

    def random_states(self, targets: Targets) -> list[dict[str, Any]]:
        found = [state for target, state in self.shared_sections(targets).items() if isinstance(target, RNGTarget)]
        return [state for state in found if type(find(state, ("num_processes",))) is int]

    def per_process_dicts(self, targets: Targets) -> list[dict[Any, Any] | None]:
        """The dicts of which each process's sharded dict has only some keys, while the checks need them all."""
        found = [target.per_process_dict(state) for target, state in self.shared_sections(targets).items()]
        return [entries if isinstance(entries, dict) else None for entries in found]


def is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, Mapping) and not state)


def read_sections(state: Any, targets: Targets, ctx: LoadContext) -> SavedState:
    reader = _Reader(targets, ctx)
    reader.read(targets.tree, Section(state, {}, ()), (), is_unpacked=False)
    reader.read_own_values(targets)
    reader.apply_placements()
    return reader.saved


class _Reader:
    def __init__(self, targets: Targets, ctx: LoadContext) -> None:
        self.is_everything, self.ctx = targets.is_everything, ctx
        self.only_models = all(target.kind == "model" for target in targets.all)
        self.saved = SavedState()
        # How the state's headers say that its tensors were sharded.
        self.placements: list[tuple[object, Placement]] = []
        # The values that differed between the processes, and how many processes there were, for each header that has any.
        self.own_values: list[tuple[OwnValues, int]] = []
        # By the `id` of each tensor of the state: what stands for it, and the tensor, which keeps that `id` taken. So
        # a tensor that appears twice, as a tied weight does, is read once.
        self.seen: dict[int, tuple[Any, object]] = {}

    def read(self, node: Node, section: Section, path: Path, is_unpacked: bool) -> None:
        """Walk the targets at `node` and their part of the state together."""
        state, header, saved_path = section
        if isinstance(state, UnreadableEntry):
            self._skip_unreadable(node, state, path)
            return
        # A list of sharded dicts usually has one from each process. Against a list of targets it has one for each target.
        if (isinstance(state, Mapping) or not isinstance(node, list)) and is_sharded(state):
            state, is_unpacked = self._unpack(state, path), True
        if isinstance(state, Mapping):
            refuse_bare_part(state, path)
            if HEADER in state:
                header, saved_path = read_header(state, path), ()
            if PER_PROCESS in header:
                state, own_values = take_own_values(state, path)
                self.own_values.append((own_values, header["num_processes"]))
                header = state.get(HEADER, {})
        if isinstance(node, Target):
            # In a sharded dict, `{}` is what the process really had, and not what a gather left it with.
            if is_empty(state) and not is_unpacked:
                self.saved.empty_targets.append(path)
            read = (
                self._read_pretrained if isinstance(node, ModelTarget) and is_pretrained(state) else self._read_target
            )
            self.saved.outline.sections[path] = read(node, Section(state, header, saved_path))
        elif node is not None:
            self._read_children(node, Section(state, header, saved_path), path, is_unpacked)
        self.placements += read_placements(header_of(state), state, path)

    def read_own_values(self, targets: Targets) -> None:
        outline, ctx = self.saved.outline, self.ctx
        for own_values, count in self.own_values:
            loaded = {
                path: ranks for path, ranks in own_values.items() if section_of(path, outline.sections) is not None
            }
            if count == ctx.size:
                for path, ranks in loaded.items():
                    wanted = {rank: value for rank, value in ranks.items() if ctx.from_main or rank == ctx.rank}
                    outline.own_values[path] = rebuild(wanted, self._read_value, path)
                continue
            for target in targets.all:
                if found := differences(target, loaded, ctx):
                    # A place with tensors goes before one with plain values.
                    path = max(found, key=found.__getitem__)
                    where = f" at {show(path[len(target.path) :])!r}" if path != target.path else ""
                    what = "tensors" if found[path] else "values"
                    why = f"has other {what}{where} on each of {count} processes, and there are {ctx.size} now."
                    outline.other_count[target.path] = OtherCount(why, can_load=not found[path])

    def apply_placements(self) -> None:
        for tensor, placement in self.placements:
            saved, _ = self.seen.get(id(tensor.stored if type(tensor) is MappedTensor else tensor), (None, None))
            if isinstance(saved, SavedTensor):
                saved.placement = placement

    def _skip_unreadable(self, node: Node, entry: UnreadableEntry, path: Path) -> None:
        """`strict=False` goes on without such an entry, as without a missing one. No job goes on without its weights."""
        for target in targets_in(node):
            if self.ctx.report.strict or not path or target.kind == "model":
                raise StateMismatchError(at(path, f"{entry.reason} Nothing was loaded."))
            self.saved.outline.skipped[target.path] = f"was skipped and stays as it is. {entry.reason}"

    def _unpack(self, sharded: Any, path: Path) -> Any:
        state, header = unpack(sharded, path, None if self.ctx.from_main else (self.ctx.rank, self.ctx.size))
        self.saved.save_ids.append(str(header["save_id"]))
        self.placements += read_placements(header, state, path)
        return state

    def _read_children(
        self, node: dict[Any, Node] | list[Node], section: Section, path: Path, is_unpacked: bool
    ) -> None:
        (state, header, saved_path), outline = section, self.saved.outline
        if not isinstance(state, (list, tuple) if isinstance(node, list) else Mapping):
            why = f"The state should be a {type(node).__name__} here, and is {describe(state)}."
            raise StateMismatchError(at(path, why))
        children, entries = (
            (dict(enumerate(node)), dict(enumerate(state))) if isinstance(node, list) else (node, state)
        )

        def is_optional(key: object) -> bool:
            # Another tool's checkpoint lacks some kinds of state, and its reader has listed those in the header.
            return (*saved_path, key)[0] in header.get(OPTIONAL, ())

        for key, child in children.items():
            if child is None:
                if (entry := find(entries, (key,))) is not None and is_plain(entry):
                    self._add_new_value(entry, header, (*path, key))
                elif isinstance(entry, UnreadableEntry):
                    # `None` may be waiting for a saved value, and the script would go on as if there were none.
                    outline.skipped[(*path, key)] = f"was skipped. {entry.reason}"
            elif key in entries:
                self.read(child, Section(entries[key], header, (*saved_path, key)), (*path, key), is_unpacked)
            elif is_optional(key):
                outline.skipped.update({target.path: _NOT_IN_FILES for target in targets_in(child)})
            else:
                outline.absent[(*path, key)] = header
                outline.found_instead[path] = _contents(state)
        # A dict of targets may be part of a larger checkpoint, so other entries at the top are left alone.
        if path or self.is_everything:
            for key in [key for key in entries if key not in children and key != HEADER]:
                if is_optional(key):
                    outline.skipped[(*path, key)] = _OWN_SCHEDULER if "schedulers" in (*path, key) else _NO_TARGET
                elif path and has_only_values(node) and is_plain(entries[key]):
                    self._add_new_value(entries[key], header, (*path, key))
                else:
                    outline.unexpected.append((*path, key))

    def _add_new_value(self, state: Any, header: dict[str, Any], path: Path) -> None:
        """A best score may be `None` until the first evaluation, and a dict of metrics may grow. Both are returned."""
        self.saved.outline.sections[path] = Section(as_plain(state), header, path)
        self.saved.outline.new_values.append(path)

    def _read_target(self, target: Target, section: Section) -> Section:
        target.check_raw(section.state)
        state = rebuild(section.state, _copy_of if target.needs_values else self._read_value, target.path)
        return section._replace(state=state)

    def _read_pretrained(self, target: Target, section: Section) -> Section:
        outline = self.saved.outline
        converted = convert(section.state, target.obj, target.path, self.only_models, self.ctx)
        outline.skipped.update({(*target.path, key): None for key in converted.unused})
        outline.unsaved.setdefault(converted.why_unsaved, []).extend((*target.path, key) for key in converted.unsaved)
        outline.hints += converted.hints
        if converted.copies:
            outline.copies[target.path] = converted.copies
        section = self._read_target(target, section._replace(state=converted.state))
        # Only a process that has the tensors' data can compare them.
        return section._replace(header={**section.header, UNTIE: differing_ties(section.state, converted.ties)})

    def _read_value(self, value: Any, path: Path) -> Any:
        """A `SavedTensor` for a tensor, a `Composite` of them for a tensor subclass, and a copy of anything else."""
        seen = self.seen.get(id(value))
        if seen is not None:
            return seen[0]
        if type(value) is MappedTensor:
            return self._read_value(value.stored, path)
        if type(value) is torch.Tensor and value.is_cpu and is_dense(value):
            # This is nearly every tensor of a state, and no engine has anything to say about it.
            boxes = whole(value.shape)
            saved: Any = self._add_tensor(boxes[0][1], value.dtype, boxes, (value,))
        elif isinstance(value, Shard):
            saved = self._add_tensor(value.shape, value.dtype, value.boxes, value.views)
            if isinstance(value, StoredTensor) and value.save_id:
                self.saved.folder_ids.add(value.save_id)
        elif is_dense(value):
            saved = self._read_live_tensor(value, path)
        else:
            return copy_to_cpu(value, path)
        self.seen[id(value)] = saved, value
        return saved

    def _read_live_tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        """For a tensor that is on a device, distributed, or of a subclass."""
        if tensor.is_meta and not self.ctx.engine.tensors.has_parts(tensor):
            raise StateMismatchError(at(path, "is a meta tensor in the state, and has no data."))
        leaf = self.ctx.leaf(tensor, path, incoming=True)
        if self.ctx.from_main and not all(shard.is_complete for shard in leaves(leaf).values()):
            raise StateMismatchError(at(path, f"is a DTensor, so this process has only its own slice. {RETAKE}"))
        return rebuild(leaf, self._read_value, path)

    def _add_tensor(
        self, shape: Shape, dtype: torch.dtype, boxes: Boxes, views: Sequence[torch.Tensor]
    ) -> SavedTensor:
        saved = SavedTensor(shape, dtype, len(self.saved.tensors), None, boxes, views)
        if math.prod(shape) == 1 and saved.is_whole:
            saved.number = views[0].item()
        self.saved.tensors.append(saved)
        return saved


def _contents(state: Any) -> str:
    """What the state has where something was not found, for a message."""
    if isinstance(state, Mapping):
        return describe({key: None for key in state if key != HEADER})
    return f"a list of {len(state)}"


def _copy_of(value: Any, path: Path) -> Any:
    """For small state that is checked by its values, such as a generator's. The copy travels inside the outline."""
    if not isinstance(value, Shard):
        return copy_to_cpu(value, path)
    if not value.is_complete:
        raise wrong_slice(value, path)
    return value.view(whole(value.shape)[0]).to(CPU, copy=True, memory_format=torch.contiguous_format)
