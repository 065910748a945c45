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
from collections.abc import Container, Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..format.tree import find
from ..geometry.boxes import split
from ..geometry.composite import Composite
from ..geometry.ranges import FlatViews
from ..geometry.shard import CPU, Shard
from ..torch_adapter import version_of
from ..transport.call import Call, without_autograd
from ..transport.comm import BUCKET_BYTES
from ..transport.gather import Transfer, merge_keys, plan_transfers
from ..transport.heap import HeapLimit
from ..transport.plan import nbytes
from ..transport.result import shards_of
from .get import GetOptions, describe_everywhere
from .targets import open_call


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# What is gathered at once, unless one tensor is larger.
BATCH_BYTES = 2 * BUCKET_BYTES
# About how many weights are watched for a training step, and how many values of each.
_PROBES, _PROBE_VALUES = 8, 1024


@without_autograd()
def open_stream(
    accelerator: Accelerator,
    model: nn.Module,
    *,
    all_processes: bool,
    trainable_only: bool,
    dtype: torch.dtype | None,
    map_location: str,
) -> tuple[StateStream, list[str]]:
    """The stream of `model`, and the warnings to give."""
    options = GetOptions(all_processes=bool(all_processes), trainable_only=bool(trainable_only), dtype=dtype)

    def check_arguments() -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`iter_state_dict` takes a model, not a `{type(model).__name__}`. Use `get_state_dict`.")
        if not isinstance(map_location, str) or map_location not in ("cpu", "on_device"):
            raise TypeError(f"`map_location` must be `'cpu'` or `'on_device'`, not {map_location!r}.")
        options.check()

    shared = {**vars(options), "map_location": map_location}
    call, targets = open_call(accelerator, "iter_state_dict", shared, model, check_arguments)
    described, ctx = describe_everywhere(accelerator, call, targets, options)
    merge_keys(call, [find(described.state, path) for path in described.per_process_keys], to_all=False)
    device = accelerator.device if map_location == "on_device" else CPU
    trained = {name: parameter for name, parameter in ctx.index(model).parameters.items() if parameter.requires_grad}
    return StateStream(trained, described.state, call, options.all_processes, device), ctx.warnings


class StateStream:
    """The items of a model's full state. It can be iterated once, and is a context manager."""

    def __init__(
        self,
        trained: dict[str, torch.Tensor],
        described: dict[str, Any],
        call: Call,
        all_processes: bool,
        device: torch.device,
    ) -> None:
        self._call, self._device = call, device
        self._receives = all_processes or call.comm.rank == 0
        # The main process's keys and order go for all.
        shards = {} if call.comm.rank else {n: v for n, v in described.items() if isinstance(v, (Shard, Composite))}
        first: dict[int, str] = {}
        aliases = {n: first[id(shard)] for n, shard in shards.items() if first.setdefault(id(shard), n) != n}
        kinds = {name: (shards[name].shape, shards[name].dtype) for name in first.values()}
        self._kinds, self.aliases = pickle.loads(call.comm.broadcast(pickle.dumps((kinds, aliases))))
        batches = [] if call.comm.rank else _batches({n: v for n, v in described.items() if n not in aliases})
        # A lazy device would compile a graph for each piece that is written to it.
        transfers = plan_transfers(
            described, batches, call, all_processes, None, CPU if call.runtime.is_lazy else device
        )
        call.comm.leave()
        # FSDP counts a step on the parameters and not on the memory that we read, so some of those are watched too.
        self._watched = list(islice(trained.values(), 64))
        # Fused optimizers and writes to `.data` move no version counter, so a few values are watched as well. A lazy device
        # has neither, and would compile a graph for each read.
        self._probes = [] if call.runtime.is_lazy else _probes(described, trained)
        self._pending = deque((transfer, self._changes(transfer)) for transfer in transfers)
        self._started, self._arrived, self._heap = False, False, HeapLimit(3 * BATCH_BYTES)

    @cached_property
    def metadata(self) -> dict[str, torch.Tensor]:
        return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in self._kinds.items()}

    def __enter__(self) -> StateStream:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # A process that gets no items has no loop to leave, and need not have had one.
        while self._pending and kind is None and not self._receives:
            self._next_batch()
        self.close()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._started:
            raise RuntimeError("This stream has been used. Call `iter_state_dict` again.")
        self._started = True
        return self._items()

    def _items(self) -> Iterator[tuple[str, Any]]:
        try:
            while self._pending:
                batch = self._next_batch()
                for name in list(batch):
                    yield name, batch.pop(name)
        finally:
            self.close()

    def close(self) -> None:
        """End the stream. The other processes learn of it when they ask for their next batch."""
        self._started = True
        if self._pending:
            self._pending.clear()
            self._arrive()
            with self._call.step() as step:
                step.compare = "left"
            self._call.comm.leave()

    @without_autograd()
    def _next_batch(self) -> dict[str, Any]:
        # An error from here on is raised on every process, and ends the stream with no further word between them.
        call, pending, self._pending = self._call, self._pending, deque()
        transfer, changes = pending.popleft()
        self._arrive()
        with call.step() as step:
            if self._changes(transfer) != changes or not all(map(_is_unchanged, self._probes)):
                raise RuntimeError(
                    "The model has changed since `iter_state_dict` was called, so its items would be from different "
                    "steps. Finish the loop before training goes on."
                )
            self._heap.keep()
            transfer.allocate()
        if step.differs:
            call.comm.leave()
            if self._receives:
                warnings.warn("Another process has left the loop, so this one has not got all the weights.")
            return {}
        with call.step():
            batch = transfer.run()
            if call.runtime.is_lazy:
                batch.update({name: value.to(self._device) for name, value in batch.items() if name in self._kinds})
        self._pending = pending
        if not pending:
            call.comm.leave()
        return batch

    def _arrive(self) -> None:
        """Names the processes that have skipped the loop, since they may be in a collective that ours must not join."""
        if not self._arrived:
            self._arrived = True
            self._call.comm.arrive("for name, tensor in weights", None)

    def _changes(self, transfer: Transfer) -> int:
        """Goes up when torch's own operations change a tensor that `transfer` reads."""
        tensors: list[torch.Tensor] = list(self._watched)
        for shard in (*transfer.asked, *transfer.copied):
            tensors += [shard.views.flat.tensor] if isinstance(shard.views, FlatViews) else shard.views
        return sum(map(version_of, tensors))


def _probes(described: dict[str, Any], trained: Container[str]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The first values that this process holds of a few trained weights: a view of each, and a copy."""
    shards = [shard for name, shard in described.items() if name in trained and type(shard) is Shard and shard.boxes]
    chosen = shards[:: max(len(shards) // _PROBES, 1)]
    views = [shard.view(next(split(shard.boxes[0], _PROBE_VALUES))) for shard in chosen]
    return [(view, view.clone()) for view in views]


def _is_unchanged(probe: tuple[torch.Tensor, torch.Tensor]) -> bool:
    now, before = probe
    # NaN is the one value that does not equal itself.
    return bool(((now == before) | (before != before)).all())


def _batches(described: dict[str, Any]) -> list[dict[str, Any]]:
    batches: list[dict[str, Any]] = []
    room = 0
    for name, value in described.items():
        size = sum(nbytes(part.shape, part.dtype) for part, _ in shards_of(value))
        if size > room or not batches:
            batches.append({})
            room = BATCH_BYTES
        batches[-1][name] = value
        room -= size
    return batches
