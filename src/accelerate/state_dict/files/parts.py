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
Splits the writing of a sharded state among the processes, and joins their parts again into the public layout.

A sharded dict may be anywhere inside a dict of the user's, so each function here first looks for them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..collector import collector_paused
from ..format.layout import HEADER, MAX_DEPTH, Path, process_key
from ..format.non_reshardable import require_full_form
from ..format.placements import PLACEMENTS, with_header
from ..format.sharded import WRITERS, is_sharded, parts_of, unpack
from ..format.stored import TENSOR_TYPES, StoredTensor, in_memory, whole_piece
from ..format.subclass import with_tensors
from ..format.tree import find, is_dense, rebuild
from ..geometry.boxes import Boxes, Shape
from ..geometry.extents import FileViews, Piece
from .progress import progress_bar


def _outer_dicts(state: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The dicts in `state`, down to those that have the header of `get_state_dict`."""
    if len(path) > MAX_DEPTH:
        return
    if isinstance(state, Mapping):
        yield path, state
        if HEADER in state:
            return
        parts = parts_of(state)
        children = [(key, value) for key, value in state.items() if key not in parts]
    else:
        children = list(enumerate(state)) if isinstance(state, (list, tuple)) else []
    for key, child in children:
        if not isinstance(child, torch.Tensor):
            yield from _outer_dicts(child, (*path, key))


def parts_in(state: Any) -> list[dict[str, Any]]:
    """What lies under each `process_<i>` key of each sharded dict in `state`."""
    return [part for _, each in _outer_dicts(state) for part in parts_of(each).values()]


def without_replicas(state: Any) -> None:
    """Put `None` in place of the tensors that another process writes. `state` must have containers of its own."""
    parts, ranks = parts_in(state), defaultdict(set)
    for part in parts:
        ranks[str(part[HEADER]["save_id"])].add(part[HEADER]["process_index"])
    for part in parts:
        # Where the state has the dicts of all processes, it is stored as it is.
        if len(ranks[str(part[HEADER]["save_id"])]) == 1:
            for position, writer in enumerate(part[HEADER].get(WRITERS, ())):
                if writer != part[HEADER]["process_index"]:
                    part["tensors"][position] = None


def merge(states: list[Any]) -> Any:
    """The first process's state, with the sharded dicts of all. Each gets back the tensors that another has written."""
    for path, ours in list(_outer_dicts(states[0])):
        if not parts_of(ours):
            continue
        for state in states[1:]:
            if isinstance(theirs := find(state, path), Mapping):
                ours.update(parts_of(theirs))
        for part in parts_of(ours).values():
            for position, writer in enumerate(part[HEADER].get(WRITERS, ())):
                if part["tensors"][position] is None:
                    part["tensors"][position] = find(ours, (process_key(writer), "tensors", position))
    return states[0]


def public_layout(state: Any, is_full: bool) -> Any:
    """
    `state` with the layout of the full form in place of each sharded dict. With `is_full` every tensor is read, and
    otherwise a tensor that lies in pieces is a `StoredTensor`.
    """
    state = _unsharded(state, (), is_full)
    if not is_full:
        return state
    stored: dict[int, Any] = {}
    rebuild(state, lambda value, _: stored.setdefault(id(value), value) if isinstance(value, TENSOR_TYPES) else None)
    sizes = {key: math.prod(value.shape) * value.dtype.itemsize for key, value in stored.items()}
    with progress_bar("Reading the checkpoint", sizes.values()) as advance:
        for key, value in stored.items():
            stored[key] = _aligned(in_memory(value))
            advance(sizes[key])
    return with_tensors(rebuild(state, lambda value, _: stored.get(id(value), value)))


def _aligned(value: Any) -> Any:
    # `torch.distributed.checkpoint` lays its tensors at any byte of a file, which not all code copes with.
    is_misaligned = type(value) is torch.Tensor and is_dense(value) and value.data_ptr() % value.itemsize
    return value.clone() if is_misaligned else value


def _unsharded(state: Any, path: Path, is_full: bool) -> Any:
    parts = parts_in(state)
    if not parts:
        return state
    if is_sharded(state) if isinstance(state, Mapping) else _is_list_of_one_get(state):
        return _unpacked(state, path, is_full)
    if isinstance(state, Mapping):
        return {key: _unsharded(value, (*path, key), is_full) for key, value in state.items()}
    return type(state)(_unsharded(value, (*path, i), is_full) for i, value in enumerate(state))


def _is_list_of_one_get(items: Sequence[Any]) -> bool:
    """A list may instead have the sharded dicts of several gets, one dict several times, or values of the user's."""
    if not all(isinstance(item, Mapping) and parts_of(item) for item in items):
        return False
    headers = [part[HEADER] for item in items for part in parts_of(item).values()]
    return len({str(header["save_id"]) for header in headers}) == 1 and len(headers) <= headers[0]["num_processes"]


def _unpacked(state: Any, path: Path, is_full: bool) -> Any:
    parts = parts_in(state)
    for part in parts:
        if isinstance(stacks := part.get("tensors"), list):
            # As extents, the stacks can be cut into rows without being read.
            part["tensors"] = [stack if (piece := whole_piece(stack)) is None else piece for stack in stacks]
    # `unpack` refuses dicts that are from different saves, before it makes a tensor.
    save_id = str(parts[0][HEADER]["save_id"])

    def tensor(shape: Shape, dtype: torch.dtype, boxes: Boxes, pieces: Sequence[Piece]) -> torch.Tensor | StoredTensor:
        stored = StoredTensor(shape, dtype, boxes, FileViews(pieces), save_id)
        # A whole piece is a row of a stack. The full form copies it, or `torch.save` would store the other rows too.
        return stored if is_full else stored.simplified()

    with collector_paused():
        state, header = unpack(state, path, None, tensor)
    state = require_full_form(state, path) if is_full else state
    return with_header(state, {PLACEMENTS: header[PLACEMENTS]} if PLACEMENTS in header else {})
