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
All of a save that comes after the snapshot. It runs in a thread, so training never waits for the storage.

Each process writes its own file. Only the main process then waits until the folder shows the save as complete, and removes
older saves. It goes by the folder and not by word from the others, so it needs no collective.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ...utils.other import convert_bytes
from ..files import job
from ..files.folder import Save
from ..files.write import write
from .folders import RunFolder, size_of
from .policy import Policy


logger = logging.getLogger(__name__)

# The most seconds between two looks at the folder, while the main process waits for the files of the others.
_LONGEST_PAUSE = 2.0


class BackgroundSave:
    def __init__(self, run: RunFolder, name: str, step: int, metric: float | None, policy: Policy, is_main: bool):
        self.run, self.name, self.step, self.metric = run, name, step, metric
        self.policy, self.is_main = policy, is_main
        self.began = time.monotonic()
        # Set this once no more files are going to arrive, or once there is no way to know.
        self.stop_waiting = threading.Event()
        # Set once the outcome is known. On the main process, `is_complete` then says that all files are there.
        self._has_outcome, self.is_complete = threading.Event(), False

    def start(self, state: Any, previous: BackgroundSave | None, is_new_run: bool) -> None:
        """`previous` may still be removing older saves, which need not hold up this write."""
        self.is_new_run = is_new_run
        self.blocked_seconds = time.monotonic() - self.began
        # Done when this process's file is stored. An error that nobody takes from it makes the process exit with 1.
        self.written = job.BackgroundWrite(self.run.root)
        # Not a daemon, so that the interpreter waits for the write.
        self.thread = threading.Thread(target=self._run, args=(state, previous), name="Checkpointer", daemon=False)
        self.thread.start()

    def require_complete(self) -> None:
        """Call this once every process has written its file."""
        self._has_outcome.wait()
        if not self.is_complete:
            raise OSError(
                f"Every process has written step {self.step}, and yet {self.run.path(self.name)} has no complete save. "
                "Do all processes still see the same folder?"
            )

    def _run(self, state: Any, previous: BackgroundSave | None) -> None:
        # `Thread.start` needs the GIL to return, and the write would keep it for a whole switch interval.
        time.sleep(sys.getswitchinterval())
        try:
            save = self._write(state)
        finally:
            self._has_outcome.set()
            if previous:
                previous.thread.join()
        if save:
            self._tell_and_prune(save)

    def _write(self, state: Any) -> Save | None:
        """The main process returns the save, once that is complete."""
        earlier = None
        try:
            if self.is_main:
                # A signal in the middle of an accumulation may save a step for the second time.
                earlier = self.run.newest(self.name)
                self.run.set_metric(self.name, self.metric)
            # A blocking write would pause the cycle collector, for the training thread too.
            if future := write(state, self.run.path(self.name), blocking=False, is_new_run=self.is_new_run):
                future.result()
        except Exception as error:
            # Whatever it is, the training thread raises it later. It is logged too, since that may be much later.
            logger.error("Step %d could not be saved to %s: %s", self.step, self.run.path(self.name), error)
            self.written.end(error)
            self.written.set_exception(error)
            return None
        self.written.end(None)
        self.written.set_result(None)
        save = self._wait_until_complete(earlier) if self.is_main else None
        self.is_complete = save is not None or not self.is_main
        return save

    def _tell_and_prune(self, save: Save) -> None:
        seconds = time.monotonic() - self.began
        try:
            logger.info(
                "Saved step %d to %s: %s in %.1f seconds, of which training waited %.2f.",
                *(self.step, self.run.path(self.name), convert_bytes(size_of(save)), seconds, self.blocked_seconds),
            )
            self.run.prune(self.policy, self.step)
        except OSError as error:
            logger.warning("Older saves stay in %s until the next save: %s", self.run, error)

    def _wait_until_complete(self, earlier: Save | None) -> Save | None:
        while True:
            is_last_look = self.stop_waiting.is_set() or not threading.main_thread().is_alive()
            # A look that fails is like one that comes too early.
            with suppress(OSError):
                save = self.run.newest(self.name)
                if save and not (earlier and save.parts[0].save_id == earlier.parts[0].save_id):
                    return save
            if is_last_look:
                return None
            self.stop_waiting.wait(min((time.monotonic() - self.began) / 10, _LONGEST_PAUSE))
