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
Waits for all processes at the start of a call, in the process group's key-value store.

The commonest mistake is to make the call on the main process alone. A collective would then hang, or pair up with whatever
collective the other processes are in, such as the next backward pass. The store does neither, and can tell who is absent.

Each call has keys of its own:

    arrived/<rank>   set by each process, and read only to name the absent ones
    digest           a checksum of the first process's call, which the others compare with their own
    count            how many have arrived, and how many of them made another call
    verdict          "go", or the message of an error. The first to be written stands, so all go on or all raise.
    problem          why some process cannot join a collective
"""

from __future__ import annotations

import itertools
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from ..errors import ProcessLostError, name_processes


# Seconds until a waiting process says who is absent. It then goes on waiting, as long as a collective would, because
# the absent one may just be reading a large file.
PATIENCE = 30.0
# Seconds that the processes have to report in after a connection broke.
ROLL_CALL = 10.0

# How many requests a second the store gets from all waiting processes together, in a large job.
_POLLS_PER_SECOND = 2000

_GO = "go"
# Each process adds 1 to a counter, plus this if its call differs from that of the first to arrive. So the last to arrive
# learns from one atomic addition both that all are there and whether they agree.
_DISSENT = 1 << 30
# Numbers this process's calls, which gives each call the same keys on every process.
_calls = itertools.count()
# A job that torchrun restarts finds the keys of its last attempt. Under a name of its own, it reads none of them.
_job_name = ""
# Accelerate's own logger is silent on all but the main process, which may be the absent one.
logger = logging.getLogger(__name__)


def name_job(name: str) -> None:
    """Takes a new name that all processes have agreed on by a collective. Only the first name is kept."""
    global _job_name
    _job_name = _job_name or name


class Rendezvous:
    """Waits for all processes at the start of one call."""

    def __init__(self, store: dist.Store, rank: int, size: int, method: str) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.method = method
        self.prefix = ""
        # The keys that this process is to remove.
        self.own_keys = [f"arrived/{rank}", *(("digest", "count", "verdict") if rank == 0 else ())]

    def arrive(self, timeout: float, digest: int | None, problem: str = "") -> str:
        """
        Return once every process has arrived: with a new id if all brought the same `digest`, and else with `""`. Until
        the job has a name, the keys may be stale, and so prove nothing. If a process cannot join a collective, it says
        why in `problem`, and all raise that.
        """
        while (outcome := self._join(timeout, digest if _job_name and not problem else None, problem)) is None:
            pass
        return outcome.removeprefix(_GO)

    def _join(self, timeout: float, digest: int | None, problem: str) -> str | None:
        """Arrive at the next call, and return its verdict. `None` means that the others have given that call up."""
        self.prefix = f"accelerate/state_dict/{_job_name}/{next(_calls)}"
        verdict, problems = f"{self.prefix}/verdict", f"{self.prefix}/problem"
        is_decided = partial(self.store.check, [verdict])
        if is_decided() and not self.store.get(verdict).decode().startswith(_GO):
            # The others gave up on this call. Passing over it brings the counters back in step.
            return None
        self.store.set(f"{self.prefix}/arrived/{self.rank}", "")
        if problem:
            self.store.set(problems, problem)
        outcome = _GO
        first = self.store.compare_set(f"{self.prefix}/digest", "", str(digest)).decode()
        dissents = digest is None or first != str(digest)
        dissenters, count = divmod(self.store.add(f"{self.prefix}/count", 1 + dissents * _DISSENT), _DISSENT)
        if count < self.size:
            # The last process to arrive writes the verdict. Wait for it, with one warning on the way.
            if not self._wait(is_decided, min(PATIENCE, timeout)) and timeout > PATIENCE and self._is_first("warns"):
                logger.warning(
                    f"Process {self.rank} has waited {PATIENCE:.0f} seconds, and gives up after {timeout:.0f}. "
                    + self._absence()
                )
            if not self._wait(is_decided, timeout - PATIENCE) and self._must_count("gives_up", is_decided, ROLL_CALL):
                outcome = f"Gave up after {timeout:.0f} seconds. {self._absence()}"
        elif not dissenters:
            outcome += secrets.token_hex(16)
        elif self.store.check([problems]):
            outcome = self.store.get(problems).decode()
        # The first verdict stands, so all go on or all raise.
        outcome = self.store.compare_set(verdict, "", outcome).decode()
        if not outcome.startswith(_GO):
            raise ProcessLostError(outcome)
        return outcome

    def _is_first(self, duty: str) -> bool:
        """True on the first process to ask. Finding out who is absent takes a request for each, so only one does it."""
        first = self.store.compare_set(f"{self.prefix}/{duty}", "", str(self.rank)).decode() == str(self.rank)
        if first:
            self.own_keys.append(duty)
        return first

    def _must_count(self, duty: str, is_counted: Callable[[], bool], timeout: float) -> bool:
        """Like `_is_first`, but the others wait until `is_counted`, and take over if the first process has died."""
        return self._is_first(duty) or not self._wait(is_counted, timeout)

    def _absence(self) -> str:
        message = (
            f"`{self.method}` has not been called on {name_processes(self._absent('arrived'))}. Every process must "
            "make this call: move it out of any `if accelerator.is_main_process:` block, and keep only the reading "
            "or writing of the file inside."
        )
        if self.method == "load_from_state_dict":
            message += (
                " If the script loads only when it finds a checkpoint, the likely cause is that the machines have no "
                "shared disk. `Checkpointer` needs none."
            )
        return message

    def tidy(self) -> None:
        """Remove this call's keys. Call it after a collective, when nobody reads them any more."""
        for key in self.own_keys:
            self.store.delete_key(f"{self.prefix}/{key}")

    def roll_call(self) -> str:
        """After a connection broke: a message that names who is gone, the same on every process that is left."""
        advice = "Targets that were being loaded may be partly written. Restart the job from its last checkpoint."
        alive, told, key = (f"{self.prefix}/{name}" for name in ("alive", "told", "cause"))
        try:
            self.store.set(f"{alive}/{self.rank}", "")
            self.store.add(alive, 1)
            if self._must_count("calls_roll", partial(self.store.check, [key]), 2 * ROLL_CALL):
                self._wait(lambda: self.store.add(alive, 0) >= self.size, ROLL_CALL)
                absent = self._absent("alive")
                cause = f"lost {name_processes(absent)}" if absent else "failed in the communication backend"
                self.store.compare_set(key, "", cause)
            cause, left = self.store.get(key).decode(), self.store.add(alive, 0)
            # The store may live in this process, so it stays until the others have read the cause.
            self.store.add(told, 1)
            self._wait(lambda: self.store.add(told, 0) >= left, ROLL_CALL)
        except RuntimeError:
            cause = "lost the process that hosts the job's store, usually process 0"
        return f"`{self.method}` {cause}. {advice}"

    def _absent(self, roll: str) -> list[int]:
        return [rank for rank in range(self.size) if not self.store.check([f"{self.prefix}/{roll}/{rank}"])]

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> bool:
        """Whether `is_done` came true within `timeout` seconds."""
        # Polled, because `Store.wait` logs a stack of C++ warnings when it times out, and ignores Ctrl-C.
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited >= timeout:
                return False
            time.sleep(min(waited / 20, max(0.1, self.size / _POLLS_PER_SECOND)))
        return True
