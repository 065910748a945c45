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
Gives back the pages of mapped files as a load moves on. The system would count each page that was ever read as this
process's memory, until the file is unmapped. A page that is given back is read again if it is needed again.
"""

from __future__ import annotations

import bisect
import ctypes
import math
import mmap
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..format.stored import ComputedViews
from ..geometry.boxes import Box, index_of, overlaps
from ..geometry.shard import SavedTensor
from ..objects.base import LoadPlan, Target
from .base import BaseLoad
from .source import BaseSource


# The system maps up to this much around a page that is read.
_BLOCK_BYTES = 2 << 20
# More than the buckets that are under way at a time.
_KEPT_BLOCKS = 20
# A line of /proc/self/maps for a private mapping of a file, as torch and safetensors make them.
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) r..p \w+ \S+ [1-9]", re.MULTILINE)
# The three highest bits of an entry of /proc/self/pagemap are: present, swapped, and a file's.
_ABSENT, _OF_FILE = 0b000, 0b101


class FilesLoad(BaseLoad):
    reader = "accelerate.utils.read_state_dict(path)"
    _pages: Pages | None = None

    def read(self, state: Any) -> BaseSource:
        source = super().read(state)
        self._pages = Pages(source.tensors, stacks=self.from_main)
        return source

    def write(self, plans: dict[Target, LoadPlan], deliveries: list[Callable[[], None]]) -> None:
        super().write(plans, deliveries)
        if self._pages:
            self._pages.release()


class Pages:
    """Watches the reads of `tensors`, on Linux, if they are mapped and large enough to matter."""

    def __init__(self, tensors: Sequence[SavedTensor], stacks: bool) -> None:
        """`stacks` says that this process sends the state to the others, which moves small tensors in stacks."""
        self._stacks = stacks
        # Holding the tensors keeps their files mapped where they are.
        self._tensors = tensors
        self._recent: OrderedDict[tuple[int, int], None] = OrderedDict()
        self._read: set[tuple[int, int]] = set()
        self._mappings: list[tuple[int, int]] = []
        size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
        if sys.platform != "linux" or size <= _KEPT_BLOCKS * _BLOCK_BYTES:
            return
        with suppress(OSError):
            found = _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
            self._mappings = [(int(start, 16), int(end, 16)) for start, end in found]
        self._madvise = ctypes.CDLL(None).madvise
        for tensor in tensors:
            if tensor.boxes and not isinstance(tensor.views, ComputedViews) and self._mapping_of(tensor.views[0]):
                tensor.before_read = self._before_read

    def release(self) -> None:
        """At the end of the load."""
        for tensor in self._tensors:
            # Small tensors are also read without `view`, for their value or as part of a stack.
            if tensor.before_read and (self._stacks or tensor.is_whole) and tensor.views[0].nbytes < _BLOCK_BYTES // 8:
                self._read.update(block for view in tensor.views for block in self._blocks(view))
            tensor.before_read = None
        for block in self._read:
            self._release(*block)

    def _before_read(self, tensor: SavedTensor, box: Box) -> None:
        while len(self._recent) > _KEPT_BLOCKS:
            self._release(*self._recent.popitem(last=False)[0])
        for i, part in overlaps(tensor.boxes, box):
            view, held = tensor.views[i], tensor.boxes[i]
            for block in self._blocks(view if part == held else view[index_of(part, held)]):
                self._read.add(block)
                self._recent[block] = None
                self._recent.move_to_end(block)

    def _mapping_of(self, view: torch.Tensor) -> tuple[int, int] | None:
        address = view.data_ptr() if view.is_cpu else 0
        i = bisect.bisect(self._mappings, (address + 1,)) - 1
        return self._mappings[i] if i >= 0 and address < self._mappings[i][1] else None

    def _blocks(self, view: torch.Tensor) -> list[tuple[int, int]]:
        """The start and the end of each block that `view` reaches into."""
        if (mapping := self._mapping_of(view)) is None:
            return []
        first = view.data_ptr()
        last = first + sum((n - 1) * stride for n, stride in zip(view.shape, view.stride())) * view.itemsize
        starts = range(first - first % _BLOCK_BYTES, min(last + 1, mapping[1]), _BLOCK_BYTES)
        return [(max(start, mapping[0]), min(start + _BLOCK_BYTES, mapping[1])) for start in starts]

    def _release(self, start: int, end: int) -> None:
        # A page that has been written to is no longer the file's, and giving it back would undo the write.
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
            count = (end - start) // mmap.PAGESIZE
            kinds = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * (start // mmap.PAGESIZE)), np.uint64) >> 61
            of_file = np.count_nonzero(kinds == _OF_FILE)
            if of_file and of_file + np.count_nonzero(kinds == _ABSENT) == count:
                self._madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
