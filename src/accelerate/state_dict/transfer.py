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
"""Moves boxes between shards, within a process or across two, a bounded bucket at a time."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .boxes import Box, Boxes
from .comm import BUCKET_BYTES, Comm, Wait
from .plan import cut
from .shard import Shard
from .staging import Stage, has_pinned_memory, takes_direct_copy


# Boxes of a shard, and the dtype that they travel as.
Part = tuple[Shard, Boxes, torch.dtype]
# Boxes to copy into the first shard from the second.
Copy = tuple[tuple[Shard, Shard], Boxes, torch.dtype]
# The handling of one message. It pauses wherever it would wait, and ends within `_IN_FLIGHT` turns.
Job = Callable[[Stage], Iterator[None]]

_IN_FLIGHT = 4


class Mover:
    """Holds all the memory that a transfer needs, so that a process finds out that it lacks it before any is sent."""

    def __init__(self, comm: Comm, device: torch.device, sends: bool = True) -> None:
        self.comm = comm
        self.pinned = has_pinned_memory(device)
        if self.pinned and device.index is None:
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        remote = sends and comm.size > 1
        wire = comm.device if remote else device if self.pinned else torch.device("cpu")
        self.stages = [Stage(wire, device, BUCKET_BYTES if remote or self.pinned else 0) for _ in range(_IN_FLIGHT)]
        self._error: Exception | None = None

    def broadcast(self, parts: Iterable[Part]) -> Iterator[Job]:
        """From the hub's `parts` to everyone else's."""
        return self._jobs(self._receive if self.comm.rank else self._send, self.comm.post_broadcast, parts)

    def send(self, parts: Iterable[Part], peer: int) -> Iterator[Job]:
        return self._jobs(self._send, partial(self.comm.post_send, peer=peer), parts)

    def receive(self, parts: Iterable[Part], peer: int) -> Iterator[Job]:
        return self._jobs(self._receive, partial(self.comm.post_receive, peer=peer), parts)

    def _jobs(self, handler: Callable[..., Any], post: Callable[..., Wait], parts: Iterable[Part]) -> Iterator[Job]:
        return (partial(handler, post, *message) for message in cut(parts, BUCKET_BYTES, self.comm.alone_bytes))

    def run(self, streams: Iterable[Iterable[Job]] = (), copies: Iterable[Copy] = ()) -> None:
        """Work through `streams` in order, and do the `copies` while messages are under way."""
        # Local work comes in portions like the messages, so that the two take turns evenly.
        alone_bytes = self.comm.alone_bytes if streams else BUCKET_BYTES
        local = (partial(self._copy, *message) for message in cut(copies, BUCKET_BYTES, alone_bytes))
        turns = itertools.zip_longest(itertools.chain.from_iterable(streams), local)
        jobs = filter(None, itertools.chain.from_iterable(turns))
        running: deque[Iterator[None]] = deque(maxlen=_IN_FLIGHT)
        for job, stage in zip(jobs, itertools.cycle(self.stages)):
            running.appendleft(job(stage))
            for steps in running:
                next(steps, None)
        for steps in reversed(running):
            deque(steps, maxlen=0)
        error, self._error = self._error, None
        if error is not None:
            raise error

    @contextmanager
    def _postponing_errors(self) -> Iterator[None]:
        # The peers are waiting for the remaining messages, and can only be told afterwards.
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _send(
        self, post: Callable[..., Wait], dtype: torch.dtype, count: int, boxes: list[tuple[Shard, Box]], stage: Stage
    ) -> Iterator[None]:
        flat = stage.flat(dtype, count)
        with self._postponing_errors():
            tensors = [shard.view(box) for shard, box in boxes]
            if _is_message(tensors, flat):
                flat = tensors[0].detach().view(-1)
            else:
                stage.pack(flat, tensors)
        wait = post(_as_bytes(flat))
        for _ in range(_IN_FLIGHT - 1):
            yield
        wait()
        with self._postponing_errors():
            stage.finish()

    def _receive(
        self, post: Callable[..., Wait], dtype: torch.dtype, count: int, boxes: list[tuple[Shard, Box]], stage: Stage
    ) -> Iterator[None]:
        flat = stage.flat(dtype, count)
        tensors: Sequence[torch.Tensor] = ()
        with self._postponing_errors():
            tensors = [
                shard.view(box) if shard.write is None else flat.new_empty(box[1], dtype=dtype) for shard, box in boxes
            ]
        in_place = _is_message(tensors, flat)
        wait = post(_as_bytes(tensors[0].detach().view(-1) if in_place else flat))
        yield
        yield
        wait()
        if not in_place:
            with self._postponing_errors():
                stage.unpack(flat, tensors)
        yield
        with self._postponing_errors():
            stage.finish()
            for (shard, box), tensor in zip(boxes, tensors):
                if shard.write is not None:
                    shard.write(box, tensor)

    def _copy(
        self, dtype: torch.dtype, count: int, boxes: list[tuple[tuple[Shard, Shard], Box]], stage: Stage
    ) -> Iterator[None]:
        with self._postponing_errors():
            pairs = []
            for (destination, source), box in boxes:
                if destination.write is None:
                    pairs.append((destination.view(box), source.view(box)))
                else:
                    destination.write(box, source.view(box).to(dtype))
            if self.pinned:
                staged = [_needs_stage(*pair) for pair in pairs]
                if any(staged):
                    destinations, sources = zip(*itertools.compress(pairs, staged))
                    flat = stage.flat(dtype, count)[: sum(source.numel() for source in sources)]
                    stage.pack(flat, sources)
                    stage.unpack(flat, destinations)
                    pairs = [pair for pair, done in zip(pairs, staged) if not done]
            stage.copy(pairs)
        for _ in range(_IN_FLIGHT - 1):
            yield
        with self._postponing_errors():
            stage.finish()


def _is_message(tensors: Sequence[torch.Tensor], flat: torch.Tensor) -> bool:
    """Whether the one tensor in `tensors` can go over the wire as it is, in place of `flat`."""
    if len(tensors) != 1:
        return False
    tensor = tensors[0]
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.device == flat.device and tensor.dtype == flat.dtype and tensor.is_contiguous() and not lazy


def _as_bytes(flat: torch.Tensor) -> torch.Tensor:
    # Each backend lacks some dtypes, and all have this one. A lone element may have any stride, which `view` refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _needs_stage(destination: torch.Tensor, source: torch.Tensor) -> bool:
    if destination.is_cpu == source.is_cpu:
        return False
    host, other = (destination, source) if destination.is_cpu else (source, destination)
    return not takes_direct_copy(host, other.dtype)
