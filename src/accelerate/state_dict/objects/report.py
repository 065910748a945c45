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
"""Collects everything that is wrong with a state, so that one error can list it all."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..api import LoadResult
from ..errors import StateMismatchError
from ..format.layout import Path, at, show
from ..format.values import misfits
from ..geometry.boxes import Shape, covers, intersect, split
from ..geometry.composite import Composite
from ..geometry.shard import SavedTensor, Shard
from ..transport.comm import BUCKET_BYTES


RETAKE = "Load it with the code that saved it, then take it again with `accelerator.get_state_dict`."
# How many problems of each kind an error lists.
_LISTED = 20


class Report:
    """Missing and unexpected keys fail a load only if it is `strict`. Any other problem always does."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.result = LoadResult()
        self.problems: list[str] = []
        # Each with the path that a problem must lie under for the hint to be shown.
        self.hints: dict[str, Path] = {}
        # For each dict that is keyed by parameter name: the names that the state has. Pipeline stages share them out.
        self.names: dict[Path, Collection[Any]] = {}
        # The models that get at least one tensor from the state, and for each other model what to tell the user.
        self.matched: set[Path] = set()
        self.unmatched: dict[Path, str] = {}

    def missing(self, path: Path) -> None:
        self.result.missing_keys.append(show(path))

    def unexpected(self, path: Path) -> None:
        self.result.unexpected_keys.append(show(path))

    def skipped(self, path: Path) -> None:
        self.result.skipped_keys.append(show(path))

    def set_keys(self, missing: list[str], unexpected: list[str]) -> None:
        """Replace this process's findings with those of the whole job."""
        self.result.missing_keys, self.result.unexpected_keys = missing, unexpected

    def mismatch(self, path: Path, message: str) -> None:
        """A problem that `strict=False` does not excuse."""
        self.problems.append(at(path, message))

    def require_match(self, path: Path, saved: Collection[Any], own: Collection[str], has_match: bool) -> None:
        """A model with tensors must get at least one, even if the load is not strict. Stages count as one model."""
        if has_match:
            self.matched.add(path)
        elif own:
            keys = (
                f"The state has {describe(dict.fromkeys(saved))}, and the model needs {describe(dict.fromkeys(own))}."
            )
            self.unmatched[path] = at(path, f"No tensor of the model matches the state. {keys}")

    def hint(self, text: str, under: Path = ()) -> None:
        """A likely cause, shown if the load fails on something `under` that path."""
        self.hints[text] = under if self.hints.get(text, under) == under else ()

    def fits(self, saved: Any, shape: Shape, dtype: torch.dtype, path: Path) -> bool:
        """Whether `saved` can be copied into a tensor of `shape` and `dtype`. If not, says why."""
        if not isinstance(saved, SavedTensor):
            self.mismatch(path, f"should be a tensor, and is {describe(saved)}.")
        elif saved.shape != shape:
            self.mismatch(path, f"has shape {saved.shape} in the state, and {tuple(shape)} here.")
        elif saved.dtype != dtype and _family(saved.dtype) != _family(dtype):
            self.mismatch(path, f"is {saved.dtype} in the state, which cannot stand in for {dtype}.")
        else:
            return True
        return False

    def compare(self, saved: Mapping[Any, Any], live: Mapping[Any, Any], path: Path, builtin: bool) -> None:
        """Report the values in `saved` that cannot replace those that `live` has under the same keys."""
        self.problems += misfits(saved, {key: live[key] for key in live if key in saved}, path, builtin)

    def raise_if_any(self) -> None:
        unmatched = [text for path, text in self.unmatched.items() if path not in self.matched]
        lines = _shortened(self.problems)
        if self.strict:
            lines += _shortened([f"{key}: is missing from the state." for key in self.result.missing_keys])
            lines += _shortened([f"{key}: is in the state, but not here." for key in self.result.unexpected_keys])
        else:
            lines += _shortened(unmatched)
        if not lines:
            return
        advice = [text for text, path in self.hints.items() if any(f"- {show(path)}" in line for line in lines)]
        if not (self.problems or unmatched):
            advice.append("Pass `strict=False` to load the rest without these.")
        raise StateMismatchError("\n".join(["The state does not fit, and nothing was loaded:", *lines, *advice]))


def _shortened(problems: list[str]) -> list[str]:
    rest = [f"... and {len(problems) - _LISTED} more like these."] if len(problems) > _LISTED else []
    return [f"  - {line}" for line in problems[:_LISTED] + rest]


def _family(dtype: torch.dtype) -> tuple[bool, bool]:
    """A load casts within the floating-point, the complex or the integer types, and never between them."""
    return dtype.is_floating_point, dtype.is_complex


def describe(value: Any) -> str:
    """What a saved value is, for a message."""
    if isinstance(value, Composite):
        return f"a `{value.name}`"
    if isinstance(value, Shard):
        return f"a tensor of shape {value.shape}"
    if isinstance(value, Mapping):
        keys = [repr(key) for key in value]
        return (
            f"a dict with the keys {', '.join(keys[:8])}{', ...' if len(keys) > 8 else ''}"
            if keys
            else "an empty dict"
        )
    return "None" if value is None else f"a `{type(value).__name__}`"


def wrong_slice(saved: Shard, path: Path) -> StateMismatchError:
    sentences = [
        f"This process was given only a slice of a tensor of shape {saved.shape}, and not the one that it needs.",
        "For sharded dicts, pass the list of all processes' dicts.",
        "A raw `state_dict()` with DTensors fits only the process that saved it: use `accelerator.get_state_dict`.",
    ]
    return StateMismatchError(at(path, " ".join(sentences)))


def check_own_pieces(reads: Iterable[tuple[SavedTensor, Shard]], path: Path) -> None:
    """A process that reads for itself may have been given only pieces."""
    for saved, shard in reads:
        if not (saved.is_whole or saved.boxes == shard.boxes or all(covers(saved.boxes, box) for box in shard.boxes)):
            raise wrong_slice(saved, path)


def same_values(a: SavedTensor, b: SavedTensor) -> bool:
    """Whether two saved tensors of one shape agree, as far as this process has their data."""
    for ours in a.boxes:
        for common in filter(None, (intersect(ours, theirs) for theirs in b.boxes)):
            for box in split(common, BUCKET_BYTES // 8):
                x, y = a.view(box), b.view(box)
                if math.prod(box[1]) and (x.data_ptr(), x.stride(), x.dtype) != (y.data_ptr(), y.stride(), y.dtype):
                    x, y = x.cpu(), y.to("cpu", x.dtype)
                    if not ((x == y) | ((x != x) & (y != y))).all():
                        return False
    return True
