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
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import StateMismatchError, StorageError
from ..format.stored import in_memory
from .dcp import read_dcp
from .deepspeed import read_deepspeed
from .folder import Listing
from .hub import read_hub, read_pipeline, read_weights
from .own import read_own, read_steps, require_nothing_saved
from .parts import parts_in, public_layout
from .pickles import pickle_policy
from .save_state import read_save_state
from .single import unreadable
from .storage import Location, locate
from .trainer import read_trainer


logger = logging.getLogger(__name__)

# Each returns the state in a folder, or `None` if the folder is not of its kind. The first match wins, since a folder
# may also have the files of another kind, which are then only a part of its state. Each comes with the name of its kind.
_READERS: dict[Callable[[Location], Any], str] = {
    read_own: "write_state_dict",
    read_trainer: "Trainer",
    read_save_state: "save_state",
    read_deepspeed: "DeepSpeed",
    read_dcp: "torch.distributed.checkpoint",
    read_hub: "save_pretrained",
    read_pipeline: "diffusers pipeline",
    read_steps: "write_state_dict",
}


class Opened(NamedTuple):
    # What wrote the folder, or "file".
    kind: str
    state: Any


def read(path: str | os.PathLike[str], form: str | None, weights_only: bool) -> Opened:
    if form not in (None, "full"):
        raise ValueError(f"`form` must be `None` or 'full', not {form!r}.")
    try:
        location = locate(path)
        is_file = location.is_file()
        with pickle_policy(weights_only):
            kind, state = ("file", read_weights(location)) if is_file else _read_folder(location)
    except FileNotFoundError as error:
        # Something has vanished during the read, such as the working directory. That is no proof of a fresh start.
        raise StorageError(f"Cannot read {path}: {error}") from error
    if state is None and not is_file:
        raise _nothing_saved(location)
    if is_file and form is None:
        # One file may have the sharded dict of only one process, which has no public layout.
        for part in parts_in(state):
            if isinstance(stacks := part.get("tensors"), list):
                if any(stack is None for stack in stacks):
                    raise unreadable(location, "some of its tensors are in other processes' files. Pass its folder.")
                part["tensors"] = list(map(in_memory, stacks))
        return Opened(kind, state)
    try:
        return Opened(kind, public_layout(state, is_full=form == "full"))
    except StateMismatchError as error:
        raise unreadable(location, error) from None


def _read_folder(folder: Location) -> Opened:
    for reader, kind in _READERS.items():
        if (state := reader(folder)) is not None:
            return Opened(kind, state)
    require_nothing_saved(folder, folder)
    return Opened("", None)


def _nothing_saved(folder: Location) -> FileNotFoundError:
    # A script catches this error and starts afresh. If the path was mistyped, the log is the only sign of that.
    missing = Listing(folder).what_is_missing()
    message = "Nothing has been saved yet" + (f" ({missing})" if missing else "")
    logger.warning("%s in %s.", message, folder)
    return FileNotFoundError(errno.ENOENT, message, str(folder))
