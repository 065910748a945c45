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
Turns the signals that announce the end of a job into a flag, which the training loop reads between two batches.

A handler may run in the middle of an optimizer's step or of a collective, so it cannot save. Handlers belong to the whole
process, and so does the state of this module.
"""

from __future__ import annotations

import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .workers_adapter import shielded_workers


# The number of the first signal that has arrived, or 0.
received = 0
# While our handlers are in place: the handlers that they have replaced.
_earlier: dict[int, Any] = {}


@contextmanager
def catching() -> Iterator[None]:
    if _earlier:
        # Another `Checkpointer` is open around this one.
        yield
    elif os.name != "posix" or threading.current_thread() is not threading.main_thread():
        warnings.warn("The `Checkpointer` will not save on a signal: that takes the main thread of a POSIX system.")
        yield
    else:
        numbers = (signal.SIGTERM, signal.SIGUSR1)
        _earlier.update({number: signal.signal(number, _note) for number in numbers})
        try:
            for number in numbers:
                # A system call that the signal interrupts is then restarted, which not every library does by itself.
                signal.siginterrupt(number, False)
            with shielded_workers(numbers):
                yield
        finally:
            _restore()


def _note(number: int, frame: object) -> None:
    global received
    received = received or number


def _restore() -> None:
    global received
    for number, handler in _earlier.items():
        # Python has `None` for a handler that C code has installed, and cannot put that back.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _earlier.clear()
    received = 0


if hasattr(os, "register_at_fork"):
    # A forked child would inherit our handlers. `multiprocessing.Pool` ends its children with SIGTERM, and would hang.
    os.register_at_fork(after_in_child=_restore)
