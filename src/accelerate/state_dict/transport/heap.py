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
"""How the host's memory is taken from the system, and given back while tensors pass through it."""

import ctypes
import mmap
import sys
from functools import cache

import psutil
import torch


# Linux's value, from 5.14 on. Python has no name for it.
_MADV_POPULATE_WRITE = 23


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def populate(tensor: torch.Tensor) -> None:
    """
    Have the system give a new `tensor` all its pages in one call. Taking a fault for each page as it is first written
    costs more than the copy that fills it. This is only advice, so a refusal changes nothing.
    """
    if sys.platform == "linux":
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        _libc().madvise(start, length, _MADV_POPULATE_WRITE)


def trim_heap() -> None:
    """
    Give freed memory back to the system. glibc does not reuse the hole that a tensor leaves for the next one of that
    size, since aligning it takes a few more bytes. Without this, resident memory grows with all the bytes that have
    passed through, however few tensors are alive at a time.
    """
    if sys.platform == "linux" and (trim := getattr(_libc(), "malloc_trim", None)):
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
