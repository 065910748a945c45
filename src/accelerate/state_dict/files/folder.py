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
The saves in one of our folders, as the names of their files tell them: which are complete, and which is the newest.

There is no clock and no collective to order them by. Instead each process numbers its file one higher than any in the
folder, so its own files are in the order in which it began them, and come after those of earlier jobs. The files of one
save may have different numbers, and only those of the same process are compared.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


# An empty file that says that a save has been complete. It tells a lost file from a first save that never finished.
MARKER = "state-was-saved"
_NAME = re.compile(r"state-(\d+)-([0-9a-f]{16})-(\d+)-of-(\d+)\.safetensors(?:\.partial(\d+))?", re.ASCII)


class SaveFile(NamedTuple):
    number: int
    save_id: str
    # It is file `rank` of the save's `size`. A state that is whole has one.
    rank: int
    size: int
    # The process that is writing it, or `None` once it is finished.
    writer: int | None = None

    @property
    def name(self) -> str:
        suffix = "" if self.writer is None else f".partial{self.writer}"
        return f"state-{self.number:08}-{self.save_id}-{self.rank:05}-of-{self.size:05}.safetensors{suffix}"


class Save:
    def __init__(self, files: Iterable[SaveFile]) -> None:
        self.files = sorted(files, key=lambda file: (file.rank, -file.number))
        self.size = self.files[0].size
        self.finished = {file.rank: file for file in reversed(self.files) if file.writer is None}
        self.is_complete = len(self.finished) == self.size

    def is_older_than(self, complete: Save) -> bool:
        """Whether that is certain. It goes only by the files that are listed, since a listing can miss a rename."""
        file = self.files[0]
        if file.rank and complete.size == 1:
            # The main process wrote `complete` alone, and the others may be ahead of it with the next save.
            return False
        # A process that has no part in `complete` is of another job.
        return file[:2] < complete.finished.get(file.rank, complete.finished[0])[:2]

    def missing(self) -> str:
        """The name of a file that it lacks, with `*` for the number."""
        rank = next(rank for rank in range(self.size) if rank not in self.finished)
        return SaveFile(0, self.files[0].save_id, rank, self.size).name.replace("0" * 8, "*", 1)


def local_path(path: str | os.PathLike[str]) -> Path:
    # `Path` would take `s3://bucket` for a folder called `s3:`, and the saves would be lost with the machine.
    if re.match(r"[a-z][a-z0-9+.-]+://", os.fspath(path), re.IGNORECASE):
        raise ValueError(f"{path} is a URL. Pass a folder on a local or mounted file system.")
    return Path(path).expanduser()


def parse(name: str) -> SaveFile | None:
    """`None` if we would not give a file that name."""
    if not (match := _NAME.fullmatch(name)):
        return None
    number, save_id, rank, size, writer = match.groups()
    file = SaveFile(int(number), save_id, int(rank), int(size), int(writer) if writer else None)
    return file if file.name == name and file.rank < file.size else None


def list_files(folder: Path) -> list[SaveFile]:
    """Our files in `folder`, by number."""
    return sorted(filter(None, map(parse, os.listdir(folder))), key=lambda file: (file.number, file.name))


def saves_of(files: Iterable[SaveFile]) -> list[Save]:
    groups = defaultdict(list)
    for file in files:
        groups[file.save_id, file.size].append(file)
    return list(map(Save, groups.values()))


def newest_complete(saves: Iterable[Save]) -> Save | None:
    return max((save for save in saves if save.is_complete), key=lambda save: save.finished[0], default=None)
