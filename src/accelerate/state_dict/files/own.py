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
Reads a folder from `write_state_dict`, or a folder of such folders that are named `step_<n>`.

Starting afresh is the most destructive thing that a job can do, since its next save replaces the old one. So a damaged
save is an error and is never passed over, and "nothing has been saved" needs proof.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..collector import collector_paused
from ..errors import DamagedCheckpointError
from . import job
from .folder import DAMAGED, Listing, Part, Save, is_from_checkpointer, parse
from .parts import merge
from .safetensors_io import find_tensors, read_header
from .single import damaged, read_safetensors, reading, unreadable
from .storage import Location


logger = logging.getLogger(__name__)

# What a job may write beside its checkpoints before its first save: logs, settings and code.
_NO_CHECKPOINT = re.compile(r".*\.(txt|log|out|err|md|csv|jsonl?|ya?ml|toml|py|sh)|events\.out\.tfevents\..*")
_CHECKPOINT_JSON = ("trainer_state.json", ".index.json")
# Where other tools keep files of their own. Only our saves count in there.
_OF_TOOLS = re.compile(r"\..*|wandb")
_OPENING_THREADS = 8


def read_own(folder: Location) -> Any:
    """The newest complete save, or `None` if `folder` itself has never had one."""

    def find() -> Save | None:
        save = newest_save(folder)
        step = save and _newest_step(folder, is_strict=False)
        if save and step and step.finished[0].version > 1 and step.finished[0] > save.finished[0]:
            raise unreadable(
                folder,
                f"it has a save of its own, and a later one in {step.folder.name}. Pass that folder, or "
                "move the state-* files to a folder of their own.",
            )
        return save

    return _read_newest(find)


def read_steps(folder: Location) -> Any:
    """The save in the highest `step_<n>` that has a complete one, or `None`."""
    return _read_newest(lambda: _newest_step(folder, is_strict=True))


def newest_save(folder: Location) -> Save | None:
    """The newest complete save in `folder`. Raises if there has been one, and it has lost a file."""
    listing, earlier = Listing(folder), None
    # A listing is not atomic. It can miss both the save that a writer completes and the save that it then removes.
    while listing.newest is None and listing.parts != earlier and (listing.parts or listing.has_marker):
        listing, earlier = Listing(folder), listing.parts
    save = listing.newest or unrecorded_save(listing)
    if save is None and listing.has_marker:
        raise damaged(
            folder,
            f"it has had a complete save, but {listing.what_is_missing() or 'its files are gone'}. To start afresh, "
            "use another folder.",
        )
    return save


def unrecorded_save(listing: Listing) -> Save | None:
    """
    For a folder with no complete save: the newest save that lacks only records. A kill just before the last record leaves
    one, and so does a copy that skips the empty files. Either way its data is all there, and is all that the run has.
    """

    def is_whole(part: Part) -> bool:
        with suppress(DamagedCheckpointError), reading(listing.folder / part.name):
            file = (listing.folder / part.name).open()
            file.use_checksums()
            entries, _, data_start = read_header(file)
            find_tensors(file, entries, data_start)
            return True
        return False

    for save in sorted(listing.saves, key=lambda save: save.parts[0], reverse=True):
        if len({part.rank for part in save.parts}) == save.size and save.parts[0].version > 1:
            parts = [replace(part, is_finished=part.is_finished or is_whole(part)) for part in save.parts]
            if (whole := Save(save.folder, parts)).is_complete:
                return whole
    return None


def _newest_step(folder: Location, is_strict: bool) -> Save | None:
    marked = []
    for step in Listing(folder).step_folders():
        if (step / DAMAGED).exists():
            marked.append(step.name)
            if is_strict:
                logger.warning("Passing over %s: it is marked as damaged.", step)
        elif save := newest_save(step):
            return save
        elif is_strict:
            require_unfinished(folder, listing := Listing(step))
            logger.warning("Passing over %s: %s.", step, listing.what_is_missing() or "it is empty")
    if marked and is_strict:
        why = f"all its saves are damaged, and {DAMAGED} in {', '.join(marked)} says how."
        raise damaged(folder, f"{why} To start afresh, use another folder.")
    return None


def require_unfinished(root: Location, step: Listing) -> None:
    """For a step folder with no save. The remains of a save may be passed over, and a checkpoint of another kind may not."""
    if not is_from_checkpointer(step.folder):
        _refuse_other_files(root, step)


def _read_newest(find: Callable[[], Save | None]) -> Any:
    save = find()
    while save:
        try:
            return read_save(save)
        except (DamagedCheckpointError, OSError):
            # A writer may have completed another save, and removed this one, since the listing.
            failed, save = save, find()
            if save is None or save.finished == failed.finished:
                raise
    return None


@collector_paused()
def read_save(save: Save) -> Any:
    """The state of a complete save. If that is sharded, it has every process's dict."""

    def read_part(part: Part) -> Any:
        path = save.folder / part.name
        if not part.has_data:
            raise damaged(path, "it is missing, although it was written to its end.")
        with reading(path):
            file = path.open()
            if part.version > 1:
                file.use_checksums()
            state, metadata = read_safetensors(file)
        if metadata.get("part") != part.label:
            raise damaged(path, "It is not the file that its name says, so the folder is mixed from different saves.")
        return state

    # Opening a file takes several round trips to a bucket, and a save has a file for each process.
    with job.ThreadPool(_OPENING_THREADS) as pool:
        states = list(pool.map(read_part, [save.finished[rank] for rank in range(save.size)]))
    return merge(states)


def require_nothing_saved(root: Location, folder: Location, only_ours: bool = False) -> None:
    """
    Raise unless all that `folder` holds, at any depth, is logs and the remains of a training run's first save. With
    `only_ours`, any file that is not of one of our saves is allowed too.
    """
    listing = Listing(folder)
    if listing.newest or listing.has_marker or unrecorded_save(listing):
        raise unreadable(root, f"its checkpoints are in folders of their own, such as {folder}. Pass one.")
    if listing.shows_earlier_save:
        raise damaged(
            folder,
            f"it has no complete save: {listing.what_is_missing()}. The job that wrote this had saved or resumed before, "
            "so an earlier save should exist. Was a copy cut short, or do the processes not share this folder? To start "
            "afresh, use another folder.",
        )
    _refuse_other_files(root, listing, only_ours)


def _refuse_other_files(root: Location, listing: Listing, only_ours: bool = False) -> None:
    """Raise if the listed folder has anything that may be a checkpoint of another kind."""
    listing.folder.require_reachable()
    for name in listing.names:
        if parse(name) or name == "lost+found":
            continue
        path = listing.folder / name
        is_ignored = only_ours or bool(_OF_TOOLS.fullmatch(name))
        if (kind := path.kind()) == "folder" or not (kind == "file" or is_ignored):
            require_nothing_saved(root, path, is_ignored)
        elif is_ignored or (_NO_CHECKPOINT.fullmatch(name) and not name.endswith(_CHECKPOINT_JSON)):
            continue
        elif listing.folder == root:
            raise unreadable(
                root,
                f"it has {name}, but no save, index or model.safetensors. If that file is a whole checkpoint, pass its "
                "path. To start afresh, give the saves a folder of their own.",
            )
        else:
            raise unreadable(
                root,
                f"it has no save. If its checkpoints are in folders of their own, such as {listing.folder}, pass one. "
                "To start afresh, give the saves a folder of their own.",
            )
