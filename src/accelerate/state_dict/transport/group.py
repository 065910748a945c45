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
"""Several processes in `torch.distributed`'s default group."""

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
# See `TorchComm.leave`.
_last_collectives: list[Any] = []


@dataclass
class _Pairs:
    """What lasts from call to call of the messages between two processes."""

    # The group that carries them, if that is not the default one.
    group: dist.ProcessGroup | None = None
    # The directions and peers that have had a message.
    connected: set[tuple[Callable[..., Any], int]] = field(default_factory=set)


_pairs: WeakKeyDictionary[Any, _Pairs] = WeakKeyDictionary()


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
        self.scratch: torch.Tensor | None = None
        self.rendezvous: Rendezvous | None = None
        self.tidy = False
        # Whether anything other than `maximum` has been sent. A collective always comes first, on every process.
        self.needs_barrier = False
        self.reductions: list[Any] = []

    def arrive(self, method: str, digest: int | None) -> str:
        problem = self._take_scratch(method)
        shared_id = ""
        # MPI's groups have no store, and its launcher ends the job when a process dies.
        if self.backend != "mpi":
            self.rendezvous, self.tidy = Rendezvous(default_store(), self.rank, self.size, method), False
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
        """Once it has this, a process can report any error, even with no free byte. Returns why it has not, if so."""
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
        # So keep the last collectives alive, and the thread frees nothing. Those with data are too large to keep, but a
        # barrier holds on to whatever came before it. Without this, the test that forces the race hung 12 times in 12.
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
            if self.rendezvous and not self.tidy:
                self.rendezvous.tidy()
                self.tidy = True
        return values

    def add(self, chunk: torch.Tensor) -> torch.Tensor:
        with self._talking():
            words = self._on_wire(chunk.view(torch.int32))
            dist.all_reduce(words)
            return words.cpu().view(torch.uint8)

    def _on_wire(self, words: torch.Tensor) -> torch.Tensor:
        return words if self.scratch is None else self.scratch[: len(words)].copy_(words)

    def post_broadcast(self, bucket: torch.Tensor, sender: int) -> Wait:
        if self.backend == "gloo" and self.size == 2:
            # gloo hands each broadcast to a thread. As the one message that it is, a stream took 242 ms and not 337.
            return self._post(dist.isend if sender == self.rank else dist.irecv, bucket, 1 - self.rank)
        with self._talking():
            return self._wait_for([dist.broadcast(bucket, src=sender, async_op=True)])

    def post_send(self, bucket: torch.Tensor, peer: int) -> Wait:
        return self._post(dist.isend, bucket, peer)

    def post_receive(self, bucket: torch.Tensor, peer: int) -> Wait:
        return self._post(dist.irecv, bucket, peer)

    def _post(self, operation: Callable[..., Any], bucket: torch.Tensor, peer: int) -> Wait:
        with self._talking():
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
        When a process dies, only those that talk to it notice. The rest would wait for these until the timeout, 30
        minutes by default. gloo cannot be aborted, but closes all connections when a receive times out, which wakes them.
        """
        if self.backend != "gloo":
            return
        for group in {None, self.pairs.group}:
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    receive = group_backend(CPU, group).recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG)
                    receive.wait(timedelta(milliseconds=1))
