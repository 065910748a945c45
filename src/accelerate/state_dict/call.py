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
"""Keeps the processes in step, so that a failure on one is the same error on all and never a hang."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .arrival import name_processes
from .comm import Comm
from .errors import Misfit, ProcessLost


# Errors of these types explain themselves. Any other is reported as a `RuntimeError` that names it.
_PLAIN_ERRORS = (Misfit, TypeError, ValueError, NotImplementedError, RuntimeError)
_SHOWN = 4


@contextmanager
def quiet_torch() -> Iterator[None]:
    """No autograd. No inference mode either, whose tensors an optimizer could not update later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Call:
    """One call of a public method, on every process."""

    def __init__(self, comm: Comm, method: str) -> None:
        self.comm = comm
        self.method = method
        comm.arrive(method)

    @contextmanager
    def step(self, note: str = "") -> Iterator[None]:
        """
        Run the block, then raise everywhere if it raised anywhere. Nothing that can fail on one process alone may come
        before a collective in the block. `note` says how far the call got, and makes any error a `RuntimeError`.
        """
        error = None
        try:
            yield
        except ProcessLost:
            raise
        except Exception as caught:
            error = caught
        if self.comm.maximum([error is not None])[0]:
            raise self._shared(error, note) from error

    def differs(self, text: str) -> bool:
        """Whether `text` is not the same on every process."""
        digest = zlib.crc32(text.encode(errors="replace")) >> 1
        highest, negated_lowest = self.comm.maximum([digest, -digest])
        return highest != -negated_lowest

    def require_same(self, signature: str) -> None:
        signature = f"{self.method}({signature})"
        if self.differs(signature):
            calls = _by_process([blob.decode() for blob in self.comm.all_gather(signature.encode(errors="replace"))])
            raise ValueError(
                "The processes made different calls. Each must pass the same targets, in the same order, and the same "
                f"options.\n{calls}"
            )

    def _shared(self, error: Exception | None, note: str) -> Exception:
        kind, message = RuntimeError, ""
        if error is not None:
            if type(error) in _PLAIN_ERRORS and not note and str(error):
                kind, message = type(error), str(error)  # type: ignore[assignment]
            else:
                message = f"{type(error).__name__}: {error}"
        outcomes = [pickle.loads(blob) for blob in self.comm.all_gather(pickle.dumps((kind, message)))]
        kind = next(kind for kind, message in outcomes if message)
        messages = [message for _, message in outcomes]
        text = messages[0] if len(set(messages)) == 1 else _by_process(messages)
        return kind(f"{text}\n{note}" if note else text)


def _by_process(messages: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        if message:
            ranks.setdefault(message, []).append(rank)
    lines = [f"On {name_processes(group)}: {message}" for message, group in ranks.items()]
    return "\n".join(lines[:_SHOWN] + ([f"... and {len(lines) - _SHOWN} more."] if len(lines) > _SHOWN else []))
