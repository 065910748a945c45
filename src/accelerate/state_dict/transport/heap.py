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
"""Keeps the host's resident memory down while tensors pass through it."""

import ctypes
import sys

import psutil


def trim_heap() -> None:
    """
    Give freed memory back to the system. glibc does not reuse the hole that a tensor leaves for the next one of that
    size, since aligning it takes a few more bytes. Without this, resident memory grows with all the bytes that have
    passed through, however few tensors are alive at a time.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class HeapLimit:
    """Trims the heap only when it has grown by `room` bytes, since memory that was given back is slow to touch again."""

    def __init__(self, room: int) -> None:
        self._room, self._process = room, psutil.Process()
        self._start = self._process.memory_info().rss

    def keep(self) -> None:
        """Call this between batches of tensors."""
        if self._process.memory_info().rss > self._start + self._room:
            trim_heap()
