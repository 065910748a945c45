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
Rendezvous in the process group's key-value store. Unlike a collective, that can tell who is absent, and cannot pair up
with whatever collective the absent processes are in.
"""

from __future__ import annotations

import itertools
import logging
import secrets
import time

import torch.distributed as dist

from ..errors import ProcessLostError, name_processes


# Seconds until a waiting process says who is absent. It then goes on waiting, as long as a collective would, because
# the absent one may just be reading a large file.
PATIENCE = 30.0
# Seconds that the processes have to report in after a connection broke.
ROLL_CALL = 10.0

_GO = "go"
# Each process adds 1 to a counter, and this too if its call differs from the first one's. That way the last to arrive
# learns from one atomic addition both that all are there and whether they agree.
_DISSENT = 1 << 30
_calls = itertools.count()
# A job that torchrun restarts finds the keys of its last attempt. Under a name of its own, it reads none of them.
_job_name = ""
# Accelerate's own logger is silent on all but the main process, which may be the absent one.
logger = logging.getLogger(__name__)


def name_job(name: str) -> None:
    """Takes a new name that all processes have agreed on by a collective."""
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

    def arrive(self, timeout: float, digest: int | None) -> str:
        """
        Return once every process has arrived: with a new id if all brought the same `digest`, and else with `""`. Until
        the job has a name, the keys may be stale, and so prove nothing.
        """
        while (outcome := self._join(timeout, digest if _job_name else None)) is None:
            pass
        return outcome.removeprefix(_GO)

    def _join(self, timeout: float, digest: int | None) -> str | None:
        self.prefix = f"accelerate/state_dict/{_job_name}/{next(_calls)}"
        verdict = f"{self.prefix}/verdict"
        if self.store.check([verdict]) and not self.store.get(verdict).decode().startswith(_GO):
            # The others gave up on this call. Passing over it brings the counters back in step.
            return None
        self.store.set(f"{self.prefix}/arrived/{self.rank}", "")
        outcome = _GO
        first = self.store.compare_set(f"{self.prefix}/digest", "", str(digest)).decode()
        dissents = digest is None or first != str(digest)
        dissenters, count = divmod(self.store.add(f"{self.prefix}/count", 1 + dissents * _DISSENT), _DISSENT)
        if count < self.size:
            if not self._wait([verdict], min(PATIENCE, timeout)) and timeout > PATIENCE:
                logger.warning(
                    f"Process {self.rank} has waited {PATIENCE:.0f} seconds, and gives up after {timeout:.0f}. "
                    + self._absence()
                )
            if not self._wait([verdict], timeout - PATIENCE):
                outcome = f"Gave up after {timeout:.0f} seconds. {self._absence()}"
        elif not dissenters:
            outcome += secrets.token_hex(16)
        # The first verdict stands, so all go on or all raise.
        outcome = self.store.compare_set(verdict, "", outcome).decode()
        if not outcome.startswith(_GO):
            raise ProcessLostError(outcome)
        return outcome

    def _absence(self) -> str:
        return (
            f"`{self.method}` has not been called on {name_processes(self._absent('arrived'))}. Every process must "
            "make this call: move it out of any `if accelerator.is_main_process:` block, and keep only the reading "
            "or writing of the file inside."
        )

    def tidy(self) -> None:
        """Remove this call's keys. Call it after a collective, when nobody reads them any more."""
        self.store.delete_key(f"{self.prefix}/arrived/{self.rank}")
        if self.rank == 0:
            for key in ("digest", "count", "verdict"):
                self.store.delete_key(f"{self.prefix}/{key}")

    def roll_call(self) -> str:
        """After a connection broke: a message that names who is gone, the same on every process that is left."""
        advice = "Targets that were being loaded may be partly written. Restart the job from its last checkpoint."
        try:
            self.store.set(f"{self.prefix}/alive/{self.rank}", "")
            self._wait([f"{self.prefix}/alive/{rank}" for rank in range(self.size)], ROLL_CALL)
            absent = self._absent("alive")
            cause = f"lost {name_processes(absent)}" if absent else "failed in the communication backend"
            cause = self.store.compare_set(f"{self.prefix}/cause", "", cause).decode()
            # The store may live in this process, so it stays until the others have read the cause.
            self.store.set(f"{self.prefix}/told/{self.rank}", "")
            self._wait([f"{self.prefix}/told/{rank}" for rank in range(self.size) if rank not in absent], ROLL_CALL)
        except RuntimeError:
            cause = "lost the process that hosts the job's store, usually process 0"
        return f"`{self.method}` {cause}. {advice}"

    def _absent(self, roll: str) -> list[int]:
        return [rank for rank in range(self.size) if not self.store.check([f"{self.prefix}/{roll}/{rank}"])]

    def _wait(self, keys: list[str], timeout: float) -> bool:
        # Polled, because `Store.wait` logs a stack of C++ warnings when it times out, and ignores Ctrl-C.
        start = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if waited >= timeout:
                return False
            time.sleep(min(waited / 20, 0.1))
        return True
