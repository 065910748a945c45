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
"""The sharded dicts in a state, which may be anywhere inside a dict of the user's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch

from ..format.bound import unless_bound
from ..format.layout import HEADER, MAX_DEPTH, Path
from ..format.placements import PLACEMENTS, with_header
from ..format.sharded import is_sharded, parts_of, unpack
from ..format.stored import StoredTensor
from ..format.subclass import with_tensors
from ..format.tree import find, is_dense, rebuild
from ..geometry.boxes import whole
from ..geometry.shard import Shard


def outer_dicts(state: Any, path: Path = ()) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    """The dicts in `state`, down to those that `get_state_dict` has put its mark on."""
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
            yield from outer_dicts(child, (*path, key))


def headers_in(state: Any) -> list[Mapping[str, Any]]:
    """The header of each process's part of each sharded dict."""
    return [part[HEADER] for _, each in outer_dicts(state) for part in parts_of(each).values()]


def merge(states: list[Any]) -> Any:
    """The first process's state, with the sharded dicts of all."""
    for path, ours in list(outer_dicts(states[0])):
        if not parts_of(ours):
            continue
        for state in states[1:]:
            if isinstance(theirs := find(state, path), Mapping):
                ours.update(parts_of(theirs))  # type: ignore[attr-defined]
    return states[0]


def consolidate(state: Any) -> Any:
    """`state` with the full form in place of each sharded one, and a tensor in place of each `StoredTensor`."""
    # Cached, so that tied names get one tensor.
    full_tensor = cache(StoredTensor.full_tensor)

    def leaf(value: Any, _: Path) -> Any:
        if isinstance(value, StoredTensor):
            return full_tensor(value)
        # `torch.distributed.checkpoint` lays its tensors at any byte of a file, which not all code copes with.
        is_misaligned = type(value) is torch.Tensor and is_dense(value) and value.data_ptr() % value.itemsize
        return value.clone() if is_misaligned else value

    return rebuild(_unsharded(state, ()), leaf)


def _unsharded(state: Any, path: Path) -> Any:
    # A list may also have the merged dicts of several targets, which are from several calls.
    if is_sharded(state) and (isinstance(state, Mapping) or len({str(h["save_id"]) for h in headers_in(state)}) == 1):
        return _full(state, path)
    if not headers_in(state):
        return state
    if isinstance(state, Mapping):
        return {key: _unsharded(value, (*path, key)) for key, value in state.items()}
    return type(state)(_unsharded(value, (*path, i)) for i, value in enumerate(state))


def _full(state: Any, path: Path) -> Any:
    # Cached, so that tied names get one tensor.
    @cache
    def tensor(shard: Shard) -> torch.Tensor:
        # A whole piece is a row of a stack, and would take all the other rows along into `torch.save`.
        return shard.view(whole(shard.shape)[0]).to(shard.dtype, copy=len(shard.boxes) == 1)

    state, header = unpack(state, path, None)
    state = with_tensors(unless_bound(state, path), path, tensor)
    return with_header(state, {PLACEMENTS: header[PLACEMENTS]} if PLACEMENTS in header else {})
