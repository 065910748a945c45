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
Watches the torch calls of a model's own `load_state_dict`, when some tensors lack the values that torch would give them.

Those are the placeholders in the state, the stand-ins of partitioned parameters, and the weights that were written in
place before torch has come to their module. Each is an ordinary tensor, so code that the guard does not see cannot crash
on one. But what is computed from it is wrong, and so is the effect of writing to it, so a hook that uses one gets an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import torch_adapter
from ...geometry.shard import Shard, whole_shard
from .live import LiveModel
from .weights import Saved


_OWN_TENSORS_ONLY = (
    "A load hook may only use the tensors of its own module and of that module's children. Register the hook on a module "
    "that contains the tensors that it needs."
)
# What a hook may ask of a tensor that has no values, since the real tensor would give the same answer.
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__", "__hash__")),
}
# A hook may also freeze a weight that was written in place, since that has nothing to do with its values.
_FREEZING = {torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


class Guard(TorchFunctionMode):
    """
    Notes which entry is copied where, skips the copy of a placeholder, and raises at any other use of a tensor that is
    `off_limits` or `written_early`. All tensors are given by their `id`.
    """

    def __init__(self, live: LiveModel, off_limits: Iterable[int], allows_collectives: bool = True) -> None:
        super().__init__()
        self.tensors, self.allows_collectives = live.engine.tensors, allows_collectives
        self.off_limits = set(off_limits)
        # The weights that already have their saved values. Each is released when torch comes to copy its placeholder.
        self.written_early: set[int] = set()
        # torch loads a tied weight once for each name, which undoes what hooks wrote in between. For the weights listed
        # here the guard does the same, from a copy that it takes at the first name.
        self.tied: dict[int, torch.Tensor | None] = {}
        # For each tensor that is passed for a saved entry: that entry.
        self.sources: dict[int, Any] = {}
        # Each destination of a saved entry, with that entry and with whether its copy was skipped.
        self.copies: list[tuple[torch.Tensor, Saved, bool]] = []
        # Why the guard has raised, if it has.
        self.refusal: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        # TorchScript and collectives bypass `__torch_function__`, and show only as operators.
        try:
            with self, torch_adapter.OperatorWatch(self._check):
                yield
        finally:
            # The first error may have been caught by the hook, or have lost its text on the way through TorchScript.
            if self.refusal:
                raise RuntimeError(self.refusal)

    def refuse(self, what: str) -> NoReturn:
        self.refusal = f"A load hook {what}. {_OWN_TENSORS_ONLY}"
        raise RuntimeError(self.refusal)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == torch.Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            # A hook that passes over meta tensors would otherwise seem to do nothing.
            return id(args[0]) not in self.off_limits and args[0].is_meta
        if func is torch.Tensor.copy_ and len(args) > 1 and self._copy(*args[:2]):
            return args[0]
        is_true_device = func == torch.Tensor.device.__get__ and not args[0].is_meta
        if not (func in _METADATA or is_true_device or (func in _FREEZING and id(args[0]) not in self.off_limits)):
            self._check([args, kwargs])
        return func(*args, **(kwargs or {}))

    def _check(self, arguments: object, is_collective: bool = False) -> None:
        if is_collective and not self.allows_collectives:
            self.refuse("starts a collective")
        if any(key in self.off_limits or key in self.written_early for key in _ids_in(arguments)):
            self.refuse("uses a tensor whose values it was not given")

    def _copy(self, destination: torch.Tensor, source: object) -> bool:
        """Note `destination.copy_(source)`. Returns whether torch has nothing left to do for it."""
        key, is_placeholder = id(destination), id(source) in self.off_limits
        if id(source) in self.sources:
            self.copies.append((destination, self.sources[id(source)], is_placeholder))
            if is_placeholder:
                self.written_early.discard(key)
                if (saved_values := self.tied.get(key)) is not None:
                    destination.copy_(saved_values)
                elif key in self.tied and key not in self.off_limits:
                    self.tied[key] = destination.detach().clone()
                return True
        # A hook that puts a weight together from other entries makes a whole tensor, which torch cannot copy into a
        # DTensor. Each process takes its own boxes of it.
        is_whole = type(source) in (torch.Tensor, nn.Parameter) and not is_placeholder
        is_sharded = self.tensors.is_distributed(destination) and not self.tensors.has_parts(destination)
        if is_whole and is_sharded and isinstance(source, torch.Tensor) and source.shape == destination.shape:
            self._check([destination, source])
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
