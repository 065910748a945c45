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
What differs between the kinds of tensor that a model can hold. `LiveModel` chooses one class for each parameter and
buffer, and the rest of a get or a load does not ask again. Tied names share one `Weight`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ...errors import StateMismatchError
from ...format import subclass
from ...format.layout import Path, at
from ...geometry.composite import Composite, Leaf
from ...geometry.shard import SavedTensor, Shard
from ...transport.deliver import ReadItem
from ..masters import unless_they_round
from ..report import Report, same_values


# What stands for a tensor in the state that is being loaded.
Saved = SavedTensor | Composite[SavedTensor]


class Weight(Protocol):
    @property
    def leaf(self) -> Leaf:
        """Where this process's part of the tensor lives."""

    def cast(self, dtype: torch.dtype) -> Leaf:
        """What a get with `dtype=` describes in place of `leaf`."""

    def fits(self, saved: Any, path: Path, report: Report) -> bool:
        """Whether the `saved` value can be written into this weight as it is. If not, `report` is told why."""

    def reads(self, saved: Any) -> list[ReadItem]:
        """How to write a `saved` value that fits in place."""


@dataclass(eq=False, slots=True)
class PlainWeight:
    """An ordinary tensor, whole or sharded. Any other floating-point dtype can stand in for its own."""

    leaf: Shard
    # If `leaf` is master weights that an optimizer's load has just restored: the dtype that the model computes in.
    rounded_dtype: torch.dtype | None = None

    def cast(self, dtype: torch.dtype) -> Shard:
        return self.leaf.astype(dtype) if self.leaf.dtype.is_floating_point else self.leaf

    def fits(self, saved: Any, path: Path, report: Report) -> bool:
        return report.fits(saved, self.leaf.shape, self.leaf.dtype, path)

    def reads(self, saved: SavedTensor) -> list[ReadItem]:
        return [(saved, unless_they_round(self.leaf, saved.dtype) if saved.dtype == self.rounded_dtype else self.leaf)]


@dataclass(eq=False, slots=True)
class SubclassWeight:
    """A tensor subclass with parts, such as torchao's codes and scales. Each part is written in place, with no cast."""

    leaf: Composite[Shard]

    def cast(self, dtype: torch.dtype) -> Leaf:
        values = subclass.plain_values(self.leaf)
        return PlainWeight(values).cast(dtype) if values else self.leaf

    def fits(self, saved: Any, path: Path, report: Report) -> bool:
        if why := subclass.difference(saved, self.leaf):
            report.mismatch(path, why)
            report.hint(
                "Nothing is quantized or dequantized in a load. Quantize the model as it was when it was saved."
            )
        return not why

    def reads(self, saved: Composite[SavedTensor]) -> list[ReadItem]:
        return subclass.pair_parts(saved, self.leaf)


@dataclass(eq=False, slots=True)
class PackedWeight:
    """A weight of bitsandbytes, or one of its scales. The dtype is only a container for bytes, so nothing is cast."""

    leaf: Shard

    def cast(self, dtype: torch.dtype) -> Shard:
        return self.leaf

    def fits(self, saved: Any, path: Path, report: Report) -> bool:
        if why := subclass.difference(saved, self.leaf):
            report.mismatch(path, f"is quantized here, and {why}")
        return not why

    def reads(self, saved: SavedTensor) -> list[ReadItem]:
        return [(saved, self.leaf)]


def unwrapped(saved: Mapping[Any, Any], weights: Mapping[str, Weight], path: Path) -> dict[Any, Any]:
    """`saved` with the plain values of each subclass that only wraps them, where the model has a plain tensor."""
    result = dict(saved)
    for name, value in saved.items():
        if type(value) is Composite and isinstance(weights.get(name), PlainWeight):
            try:
                result[name] = subclass.plain_values(value) or value
            except StateMismatchError as error:
                raise StateMismatchError(at((*path, name), str(error))) from None
    return result


def with_ties(saved: dict[Any, Any], weights: Mapping[str, Weight], path: Path, report: Report) -> dict[Any, Any]:
    """`saved` with every name of each tied weight. One name is enough, which is all that a safetensors file has."""
    if len(set(weights.values())) == len(weights):
        return saved
    uses, quiet = Counter(weights.values()), Report(strict=False)
    # For each tied weight, the first name under which the state has a value that fits.
    first: dict[Weight, str] = {}
    # A value that does not fit is left as it is, for the check of its own name to report.
    unfit = set()
    for name, value in saved.items():
        if name not in weights or uses[weights[name]] == 1:
            continue
        if not weights[name].fits(value, (), quiet):
            unfit.add(name)
            continue
        twin = first.setdefault(weights[name], name)
        if saved[twin] is not value and not all(same_values(*p) for p in subclass.pair_parts(saved[twin], value)):
            report.mismatch(
                (*path, name),
                f"is tied to {twin!r} here, but the state has different values for the two. Untie them in the "
                "model, or remove the one that is not meant.",
            )
    return saved | {name: saved[first[w]] for name, w in weights.items() if w in first and name not in unfit}
