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
"""Opens a checkpoint for a command, and lists the saves from `write_state_dict` in a folder and its `step_<n>` folders."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import DamagedCheckpointError
from ..files.folder import DAMAGED as DAMAGE_NOTE
from ..files.folder import Listing
from ..files.own import newest_save
from ..files.read import Opened, read
from ..files.storage import Location, locate


# The kind that `read` gives to our own folders.
OWN = "write_state_dict"
COMPLETE, UNFINISHED, DAMAGED = "complete", "unfinished", "damaged"


class FoundSave(NamedTuple):
    folder: Location
    # As far as the names in the folder tell.
    status: str
    # The data files of a complete save.
    files: list[Location]


def open_checkpoint(path: str, trust_pickles: bool) -> Opened:
    try:
        return read(path, None, weights_only=not trust_pickles)
    except FileNotFoundError as error:
        raise ValueError(
            f"{path}: {error.strerror}." if locate(path).exists() else f"{path} does not exist."
        ) from None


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
            # `Checkpointer` marks a step whose save did not load, and a read passes over such a step.
            is_marked = folder != root and (folder / DAMAGE_NOTE).exists()
            status = COMPLETE if all(part.has_data for part in parts) and not is_marked else DAMAGED
            found.append(FoundSave(folder, status, [folder / part.name for part in parts]))
        elif Listing(folder).parts:
            found.append(FoundSave(folder, UNFINISHED, []))
    return found


def opened_folder(root: Location, saves: list[FoundSave]) -> Location:
    """Which of the `saves` in `root` is the one that `read_state_dict` has opened."""
    return next((save.folder for save in saves if save.status == COMPLETE), root)
