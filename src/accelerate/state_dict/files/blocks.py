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
Reads ranges of one file, and checks them against the file's checksums.

A process often needs only a small part of a file, so the checksums are by block. They are a table at the very end of the
file, which covers every byte before it. Entry `i` is the CRC-32 of the file from its start to the end of block `i`. A CRC
can be continued from an earlier value, so any run of blocks is checked in one call, from the entry before the run.
"""

from __future__ import annotations

import mmap
import sys
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch

from ..errors import DamagedCheckpointError
from ..geometry.boxes import Shape
from ..geometry.extents import Extent, TensorFile
from ..geometry.shard import CPU
from .job import ThreadPool
from .progress import progress_bar


BLOCK_BYTES = 256 << 10
_ENTRY = np.dtype("<u4")
# A check reads runs of this many blocks, several at a time, so that the disk is busy while checksums are computed.
_RUN_BLOCKS = 32
_THREADS = 4
# Linux's value. Python has a name for it only from 3.13.
_MAP_NORESERVE = 0x4000


def table_bytes(data_bytes: int) -> int:
    return -(-data_bytes // BLOCK_BYTES) * _ENTRY.itemsize


def with_checksums(chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    """`chunks` of bytes, followed by their table of checksums."""
    table, crc, room = [], 0, BLOCK_BYTES

    def add(chunk: memoryview) -> None:
        nonlocal crc, room
        while len(chunk) >= room:
            crc = zlib.crc32(chunk[:room], crc)
            table.append(crc)
            chunk, room = chunk[room:], BLOCK_BYTES
        crc, room = zlib.crc32(chunk, crc), room - len(chunk)

    with ThreadPool(1) as pool:
        for chunk in chunks:
            if len(chunk) < BLOCK_BYTES:
                add(chunk)
                yield chunk
            else:
                # A large chunk is worth a second thread, which does this while the caller writes the chunk.
                added = pool.submit(add, chunk)
                yield chunk
                added.result()
    if room < BLOCK_BYTES:
        table.append(crc)
    yield memoryview(np.array(table, _ENTRY).tobytes())


def blocks_of(start: int, stop: int) -> range:
    """The blocks that bytes `start` to `stop` reach into."""
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)) if start < stop else range(0)


class BlockFile(TensorFile):
    """An open file, here or in object storage. `name` is its full path, for messages."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        # Where the blocks end: before the table of checksums, if there is one.
        self.end = size

    @abstractmethod
    def read(self, start: int, stop: int) -> memoryview:
        """Bytes `start` to `stop`, which have passed their checksums if the file has any."""

    @abstractmethod
    def read_unchecked(self, start: int, stop: int) -> bytes | memoryview: ...

    @abstractmethod
    def extent(self, start: int, stop: int, dtype: torch.dtype, shape: Shape, strides: Shape) -> Extent:
        """Describes the tensor that is stored in bytes `start` to `stop`."""

    def use_checksums(self) -> None:
        """From now on, check every read. The size of the file alone says where the table is."""
        self.end = self.size - -(-self.size // (BLOCK_BYTES + _ENTRY.itemsize)) * _ENTRY.itemsize
        if self.end <= 0 or self.end + table_bytes(self.end) != self.size:
            raise DamagedCheckpointError(f"Cannot read {self.name}: it is damaged, or was cut short.")
        self._checksums = [0, *np.frombuffer(self.read_unchecked(self.end, self.size), _ENTRY).tolist()]
        self.has_checksums = True

    def read_blocks(self, blocks: range) -> bytes | memoryview:
        start, stop = blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, self.end)
        data = self.read_unchecked(start, stop)
        if self.has_checksums and zlib.crc32(data, self._checksums[blocks.start]) != self._checksums[blocks.stop]:
            raise DamagedCheckpointError(
                f"Cannot read {self.name}: it is damaged, or was cut short. Bytes {start} to {stop} do not match their "
                "checksum."
            )
        return data


class MappedFile(BlockFile):
    """A local file. The mapping is private, so changing a tensor does not change the file."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size)
        mapped = _map(name, size)
        self._storage, self._bytes = mapped.untyped_storage(), mapped.numpy().data
        # A block is checked once, before any tensor in it is handed out. After that the user may have changed it.
        self._is_checked = bytearray(len(blocks_of(0, size)))

    def read(self, start: int, stop: int) -> memoryview:
        self._check(start, stop)
        return self._bytes[start:stop]

    def read_unchecked(self, start: int, stop: int) -> memoryview:
        return self._bytes[start:stop]

    def extent(self, start: int, stop: int, dtype: torch.dtype, shape: Shape, strides: Shape) -> Extent:
        # With a storage of its own, the tensor does not take the whole file along into a `torch.save`.
        layout = torch.empty(0, dtype=dtype, device=CPU).set_(self._storage[start:stop], 0, shape, strides)
        return Extent(self, start, layout)

    def tensor(self, extent: Extent) -> torch.Tensor:
        self._check(*extent.byte_range())
        return extent.layout

    @staticmethod
    def prepare(extents: Sequence[Extent]) -> Iterator[None]:
        """Check all of `extents` now, so that damage is found before a load has written anything."""
        wanted: dict[MappedFile, set[int]] = {}
        for extent in extents:
            if extent.file.has_checksums:
                wanted.setdefault(cast(MappedFile, extent.file), set()).update(blocks_of(*extent.byte_range()))
        runs = [(file, run) for file, blocks in wanted.items() for run in file.unchecked_runs(sorted(blocks))]
        sizes = (len(run) * BLOCK_BYTES for _, run in runs)
        with progress_bar("Checking the checkpoint", sizes) as advance, ThreadPool(_THREADS) as pool:
            for count in pool.map(lambda each: MappedFile.check_run(*each), runs):
                advance(count)
                yield

    def _check(self, start: int, stop: int) -> None:
        if self.has_checksums and 0 in self._is_checked[(blocks := blocks_of(start, stop)).start : blocks.stop]:
            for run in self.unchecked_runs(blocks):
                self.check_run(run)

    def check_run(self, run: range) -> int:
        """Raise if `run` is damaged, and otherwise return its number of bytes."""
        count = len(self.read_blocks(run))
        self._is_checked[run.start : run.stop] = b"\1" * len(run)
        return count

    def unchecked_runs(self, blocks: Iterable[int]) -> list[range]:
        """Those of `blocks`, which are in order, that have not been checked, with neighbours joined."""
        runs: list[range] = []
        for block in blocks:
            if self._is_checked[block]:
                continue
            first = runs.pop().start if runs and runs[-1].stop == block and len(runs[-1]) < _RUN_BLOCKS else block
            runs.append(range(first, block + 1))
        return runs


def _map(path: str, size: int) -> torch.Tensor:
    with open(path, "rb") as file:
        try:
            # Unlike Python's mapping, torch's keeps no descriptor open, and a save may have thousands of files.
            return torch.from_file(path, shared=False, size=size, dtype=torch.uint8, device=CPU)
        except RuntimeError:
            if sys.platform != "linux":
                raise
            # Linux refuses a writable mapping that is larger than the memory, unless it is told to reserve nothing.
            mapping = mmap.mmap(file.fileno(), size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return torch.frombuffer(mapping, dtype=torch.uint8)
