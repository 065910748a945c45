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

Each process writes its part of a save as a data file, and then an empty record. So data without a record is unfinished,
and a record without its data is damage. That takes no rename and no collective, and works the same on a bucket.

    state-1767225600000000-9f3c1a7be2d04c55-00000-of-00002-later-by-0.safetensors        the data
    state-1767225600000000-9f3c1a7be2d04c55-00000-of-00002-later-by-0.safetensors.done   the record

A name has a number, the id of the save, which of the save's parts it is, whether the save is the `first` of its training
run or a `later` one, and the process that wrote it. Each process numbers its part higher than any in the folder, so its
own parts are in order and come after those of earlier jobs, whatever the clocks say. A number is also at least the
clock's, so that saves are in order when they are copied together from several folders. The parts of one save have
different numbers, and only those of the same process are compared.

Version 1 had no records. Its names end after the count of parts, and have `.partial<process>` until the file is finished.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .storage import Location


# An empty file that says that the folder has had a complete save. It outlasts the loss of every other file.
MARKER = "state-was-saved"
# `Checkpointer` leaves this file in a step folder whose save did not load. That folder is passed over from then on.
DAMAGED = "damaged.txt"
# `Checkpointer` pads the number of a step folder to this many digits. A shorter name, such as `step_500`, is the user's.
STEP_DIGITS = 8
RECORD_SUFFIX = ".done"
_STEM = r"state-(\d{8,})-([0-9a-f]{16})-(\d{5,})-of-(\d{5,})"
_NAME = re.compile(_STEM + r"-(first|later)-by-(\d+)\.safetensors", re.ASCII)
_VERSION_1_NAME = re.compile(_STEM + r"\.safetensors(?:\.partial(\d+))?", re.ASCII)
_STEP_FOLDER = re.compile(r"step_(\d+)", re.ASCII)


@dataclass(frozen=True, order=True)
class Part:
    """One process's file of a save. It is part `rank` of `size`, and a state that is whole has one part."""

    number: int
    save_id: str
    rank: int
    size: int
    # The name of the data file.
    name: str
    # The process that wrote it. Version 1 says so only while the file is unfinished.
    writer: int | None
    is_first_save: bool
    version: int = 2
    is_finished: bool = False
    has_data: bool = True

    @classmethod
    def new(cls, number: int, save_id: str, rank: int, size: int, writer: int, is_first_save: bool) -> Part:
        age = "first" if is_first_save else "later"
        name = f"state-{number:016}-{save_id}-{rank:05}-of-{size:05}-{age}-by-{writer}.safetensors"
        return cls(number, save_id, rank, size, name, writer, is_first_save)

    @property
    def label(self) -> str:
        """The file's metadata repeats this much of its name, so that a file of another save cannot pass for it."""
        return f"{self.rank} of {self.size} of save {self.save_id}"


def parse(name: str) -> Part | None:
    """The part that a data file or a record belongs to, or `None` if we would not give a file that name."""
    data_name = name.removesuffix(RECORD_SUFFIX)
    if not (match := _NAME.fullmatch(data_name) or _VERSION_1_NAME.fullmatch(name)):
        return None
    number, save_id, rank, size = int(match[1]), match[2], int(match[3]), int(match[4])
    if rank >= size:
        return None
    if match.re is _NAME:
        return Part(number, save_id, rank, size, data_name, int(match[6]), is_first_save=match[5] == "first")
    writer = int(match[5]) if match[5] else None
    # Version 1 counted from 1, and each part of a save could take the next number.
    is_first_save = number <= size or writer is not None
    return Part(number, save_id, rank, size, name, writer, is_first_save, version=1, is_finished=writer is None)


def is_from_checkpointer(step_folder: Location) -> bool:
    return len(step_folder.name.removeprefix("step_")) >= STEP_DIGITS


class Save:
    """The parts in `folder` that have one id."""

    def __init__(self, folder: Location, parts: Iterable[Part]) -> None:
        self.folder = folder
        self.parts = sorted(parts, key=lambda part: (part.rank, -part.number))
        self.size = self.parts[0].size
        # By rank. If a process wrote its part twice, the later file stands.
        self.finished = {part.rank: part for part in reversed(self.parts) if part.is_finished}
        self.is_complete = len(self.finished) == self.size

    def is_older_than(self, complete: Save) -> bool:
        """Whether that is certain. It goes only by the parts that are listed, since others may be under way."""
        part = self.parts[0]
        if part.rank and complete.size == 1:
            # The main process wrote `complete` alone, and the others may be ahead of it with the next save.
            return False
        # A process that has no part in `complete` is of another job.
        return part < complete.finished.get(part.rank, complete.finished[0])

    def what_is_missing(self) -> str:
        rank = next(rank for rank in range(self.size) if rank not in self.finished)
        begun = [part.name for part in self.parts if part.rank == rank]
        lacks = f"state-*-{self.parts[0].save_id}-{rank:05}-of-{self.size:05}*"
        return f"{begun[0]} was not finished" if begun else f"the save of {self.parts[0].name} lacks {lacks}"

    def remove(self) -> None:
        # The first process's part says how old the others are, so it goes last. A record goes before its data, or a
        # kill between the two would leave what looks like damage.
        for part in reversed(self.parts):
            if part.version > 1 and part.is_finished:
                (self.folder / f"{part.name}{RECORD_SUFFIX}").remove()
            (self.folder / part.name).remove()


class Listing:
    """What `folder` holds at one moment."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.names = folder, folder.names()
        names = set(self.names)
        self.has_marker = MARKER in names
        self.parts = [
            replace(
                part,
                is_finished=part.is_finished or part.name + RECORD_SUFFIX in names,
                has_data=part.name in names,
            )
            for part in dict.fromkeys(filter(None, map(parse, self.names)))
        ]
        by_id = defaultdict(list)
        for part in self.parts:
            by_id[part.save_id, part.size].append(part)
        self.saves = [Save(folder, parts) for parts in by_id.values()]
        complete = [save for save in self.saves if save.is_complete]
        self.newest = max(complete, key=lambda save: save.finished[0], default=None)

    @property
    def shows_earlier_save(self) -> bool:
        """Whether this training run is known to have had a complete save, here or elsewhere."""
        # The names of version 1 do not say so, but there a process may have finished its part of several saves.
        ranks = [part.rank for part in self.parts if part.version == 1 and part.is_finished]
        has_later = len(set(ranks)) < len(ranks) or not all(part.is_first_save for part in self.parts)
        return self.has_marker or self.newest is not None or has_later

    def what_is_missing(self) -> str:
        return ", and ".join([save.what_is_missing() for save in self.saves if not save.is_complete][-3:])

    def step_folders(self) -> list[Location]:
        """The entries that are named `step_<n>`, from the highest `n` down."""
        matches = filter(None, map(_STEP_FOLDER.fullmatch, self.names))
        return [self.folder / match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]
