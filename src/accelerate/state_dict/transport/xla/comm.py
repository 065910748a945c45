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
Several XLA processes, which have no process group.

Every process joins each of XLA's collectives, and each new shape compiles a graph. So all messages, also those between
two processes, are laid end to end and cut into buckets of a few sizes. A sender fills its own bytes of a bucket of
zeros, and the buckets are summed. Summed as integers they keep every bit, whatever `XLA_USE_BF16` says.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch_xla.core.xla_model as xm

from ...errors import ProcessLostError
from ...geometry.shard import CPU
from .. import rendezvous
from ..comm import BUCKET_BYTES, SummingComm
from .adapter import forget_collectives, run_pending


_BUCKET_SIZES = (BUCKET_BYTES >> 12, BUCKET_BYTES >> 8, BUCKET_BYTES >> 4, BUCKET_BYTES)
# Accelerate's own logger is silent on all but the main process, which may be the absent one.
logger = logging.getLogger(__name__)


class Route(NamedTuple):
    """The bytes that one process has for another, or for all."""

    sender: int
    # `None` for all but the sender.
    receiver: int | None
    nbytes: int

    def reaches(self, rank: int) -> bool:
        return rank != self.sender if self.receiver is None else rank == self.receiver


class XLAComm(SummingComm):
    def arrive(self, method: str, digest: int | None) -> str:
        self.method = method
        # There is no store for a rendezvous, so nobody can tell who is absent.
        reminder = threading.Timer(
            rendezvous.PATIENCE,
            logger.warning,
            [
                f"Process {self.rank} has waited {rendezvous.PATIENCE:.0f} seconds in `{method}`, for XLA or for another "
                "process. Every process must make this call: move it out of any `if accelerator.is_main_process:` "
                "block, and keep only the reading or writing of the file inside."
            ],
        )
        reminder.daemon = True
        reminder.start()
        try:
            # The user's pending collectives come first, on every process.
            run_pending()
            self.maximum([0])
        finally:
            reminder.cancel()
        return ""

    def all_reduce(self, words: torch.Tensor) -> torch.Tensor:
        """The sum of every process's `words`, which are on the host. This is the only collective."""
        tensor = words.to(self.device)
        xm.all_reduce(xm.REDUCE_SUM, [tensor])
        # Fetching comes first, to run the collective in a graph of its own, which is the same on every process.
        total = tensor.cpu()
        forget_collectives()
        return total

    def sum(self, bucket: torch.Tensor) -> None:
        bucket.copy_(self.all_reduce(bucket))

    def add(self, chunk: torch.Tensor) -> torch.Tensor:
        padding = next(size for size in _BUCKET_SIZES if size >= len(chunk)) - len(chunk)
        words = (torch.nn.functional.pad(chunk, (0, padding)) if padding else chunk).view(torch.int32)
        try:
            return self.all_reduce(words).view(torch.uint8)
        except RuntimeError as error:
            raise ProcessLostError(
                f"`{self.method}` failed in an XLA collective. Targets that were being loaded may be partly written. "
                "Restart the job from its last checkpoint."
            ) from error

    def relay(
        self, routes: Sequence[Route], outgoing: Iterable[torch.Tensor], incoming: Iterable[torch.Tensor]
    ) -> None:
        """
        Carry `routes`, which are the same on every process. The bytes that this one sends are read from `outgoing`, and
        those that reach it fill `incoming`. Both give flat uint8 host tensors, and are advanced only as needed.
        """
        source, sink = _Cursor(outgoing), _Cursor(incoming)
        for windows in _buckets(routes):
            bucket = torch.zeros(windows[-1][1].stop, dtype=torch.uint8, device=CPU)
            for route, window in windows:
                if route.sender == self.rank:
                    for part, piece in source.pair(bucket[window]):
                        part.copy_(piece)
            bucket = self.add(bucket)
            for route, window in windows:
                if route.reaches(self.rank):
                    for part, piece in sink.pair(bucket[window]):
                        piece.copy_(part)
        source.close()
        sink.close()


def _buckets(routes: Sequence[Route]) -> Iterator[list[tuple[Route, slice]]]:
    """For each bucket, where in it the bytes of each route lie."""
    windows, used = [], 0
    for route in routes:
        left = route.nbytes
        while left:
            count = min(left, BUCKET_BYTES - used)
            windows.append((route, slice(used, used + count)))
            used, left = used + count, left - count
            if used == BUCKET_BYTES:
                yield windows
                windows, used = [], 0
    if windows:
        yield windows


class _Cursor:
    """A position in a run of flat tensors. A failure waits for `close`, since the others still need this process."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = iter(tensors)
        self.rest = torch.empty(0, dtype=torch.uint8, device=CPU)
        self.error: Exception | None = None

    def pair(self, window: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Parts of `window`, each with as many of the next bytes."""
        while len(window):
            if not self._advance():
                self.error = self.error or RuntimeError("A message is longer than this process expected.")
                return
            count = min(len(window), len(self.rest))
            yield window[:count], self.rest[:count]
            window, self.rest = window[count:], self.rest[count:]

    def _advance(self) -> bool:
        """Whether there are more bytes."""
        try:
            while not len(self.rest) and (following := next(self.tensors, None)) is not None:
                self.rest = following
        except Exception as error:
            # Reading or writing a tensor may raise anything, and the other processes still wait for this one's buckets.
            self.error = self.error or error
        return bool(len(self.rest))

    def close(self) -> None:
        """Raise the first failure, or if any bytes are left."""
        if self._advance():
            self.error = self.error or RuntimeError("A message is shorter than this process expected.")
        if self.error is not None:
            raise self.error
