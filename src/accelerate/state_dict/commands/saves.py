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
"""Lists the saves from `write_state_dict` that a folder has, itself and in its `step_<n>` folders."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import DamagedCheckpointError
from ..files.folder import Listing
from ..files.own import newest_save
from ..files.storage import Location


COMPLETE, UNFINISHED, DAMAGED = "complete", "unfinished", "damaged"


class FoundSave(NamedTuple):
    folder: Location
    # As far as the names of the files tell.
    status: str
    # The data files of a complete save.
    files: list[Location]


def find_saves(root: Location) -> list[FoundSave]:
    """In the order in which `read_state_dict` looks at them: that of `root` itself, and then from the highest step down."""
    if not root.is_dir():
        return []
    found = []
    for folder in (root, *Listing(root).step_folders()):
        try:
            save = newest_save(folder)
        except DamagedCheckpointError:
            found.append(FoundSave(folder, DAMAGED, []))
            continue
        if save:
            parts = save.finished.values()
            status = COMPLETE if all(part.has_data for part in parts) else DAMAGED
            found.append(FoundSave(folder, status, [folder / part.name for part in parts]))
        elif Listing(folder).parts:
            found.append(FoundSave(folder, UNFINISHED, []))
    return found


def opened_folder(root: Location, saves: list[FoundSave]) -> Location:
    """Which of the `saves` in `root` is the one that `read_state_dict` has opened."""
    return next((save.folder for save in saves if save.status == COMPLETE), root)
