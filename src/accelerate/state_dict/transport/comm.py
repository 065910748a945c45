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
Every collective that a call runs. All processes must call the same methods of `Comm` in the same order, except `post`.

`Comm` serves a lone process, so that the rest of the package needs no branch for one. `TorchComm` in `group.py` and
`XLAComm` in `xla/comm.py` serve several, and both build on `SummingComm`.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


# The most that one message carries.
BUCKET_BYTES = 8 << 20
# A source that gives this many bytes a second finishes each round of a transfer within the process group's timeout.
_SLOWEST_SOURCE = 2 << 20

# Blocks until a posted operation is done or, on an accelerator, until the current stream is sure to wait for it.
Wait = Callable[[], None]


def buckets_per_round(timeout: float) -> int:
    """How many buckets may pass before the processes check in, so that none waits for `timeout` seconds."""
    return max(1, min(int(timeout * _SLOWEST_SOURCE) // BUCKET_BYTES, 1 << 20))


class Status(NamedTuple):
    """Whether any process has set its flag, whether any has failed, and whether their digests differ."""

    any_flag: bool
    failed: bool
    differs: bool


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
        # See the function of this name.
        self.buckets_per_round = 1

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

    def check_in(self) -> None:
        """Says that this process is still at work, which restarts the timeout of those that wait in `barrier`."""
        self.maximum([True, False, False, 0, 0])

    def barrier(self, flag: bool = False, failed: bool = False, digest: int = 0) -> Status:
        """Wait until no process is at work any more."""
        while True:
            at_work, any_flag, any_failed, highest, negated = self.maximum([False, flag, failed, digest, -digest])
            if not at_work:
                return Status(bool(any_flag), bool(any_failed), highest != -negated)

    def sum(self, bucket: torch.Tensor) -> None:
        """Replace `bucket`, which is on `device` unless that device is lazy, with the sum of every process's."""

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Every process's `blob`, by rank."""
        return [blob]

    def gather(self, blob: bytes) -> list[bytes]:
        """Every process's `blob` on the main process, and `[]` elsewhere."""
        return [blob]

    def broadcast(self, blob: bytes) -> bytes:
        """The main process's `blob`."""
        return blob

    def scatter(self, blobs: Sequence[bytes]) -> bytes:
        """The item for this process's rank in the main process's `blobs`."""
        return blobs[0]

    def post(self, bucket: torch.Tensor, sender: int, receiver: int | None) -> Wait:
        """
        Start to move `bucket`. Both ends call this, and one of them is the main process. With no `receiver`, it goes to
        all other processes, which all call this.
        """
        raise NotImplementedError


class SummingComm(Comm):
    """
    Several processes, whose blobs travel by all-reduce. Every device has that collective, and training has set it up,
    while NCCL's gather and scatter would connect the main process to each of the others.

    The blobs are laid end to end. Each process fills its own bytes and leaves zeros elsewhere, so the sum has them all.
    """

    # The most that one sum carries.
    chunk_bytes = BUCKET_BYTES

    def add(self, chunk: torch.Tensor) -> torch.Tensor:
        """The sum of every process's `chunk`: bytes on the host, a multiple of 4 of them."""
        raise NotImplementedError

    def maximum(self, values: list[int]) -> list[int]:
        table = self._table(values)
        return [max(table[i :: len(values)]) for i in range(len(values))]

    def all_gather(self, blob: bytes) -> list[bytes]:
        return self._collect(blob, keep=True)

    def gather(self, blob: bytes) -> list[bytes]:
        return self._collect(blob, keep=self.rank == 0)

    def broadcast(self, blob: bytes) -> bytes:
        return self._hand_out([blob], 1, 0)

    def scatter(self, blobs: Sequence[bytes]) -> bytes:
        return self._hand_out(blobs, self.size, self.rank)

    def _collect(self, blob: bytes, keep: bool) -> list[bytes]:
        # One sum shares the lengths, and further sums the bytes. A process joins those even if it keeps nothing.
        edges = [0, *itertools.accumulate(self._table([len(blob)]))]
        joined = self._overlay(blob, edges[self.rank], edges[-1], range(edges[-1] if keep else 0))
        return [joined[start:stop] for start, stop in zip(edges, edges[1:])] if keep else []

    def _hand_out(self, blobs: Sequence[bytes], count: int, own: int) -> bytes:
        """Number `own` of the main process's `count` blobs."""
        blobs = () if self.rank else blobs
        edges = [0, *itertools.accumulate(self._numbers(list(map(len, blobs)), 0, count))]
        return self._overlay(b"".join(blobs), 0, edges[-1], range(edges[own], edges[own + 1]))

    def _table(self, values: list[int]) -> array[int]:
        """Every process's `values`, end to end."""
        return self._numbers(values, self.rank * len(values), self.size * len(values))

    def _numbers(self, values: list[int], start: int, total: int) -> array[int]:
        """All of `total` numbers, of which this process has `values`, from position `start` on."""
        return array("q", self._overlay(array("q", values).tobytes(), 8 * start, 8 * total, range(8 * total)))

    def _overlay(self, blob: bytes, start: int, total: int, wanted: range) -> bytes:
        """Sum `total` bytes, of which this process gives `blob` from position `start` on. Returns the `wanted` range."""
        pieces = []
        for at in range(0, total, self.chunk_bytes):
            chunk = bytearray(min(self.chunk_bytes, (total - at + 3) // 4 * 4))
            own, offset = blob[max(at - start, 0) : max(at + len(chunk) - start, 0)], max(start - at, 0)
            chunk[offset : offset + len(own)] = own
            summed = self.add(torch.frombuffer(chunk, dtype=torch.uint8)).numpy()
            pieces.append(summed[max(wanted.start - at, 0) : max(wanted.stop - at, 0)].tobytes())
        return b"".join(pieces)
