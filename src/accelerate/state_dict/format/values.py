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

# The ends of the paths at which torch itself may have `None`, and what it has there otherwise.
_OPTIONAL: dict[Path, str] = {
    ("line_search_fn",): _STRING,
    ("adjust_lr_fn",): _STRING,
    ("eps", 0): _NUMBER,
    ("default_min_lr",): _NUMBER,
}
_POSITIVE = ["d", "step_size", "T_max", "T_i", "T_mult", "total_size", "total_steps"]
# Numbers on which a step of torch's or DeepSpeed's would fail, unless they are as described.
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "betas": ("at least 0 and below 1", lambda x: 0 <= x < 1),
    "weight_decay": (_NUMBER, lambda x: x == x and x is not True),
    **dict.fromkeys(_POSITIVE, ("above 0", lambda x: x > 0)),
    **dict.fromkeys(["scale", "cur_scale"], ("finite and above 0", lambda x: 0 < x < math.inf)),
    **dict.fromkeys(["growth_interval", "_growth_tracker", "ns_steps"], ("an integer", lambda x: type(x) is int)),
}
# Likewise for strings.
_CHOICES = {
    "mode": ("min", "max", "triangular", "triangular2", "exp_range"),
    "threshold_mode": ("rel", "abs"),
    "_anneal_func_type": ("cos", "linear"),
    **dict.fromkeys(["start_lr", "end_lr"], ("initial_lr", "max_lr", "min_lr")),
    **dict.fromkeys(["start_momentum", "end_momentum"], ("base_momentum", "max_momentum")),
}


def as_number(value: Any) -> Any:
    """The real number that a saved value is or holds, or `None`."""
    value = value.number if isinstance(value, SavedTensor) else value
    return value if isinstance(value, (int, float)) else None


def misfits(saved: Any, live: Any, path: Path, builtin: bool) -> Iterator[str]:
    """
    A message for each part of `saved` that cannot replace that of `live`. `builtin` says that the values belong to a
    class of torch's or DeepSpeed's. Other classes may start a value as `None` or 0, and make it a tensor later.
    """
    saved, live = from_numpy(saved), from_numpy(live)
    found, expected = _kind(saved), _kind(live)
    if builtin and (saved is None or live is None):
        optional = _OPTIONAL.get(path[-1:]) or _OPTIONAL.get(path[-2:])
        if optional and saved is None:
            return
        expected = optional or expected
    if expected != _NUMBER and expected not in _KINDS:
        return
    if found != expected:
        if builtin or not (saved is None or {found, expected} == {_NUMBER, _TENSOR}):
            yield at(path, f"should be {expected}, and is {found}.")
    elif found in (_NUMBER, _STRING):
        value = saved if found == _STRING else as_number(saved)
        if builtin and value is not None and (wanted := _violated(value, live, path)):
            yield at(path, f"should be {wanted}, and is {value!r}.")
    elif found == _LIST:
        if builtin and len(saved) != len(live) and (type(live) is tuple or not saved):
            yield at(path, f"has {len(saved)} items in the state, and {len(live)} items here.")
        for i, pair in enumerate(zip(saved, live)):
            yield from misfits(*pair, (*path, i), builtin)
    elif found == _DICT:
        for key, value in live.items():
            if key in saved:
                yield from misfits(saved[key], value, (*path, key), builtin)
            elif builtin and type(key) is str:
                yield at((*path, key), "is missing from the state.")


def _violated(value: Any, live: Any, path: Path) -> str | None:
    """What the number or string at `path` should be, if it is not."""
    # The job was built with this value, such as a length of 0 for a phase that it never reaches.
    if type(value) is type(live) and value == live:
        return None
    name = next((key for key in reversed(path) if type(key) is not int), "")
    if isinstance(value, str):
        return None if value in _CHOICES.get(name, [value]) else f"one of {_CHOICES[name]}"
    if type(live) is bool and name not in _RANGES:
        return None if type(value) is bool else "True or False"
    words, holds = _RANGES.get(name, (_NUMBER, lambda x: x == x))
    return None if holds(value) else words


def _kind(value: Any) -> str:
    # A tensor goes by its shape: its value may be on a device, or on another process.
    is_scalar = isinstance(value, _KINDS[_TENSOR]) and math.prod(value.shape) == 1 and not value.dtype.is_complex
    if is_scalar or isinstance(value, (int, float)):
        return _NUMBER
    other = "None" if value is None else f"a `{type(value).__name__}`"
    return next((kind for kind, types in _KINDS.items() if isinstance(value, types)), other)
