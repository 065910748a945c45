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
Describes a tensor subclass that holds other tensors, such as a quantized weight with its codes and scales.

The inner tensors are called parts. Each part moves between processes as an ordinary tensor does, so the code that moves
data does not have to know about subclasses. `format/subclass.py` takes a subclass apart and puts it together again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from .boxes import Shape
from .shard import Shard


Part = TypeVar("Part")
Other = TypeVar("Other")


@dataclass(frozen=True, eq=False)
class Composite(Generic[Part]):
    """A tensor subclass that has been taken apart. Its parts are tensors, or the shards that stand for them."""

    # The class, as `module:name`.
    kind: str
    shape: Shape
    stride: Shape
    dtype: torch.dtype
    # The settings that the class's `__tensor_flatten__` gives beside the names of the parts, in plain values.
    context: Any
    # By attribute name. A part may itself be a subclass.
    parts: dict[str, Part | Composite[Part]]

    @property
    def name(self) -> str:
        return self.kind.rpartition(":")[2]

    def leaves(self) -> dict[tuple[str, ...], Part]:
        """Every part that holds no other tensors, by the attribute names that lead to it."""
        found: dict[tuple[str, ...], Part] = {}
        for name, part in self.parts.items():
            if isinstance(part, Composite):
                found.update({(name, *path): leaf for path, leaf in part.leaves().items()})
            else:
                found[(name,)] = part
        return found

    def map(self, function: Callable[[Part], Other]) -> Composite[Other]:
        """The same subclass, with `function(leaf)` in place of each of its `leaves`."""
        parts = {
            n: part.map(function) if isinstance(part, Composite) else function(part) for n, part in self.parts.items()
        }
        return replace(self, parts=parts)  # type: ignore[arg-type, return-value]


# What stands for a live tensor while its state is being described or loaded.
Leaf = Shard | Composite[Shard]
