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
"""`read_state_dict`: finds the reader for a path."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .dcp import read_dcp
from .deepspeed import read_deepspeed
from .folder import local_path, parse
from .hub import read_hub, read_weights
from .own import read_own, what_is_missing
from .parts import consolidate
from .save_state import read_save_state
from .single import unreadable


# Each returns the state in a folder, or `None` if the folder is not of its kind. The first match wins, since a folder
# may also have the files of another kind, which are then only a part of its state.
_READERS: list[Callable[[Path], Any]] = [
    read_own,
    read_save_state,
    read_deepspeed,
    read_dcp,
    read_hub,
]
# A folder with these is not one in which nothing has been saved, and a job must not start afresh in it.
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".index.json")
# Nor is one that holds several checkpoints, as other tools leave it.
_IN_SUBFOLDERS = (
    "*/random_states_*.pkl",
    "checkpoints/checkpoint_*/random_states_*.pkl",
    "*/*_model_states.pt",
    "*/*.distcp",
    "checkpoint-*/trainer_state.json",
)


def read(path: str | os.PathLike[str], form: str | None) -> Any:
    if form not in (None, "full"):
        raise ValueError(f"`form` must be `None` or 'full', not {form!r}.")
    path = local_path(path)
    if path.is_dir():
        state = _read_folder(path)
    elif not os.path.lexists(path):
        raise FileNotFoundError(errno.ENOENT, "Nothing has been saved yet", str(path))
    else:
        state = read_weights(path)
    try:
        return consolidate(state) if form == "full" else state
    except ValueError as error:
        raise ValueError(f"Cannot read {path} in the full form: {error}") from None


def _read_folder(folder: Path) -> Any:
    for reader in _READERS:
        if (state := reader(folder)) is not None:
            return state
    if missing := what_is_missing(folder):
        raise FileNotFoundError(errno.ENOENT, f"No save has been completed yet: {missing}", str(folder))
    if found := [
        name for name in sorted(os.listdir(folder)) if name.endswith(_CHECKPOINT_SUFFIXES) and not parse(name)
    ]:
        raise ValueError(
            f"Cannot read {folder}: it has {found[0]}, but no save, index or model.safetensors. If that file is a whole "
            "checkpoint, pass its path."
        )
    if inner := [path.parent.relative_to(folder) for pattern in _IN_SUBFOLDERS for path in folder.glob(pattern)]:
        raise unreadable(folder, f"its checkpoints are in folders of their own, such as {max(inner)}. Pass one.")
    raise FileNotFoundError(errno.ENOENT, "Nothing has been saved yet", str(folder))
