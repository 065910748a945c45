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
The collectives for several processes in `torch.distributed`'s default group.

Beside running them, this makes their failures bearable. A process that never makes the call is named, and a device that is
out of memory can still report that. Over gloo, a process that dies wakes the others at once. NCCL's operations are
asynchronous, so there a failure usually goes to torch's watchdog thread, which aborts the process before anything here
can raise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..errors import ProcessLostError
from ..geometry.shard import CPU
from .adapter import collective_timeout, default_store, group_backend
from .comm import SummingComm, Wait, buckets_per_round
from .rendezvous import Rendezvous


# All that is not a bucket goes through this much of a device's memory, a piece at a time.
_SCRATCH_BYTES = 1 << 20
# No message is ever sent with this tag.
_UNUSED_TAG = 0x5D1C7
# Keeps the last call's collectives alive. See `TorchComm.leave`.
_last_collectives: list[dist.Work] = []


@dataclass
class _Pairs:
    """What is kept from call to call about the messages between two processes."""

    # The group that carries the messages, if that is not the default one.
    group: dist.ProcessGroup | None = None
    # The directions and peers that have had a message.
    connected: set[tuple[Callable[..., object], int]] = field(default_factory=set)


_pairs: WeakKeyDictionary[object, _Pairs] = WeakKeyDictionary()


class TorchComm(SummingComm):
    def __init__(self, device: torch.device) -> None:
        backends = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
        # NCCL moves device memory only, also for state that is offloaded. gloo sends and receives host memory only.
        # A group that has both is used for one, so that a call fails in one way.
        wire = CPU if backends.get(device.type, "gloo") == "gloo" else device
        super().__init__(wire, dist.get_rank(), dist.get_world_size())
        self.backend = backends.get(wire.type)
        self.timeout = collective_timeout(wire).total_seconds()
        self.buckets_per_round = buckets_per_round(self.timeout)
        self.pairs = _pairs.setdefault(dist.group.WORLD, _Pairs())
        # On an accelerator: the memory that ints and blobs travel in, taken at the start of the call.
        self.scratch: torch.Tensor | None = None
        self.rendezvous: Rendezvous | None = None
        # Whether the keys of the rendezvous have been removed from the store.
        self.is_tidy = False
        # Whether anything other than `maximum` has been sent. A collective always comes first, on every process.
        self.needs_barrier = False
        self.reductions: list[dist.Work] = []

    def arrive(self, method: str, digest: int | None) -> str:
        problem = self._take_scratch(method)
        shared_id = ""
        # MPI's groups have no store, and its launcher ends the job when a process dies.
        if self.backend != "mpi":
            self.rendezvous, self.is_tidy = Rendezvous(default_store(), self.rank, self.size, method), False
            try:
                shared_id = self.rendezvous.arrive(self.timeout, digest, problem)
            except dist.DistError as error:
                raise ProcessLostError(self.rendezvous.roll_call()) from error
        if problem:
            raise ProcessLostError(problem)
        if self.pairs.group is None and dist.get_debug_level() == dist.DebugLevel.DETAIL:
            # In this mode each collective checks that all processes have run equally many operations in its group, and
            # messages count. The main process has more of them than the others, so they get a group of their own.
            with self._talking():
                self.pairs.group = dist.new_group(timeout=timedelta(seconds=self.timeout))
                # NCCL needs a collective that all join before two processes may talk alone.
                dist.all_reduce(self._on_wire(torch.zeros(1, dtype=torch.int32, device=CPU)), group=self.pairs.group)
        return shared_id

    def _take_scratch(self, method: str) -> str:
        """With `scratch`, a process can report any error, even with no free byte. Returns why it got none, or `""`."""
        if self.device != CPU:
            self.chunk_bytes = _SCRATCH_BYTES
            try:
                self.scratch = torch.empty(_SCRATCH_BYTES // 4, dtype=torch.int32, device=self.device)
            except RuntimeError as error:
                return f"`{method}` could not start on process {self.rank}. {type(error).__name__}: {error}"
        return ""

    def leave(self) -> None:
        # Works around a deadlock in torch. gloo's thread drops a finished collective a moment after `wait` returns,
        # and needs the GIL to free its tensors. A script that ends right then joins that thread while holding the GIL.
        # So keep the last collectives alive, and the thread frees nothing. Collectives with data are too large to keep,
        # but a barrier holds on to whatever came before it.
        if self.backend != "gloo":
            return
        if self.needs_barrier:
            with self._talking():
                self.reductions = [group_backend(CPU).barrier()]
                self.reductions[0].wait()
        _last_collectives[:] = self.reductions

    def maximum(self, values: list[int]) -> list[int]:
        if len(values) > (most := self.chunk_bytes // 4):
            return [value for at in range(0, len(values), most) for value in self.maximum(values[at : at + most])]
        # This is each call's first collective. NCCL needs one that all join before two of them may talk alone.
        with self._talking(reducing=True):
            words = self._on_wire(torch.tensor(values, dtype=torch.int32, device=CPU))
            self.reductions.append(dist.all_reduce(words, dist.ReduceOp.MAX, async_op=True))
            self.reductions[-1].wait()
            values = words.tolist()
            if self.rendezvous and not self.is_tidy:
                self.rendezvous.tidy()
                self.is_tidy = True
        return values

    def add(self, chunk: torch.Tensor) -> torch.Tensor:
        with self._talking():
            words = self._on_wire(chunk.view(torch.int32))
            dist.all_reduce(words)
            return words.cpu().view(torch.uint8)

    def sum(self, bucket: torch.Tensor) -> None:
        with self._talking():
            dist.all_reduce(bucket)

    def _on_wire(self, words: torch.Tensor) -> torch.Tensor:
        return words if self.scratch is None else self.scratch[: len(words)].copy_(words)

    def post(self, bucket: torch.Tensor, sender: int, receiver: int | None) -> Wait:
        if receiver is None and self.backend == "gloo" and self.size == 2:
            # gloo hands each broadcast to a thread, which is slower than the one message that it amounts to here.
            receiver = 1 - sender
        with self._talking():
            if receiver is None:
                return self._wait_for([dist.broadcast(bucket, src=sender, async_op=True)])
            operation, peer = (dist.isend, receiver) if sender == self.rank else (dist.irecv, sender)
            if self.device == CPU:
                return self._wait_for([operation(bucket, peer, self.pairs.group)])
            if (operation, peer) not in self.pairs.connected:
                # NCCL is about to allocate buffers for this pair, and cannot use the memory that torch has cached.
                self.pairs.connected.add((operation, peer))
                getattr(torch.get_device_module(self.device), "empty_cache", lambda: None)()
            # Unbatched, NCCL would set up a communicator of its own for each pair of processes.
            return self._wait_for(dist.batch_isend_irecv([dist.P2POp(operation, bucket, peer, self.pairs.group)]))

    def _wait_for(self, works: Sequence[Any]) -> Wait:
        def wait() -> None:
            with self._talking():
                for work in works:
                    work.wait()

        return wait

    @contextmanager
    def _talking(self, reducing: bool = False) -> Iterator[None]:
        """Goes around each use of the backend, and turns its errors into one that names the processes that are lost."""
        self.needs_barrier |= not reducing
        # Batched messages use the current device, which Accelerate does not always set.
        select = getattr(torch.get_device_module(self.device), "device", None) if self.device.type != "cpu" else None
        try:
            with select(self.device) if select else nullcontext():
                yield
        except RuntimeError as error:
            if self.rendezvous is None:
                raise
            self._hang_up()
            raise ProcessLostError(self.rendezvous.roll_call()) from error

    def _hang_up(self) -> None:
        """
        When a process dies, only its direct peers notice. The rest would wait for those peers until the timeout, 30
        minutes by default. gloo cannot be aborted, but a receive that times out closes all connections, which wakes them.
        """
        if self.backend != "gloo":
            return
        for group in {None, self.pairs.group}:
            for peer in set(range(self.size)) - {self.rank}:
                # The timeout is the point, and a connection may be broken already.
                with suppress(RuntimeError):
                    receive = group_backend(CPU, group).recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG)
                    receive.wait(timedelta(milliseconds=1))
