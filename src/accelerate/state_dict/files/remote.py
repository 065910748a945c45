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
Object storage, through fsspec. The file system of each protocol brings its own credentials and retries.

fsspec's buffered files read one range after the other, and their read-ahead fetches bytes that belong to other
processes. So reads go through `Downloader`, which is told beforehand which bytes a load needs.
"""

from __future__ import annotations

import posixpath
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import cast

import fsspec
import numpy as np
import torch

from ..collector import collector_running
from ..errors import DamagedCheckpointError, StorageError
from ..geometry.boxes import Shape
from ..geometry.extents import Extent
from .blocks import BLOCK_BYTES, BlockFile, blocks_of
from .job import ThreadPool
from .storage import Kind, Location


# A request has up to 4 MiB. Eight are under way at a time, and the 32 that were used last stay in memory.
_REQUEST_BLOCKS, _PARALLEL_REQUESTS, _KEPT_REQUESTS = 16, 8, 32
# S3 takes an object in at most 10,000 parts.
_MIN_PART_BYTES, _MAX_PARTS = 32 << 20, 9000


@contextmanager
def _storage_errors(verb: str, path: object) -> Iterator[None]:
    """
    Each protocol's library has errors of its own, and this makes them all an `OSError` that names the path. It is never
    a `FileNotFoundError`, which tells a training script to start afresh.
    """
    try:
        yield
    except DamagedCheckpointError:
        raise
    except Exception as error:
        raise StorageError(f"Cannot {verb} {path}: {type(error).__name__}: {error}") from error


class RemotePath(Location):
    def __init__(self, fs: fsspec.AbstractFileSystem, path: str, downloader: Downloader) -> None:
        self.fs, self.path, self.name, self.downloader = fs, path, posixpath.basename(path), downloader

    @classmethod
    def of(cls, url: str) -> RemotePath:
        # A cached listing would hide what other processes have written since.
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        return cls(fs, path.rstrip("/"), Downloader())

    def __str__(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.fs, f"{self.path}/{name}", self.downloader)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.fs, posixpath.dirname(self.path), self.downloader)

    def kind(self) -> Kind | None:
        with _storage_errors("read", self), suppress(FileNotFoundError):
            return "folder" if self.fs.info(self.path)["type"] == "directory" else "file"
        return None

    def names(self) -> list[str]:
        with _storage_errors("list", self), suppress(FileNotFoundError):
            # Some consoles make a folder by storing an empty object under its name, and a listing includes that.
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)} - {self.path}
            return sorted(map(posixpath.basename, paths))
        return []

    def require_reachable(self) -> None:
        # A file system with no root begins each path with a bucket. Credentials that are good for only a prefix may not
        # look at the bucket itself, but that refusal shows that it exists.
        if self.fs.root_marker:
            return
        bucket = self.path.partition("/")[0]
        with _storage_errors("reach", self), suppress(PermissionError):
            try:
                self.fs.info(bucket)
            except FileNotFoundError:
                raise OSError(f"The bucket {bucket!r} does not exist.") from None

    def open(self) -> BlockFile:
        with _storage_errors("read", self):
            return RemoteFile(self, self.fs.size(self.path))

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        # What has been mapped from the copy stays valid after the copy is removed.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with _storage_errors("download", self), self.fs.open(self.path) as source:
                with open(f"{folder}/copy", "wb") as copy:
                    shutil.copyfileobj(source, copy)
            yield copy.name

    def make_folder(self) -> None:
        if self.fs.async_impl:
            # fsspec's event loop looks up host names in a pool, and the last write may outlast the main thread.
            self.fs.loop.set_default_executor(_pool_for(self.fs.loop))
        self.require_reachable()
        # A bucket has no folders, and `makedirs` would try to create the bucket.
        if self.fs.root_marker:
            with _storage_errors("create", self):
                self.fs.makedirs(self.path, exist_ok=True)

    def write(self, chunks: Iterable[memoryview], size: int) -> None:
        with _storage_errors("write", self):
            file = self.fs.open(self.path, "wb", block_size=max(_MIN_PART_BYTES, size // _MAX_PARTS))
            try:
                for chunk in chunks:
                    file.write(chunk)
                file.close()
            except BaseException:
                # Otherwise fsspec would store what it has so far when the file is collected. If the storage is out of
                # reach this fails too, and the first error says more.
                with suppress(Exception):
                    file.discard()
                with suppress(Exception):
                    file.close()
                raise

    def sync(self) -> None:
        """An object is durable once its upload has ended."""

    def remove(self) -> None:
        with _storage_errors("remove", self), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_if_empty(self) -> None:
        # A folder in a bucket ends with its last object.
        if self.fs.root_marker and not self.names():
            with _storage_errors("remove", self), suppress(FileNotFoundError):
                self.fs.rmdir(self.path)


@cache
def _pool_for(loop: object) -> ThreadPool:
    """A forked process has a new event loop, and none of the threads of its parent's pool."""
    return ThreadPool()


class RemoteFile(BlockFile):
    def __init__(self, location: RemotePath, size: int) -> None:
        super().__init__(str(location), size)
        self.location = location

    def use_checksums(self) -> None:
        super().use_checksums()
        # What has been downloaded so far was not checked.
        self.location.downloader.forget(self)

    def read(self, start: int, stop: int) -> memoryview:
        return self.location.downloader.read(self, start, min(stop, self.end))

    def read_unchecked(self, start: int, stop: int) -> bytes:
        with _storage_errors("read", self.name):
            data = self.location.fs.cat_file(self.location.path, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"Asked for {stop - start} bytes, and got {len(data)}.")
        return data

    def extent(self, start: int, stop: int, dtype: torch.dtype, shape: Shape, strides: Shape) -> Extent:
        return Extent(self, start, torch.empty_strided(shape, strides, dtype=dtype, device="meta"))

    def tensor(self, extent: Extent) -> torch.Tensor:
        layout = extent.layout
        if not layout.numel():
            return torch.empty_like(layout, device="cpu")
        flat = torch.frombuffer(self.read(*extent.byte_range()), dtype=layout.dtype)
        return flat.as_strided(layout.shape, layout.stride())

    @staticmethod
    def prepare(extents: Sequence[Extent]) -> Iterable[None]:
        """Only plan the downloads. Checking `extents` beforehand would mean fetching them twice."""
        for extent in extents:
            file = cast(RemoteFile, extent.file)
            file.location.downloader.plan(file, blocks_of(*extent.byte_range()))
        return ()


@dataclass(eq=False)
class _Request:
    file: RemoteFile
    blocks: range
    # Its place in the order in which the data will be read.
    position: int


class Downloader:
    """
    Fetches the blocks of one checkpoint's files, ahead of the reads and in bounded memory.

    `plan` joins neighbouring blocks into requests. `read` waits for the requests that it needs, and starts those that
    follow in the plan. Bytes that were not planned, or that have been dropped from memory, are planned on the spot.
    """

    def __init__(self) -> None:
        self._pool = ThreadPool(_PARALLEL_REQUESTS)
        # The files of a save are opened by several threads.
        self._lock = threading.RLock()
        self._count = 0
        self._by_position: dict[int, _Request] = {}
        self._by_block: dict[tuple[RemoteFile, int], _Request] = {}
        # The requests that are under way or in memory, with the least recently used first.
        self._started: OrderedDict[_Request, Future[bytes | memoryview]] = OrderedDict()

    def plan(self, file: RemoteFile, blocks: range) -> None:
        with self._lock:
            for block in blocks:
                if (file, block) in self._by_block:
                    continue
                request = self._by_block.get((file, block - 1))
                if request is None or not self._can_grow(request):
                    request = self._by_position[self._count] = _Request(file, range(block, block), self._count)
                    self._count += 1
                request.blocks = range(request.blocks.start, block + 1)
                self._by_block[file, block] = request

    def _can_grow(self, request: _Request) -> bool:
        # An earlier request would be dropped from memory again before the read of the added block.
        is_recent = request.position >= self._count - _PARALLEL_REQUESTS
        return is_recent and len(request.blocks) < _REQUEST_BLOCKS and request not in self._started

    @collector_running()
    def read(self, file: RemoteFile, start: int, stop: int) -> memoryview:
        result, position = np.empty(max(stop - start, 0), np.uint8).data, start
        while position < stop:
            # A request that was started ahead may have failed long ago, in an outage that is over, so it is tried twice.
            for _ in range(2):
                request, future = self._start(file, blocks_of(position, stop))
                if not future.exception():
                    break
                self._drop(request)
            first = request.blocks.start * BLOCK_BYTES
            data = memoryview(future.result())[position - first : stop - first]
            result[position - start : position - start + len(data)] = data
            position += len(data)
        return result

    def _start(self, file: RemoteFile, blocks: range) -> tuple[_Request, Future[bytes | memoryview]]:
        """The request that has the first of `blocks`."""
        with self._lock:
            if (file, blocks.start) not in self._by_block:
                self.plan(file, blocks)
            needed = self._by_block[file, blocks.start]
            for position in range(needed.position, needed.position + _PARALLEL_REQUESTS):
                if request := self._by_position.get(position):
                    if request not in self._started:
                        self._started[request] = self._pool.submit(request.file.read_blocks, request.blocks)
                    self._started.move_to_end(request)
            while len(self._started) > _KEPT_REQUESTS:
                self._drop(next(iter(self._started)))
            return needed, self._started[needed]

    def forget(self, file: RemoteFile) -> None:
        with self._lock:
            for request in [request for request in self._started if request.file is file]:
                self._drop(request)

    def _drop(self, request: _Request) -> None:
        with self._lock:
            if self._started.pop(request, None):
                del self._by_position[request.position]
                for block in request.blocks:
                    del self._by_block[request.file, block]
