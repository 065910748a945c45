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
from typing import Any

from ...utils.other import convert_bytes
from ..files import job, write_state_dict
from ..files.folder import Save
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

    def start(self, state: Any) -> None:
        self.blocked_seconds = time.monotonic() - self.began
        # Done when this process's file is stored. An error that nobody takes from it makes the process exit with 1.
        self.written = job.BackgroundWrite(self.run.root)
        # Not a daemon, so that the interpreter waits for the write.
        self.thread = threading.Thread(target=self._save, args=(state,), name="Checkpointer", daemon=False)
        self.thread.start()

    @property
    def has_succeeded(self) -> bool:
        return not self.thread.is_alive() and self.written.error is None

    def _save(self, state: Any) -> None:
        # `Thread.start` needs the GIL to return, and the write would keep it for a whole switch interval.
        time.sleep(sys.getswitchinterval())
        earlier = None
        try:
            if self.is_main:
                # A signal in the middle of an accumulation may save a step for the second time.
                earlier = self.run.newest(self.name)
                self.run.set_metric(self.name, self.metric)
            write_state_dict(state, self.run.path(self.name))
        except Exception as error:
            # Whatever it is, the training thread raises it later. It is logged too, since that may be much later.
            logger.exception("Step %d could not be saved to %s.", self.step, self.run.path(self.name))
            self.written.end(error)
            self.written.set_exception(error)
            return
        self.written.end(None)
        self.written.set_result(None)
        if self.is_main:
            try:
                self._finish(earlier)
            except OSError as error:
                logger.warning("Older saves stay in %s until the next save: %s", self.run, error)

    def _finish(self, earlier: Save | None) -> None:
        if save := self._wait_until_complete(earlier):
            logger.info(
                "Saved step %d to %s: %s in %.1f seconds, of which training waited %.2f.",
                *(self.step, self.run.path(self.name), convert_bytes(size_of(save))),
                *(time.monotonic() - self.began, self.blocked_seconds),
            )
            self.run.prune(self.policy, self.step)

    def _wait_until_complete(self, earlier: Save | None) -> Save | None:
        while True:
            is_last_look = self.stop_waiting.is_set() or not threading.main_thread().is_alive()
            save = self.run.newest(self.name)
            if save and not (earlier and save.parts[0].save_id == earlier.parts[0].save_id):
                return save
            if is_last_look:
                return None
            self.stop_waiting.wait(min((time.monotonic() - self.began) / 10, _LONGEST_PAUSE))
