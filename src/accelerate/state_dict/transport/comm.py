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
"""Every collective. Data flows to the main process or from it, never between two others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import ProcessLostError
from ..geometry.shard import CPU
from ..torch_adapter import collective_timeout, default_backend, default_store
from .rendezvous import Rendezvous


# The most that one message carries.
BUCKET_BYTES = 8 << 20

# Blocks until a posted operation is done or, on an accelerator, until the current stream is sure to wait for it.
Wait = Callable[[], None]

# No message is ever sent with this tag.
_UNUSED_TAG = 0x5D1C7
# See `TorchComm.leave`.
_last_collectives: list[Any] = []


class Comm:
    """A lone process, and the interface for several."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        # Where buckets must be to be sent.
        self.device = device
        self.rank = rank
        self.size = size
        # A tensor of this many bytes gets a message of its own. In host memory that saves a copy at each end, while on
        # an accelerator copies are cheap and messages are not.
        self.alone_bytes = 256 << 10 if device.type == "cpu" else BUCKET_BYTES

    def arrive(self, method: str, digest: int | None) -> str:
        """
        Wait until every process is in a call. Comes before any collective. Returns a new id that all share if all
        are known to have brought the same `digest`, and else `""`.
        """
        return ""

    def leave(self) -> None:
        """Comes after the last collective."""

    def maximum(self, values: list[int]) -> list[int]:
        """The largest of each of `values` among the processes. They fit in 32 bits."""
        return values

    def all_gather(self, blob: bytes) -> list[bytes]:
        return [blob]

    def gather(self, blob: bytes) -> list[bytes]:
        """Every process's `blob` on the main process, and `[]` elsewhere."""
        return [blob]

    def broadcast(self, blob: bytes) -> bytes:
        return blob

    def scatter(self, blobs: Sequence[bytes]) -> bytes:
        """This process's one of the main process's `blobs`."""
        return blobs[0]

    def post_broadcast(self, bucket: torch.Tensor) -> Wait:
        raise NotImplementedError

    def post_send(self, bucket: torch.Tensor, peer: int) -> Wait:
        raise NotImplementedError

    def post_receive(self, bucket: torch.Tensor, peer: int) -> Wait:
        raise NotImplementedError


class TorchComm(Comm):
    """Several processes in `torch.distributed`'s default group."""

    def __init__(self, device: torch.device) -> None:
        backends = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
        # NCCL moves device memory only, also for state that is offloaded. gloo sends and receives host memory only.
        wire = CPU if backends.get(device.type, "gloo") == "gloo" else device
        super().__init__(wire, dist.get_rank(), dist.get_world_size())
        self.backend = backends.get(wire.type)
        self.rendezvous: Rendezvous | None = None
        self.tidy = False
        # Whether a collective other than `maximum` has run. One always comes before any message, on every process.
        self.needs_barrier = False
        self.reductions: list[Any] = []

    def arrive(self, method: str, digest: int | None) -> str:
        if self.backend == "mpi":
            # Its groups have no store, and the launcher ends the job when a process dies.
            return ""
        self.rendezvous = Rendezvous(default_store(), self.rank, self.size, method)
        try:
            return self.rendezvous.arrive(collective_timeout(self.device).total_seconds(), digest)
        except dist.DistError as error:
            raise ProcessLostError(self.rendezvous.roll_call()) from error

    def leave(self) -> None:
        # Works around a deadlock in torch. gloo's thread drops a finished collective a moment after `wait` returns,
        # and needs the GIL to free its tensors. A script that ends right then joins that thread while holding the GIL.
        # So keep the last collectives alive, and the thread frees nothing. Object collectives return no handle, but a
        # barrier holds on to whatever came before it. Without this, the test that forces the race hung 12 times in 12.
        if self.backend != "gloo":
            return
        if self.needs_barrier:
            with self._talking():
                self.reductions = [default_backend(CPU).barrier()]
                self.reductions[0].wait()
        _last_collectives[:] = self.reductions

    def maximum(self, values: list[int]) -> list[int]:
        # This is each call's first collective. NCCL needs one that all join before two of them may talk alone.
        with self._talking(reducing=True):
            tensor = torch.tensor(values, dtype=torch.int32, device=self.device)
            self.reductions.append(dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True))
            self.reductions[-1].wait()
            values = tensor.tolist()
            if self.rendezvous and not self.tidy:
                self.rendezvous.tidy()
                self.tidy = True
        return values

    def all_gather(self, blob: bytes) -> list[bytes]:
        blobs: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(blobs, blob)
        return blobs

    def gather(self, blob: bytes) -> list[bytes]:
        blobs: list[Any] = [None] * self.size if self.rank == 0 else []
        with self._talking():
            dist.gather_object(blob, blobs or None, dst=0)
        return blobs

    def broadcast(self, blob: bytes) -> bytes:
        blobs = [blob]
        with self._talking():
            dist.broadcast_object_list(blobs, src=0)
        return blobs[0]

    def scatter(self, blobs: Sequence[bytes]) -> bytes:
        mine: list[Any] = [None]
        with self._talking():
            dist.scatter_object_list(mine, list(blobs) or None, src=0)
        return mine[0]

    def post_broadcast(self, bucket: torch.Tensor) -> Wait:
        with self._talking():
            return self._wait_for([dist.broadcast(bucket, src=0, async_op=True)])

    def post_send(self, bucket: torch.Tensor, peer: int) -> Wait:
        return self._post(dist.isend, bucket, peer)

    def post_receive(self, bucket: torch.Tensor, peer: int) -> Wait:
        return self._post(dist.irecv, bucket, peer)

    def _post(self, operation: Callable[..., Any], bucket: torch.Tensor, peer: int) -> Wait:
        with self._talking():
            if self.device == CPU:
                return self._wait_for([operation(bucket, peer)])
            # Unbatched, NCCL would set up a communicator of its own for each pair of processes.
            return self._wait_for(dist.batch_isend_irecv([dist.P2POp(operation, bucket, peer)]))

    def _wait_for(self, works: Sequence[Any]) -> Wait:
        def wait() -> None:
            with self._talking():
                for work in works:
                    work.wait()

        return wait

    @contextmanager
    def _talking(self, reducing: bool = False) -> Iterator[None]:
        self.needs_barrier |= not reducing
        # Object collectives use the current device, which Accelerate does not always set.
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
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                default_backend(CPU).recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )
