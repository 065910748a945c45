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
"""One process's steps on the disk for one save. A kill between any two of them leaves a whole state to read."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .folder import MARKER, Save, SaveFile, list_files, newest_complete, saves_of


# A slow process accounts for one or two.
_SUSPICIOUS_SAVES = 3


def begin(folder: Path, save_id: str, rank: int, size: int, writer: int) -> SaveFile:
    """Take the next number in `folder`, by making an empty file under its temporary name."""
    _make_folder(folder)
    files = list_files(folder)
    unfinished = [save for save in saves_of(files) if rank in save.finished and not save.is_complete]
    if len(unfinished) >= _SUSPICIOUS_SAVES:
        warnings.warn(
            f"{len(unfinished)} saves in {folder} were never completed: the last lacks {unfinished[-1].missing()}. "
            "Every process must write a sharded state, to a folder that all of them see."
        )
    file = SaveFile(files[-1].number + 1 if files else 1, save_id, rank, size, writer)
    (folder / file.name).touch(exist_ok=False)
    return file


def finish(folder: Path, file: SaveFile, fill: Callable[[BinaryIO], None]) -> None:
    """Have `fill` write the file that was begun, give it its name, and remove what that makes obsolete."""
    partial = folder / file.name
    try:
        # What a kill left behind may take the room that this file needs.
        for other in list_files(folder):
            if other.writer == file.writer and other != file:
                _remove(folder / other.name)
        with open(partial, "r+b") as opened:
            fill(opened)
            opened.flush()
            os.fsync(opened)
        os.replace(partial, folder / file._replace(writer=None).name)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, FileNotFoundError) and _was_overtaken(folder, file):
            return
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(partial)
        raise
    _remove_older_saves(folder)


def _was_overtaken(folder: Path, file: SaveFile) -> bool:
    """Whether another process has completed a newer save by itself, and so has removed `file`."""
    newest = newest_complete(saves_of(list_files(folder)))
    return newest is not None and newest.size == 1 and (file.rank > 0 or Save([file]).is_older_than(newest))


def _remove_older_saves(folder: Path) -> None:
    saves = saves_of(list_files(folder))
    # After the listing, so that every name in it outlasts a power cut, also one that another process has just given.
    _sync_folder(folder)
    if (newest := newest_complete(saves)) is None:
        return
    for save in saves:
        if save is not newest and save.is_older_than(newest):
            # The first process's file says how old the others are, so it goes last.
            for file in reversed(save.files):
                _remove(folder / file.name)
    with suppress(FileExistsError):
        (folder / MARKER).touch(exist_ok=False)


def _remove(path: Path) -> None:
    # Another process may be first. Windows refuses while a reader has it mapped, and then the next save tries again.
    with suppress(FileNotFoundError, PermissionError):
        path.unlink()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        if folder.is_file():
            raise NotADirectoryError(
                errno.ENOTDIR, "`write_state_dict` takes a folder, and this is a file", str(folder)
            )
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
