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
Reads one file, of whichever kind its first bytes say, and sorts what can go wrong into three kinds of error:

    OSError                  the storage has failed, and trying again may help
    DamagedCheckpointError   the files are not what was written, and only another save helps
    ValueError               the files may be intact, but cannot be read here or in this way
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any

from ..errors import DamagedCheckpointError, StateMismatchError
from ..format.flatten import METADATA_KEY, unflatten_state_dict
from ..format.stored import StoredTensor, UnreadableEntry
from .blocks import BlockFile
from .contents import FILE_KEY, decode
from .pickles import load_pickle
from .safetensors_io import CHECKSUMS, find_tensors, read_header
from .storage import Location


class _Unreadable(ValueError):
    """Its message names the file already."""


def unreadable(path: Location, why: object) -> ValueError:
    return _Unreadable(f"Cannot read {path}: {why}")


def damaged(path: Location, why: object) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"Cannot read {path}: {why}")


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Blames `path` for what fails inside. Never lets `FileNotFoundError` out, which means that nothing was saved."""
    try:
        yield
    except (_Unreadable, DamagedCheckpointError, MemoryError, Warning):
        raise
    except (StateMismatchError, NotImplementedError) as error:
        raise unreadable(path, error) from error
    except Exception as error:
        # A parser that follows a damaged offset gets `EINVAL` from its seek.
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EINVAL):
            raise
        # On a damaged file, the parsers raise errors of a dozen types, and none names the file.
        raise damaged(path, error if type(error) is ValueError else f"{type(error).__name__}: {error}") from error


def deferred(read: Callable[..., Any], *args: Any) -> Any:
    """`read(*args)`, or an `UnreadableEntry` if the files cannot be read here. Damage is still raised at once."""
    try:
        return read(*args)
    except _Unreadable as error:
        return UnreadableEntry(str(error))


def require_file(path: Location) -> None:
    if not path.is_file():
        raise damaged(path, "it is missing, or is not a file.")


def inside(listing: Location, name: str) -> Location:
    """The path for a `name` that the file `listing` gives."""
    # By the name alone, since the Hub's cache is made of links that lead outside. This class knows both separators.
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise unreadable(listing, f"it names {name!r}, which is outside its folder.")
    return listing.parent / name


def read_file(path: Location, allowed: Iterable[Any] = ()) -> Any:
    """`allowed` is what a pickle may name beyond torch's own list."""
    require_file(path)
    with reading(path):
        file = path.open()
        start = bytes(file.read(0, 9))
        if start[8:] == b"{":
            return read_safetensors(file)[0]
        if start.startswith((b"PK", b"\x80")):
            with path.on_disk() as name:
                # torch's format from before 1.6 is a bare pickle, which cannot be mapped.
                return load_pickle(name, str(path), allowed, mmap=start.startswith(b"PK"))
        if start == b"version h":
            raise ValueError("It is a pointer of Git LFS, and not the file itself. Run `git lfs pull`.")
        raise ValueError("It is damaged, or is neither safetensors nor from `torch.save`.")


def read_safetensors(file: BlockFile) -> tuple[Any, dict[str, str]]:
    """The state and the metadata."""
    entries, metadata, data_start = read_header(file)
    # A file that is opened by its own path shows only now that it has checksums. It has two signs, in case one is damaged.
    if not file.has_checksums and (CHECKSUMS in entries or metadata.get(FILE_KEY, "1") != "1"):
        file.use_checksums()
        return read_safetensors(file)
    extents = find_tensors(file, entries, data_start)
    tensors: dict[str, Any] = {name: StoredTensor.of(extent).simplified() for name, extent in extents.items()}
    if FILE_KEY in metadata:
        return decode(tensors, metadata), metadata
    return unflatten_state_dict(tensors, metadata) if METADATA_KEY in metadata else tensors, metadata
