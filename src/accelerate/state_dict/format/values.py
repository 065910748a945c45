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
"""Whether a saved value can take the place of a live one: it must be of the same kind, and in range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..geometry.shard import SavedTensor
from .layout import Path, at
from .tree import from_numpy


_NUMBER, _TENSOR, _STRING, _LIST, _DICT = "a number", "a tensor", "a string", "a list", "a dict"
_KINDS: dict[str, Any] = {_TENSOR: (SavedTensor, torch.Tensor), _STRING: str, _LIST: (list, tuple), _DICT: Mapping}

# The ends of the paths at which torch itself may have `None`.
_OPTIONAL = [("line_search_fn",), ("eps", 0), ("default_min_lr",)]
# Numbers on which a step of torch's or DeepSpeed's would fail, unless they are as described.
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "betas": ("at least 0 and below 1", lambda x: 0 <= x < 1),
    **dict.fromkeys(
        ["step_size", "T_max", "T_i", "total_size", "scale", "cur_scale"], ("above 0", lambda x: 0 < x < math.inf)
    ),
    **dict.fromkeys(["growth_interval", "_growth_tracker"], ("an integer", lambda x: isinstance(x, int))),
}


def as_number(value: Any) -> Any:
    """The real number that `value` is or holds, or `None`."""
    if isinstance(value, SavedTensor):
        value = value.number
    elif isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return value if isinstance(value, (int, float)) else None


def misfits(saved: Any, live: Any, path: Path, builtin: bool) -> Iterator[str]:
    """
    A message for each part of `saved` that cannot replace that of `live`. `builtin` says that the values belong to a
    class of torch's or DeepSpeed's. Other classes may start a value as `None` or 0, and make it a tensor later.
    """
    saved, live = from_numpy(saved), from_numpy(live)
    found, expected = _kind(saved), _kind(live)
    if expected not in (_NUMBER, *_KINDS):
        return
    if found != expected:
        if builtin:
            excused = saved is None and any(path[-len(end) :] == end for end in _OPTIONAL)
        else:
            excused = saved is None or {found, expected} == {_NUMBER, _TENSOR}
        if not excused:
            yield at(path, f"should be {expected}, and is {found}.")
    elif found == _NUMBER and builtin:
        name = next((key for key in reversed(path) if type(key) is not int), "")
        words, holds = _RANGES.get(name, (_NUMBER, lambda x: x == x))
        if not holds(as_number(saved)):
            yield at(path, f"should be {words}, and is {as_number(saved)}.")
    elif found == _LIST:
        if builtin and type(live) is tuple and len(saved) != len(live):
            yield at(path, f"has {len(saved)} items in the state, and {len(live)} items here.")
        for i, pair in enumerate(zip(saved, live)):
            yield from misfits(*pair, (*path, i), builtin)
    elif found == _DICT:
        for key, value in live.items():
            if key in saved:
                yield from misfits(saved[key], value, (*path, key), builtin)
            elif builtin and type(key) is str:
                yield at((*path, key), "is missing from the state.")


def _kind(value: Any) -> str:
    if as_number(value) is not None:
        return _NUMBER
    other = "None" if value is None else f"a `{type(value).__name__}`"
    return next((kind for kind, types in _KINDS.items() if isinstance(value, types)), other)
