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
"""`accelerate checkpoint diff`: where two checkpoints differ, whichever engines and formats they are from."""

from __future__ import annotations

import argparse
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..files.progress import progress_bar
from ..files.read import read
from ..format.layout import Path, show
from ..format.stored import TENSOR_TYPES, StoredTensor
from ..format.tree import ATOMS
from ..geometry.boxes import split, whole
from ..geometry.composite import Composite
from ..geometry.shard import prepare_reads
from .contents import (
    as_stored,
    bare_weights,
    children,
    dtype_name,
    entry_at,
    find_model,
    identity,
    is_only_weights,
    size_of,
)
from .terminal import FINDING, SUCCESS, abridged, counted, print_table, say


_ROWS_SHOWN = 20
# Tensors are compared this many elements at a time, so that a tensor may be larger than the memory.
_ELEMENTS = 1 << 20


class Difference(NamedTuple):
    """How the values of two tensors of one shape differ."""

    largest: float
    unequal: int
    # The elements that are NaN in one tensor and not in the other. `largest` leaves them out.
    nans: int


@dataclass
class _Pairing:
    """Walks two states side by side. It compares all but the tensors' values, which it leaves for later."""

    only_in_one: list[tuple[str, str]] = field(default_factory=list)
    # The key, and what each state has there.
    mismatches: list[tuple[str, str, str]] = field(default_factory=list)
    tensors: list[tuple[str, StoredTensor, StoredTensor]] = field(default_factory=list)

    def add(self, a: Any, b: Any, path: Path) -> None:
        a, b = _comparable(a), _comparable(b)
        ours, theirs = children(a), children(b)
        if isinstance(a, TENSOR_TYPES) and isinstance(b, TENSOR_TYPES):
            if (tuple(a.shape), a.dtype) != (tuple(b.shape), b.dtype):
                self.mismatches.append((show(path), _in_words(a), _in_words(b)))
            if tuple(a.shape) == tuple(b.shape):
                self.tensors.append((show(path), as_stored(a), as_stored(b)))
        elif ours is None or theirs is None or (_is_plain_list(a) and _is_plain_list(b)):
            if not _is_same_value(a, b):
                self.mismatches.append((show(path), _in_words(a), _in_words(b)))
        else:
            for key in {**ours, **theirs}:
                if key in ours and key in theirs:
                    self.add(ours[key], theirs[key], (*path, key))
                else:
                    self.only_in_one.append((show((*path, key)), "A" if key in ours else "B"))


def run(args: argparse.Namespace) -> int:
    a, b = (read(path, None, not args.trust_pickles).state for path in (args.a, args.b))
    say(f"A: {args.a}")
    say(f"B: {args.b}")
    pairing = _Pairing()
    pairing.add(*_what_to_compare(a, b, args.key))
    say()

    differences = {}
    with progress_bar("Comparing", (size_of(ours) for _, ours, _ in pairing.tensors)) as advance:
        for i, (_, ours, theirs) in enumerate(pairing.tensors):
            if (difference := compare_tensors(ours, theirs)).unequal:
                differences[i] = difference
            advance(size_of(ours))

    rows = []
    for i in sorted(differences, key=lambda i: (not differences[i].nans, -differences[i].largest)):
        (key, tensor, _), (largest, unequal, nans) = pairing.tensors[i], differences[i]
        rows.append((key, f"{largest:.3g}", f"{unequal:,} of {math.prod(tensor.shape):,}", f"{nans:,}"))
    print_table(("Key", "Only in"), pairing.only_in_one, _ROWS_SHOWN)
    print_table(("Key", "A", "B"), pairing.mismatches, _ROWS_SHOWN)
    print_table(("Tensor", "Largest difference", "Elements that differ", "NaN in only one"), rows, _ROWS_SHOWN)
    compared = counted(len(pairing.tensors), "tensor")
    if others := len(pairing.only_in_one) + len(pairing.mismatches):
        say(f"They differ in {counted(others, 'key')}, and in the values of {len(rows):,} of {compared}.")
    elif rows:
        say(f"They differ in the values of {len(rows):,} of {compared}.")
    else:
        say(f"They are the same ({compared}).")
    return FINDING if others or rows else SUCCESS


def _what_to_compare(a: Any, b: Any, key: str | None) -> tuple[Any, Any, Path]:
    """The two parts, and their path. If one checkpoint has only weights, they are compared with the other's model."""
    if not (is_only_weights(a) or is_only_weights(b)):
        if key is None:
            return a, b, ()
        entry = entry_at(a, key)
        return entry.state, entry_at(b, key).state, entry.path
    if key is not None and is_only_weights(a) and is_only_weights(b):
        return entry_at(a, key).state, entry_at(b, key).state, (key,)
    models = [find_model(state, None if is_only_weights(state) else key) for state in (a, b)]
    for side, model in zip("AB", models):
        if model.path:
            say(f"Only {show(model.path)!r} of {side} is compared, since the other has only weights.")
    ours, theirs = map(bare_weights, models)
    return _with_tied_names(ours, theirs), _with_tied_names(theirs, ours), ()


def _with_tied_names(weights: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """A safetensors file has only one name of a tied weight. This gives `weights` the names that `other` ties to it."""
    tensors = {name: identity(value) for name, value in other.items() if isinstance(value, TENSOR_TYPES)}
    shared = {tie: weights[name] for name, tie in tensors.items() if name in weights}
    return {**weights, **{name: shared[tie] for name, tie in tensors.items() if name not in weights and tie in shared}}


def _comparable(value: Any) -> Any:
    """Containers and tensors in place of the objects that `==` does not compare by their contents."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Composite):
        return {"class": value.kind, "shape": tuple(value.shape), "settings": value.context, **value.parts}
    is_object = hasattr(value, "__dict__") and not (isinstance(value, TENSOR_TYPES) or callable(value))
    return {"class": type(value).__name__, **vars(value)} if is_object and children(value) is None else value


def _is_plain_list(value: Any) -> bool:
    """Such a list is one value. The state of Python's generator would otherwise be 625 of them."""
    return isinstance(value, (list, tuple, deque)) and all(type(item) in ATOMS for item in value)


def _is_same_value(a: Any, b: Any) -> bool:
    if isinstance(a, TENSOR_TYPES) or isinstance(b, TENSOR_TYPES):
        return False
    if _is_plain_list(a) and _is_plain_list(b):
        return len(a) == len(b) and all(map(_is_same_value, a, b))
    # NaN is the value that is unequal to itself.
    return bool(a == b or (a != a and b != b))


def _in_words(value: Any) -> str:
    if isinstance(value, TENSOR_TYPES):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    if (items := children(value)) is not None and not _is_plain_list(value):
        return f"a {type(value).__name__} of {counted(len(items), 'item')}"
    return abridged(repr(value), 40)


def compare_tensors(a: StoredTensor, b: StoredTensor) -> Difference:
    """A NaN counts as equal to a NaN in the same place, so that a checkpoint is the same as its copy."""
    largest, unequal, nans = 0.0, 0, 0
    boxes = tuple(split(whole(a.shape)[0], _ELEMENTS)) if math.prod(a.shape) else ()
    deque(prepare_reads([(tensor, (box,)) for box in boxes for tensor in (a, b)]), maxlen=0)
    for box in boxes:
        ours, theirs = a.view(box), b.view(box)
        if ours.dtype == theirs.dtype and torch.equal(_bytes_of(ours), _bytes_of(theirs)):
            continue
        ours, theirs = _widened(ours), _widened(theirs)
        is_nan, is_nan_too = ours.isnan(), theirs.isnan()
        is_unequal = (ours != theirs) & ~is_nan & ~is_nan_too
        if is_unequal.any():
            largest = max(largest, (ours[is_unequal] - theirs[is_unequal]).abs().max().item())
        lone_nans = int((is_nan != is_nan_too).sum())
        unequal, nans = unequal + int(is_unequal.sum()) + lone_nans, nans + lone_nans
    return Difference(largest, unequal, nans)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in a dtype that keeps its values, and in which torch can subtract them."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)
