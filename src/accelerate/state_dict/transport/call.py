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
Keeps the processes of one call in step, so that an error on one of them is raised on all and none is left waiting.

A process that raised on its own would leave the others in their next collective until it times out. So a call is cut into
steps. A step catches whatever its block raises, and ends in one small all-reduce that tells every process whether any
has failed. Only then are the error messages exchanged.
"""

from __future__ import annotations

import pickle
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch

from ..errors import FILE_ERRORS, NotReshardableError, ProcessLostError, StateMismatchError, by_process
from .rendezvous import name_job
from .runtime import Runtime


Facts = TypeVar("Facts")

# Errors of these types explain themselves. Any other is reported as a `RuntimeError` that names it.
_PLAIN_ERRORS = (StateMismatchError, NotReshardableError, TypeError, ValueError, NotImplementedError, RuntimeError)


@contextmanager
def without_autograd() -> Iterator[None]:
    """Also leaves inference mode, since an optimizer could not update the tensors that a load made in it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass
class Step:
    """Lets a step compare a text and share a flag between the processes, at no cost beyond its own all-reduce."""

    # Set this inside the block.
    compare: str = ""
    # After the block, this says whether `compare` was not the same on every process.
    differs: bool = False
    # Set this inside the block, to ask for collectives that the other processes cannot know to be needed.
    flag: bool = False
    # After the block, this says whether any process has set `flag`.
    any_flag: bool = False


class Call:
    """One call of a public method, on every process."""

    def __init__(self, runtime: Runtime, method: str) -> None:
        self.runtime, self.comm = runtime, runtime.comm
        self.method = method
        # The same on every process, and on no other call. It is known after `opening`.
        self.id = ""

    @contextmanager
    def opening(self) -> Iterator[Step]:
        """
        The first step of a call, which also compares the name of the method. It waits in the process group's store, and
        not in a collective, so that it can name a process that never makes the call.
        """
        step = Step()
        with _caught() as errors:
            yield step
        digest = checksum(f"{self.method}({step.compare})")
        self.id = self.comm.arrive(self.method, None if errors else digest)
        if self.id:
            # The store gives an id only if nobody failed and all made the same call, so no collective is needed.
            return
        # The id is drawn from the operating system, since a draw from the user's generators would change training.
        words = [0 if self.comm.rank else secrets.randbits(31) for _ in range(4)]
        failed, highest, negated_lowest, *words = self.comm.maximum([bool(errors), digest, -digest, *words])
        if failed:
            self._raise_everywhere(errors)
        step.differs = highest != -negated_lowest
        self.id = "".join(f"{word:08x}" for word in words)
        if self.comm.size > 1:
            name_job(self.id)

    def meet(self, facts: str = "") -> Call:
        """The whole `opening` of a call that has nothing to check but that all processes bring the same `facts`."""
        with self.opening() as step:
            step.compare = facts
        if step.differs:
            everyone = self.exchange(lambda: f"`{self.method}` {facts}")
            self.comm.leave()
            raise ValueError(f"Every process must make the same calls.\n{by_process(everyone)}")
        return self

    @contextmanager
    def step(self, progress: str = "") -> Iterator[Step]:
        """
        Run the block, then raise everywhere if it raised anywhere. Nothing that can fail on one process alone may come
        before a collective in the block. `progress` says how far the call got, and makes any error but those of files a
        `RuntimeError`.
        """
        step = Step()
        with _caught() as errors:
            yield step
        status = self.comm.barrier(step.flag, bool(errors), checksum(step.compare))
        if status.failed:
            self._raise_everywhere(errors, progress)
        step.differs, step.any_flag = status.differs, status.any_flag

    def exchange(self, collect: Callable[[], Facts]) -> list[Facts]:
        """What `collect` returns on each process, by rank, in one all-gather. If it raises anywhere, all raise."""
        pickled = b""
        with _caught() as errors:
            pickled = pickle.dumps(collect())
        everyone = self.comm.all_gather(pickled)
        if not all(everyone):
            self._raise_everywhere(errors)
        return list(map(pickle.loads, everyone))

    def which_differ(self, texts: Sequence[str]) -> list[bool]:
        """For each of `texts`, whether it is not the same on every process. This takes one all-reduce."""
        # The largest negated checksum is the smallest checksum, so one maximum finds both ends of their range.
        ends = self.comm.maximum([sign * digest for digest in map(checksum, texts) for sign in (1, -1)])
        return [highest != -negated_lowest for highest, negated_lowest in zip(ends[::2], ends[1::2])]

    def _raise_everywhere(self, errors: list[Exception], progress: str = "") -> NoReturn:
        """Runs on every process once all know that some have failed. `errors` has this process's, if it is one of them."""
        error = errors.pop() if errors else None
        kind: type[Exception] = RuntimeError
        if error is None:
            message = ""
        elif type(error) in FILE_ERRORS or (type(error) in _PLAIN_ERRORS and not progress and str(error)):
            kind, message = type(error), str(error)
        else:
            message = f"{type(error).__name__}: {error}"
        outcomes = [pickle.loads(blob) for blob in self.comm.all_gather(pickle.dumps((kind, message)))]
        self.comm.leave()
        kind = next(kind for kind, message in outcomes if message)
        messages = [message for _, message in outcomes]
        text = messages[0] if len(set(messages)) == 1 else by_process(messages)
        raise kind(f"{text}\n{progress}" if progress else text) from error


def checksum(text: str) -> int:
    """It has 31 bits, so that it and its negative fit the 32-bit integers that every backend can reduce."""
    return zlib.crc32(text.encode(errors="replace")) >> 1


@contextmanager
def _caught() -> Iterator[list[Exception]]:
    """Gives a list that afterwards holds the error of the block, if there was one."""
    errors: list[Exception] = []
    try:
        yield errors
    except ProcessLostError:
        # With a process gone, no collective could share the error.
        raise
    except Exception as error:
        # The block runs users' code, which may raise anything. The caller raises it again, on every process.
        errors.append(error)
