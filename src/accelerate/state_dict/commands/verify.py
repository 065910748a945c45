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
`accelerate checkpoint verify`: finds damage before a job depends on the checkpoint.

Opening a checkpoint shows whether its files are all there and fit together. Whether their bytes are still those that were
written takes checksums. Our own files have them, and so do the zip archives of `torch.save`, although `torch.load` does not
compare those. Any other file is read to its end, and is named as not checked.
"""

from __future__ import annotations

import argparse
import json
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from ..errors import DamagedCheckpointError
from ..files.blocks import BlockFile, blocks_of
from ..files.folder import Listing
from ..files.hub import is_index
from ..files.hub_shards import SHARD_FILES
from ..files.progress import progress_bar
from ..files.single import read_safetensors, reading
from ..files.storage import Location, locate
from ..format.layout import show
from ..format.stored import StoredTensor
from ..geometry.extents import FileViews
from .architecture import check_shards
from .config import is_companion
from .contents import UNREADABLE, entries_of, tensors_in
from .saves import DAMAGED, OWN, UNFINISHED, FoundSave, find_saves, open_checkpoint
from .terminal import FAILURE, FINDING, SUCCESS, counted, error_line, in_units, one_line, say


_BLOCKS_AT_A_TIME, _BYTES_AT_A_TIME, _FILES_SHOWN = 64, 1 << 20, 5
# Deeper than any format goes. The limit ends a loop of links.
_MAX_DEPTH = 6


def run(args: argparse.Namespace) -> int:
    root = locate(args.path)
    saves = {save.folder: save for save in find_saves(root)}
    # A job falls back on an older save if the newest is damaged, so each of them counts.
    steps = [step for step in Listing(root).step_folders() if step.names()] if root.is_dir() else []
    if not steps:
        return _verify(root, saves.get(root), args.trust_pickles)
    statuses = {SUCCESS}
    for path in (*steps, root):
        save = saves.get(path)
        if path != root and save and save.status == UNFINISHED:
            say(f"{path}: not checked, since this save was not finished.")
        # After damage in a step, opening the folder of the steps would only report that damage again.
        elif path != root or save or FINDING not in statuses:
            try:
                statuses.add(_verify(path, save, args.trust_pickles))
            except (ValueError, OSError) as error:
                say(f"{path}: not checked. {error_line(error)}")
                statuses.add(FAILURE)
    return FINDING if FINDING in statuses else max(statuses)


def _verify(path: Location, save: FoundSave | None, trust_pickles: bool) -> int:
    """`save` is what `path` itself has from `write_state_dict`."""
    try:
        kind, state = open_checkpoint(str(path), trust_pickles)
        if kind == OWN and not save:
            # What was opened is one of the steps, which has a line of its own.
            return SUCCESS
        for _, tensor in tensors_in(state):
            if isinstance(tensor, StoredTensor):
                # Some readers look for a piece in its file only when it is asked for.
                deque(tensor.views.pieces if isinstance(tensor.views, FileViews) else tensor.views, maxlen=0)
        paths = save.files if save and save.files else list(_files_in(path.parent if is_index(path) else path))
        with_shards = dict.fromkeys(file.parent for file in paths if fnmatchcase(file.name, SHARD_FILES))
        doubts = list(filter(None, map(check_shards, with_shards)))
        _check_files(path, paths)
    except DamagedCheckpointError as error:
        say(f"{path}: DAMAGED. {one_line(error)}")
        return FINDING
    for doubt in doubts:
        say(f"  {doubt}")
    for entry in entries_of(state):
        if entry.kind == UNREADABLE:
            say(f"  Not checked: whether {show(entry.path)!r} loads. {one_line(entry.state.reason)}")
    if save and save.status == DAMAGED:
        say("  But it is marked as damaged, so a resume passes over it.")
        return FINDING
    return SUCCESS


def _files_in(path: Location, depth: int = 0) -> Iterator[Location]:
    """All that may belong to another tool's checkpoint. That leaves out hidden files, and steps that are checked apart."""
    if path.is_file():
        yield path
    elif depth < _MAX_DEPTH:
        steps = [] if depth else Listing(path).step_folders()
        for entry in path.glob("[!.]*"):
            if entry not in steps:
                yield from _files_in(entry, depth + 1)


def _check_files(checkpoint: Location, paths: list[Location]) -> None:
    """Raise if a file is damaged, and otherwise say how much is certain."""
    files = {path: path.open() for path in paths}
    sizes = [file.size for file in files.values()]
    with progress_bar("Verifying", sizes) as advance:
        unchecked = [path for path, file in files.items() if not _check_file(path, file, advance)]
    amount = f"{counted(len(files), 'file')}, {in_units(sum(sizes))}"
    if not unchecked:
        say(f"{checkpoint}: OK. Every checksum matches ({amount}).")
        return
    unchecked.sort(key=lambda path: -files[path].size)
    names = ", ".join(path.name for path in unchecked[:_FILES_SHOWN]) + (
        ", ..." if len(unchecked) > _FILES_SHOWN else ""
    )
    say(f"{checkpoint}: no damage found ({amount}).")
    say(f"  Not checked: the values in {counted(len(unchecked), 'file')} with no checksums to compare ({names}).")


def _check_file(path: Location, file: BlockFile, advance: Callable[[int], object]) -> bool:
    """Read all of `file`, and return whether it has checksums."""
    with reading(path):
        if check_archive(path, advance):
            return True
        if path.name.endswith(".json") and is_companion(path.name):
            json.loads(path.read_bytes())
        elif path.name.endswith(".safetensors") and bytes(file.read(0, 9))[8:] == b"{":
            # The header says whether the file has checksums, which every later read then compares.
            read_safetensors(file)
        blocks = blocks_of(0, file.end)
        for first in blocks[::_BLOCKS_AT_A_TIME]:
            # A mapped file is read only where its bytes are used, which `bytes` does.
            advance(len(bytes(file.read_blocks(blocks[first : first + _BLOCKS_AT_A_TIME]))))
        return file.has_checksums


def check_archive(path: Location, advance: Callable[[int], object]) -> bool:
    """If `path` is from `torch.save` and has checksums, compare them and return `True`."""
    # A `.distcp` file begins like an archive too, but is many of them in a row.
    if bytes(path.open().read(0, 4)) != b"PK\3\4" or path.name.endswith(".distcp"):
        return False
    with reading(path), path.on_disk() as name, zipfile.ZipFile(name) as archive:
        # After `torch.serialization.set_crc32_options(False)`, torch writes the same placeholder for every checksum.
        if len({record.CRC for record in archive.infolist() if record.file_size}) < 2:
            return False
        for record in archive.infolist():
            # `zipfile` compares a record's checksum when it reaches the record's end.
            with archive.open(record) as stream:
                while data := stream.read(_BYTES_AT_A_TIME):
                    advance(len(data))
    return True
