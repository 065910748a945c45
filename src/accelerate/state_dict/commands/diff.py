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
from ..format.layout import HEADER, Path, show
from ..format.placements import PLACEMENTS, header_of
from ..format.stored import OPTIONAL, SCALING, TENSOR_TYPES, StoredTensor, UnreadableEntry
from ..format.tree import ATOMS, find
from ..geometry.boxes import split, whole
from ..geometry.composite import Composite
from ..geometry.shard import prepare_reads
from ..objects.scaler import ENGINE_SCALES_LOSS
from ..objects.scheduler import TICKS
from .adapter import adapter_weights, has_adapter
from .contents import (
    OPTIMIZER,
    WEIGHTS,
    as_stored,
    bare_weights,
    children,
    dtype_name,
    entry_at,
    find_model,
    identity,
    kind_of,
    size_of,
)
from .saves import open_checkpoint
from .terminal import FINDING, SUCCESS, abridged, counted, print_table, say, warn


_ROWS_SHOWN = 20
# Tensors are compared this many elements at a time, so that a tensor may be larger than the memory.
_ELEMENTS = 1 << 20
# The entries of a header that tell a load about the format or the engine, and are not state of the run.
_NOTES = {"version", OPTIONAL, PLACEMENTS, TICKS, ENGINE_SCALES_LOSS}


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
    unreadable: list[str] = field(default_factory=list)

    def add(self, a: Any, b: Any, path: Path) -> None:
        for value in (a, b):
            if isinstance(value, UnreadableEntry):
                self.unreadable.append(f"{show(path)!r} was not compared. {value.reason}")
                return
        if kind_of(a) == kind_of(b) == WEIGHTS:
            scalings = [find(header_of(weights), (SCALING,)) for weights in (a, b)]
            if all(scalings):
                self.add(scalings[0], scalings[1], (*path, "adapter_config"))
            a, b = _under_same_names(a, b)
        elif kind_of(a) == kind_of(b) == OPTIMIZER:
            a, b = _named_like(a, b), _named_like(b, a)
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
                # Formats differ in whether they keep an empty container, such as the list of a job's dataloaders.
                elif children(ours[key] if key in ours else theirs[key]) != {}:
                    self.only_in_one.append((show((*path, key)), "A" if key in ours else "B"))


def run(args: argparse.Namespace) -> int:
    a, b = (open_checkpoint(path, args.trust_pickles).state for path in (args.a, args.b))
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
    for message in pairing.unreadable:
        warn(message)
    compared = counted(len(pairing.tensors), "tensor")
    if others := len(pairing.only_in_one) + len(pairing.mismatches):
        say(f"They differ in {counted(others, 'key')}, and in the values of {len(rows):,} of {compared}.")
    elif rows:
        say(f"They differ in the values of {len(rows):,} of {compared}.")
    elif pairing.unreadable:
        raise ValueError(f"No difference was found ({compared}), but not all could be compared.")
    else:
        say(f"They are the same ({compared}).")
    return FINDING if others or rows else SUCCESS


def _what_to_compare(a: Any, b: Any, key: str | None) -> tuple[Any, Any, Path]:
    """The two parts, and their path. If one checkpoint has only weights, they are compared with the other's model."""
    is_weights = [kind_of(state) == WEIGHTS for state in (a, b)]
    if is_weights[0] == is_weights[1]:
        if key is None:
            return a, b, ()
        entry = entry_at(a, key)
        return entry.state, entry_at(b, key).state, entry.path
    model = find_model(b if is_weights[0] else a, key)
    say(f"Only {show(model.path)!r} of {'B' if is_weights[0] else 'A'} is compared, since the other has only weights.")
    return (a, model.state, ()) if is_weights[0] else (model.state, b, ())


def _under_same_names(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Formats differ in wrappers' prefixes, in the names of an adapter's weights, and in which tied names they keep."""
    ours, theirs = bare_weights(a), bare_weights(b)
    ours, theirs = _as_adapter_like(ours, theirs), _as_adapter_like(theirs, ours)
    return _with_tied_names(ours, theirs), _with_tied_names(theirs, ours)


def _as_adapter_like(weights: dict[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """If `weights` are a PEFT model's and `other` is the file of an adapter: what such a file has of `weights`."""
    if has_adapter(weights) and not has_adapter(other):
        adapter = adapter_weights(weights, (), {}, in_file=other.keys())
        return weights if adapter.keys().isdisjoint(other) else adapter
    return weights


def _named_like(optimizer: Mapping[str, Any], other: Mapping[str, Any]) -> Mapping[str, Any]:
    """torch numbers an optimizer's parameters. If `other` has names for as many, they are given those, in order."""
    ours, theirs = ([list(group.get("params", ())) for group in each["param_groups"]] for each in (optimizer, other))
    names = {key: name for keys, names in zip(ours, theirs) for key, name in zip(keys, names)}
    if list(map(len, ours)) != list(map(len, theirs)) or not all(type(key) is int for key in names):
        return optimizer
    state = {names.get(key, key): slots for key, slots in optimizer.get("state", {}).items()}
    groups = [{**group, "params": params} for group, params in zip(optimizer["param_groups"], theirs)]
    return {**optimizer, "state": state, "param_groups": groups} if str in map(type, names.values()) else optimizer


def _with_tied_names(weights: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """A safetensors file has only one name of a tied weight. This gives `weights` the names that `other` ties to it."""
    tensors = {name: identity(value) for name, value in other.items() if isinstance(value, TENSOR_TYPES)}
    shared = {tie: weights[name] for name, tie in tensors.items() if name in weights}
    return {**weights, **{name: shared[tie] for name, tie in tensors.items() if name not in weights and tie in shared}}


def _comparable(value: Any) -> Any:
    """`value` without a header's notes, and as containers if `==` would not compare it by its contents."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping) and isinstance(header := value.get(HEADER), Mapping):
        rest = {key: item for key, item in value.items() if key != HEADER}
        state = {key: item for key, item in header.items() if key not in _NOTES}
        return {**rest, HEADER: state} if state else rest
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
