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
"""Reads a folder from `write_state_dict`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .contents import label
from .folder import MARKER, SaveFile, list_files, newest_complete, saves_of
from .parts import merge
from .single import read_file


def read_own(folder: Path) -> Any:
    """The newest complete save, or `None` if there has never been one. A damaged one is an error, and is not passed over."""
    files = list_files(folder)
    while True:
        state = error = None
        try:
            state = _read_newest(folder, files)
        except ValueError as caught:
            error = caught
        if state is not None:
            return state
        # A writer may have completed a save, and removed the listed one, in the meantime.
        listed, files = files, list_files(folder)
        if listed == files:
            if error:
                raise error
            return None


def _read_newest(folder: Path, files: list[SaveFile]) -> Any:
    saves = saves_of(files)
    if newest := newest_complete(saves):
        ordered = [newest.finished[rank] for rank in range(newest.size)]
        return merge([read_file(folder / file.name, label(file)) for file in ordered])
    if (folder / MARKER).exists():
        raise ValueError(
            f"Cannot read {folder}: it has had a complete save, but {what_is_missing(folder) or 'its files are gone'}. "
            f"To start afresh in this folder, remove {MARKER}."
        )
    return None


def what_is_missing(folder: Path) -> str:
    saves = [save for save in saves_of(list_files(folder)) if not save.is_complete]
    return ", and ".join(f"the save of {save.files[0].name} lacks {save.missing()}" for save in saves[:3])
