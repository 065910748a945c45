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
"""The pipeline of `Accelerator.iter_state_dict`: describe a model once, then gather it a batch at a time."""

from __future__ import annotations

import pickle
import warnings
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..geometry.shard import CPU, Shard
from ..targets import Targets, open_call
from ..torch_adapter import version_of
from ..transport.call import Call, without_autograd
from ..transport.comm import BUCKET_BYTES
from ..transport.heap import trim_heap
from ..transport.plan import nbytes
from . import check_dtype, describe, unite
from .gather import gather


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# What is gathered at once, unless one tensor is larger. Each batch costs a dozen small collectives.
BATCH_BYTES = 8 * BUCKET_BYTES


@without_autograd()
def open_stream(
    accelerator: Accelerator, model: Any, *, all_processes: bool, trainable_only: bool, dtype: Any, map_location: Any
) -> tuple[StateStream, list[str]]:
    """The stream of `model`, and the warnings to give."""
    all_processes, trainable_only = bool(all_processes), bool(trainable_only)

    def read_arguments(call: Call) -> Targets:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`iter_state_dict` takes a model, not a `{type(model).__name__}`. Use `get_state_dict`.")
        if not isinstance(map_location, str) or map_location not in ("cpu", "on_device"):
            raise TypeError(f"`map_location` must be `'cpu'` or `'on_device'`, not {map_location!r}.")
        check_dtype(dtype)
        return Targets(model, accelerator)

    options = f"{all_processes=}, {trainable_only=}, {dtype=}, {map_location=}"
    call, targets = open_call(accelerator, "iter_state_dict", options, read_arguments)
    described, ctx = describe(accelerator, call, targets, trainable_only, dtype)
    unite(described, ctx)
    # The main process's keys and order go for all. Its extra state stays there until its turn comes.
    outline = {name: value if isinstance(value, Shard) else None for name, value in described.items()}
    outline = pickle.loads(call.comm.broadcast(b"" if ctx.rank else pickle.dumps(outline)))
    call.comm.leave()
    device = accelerator.device if map_location == "on_device" else CPU
    return StateStream(model, described, outline, call, all_processes, device), ctx.warnings


class StateStream:
    """The items of a model's full state. It can be iterated once, and is a context manager."""

    def __init__(
        self,
        model: nn.Module,
        described: dict[str, Any],
        outline: dict[str, Shard | None],
        call: Call,
        all_processes: bool,
        device: torch.device,
    ) -> None:
        self._call, self._all_processes, self._device = call, all_processes, device
        self._receives = all_processes or call.comm.rank == 0
        first: dict[Shard, str] = {}
        self.aliases = {n: first[shard] for n, shard in outline.items() if shard and first.setdefault(shard, n) != n}
        self._outline = {name: shard for name, shard in outline.items() if name not in self.aliases}
        # FSDP counts a step on the parameters and not on the memory that we read, so some of those are watched too.
        self._watched = list(islice((p for p in model.parameters() if p.requires_grad), 64))
        # What this process has of each batch that is still to come.
        batches = ({n: described[n] for n in names if n in described} for names in _batches(self._outline))
        self._batches = deque((batch, self._changes(batch)) for batch in batches)
        self._started = False

    @cached_property
    def metadata(self) -> dict[str, torch.Tensor]:
        return {name: meta_tensor(shard) for name, shard in self._outline.items() if shard}

    def __enter__(self) -> StateStream:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # A process that gets no items has no loop to leave, and need not have had one.
        while self._batches and kind is None and not self._receives:
            self._next_batch()
        self.close()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._started:
            raise RuntimeError("This stream has been used. Call `iter_state_dict` again.")
        self._started = True
        return self._items()

    def _items(self) -> Iterator[tuple[str, Any]]:
        try:
            while self._batches:
                batch = self._next_batch()
                for name in list(batch):
                    yield name, batch.pop(name)
        finally:
            self.close()

    def close(self) -> None:
        """End the stream. The other processes learn of it when they ask for their next batch."""
        self._started = True
        if self._batches:
            self._batches.clear()
            with self._call.step() as step:
                step.compare = "left"
            self._call.comm.leave()

    @without_autograd()
    def _next_batch(self) -> dict[str, Any]:
        # An error from here on is raised on every process, and ends the stream with no further word between them.
        call, batches, self._batches = self._call, self._batches, deque()
        own, changes = batches.popleft()
        with call.step() as step:
            if self._changes(own) != changes:
                raise RuntimeError(
                    "The model has changed since `iter_state_dict` was called, so its items would be from different "
                    "steps. Finish the loop before training goes on."
                )
        if step.differs:
            call.comm.leave()
            if self._receives:
                warnings.warn("Another process has left the loop, so this one has not got all the weights.")
            return {}
        if batches:
            trim_heap()
        # A lazy device would compile a graph for each piece that is written to it.
        batch = gather(own, call, self._all_processes, None, CPU if call.runtime.is_lazy else self._device)
        if call.runtime.is_lazy:
            batch.update({name: value.to(self._device) for name, value in batch.items() if self._outline[name]})
        call.comm.leave()
        self._batches = batches
        return batch

    def _changes(self, batch: dict[str, Any]) -> int:
        """Goes up when a tensor of `batch` is changed in place."""
        views = [view for value in batch.values() if isinstance(value, Shard) for view in value.views]
        return sum(map(version_of, [*views, *self._watched]))


def meta_tensor(shard: Shard) -> torch.Tensor:
    return torch.empty(shard.shape, dtype=shard.dtype, device="meta")


def _batches(outline: dict[str, Shard | None]) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for name, shard in outline.items():
        size = nbytes(shard.shape, shard.dtype) if shard else 0
        if size > room or not batches:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(name)
        room -= size
    return batches
