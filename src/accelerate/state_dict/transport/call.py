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
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch

from ..errors import DifferentCallsError, NotReshardableError, ProcessLostError, StateMismatchError, name_processes
from .rendezvous import name_job
from .runtime import Runtime


# Errors of these types explain themselves. Any other is reported as a `RuntimeError` that names it.
_PLAIN_ERRORS = (StateMismatchError, NotReshardableError, TypeError, ValueError, NotImplementedError, RuntimeError)
_SHOWN = 4
# How many yes-or-no facts a process can bring to a call. Both methods send this many, so that if one process gets while
# another loads, their first collective still matches and can report that.
_FLAGS = 4


@contextmanager
def without_autograd() -> Iterator[None]:
    """Also leaves inference mode, since an optimizer could not update the tensors that a load made in it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass
class Step:
    # Set it inside the block. Afterwards `differs` says whether it was not the same on every process.
    compare: str = ""
    differs: bool = False


class Call:
    """One call of a public method, on every process."""

    def __init__(self, runtime: Runtime, method: str) -> None:
        self.runtime, self.comm = runtime, runtime.comm
        self.method = method
        # The targets and options in words, which must be the same on every process. Set it inside `opening`.
        self.signature = ""
        # Facts that may differ between processes, such as "I was given a state". Set them inside `opening`. After
        # it, each is true if it was true on any process.
        self.flags = [False] * _FLAGS
        # The same on every process, and on no other call.
        self.id = ""
        self.when_summoned: Callable[[], object]

    @contextmanager
    def opening(self) -> Iterator[None]:
        """The first `step`. After the block, waits for every process, and checks that all made the same call."""
        errors: list[Exception] = []
        with _collecting(errors):
            yield
        signature = f"{self.method}({self.signature})"
        self.id = self.comm.arrive(self.method, None if errors else _digest(f"{signature}{self.flags}"))
        if self.id:
            # The rendezvous gives an id only if nobody failed and all made the same call, so no collective is needed.
            return
        digest = _digest(signature)
        # The call's id is drawn from the operating system, since a draw from the user's generators would change training.
        words = [0 if self.comm.rank else secrets.randbits(31) for _ in range(4)]
        failed, highest, negated_lowest, *rest = self.comm.maximum(
            [bool(errors), digest, -digest, *self.flags, *words]
        )
        if failed:
            self._raise_shared(errors, "")
        if highest != -negated_lowest:
            calls = _by_process([blob.decode() for blob in self.comm.all_gather(signature.encode(errors="replace"))])
            raise DifferentCallsError(
                "The processes made different calls. Each must pass the same targets, in the same order, and the same "
                f"options.\n{calls}"
            )
        self.flags = [bool(flag) for flag in rest[:_FLAGS]]
        self.id = "".join(f"{word:08x}" for word in rest[_FLAGS:])
        if self.comm.size > 1:
            name_job(self.id)

    @contextmanager
    def step(self, note: str = "") -> Iterator[Step]:
        """
        Run the block, then raise everywhere if it raised anywhere. Nothing that can fail on one process alone may come
        before a collective in the block. `note` says how far the call got, and makes any error a `RuntimeError`.
        """
        step, errors = Step(), []  # type: ignore[var-annotated]
        with _collecting(errors):
            yield step
        while (status := self.comm.barrier(failed=bool(errors), digest=_digest(step.compare))).summoned:
            with _collecting(errors):
                self.when_summoned()
        if status.failed:
            self._raise_shared(errors, note)
        step.differs = status.differs

    def summon(self) -> None:
        """
        From inside a step, before collectives that the others may not expect. When this returns, each of them has
        either summoned too, or has reached the end of the step and is calling `when_summoned`.
        """
        self.comm.barrier(summons=True)

    def differs(self, text: str) -> bool:
        """Whether `text` is not the same on every process."""
        return self.which_differ([text])[0]

    def which_differ(self, texts: Sequence[str]) -> list[bool]:
        # The largest negated digest is the smallest digest, so one collective finds both ends of their range.
        ends = self.comm.maximum([sign * digest for digest in map(_digest, texts) for sign in (1, -1)])
        return [highest != -negated_lowest for highest, negated_lowest in zip(ends[::2], ends[1::2])]

    def _raise_shared(self, errors: list[Exception], note: str) -> NoReturn:
        error = errors.pop() if errors else None
        kind, message = RuntimeError, ""
        if error is not None:
            if type(error) in _PLAIN_ERRORS and not note and str(error):
                kind, message = type(error), str(error)  # type: ignore[assignment]
            else:
                message = f"{type(error).__name__}: {error}"
        outcomes = [pickle.loads(blob) for blob in self.comm.all_gather(pickle.dumps((kind, message)))]
        self.comm.leave()
        kind = next(kind for kind, message in outcomes if message)
        messages = [message for _, message in outcomes]
        text = messages[0] if len(set(messages)) == 1 else _by_process(messages)
        raise kind(f"{text}\n{note}" if note else text) from error


@contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except ProcessLostError:
        raise
    except Exception as error:
        errors.append(error)


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) >> 1


def _by_process(messages: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        if message:
            ranks.setdefault(message, []).append(rank)
    lines = [f"On {name_processes(group)}: {message}" for message, group in ranks.items()]
    return "\n".join(lines[:_SHOWN] + ([f"... and {len(lines) - _SHOWN} more."] if len(lines) > _SHOWN else []))
