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
The few operations on files and folders that a local disk, a mounted bucket and object storage all have.

There is no rename, and a file is written once, from start to end. Errors are never taken for absence: only the storage's
own "not found" means that a path does not exist.
"""

from __future__ import annotations

import errno
import fnmatch
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal

from .blocks import BlockFile, MappedFile


# "other" is a link that leads nowhere, a pipe or a device.
Kind = Literal["file", "folder", "other"]
_FLUSH_BYTES = 8 << 20


class Location(ABC):
    """A path or a URL. Its `str` is the whole of it."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def kind(self) -> Kind | None:
        """`None` if nothing is there."""

    @abstractmethod
    def names(self) -> list[str]:
        """The entries of this folder, sorted. A folder that does not exist has none."""

    @abstractmethod
    def require_reachable(self) -> None:
        """Raise if the reason that nothing is here may be that the storage itself is absent."""

    @abstractmethod
    def open(self) -> BlockFile: ...

    @abstractmethod
    def on_disk(self) -> AbstractContextManager[str]:
        """The path of this file, or of a temporary copy, for a library that can only open a local file."""

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def write(self, chunks: Iterable[memoryview], size: int) -> None:
        """Create this file from `chunks`, which have `size` bytes in all, and wait until the storage has them."""

    @abstractmethod
    def sync(self) -> None:
        """Make the entries of this folder outlast a power cut."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Remove this folder, unless it has entries."""

    def exists(self) -> bool:
        return self.kind() is not None

    def is_file(self) -> bool:
        return self.kind() == "file"

    def is_dir(self) -> bool:
        return self.kind() == "folder"

    def glob(self, pattern: str) -> list[Location]:
        return [self / name for name in self.names() if fnmatch.fnmatchcase(name, pattern)]

    def read_bytes(self) -> bytes:
        file = self.open()
        return bytes(file.read(0, file.size))


class LocalPath(Location):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> LocalPath:
        return LocalPath(self.path / name)

    @property
    def parent(self) -> LocalPath:
        return LocalPath(self.path.parent)

    def kind(self) -> Kind | None:
        # Not `Path.is_dir`, which from Python 3.14 answers `False` to any error, such as a lack of permission.
        for look in (os.stat, os.lstat):
            with suppress(FileNotFoundError, NotADirectoryError):
                mode = look(self.path).st_mode
                return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "other"
        return None

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.path))
        return []

    def require_reachable(self) -> None:
        for path in (self.path, *self.path.parents):
            match LocalPath(path).kind():
                case "folder":
                    return
                case "file":
                    raise NotADirectoryError(
                        errno.ENOTDIR, "A checkpoint takes a folder, and this is a file", str(path)
                    )
                case "other":
                    break
        raise OSError(f"Cannot reach {self}: {path} leads to no folder. Is the storage mounted?")

    def open(self) -> BlockFile:
        return MappedFile(str(self), os.stat(self.path).st_size)

    def on_disk(self) -> AbstractContextManager[str]:
        return nullcontext(str(self))

    def make_folder(self) -> None:
        if not self.is_dir():
            self.require_reachable()
            self.parent.make_folder()
            self.path.mkdir(exist_ok=True)
            self.parent.sync()

    def write(self, chunks: Iterable[memoryview], size: int) -> None:
        try:
            with open(self.path, "xb") as file:
                written = flushed = 0
                for chunk in chunks:
                    written += file.write(chunk)
                    if written - flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                        # This starts the disk on what has been written, which would otherwise all wait for `fsync`.
                        os.posix_fadvise(file.fileno(), flushed, written - flushed, os.POSIX_FADV_DONTNEED)
                        flushed = written
                file.flush()
                # An empty file has nothing but its name, which `sync` on the folder takes care of.
                if size:
                    os.fsync(file)
        except OSError as error:
            # Python does not name the file when a write finds the disk full.
            if error.errno and not error.filename:
                error.filename = str(self)
            raise

    def sync(self) -> None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Windows cannot open a folder, and some network file systems cannot sync one.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise

    def remove(self) -> None:
        # Another process may be first. Windows refuses while a reader has the file mapped.
        with suppress(FileNotFoundError, PermissionError):
            self.path.unlink()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()


def locate(path: str | os.PathLike[str]) -> Location:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        from .remote import RemotePath

        return RemotePath.of(text)
    # The saves would go into a local folder called `s3:`, and be lost with the machine.
    if re.match(r"[a-z][a-z0-9]+:/", text):
        raise ValueError(
            f"{text} looks like a URL that has lost a slash, as it does in a `Path`. Pass it as a string."
        )
    return LocalPath(Path(text).expanduser().absolute())
