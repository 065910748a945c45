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
Finds each parameter's master weights and optimizer state in the flat partitions that ZeRO's processes have saved.

`geometry/zero.py` says where ZeRO puts a parameter. This module applies that layout to the files, checks that every size
adds up, and gives each parameter a `StoredTensor` whose pieces are views of the partitions.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...format.stored import LazyViews, StoredTensor
from ...format.tree import ATOMS
from ...geometry.boxes import Boxes, Shape, cached, strides_of, volume
from ...geometry.ranges import flat_range
from ...geometry.zero import Span, end_to_end, piece_size, span_of_piece, spans_in_group
from ...objects.names import without_wrappers
from ..training import steps_in
from .ranks import RankFiles, inner_state, mixed


_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 4, 256


class Unsplittable(Exception):
    """The optimizer's state cannot be told apart by parameter."""


class _Layout(NamedTuple):
    """Where the boxes of one parameter lie in the processes' partitions."""

    shape: Shape
    boxes: Boxes
    # For each box: the process that has it, and how far into that process's partition it starts.
    places: tuple[tuple[int, int], ...]

    def tensor(self, partitions: Sequence[torch.Tensor], offset: int = 0) -> StoredTensor:
        def view(i: int) -> torch.Tensor:
            rank, start = self.places[i]
            flat = partitions[rank]
            return flat.as_strided(self.boxes[i][1], strides_of(self.shape), flat.storage_offset() + offset + start)

        return StoredTensor(self.shape, partitions[0].dtype, self.boxes, LazyViews(len(self.boxes), view))


def _layout(shape: Shape, spans: Mapping[int, Span]) -> _Layout:
    """`spans` has the part of the parameter that each process holds."""
    boxes, places = [], []
    for rank, (start, stop, offset) in spans.items():
        for box in flat_range(shape, start, stop):
            boxes.append(box)
            places.append((rank, offset))
            offset += volume(box)
    return _Layout(shape, tuple(boxes), tuple(places))


@cached
def _stage3_layout(shape: Shape, processes: int) -> tuple[_Layout, int]:
    """The layout of a parameter at stage 3, and the length of each process's piece with its padding."""
    numel = math.prod(shape)
    size = piece_size(numel, processes)
    return _layout(shape, {rank: span_of_piece(numel, size, rank) for rank in range(processes)}), size


def _flat(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().view(-1) for tensor in tensors]


def frozen_weights(files: RankFiles) -> dict[str, StoredTensor]:
    """At stage 3, each process's model file has its pieces of the frozen parameters."""
    weights = {}
    for name, shape in (files.models[0].get("frozen_param_shapes") or {}).items():
        layout, size = _stage3_layout(tuple(shape), files.processes)
        pieces = _flat(model["frozen_param_fragments"][name] for model in files.models)
        for path, piece in zip(files.model_paths, pieces):
            if len(piece) != size:
                raise mixed(path, files.model_paths[0], f"disagree on the size of {name!r}")
        weights[without_wrappers(name)] = layout.tensor(pieces)
    return weights


class ZeroPartitions:
    """The flat partitions in the optimizer files of one checkpoint."""

    def __init__(self, files: RankFiles) -> None:
        self.files = files
        key = "fp32_flat_groups" if files.is_stage3 else "single_partition_of_fp32_groups"
        shapes = files.models[0]["param_shapes"]
        for path, wrapper in zip(files.optimizer_paths, files.optimizers):
            if len(wrapper.get(key, ())) != len(shapes):
                raise mixed(path, files.model_paths[0], "disagree on the ZeRO stage or the parameter groups")
        # For each group, or sub-group at stage 3: every process's masters, and each parameter's layout and offset.
        self.flats = [_flat(wrapper[key][i] for wrapper in files.optimizers) for i in range(len(shapes))]
        place = self._place_at_stage3 if files.is_stage3 else self._place_in_group
        self.members = [
            place(i, {without_wrappers(name): tuple(shape) for name, shape in group.items()})
            for i, group in enumerate(shapes)
        ]
        self._check_same_save()

    def _place_at_stage3(self, i: int, shapes: dict[str, Shape]) -> dict[str, tuple[_Layout, int]]:
        members, offset = {}, 0
        for name, shape in shapes.items():
            layout, size = _stage3_layout(shape, self.files.processes)
            members[name], offset = (layout, offset), offset + size
        for rank, flat in enumerate(self.flats[i]):
            if len(flat) != offset:
                raise self._misfit(rank)
        return members

    def _place_in_group(self, i: int, shapes: dict[str, Shape]) -> dict[str, tuple[_Layout, int]]:
        # `param_shapes` is in the order of the buffer. `param_slice_mappings` is wrong under `round_robin_gradients`.
        paddings = self.files.optimizers[0].get("param_alignment_paddings")
        gaps = paddings[i] if paddings else [0] * len(shapes)
        sizes = (math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True))
        *starts, total = end_to_end(sizes)
        bounds = end_to_end(map(len, self.flats[i]))
        # The group is padded to an even length for each process, and the files may or may not have that padding.
        if not 0 <= bounds[-1] - total < 2 * self.files.processes:
            raise self._misfit(self.files.processes - 1)
        return {
            name: (_layout(shape, spans_in_group(start, math.prod(shape), bounds)), 0)
            for (name, shape), start in zip(shapes.items(), starts)
        }

    def _misfit(self, rank: int) -> ValueError:
        return mixed(self.files.optimizer_paths[rank], self.files.model_paths[0], "disagree on the parameters' sizes")

    def _check_same_save(self) -> None:
        """A save that is killed while it overwrites another can leave its model's files with the older optimizer's."""
        files, saved = self.files, self.files.models[0]
        steps, expected = steps_in(inner_state(files.optimizers[0])), saved["global_steps"] - saved["skipped_steps"]
        if steps != expected and not files.is_stage3:
            self._compare_with_weights()
        if steps not in (None, expected):
            warnings.warn(
                f"{files.optimizer_paths[0]}: it is of step {steps} and {files.model_paths[0].name} of step {expected}. "
                "Unless the optimizer's state was once loaded or reset by itself, they are from different saves."
            )

    def _compare_with_weights(self) -> None:
        """Raise if, in a sample of parameters, none of a file's masters rounds to the saved weight."""
        files, saved = self.files, self.files.models[0]
        weights = {without_wrappers(name): value for name, value in saved["module"].items()}
        agree: list[list[bool]] = [[] for _ in files.optimizers]
        for flats, members in zip(self.flats, self.members):
            for name, (layout, _) in members.items():
                if name not in weights:
                    continue
                for i, (rank, _) in enumerate(layout.places):
                    if len(agree[rank]) < _SAMPLED_PARAMETERS:
                        ours = layout.tensor(flats).views[i].reshape(-1)[:_SAMPLED_ELEMENTS]
                        start = sum(map(volume, layout.boxes[:i]))
                        theirs = weights[name].reshape(-1)[start : start + len(ours)]
                        agree[rank].append(torch.equal(ours.to(theirs.dtype), theirs))
        for path, outcomes in zip(files.optimizer_paths, agree):
            # A program may have changed some of the weights since the last step.
            if outcomes and not any(outcomes):
                raise mixed(path, files.model_paths[0], "have different weights")

    def masters(self) -> dict[str, StoredTensor]:
        return {
            name: layout.tensor(flats, offset)
            for flats, members in zip(self.flats, self.members)
            for name, (layout, offset) in members.items()
        }

    def optimizer(self) -> dict[str, Any]:
        """The state by name. torch has numbered the flat partitions as if they were the parameters."""
        states = list(map(inner_state, self.files.optimizers))
        if not isinstance(states[0], dict):
            raise Unsplittable("`elastic_checkpoint` does not save its options")
        groups = states[0]["param_groups"]
        if [i for group in groups for i in group["params"]] != list(range(len(self.members))):
            raise Unsplittable("its groups are not those of the partitions")
        state: dict[str, dict[str, Any]] = {}
        for i, members in enumerate(self.members):
            for slot, value in states[0]["state"].get(i, {}).items():
                is_number = type(value) in ATOMS or (isinstance(value, torch.Tensor) and value.shape == ())
                flats = None if is_number else self._slot(i, slot, states)
                for name, (layout, offset) in members.items():
                    # Parameters that shared one tensor would count each step many times over.
                    own = value.clone() if is_number and isinstance(value, torch.Tensor) else value
                    state.setdefault(name, {})[slot] = layout.tensor(flats, offset) if flats else own
        named = [{**group, "params": [name for i in group["params"] for name in self.members[i]]} for group in groups]
        return {"state": state, "param_groups": named}

    def _slot(self, i: int, slot: str, states: Sequence[Any]) -> list[torch.Tensor]:
        flats = [state["state"].get(i, {}).get(slot) for state in states]
        # Unlike the masters, the slots keep their padding. A subclass, such as torchao's, has blocks that span parameters.
        size = len(self.flats[i][0])
        for flat in flats:
            is_flat = type(flat) is torch.Tensor and flat.ndim == 1 and flat.is_floating_point()
            if not (is_flat and size <= len(flat) == len(flats[0]) <= size + 2 * self.files.processes):
                raise Unsplittable(f"its {slot!r} does not have one number for each element of a parameter")
        return _flat(flats)
