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
Watches the torch calls of a model's own `load_state_dict`, when some of its tensors do not have their true values.

Those are the placeholders in the state, and the stand-ins of partitioned parameters. Each is an ordinary tensor, so code
that the guard does not see cannot crash on one. But what is computed from it is wrong and what is written to it is lost,
so a hook that uses one gets an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import torch_adapter
from ...geometry.shard import Shard, whole_shard
from .live import LiveModel
from .weights import Saved


OWN_TENSORS_ONLY = "A load hook may only use the tensors of its own module and of that module's children."
# What a hook may ask of a tensor that has no values, since the real tensor would give the same answer.
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__", "__hash__")),
}


class Guard(TorchFunctionMode):
    """
    Notes which entry is copied where, skips the copy of a placeholder, and raises at any other use of a `valueless`
    tensor. With `is_strict` it also sees what TorchScript does, and refuses collectives.
    """

    def __init__(self, live: LiveModel, valueless: Iterable[int], is_strict: bool = False) -> None:
        super().__init__()
        self.tensors, self.is_strict = live.engine.tensors, is_strict
        # The ids of the placeholders, and of the model's tensors that are off limits.
        self.valueless = set(valueless)
        # By the `id` of each tensor that is passed for a saved entry: that entry.
        self.sources: dict[int, Any] = {}
        self.copies: list[tuple[torch.Tensor, Saved]] = []
        # The error is also kept here, since a hook may catch it.
        self.error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self)
            if self.is_strict:
                # TorchScript and collectives bypass `__torch_function__`. A collective must not start, since another
                # process may already have given up its dry run.
                stack.enter_context(torch_adapter.OperatorWatch(self._check))
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            return func(*args, **(kwargs or {}))
        if func == torch.Tensor.is_meta.__get__ and id(args[0]) in self.valueless:  # type: ignore[attr-defined]
            # A hook that passes over meta tensors would otherwise seem to do nothing.
            return False
        if func is torch.Tensor.copy_ and len(args) > 1 and self._copy(*args[:2]):
            return args[0]
        self._check([args, kwargs])
        return func(*args, **(kwargs or {}))

    def _check(self, arguments: object, is_collective: bool = False) -> None:
        if is_collective or not self.valueless.isdisjoint(_ids_in(arguments)):
            self.error = RuntimeError(f"A load hook uses a tensor whose values it was not given. {OWN_TENSORS_ONLY}")
            raise self.error

    def _copy(self, destination: torch.Tensor, source: object) -> bool:
        """Note `destination.copy_(source)`. Returns whether torch has nothing left to do for it."""
        if id(source) in self.sources:
            self.copies.append((destination, self.sources[id(source)]))
            if id(source) in self.valueless:
                return True
        # A hook that puts a weight together from other entries makes a whole tensor, which torch cannot copy into a
        # DTensor. Each process takes its own boxes of it.
        is_whole = type(source) in (torch.Tensor, nn.Parameter) and id(source) not in self.valueless
        is_sharded = self.tensors.is_distributed(destination) and not self.tensors.has_parts(destination)
        if is_whole and is_sharded and isinstance(source, torch.Tensor) and source.shape == destination.shape:
            self._check(destination)
            write_own_boxes(self.tensors.shard(destination), source)
            return True
        return False


def write_own_boxes(destination: Shard, whole: torch.Tensor) -> None:
    source = whole_shard(whole)
    for box, view in zip(destination.boxes, destination.views):
        if destination.write:
            destination.write(box, source.view(box))
        else:
            view.copy_(source.view(box))


def _ids_in(value: object) -> Iterator[int]:
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _ids_in(item)
    elif isinstance(value, torch.Tensor):
        yield id(value)
