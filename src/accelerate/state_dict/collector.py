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
Keeps Python's cycle collector out of a call.

A call makes a few objects for each tensor, and frees them when it returns. The collector takes so many live objects as a
sign that it should search the whole process, which in a training script takes longer than a call on thousands of tensors.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


# The thread that has paused the collector, if any has.
_paused_by: int | None = None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Also a decorator. The collector serves all threads, so this is for short work that the program waits for."""
    if not gc.isenabled():
        yield
        return
    _pause()
    try:
        yield
    finally:
        _resume()


@contextmanager
def collector_running() -> Iterator[None]:
    """
    Interrupts this thread's pause, for other people's code that may leave any amount of garbage in cycles: a download, or
    the user's own load code. Also a decorator.
    """
    if _paused_by != threading.get_ident():
        yield
        return
    _resume()
    try:
        yield
    finally:
        _pause()


def _pause() -> None:
    global _paused_by
    _paused_by = threading.get_ident()
    gc.disable()


def _resume() -> None:
    global _paused_by
    if _paused_by is not None:
        _paused_by = None
        gc.enable()


if hasattr(os, "register_at_fork"):
    # A `state_dict` method may start a dataloader's workers, which never come to the end of the call.
    os.register_at_fork(after_in_child=_resume)
