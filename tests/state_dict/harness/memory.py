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
"""Peak host memory, as Linux reports it."""

import os
import threading
import unittest
from pathlib import Path


_RESET = Path("/proc/self/clear_refs")

require_peak_memory = unittest.skipUnless(os.access(_RESET, os.W_OK), "test requires Linux's peak memory counter")


class HostPeak:
    """Starts to count when it is made."""

    def __init__(self):
        _RESET.write_text("5")
        self.before = _status("VmRSS")

    def rise(self):
        """The most bytes that this process has had beyond those at the start."""
        return _status("VmHWM") - self.before


class AnonymousPeak:
    """
    Like `HostPeak`, without the pages of mapped files, which the system takes back whenever it needs the room. Linux keeps
    no peak of the rest, so a thread samples it until `rise` is called.
    """

    def __init__(self):
        self.before = self.highest = _status("RssAnon")
        self.done = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while not self.done.wait(0.001):
            self.highest = max(self.highest, _status("RssAnon"))

    def rise(self):
        self.done.set()
        return max(self.highest, _status("RssAnon")) - self.before


def _status(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10
