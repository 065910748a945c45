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
The step folders of one run. Names alone tell what a `Checkpointer` has to know, so a listing is all that it takes:

    path/step_00000500/state-*           an ordinary save of `write_state_dict`
    path/step_00000500/metric=0.25.txt   the save's metric, in an empty file that is written before the save
    path/step_00000500/damaged.txt       why the save did not load. Such a folder is never read, written or removed.

Nothing here communicates with another process.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import DamagedCheckpointError
from ..files import job, read_state_dict
from ..files.folder import DAMAGED, MARKER, STEP_DIGITS, Listing, Part, Save, is_from_checkpointer
from ..files.own import newest_save, require_unfinished, unrecorded_save
from ..files.storage import LocalPath, Location, locate
from .policy import Policy


_METRIC = re.compile(r"metric=(-?(?:\d+(?:\.\d+)?(?:e[+-]\d+)?|inf|nan))\.txt", re.ASCII)
_SIZE_THREADS = 8


class Candidate(NamedTuple):
    """A save that a run may resume from."""

    # The step folder's name. A save that lies in the run's folder itself has `""`, and no known step.
    name: str
    step: int | None
    metric: float | None


@dataclass
class Survey:
    """What a run's folder holds when a job starts."""

    # In the order in which to try them.
    candidates: list[Candidate]
    # The names of the step folders that are marked as damaged.
    damaged: set[str]

    @property
    def newest_step(self) -> int:
        """-1 if there is no save to try."""
        return max((candidate.step or 0 for candidate in self.candidates), default=-1)


def folder_name(step: int, damaged: Collection[str]) -> str:
    """If a damaged save has the usual name, another leading zero gives a free name that is read as the same step."""
    digits = f"{step:0{STEP_DIGITS}}"
    while f"step_{digits}" in damaged:
        digits = f"0{digits}"
    return f"step_{digits}"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = locate(path)
        # A URL stays as it was given, since it may have a host or options that a `Location` does not print.
        self._text = str(self.root) if isinstance(self.root, LocalPath) else os.fspath(path).rstrip("/")

    def __str__(self) -> str:
        return self._text

    def path(self, name: str) -> str:
        """What `read_state_dict` and `write_state_dict` take for the step folder `name`."""
        return f"{self._text}/{name}" if name else self._text

    def survey(self) -> Survey:
        listing, found = Listing(self.root), Survey([], set())
        latest = None
        for step, inside in _steps(listing):
            if DAMAGED in inside.names:
                found.damaged.add(inside.folder.name)
            elif _has_had_save(inside):
                found.candidates.append(Candidate(inside.folder.name, step, _metric(inside)))
                latest = latest or inside.newest
            elif not found.candidates:
                require_unfinished(self.root, inside)
        if _has_had_save(listing):
            if listing.newest and latest and listing.newest.finished[0] > latest.finished[0]:
                raise ValueError(
                    f"{self} has a save of its own that is later than {latest.folder.name}, so it is not clear which to "
                    "resume. Move either the state-* files or the step folders away."
                )
            found.candidates.append(Candidate("", None, None))
        return found

    def require_nothing_saved(self) -> None:
        """For a folder with no candidate. `read_state_dict` knows what else may show that a run has been here."""
        with suppress(FileNotFoundError):
            read_state_dict(self._text)
            raise ValueError(
                f"{self} has a checkpoint that is not from `write_state_dict`. Give the `Checkpointer` a folder of its "
                "own, and if `resume` returns `None`, load this one with `load_from_state_dict(read_state_dict(path))`."
            )

    def newest(self, name: str) -> Save | None:
        return Listing(self.root / name if name else self.root).newest

    def mark_damaged(self, name: str, reason: str) -> None:
        _write(self.root / name / DAMAGED, f"{reason}\nRemove this file to have the save tried again.\n")

    def set_metric(self, name: str, metric: float | None) -> None:
        """Also drops any other metric, such as that of a save which a kill has left unfinished in this folder."""
        folder, wanted = self.root / name, f"metric={metric!r}.txt"
        present = list(filter(_METRIC.fullmatch, folder.names()))
        if metric is not None and wanted not in present:
            _write(folder / wanted)
        for other in set(present) - {wanted}:
            (folder / other).remove()

    def prune(self, policy: Policy, saved_step: int) -> None:
        """Once the save of `saved_step` is complete: remove older saves that `policy` does not keep, and their remains."""
        if policy.keep is None:
            return
        ours = [
            (step, inside)
            for step, inside in _steps(Listing(self.root))
            if step <= saved_step and is_from_checkpointer(inside.folder) and DAMAGED not in inside.names
        ]
        kept = policy.steps_to_keep({step: _metric(inside) for step, inside in ours if _is_whole(inside)})
        for step, inside in ours:
            if step < saved_step and step not in kept:
                _remove(inside)

    def leave_note(self, name: str) -> None:
        """Whether the other processes see this note tells whether they share the folder."""
        _write(self.root / name)

    def has_note(self, name: str) -> bool:
        return name in self.root.names()

    def remove_note(self, name: str) -> None:
        # Credentials may allow writing and not removing, and the note does no harm.
        with suppress(OSError):
            (self.root / name).remove()


def size_of(save: Save) -> int:
    """Only for the log, so a file whose size cannot be had counts as empty. A newer save may just be replacing it."""

    def size(part: Part) -> int:
        with suppress(OSError):
            return (save.folder / part.name).open().size
        return 0

    with job.ThreadPool(_SIZE_THREADS) as pool:
        return sum(pool.map(size, save.finished.values()))


def _steps(listing: Listing) -> Iterator[tuple[int, Listing]]:
    """Each step folder's step and contents, from the highest step down."""
    for folder in listing.step_folders():
        yield int(folder.name.removeprefix("step_")), Listing(folder)


def _has_had_save(listing: Listing) -> bool:
    try:
        return bool(listing.newest or newest_save(listing.folder))
    except DamagedCheckpointError:
        # The attempt to read this save will report the damage.
        return True


def _is_whole(listing: Listing) -> bool:
    save = listing.newest or unrecorded_save(listing)
    return save is not None and all(part.has_data for part in save.finished.values())


def _metric(listing: Listing) -> float | None:
    return next((float(match[1]) for match in map(_METRIC.fullmatch, listing.names) if match), None)


def _write(file: Location, text: str = "") -> None:
    data = text.encode(errors="replace")
    file.parent.make_folder()
    file.write([memoryview(data)], len(data))


def _remove(listing: Listing) -> None:
    """A kill at any point leaves what looks like an unfinished save, which the next `prune` removes."""
    folder = listing.folder
    # The marker goes first, since a marker without a complete save means damage.
    (folder / MARKER).remove()
    for save in listing.saves:
        save.remove()
    for name in filter(_METRIC.fullmatch, listing.names):
        (folder / name).remove()
    folder.remove_if_empty()
