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
The tensors that a full get returns. They are new, or are taken over from an earlier result that the user passed as `out`.

A "described" state is the user's nested dicts and lists, with a `Shard` in place of each tensor. Tied weights share a
shard there, and so share a tensor in the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..format.layout import Path
from ..format.subclass import with_tensors
from ..format.tree import find, is_reusable, rebuild
from ..geometry.shard import Shard, new_tensor
from .stacks import unstack


class Result:
    """A tensor on `device` for each distinct shard of a described state."""

    def __init__(self, described: Any, out: Any, device: torch.device) -> None:
        self.described, self.device = described, device
        self._leaves = shards_of(described)
        # Where each shard first appears.
        self.paths: dict[Shard, Path] = {}
        for shard, path in self._leaves:
            self.paths.setdefault(shard, path)
        self._tensors = _spares(self.paths, out) if out else {}

    def tensor(self, shard: Shard) -> torch.Tensor:
        if shard not in self._tensors:
            self._tensors[shard] = new_tensor(shard.shape, shard.dtype, self.device)
        return self._tensors[shard]

    def take(self, shards: Sequence[Shard], stack: torch.Tensor) -> None:
        """Give each of `shards` its row of `stack`."""
        if self._tensors.keys().isdisjoint(shards):
            self._tensors.update(zip(shards, torch.unbind_copy(stack)))  # type: ignore[func-returns-value, call-overload]
        else:
            unstack([self.tensor(shard) for shard in shards], stack)

    def tensors(self) -> Iterator[tuple[torch.Tensor, Path]]:
        """Once all have arrived: each tensor under each of its paths."""
        return ((self._tensors[shard], path) for shard, path in self._leaves)

    def state(self) -> Any:
        """`described`, with its tensor in place of each shard."""
        return with_tensors(self.described, tensor_for=self._tensors.__getitem__)


def shards_of(described: Any) -> list[tuple[Shard, Path]]:
    """Each shard of a described state with its path. A tied shard is listed under each of its paths."""
    found: list[tuple[Shard, Path]] = []
    rebuild(described, lambda value, path: found.append((value, path)) if type(value) is Shard else None)
    return found


def _spares(paths: dict[Shard, Path], out: Any) -> dict[Shard, torch.Tensor]:
    """The tensors of `out` that can be overwritten with the values of the shard at the same path."""
    spares, taken = {}, set()
    for shard, path in paths.items():
        tensor = find(out, path)
        if not is_reusable(tensor, shard.shape, shard.dtype):
            continue
        # Two tensors of `out` share memory if they were tied, and a tensor from `get_state_dict(model)` may be the live
        # weight itself. Use each memory only once, and the live weight's never.
        address = tensor.data_ptr()
        is_live = shard.is_whole and (view := shard.views[0]).is_cpu and view.data_ptr() == address
        if address not in taken and not is_live:
            taken.add(address)
            spares[shard] = tensor
    return spares
