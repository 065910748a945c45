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
"""One process's steps on the storage for one save. A kill between any two of them leaves a whole state to read."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress

from .folder import MARKER, RECORD_SUFFIX, Listing, Part
from .own import unrecorded_save
from .storage import Location


logger = logging.getLogger(__name__)

# A process that is ahead of the others accounts for one or two incomplete saves.
_SUSPICIOUS_SAVES = 3


def begin(folder: Location, save_id: str, rank: int, size: int, writer: int, is_first_save: bool) -> Part:
    """Name this process's part of a new save."""
    folder.make_folder()
    listing = Listing(folder)
    incomplete = [save for save in listing.saves if rank in save.finished and not save.is_complete]
    if len(incomplete) >= _SUSPICIOUS_SAVES:
        warnings.warn(
            f"{len(incomplete)} saves in {folder} were never completed: {incomplete[-1].what_is_missing()}. "
            "Every process must write a sharded state, to a folder that all of them see."
        )
    number = max([time.time_ns() // 1000, *(part.number + 1 for part in listing.parts)])
    return Part.new(number, save_id, rank, size, writer, is_first_save and not listing.shows_earlier_save)


def finish(folder: Location, part: Part, chunks: Iterable[memoryview], size: int) -> None:
    """Write the data of `part` and then its record, and remove what that makes obsolete."""
    # What a kill has left of this process's earlier writes may take the room that this one needs.
    listing = Listing(folder)
    remains = [other for other in listing.parts if other.writer == part.writer and not other.is_finished]
    if remains and (listing.newest or not unrecorded_save(listing)):
        # Credentials may allow writing and not removing. The removal after the write reports that.
        with suppress(OSError):
            for other in remains:
                (folder / other.name).remove()
    try:
        (folder / part.name).write(chunks, size)
        folder.sync()
    except BaseException:
        with suppress(OSError):
            (folder / part.name).remove()
        raise
    # From here on the data stays, even after an error. The record may have arrived although its reply was lost, and then
    # another process may already have removed the previous save.
    (folder / f"{part.name}{RECORD_SUFFIX}").write((), 0)
    listing = Listing(folder)
    # After the listing, so that every name in it outlasts a power cut, also a record that another process has just made.
    folder.sync()
    try:
        _remove_older_saves(listing)
    except OSError as error:
        logger.warning("The state was saved, but older saves stay in %s until the next one: %s", folder, error)


def _remove_older_saves(listing: Listing) -> None:
    newest = listing.newest
    if newest is None or not all(part.has_data for part in newest.finished.values()):
        return
    if not listing.has_marker:
        # Another process may be making the marker too, which a mounted bucket reports as a lack of permission.
        with suppress(FileExistsError, PermissionError):
            (listing.folder / MARKER).write((), 0)
    for save in listing.saves:
        if save is not newest and save.is_older_than(newest):
            save.remove()
