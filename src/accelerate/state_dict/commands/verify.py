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
import zipfile
from collections import deque
from collections.abc import Callable

from ..errors import DamagedCheckpointError
from ..files.blocks import BlockFile, blocks_of
from ..files.hub import is_index
from ..files.progress import progress_bar
from ..files.read import read
from ..files.single import read_safetensors, reading
from ..files.storage import Location, locate
from ..format.stored import StoredTensor
from ..geometry.extents import FileViews
from .contents import tensors_in
from .saves import UNFINISHED, find_saves
from .terminal import FINDING, SUCCESS, counted, in_units, one_line, say


# How the names of the files that hold state end, in every format that can be read.
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".distcp")
_BLOCKS_AT_A_TIME, _BYTES_AT_A_TIME, _FILES_SHOWN = 64, 16 << 20, 5


def run(args: argparse.Namespace) -> int:
    root = locate(args.path)
    saves = find_saves(root)
    # A job falls back on an older save if the newest is damaged, so each of them counts.
    finished = {save.folder: save.files for save in saves if save.status != UNFINISHED}
    status = SUCCESS
    for path in finished or [root]:
        try:
            _open(path, args.trust_pickles)
            _check_files(path, finished.get(path) or _files_of(path))
        except DamagedCheckpointError as error:
            say(f"{path}: DAMAGED. {one_line(error)}")
            status = FINDING
    for save in saves:
        if save.status == UNFINISHED:
            say(f"{save.folder}: not checked, since this save was not finished.")
    return status


def _open(path: Location, trust_pickles: bool) -> None:
    for _, tensor in tensors_in(read(str(path), None, not trust_pickles).state):
        if isinstance(tensor, StoredTensor):
            # Some readers look for a piece in its file only when it is asked for.
            deque(tensor.views.pieces if isinstance(tensor.views, FileViews) else tensor.views, maxlen=0)


def _files_of(path: Location) -> list[Location]:
    """The files of another tool's checkpoint. No format has them deeper than in a folder inside its own."""
    if is_index(path):
        path = path.parent
    if path.is_file():
        return [path]
    entries = path.glob("[!.]*")
    entries += [inner for entry in entries if entry.is_dir() for inner in entry.glob("[!.]*")]
    return [entry for entry in entries if entry.name.endswith(_SUFFIXES) and entry.is_file()]


def _check_files(checkpoint: Location, paths: list[Location]) -> None:
    """Raise if a file is damaged, and otherwise say how much is certain."""
    files = {path: path.open() for path in paths}
    sizes = [file.size for file in files.values()]
    with progress_bar("Verifying", sizes) as advance:
        unchecked = [path.name for path, file in files.items() if not _check_file(path, file, advance)]
    amount = f"{counted(len(files), 'file')}, {in_units(sum(sizes))}"
    if not unchecked:
        say(f"{checkpoint}: OK. Every checksum matches ({amount}).")
        return
    names = ", ".join(unchecked[:_FILES_SHOWN]) + (", ..." if len(unchecked) > _FILES_SHOWN else "")
    say(f"{checkpoint}: no damage found ({amount}).")
    say(f"  Not checked: the values in {counted(len(unchecked), 'file')} with no checksums to compare ({names}).")


def _check_file(path: Location, file: BlockFile, advance: Callable[[int], object]) -> bool:
    """Read all of `file`, and return whether it has checksums."""
    with reading(path):
        start = bytes(file.read(0, 9))
        # A `.distcp` file begins like an archive too, but is many of them in a row.
        if start.startswith(b"PK\3\4") and not path.name.endswith(".distcp") and _check_archive(path, advance):
            return True
        if start[8:] == b"{":
            # The header says whether the file has checksums, which every later read then compares.
            read_safetensors(file)
        blocks = blocks_of(0, file.end)
        for first in blocks[::_BLOCKS_AT_A_TIME]:
            # A mapped file is read only where its bytes are used, which `bytes` does.
            advance(len(bytes(file.read_blocks(blocks[first : first + _BLOCKS_AT_A_TIME]))))
        return file.has_checksums


def _check_archive(path: Location, advance: Callable[[int], object]) -> bool:
    with path.on_disk() as name, zipfile.ZipFile(name) as archive:
        # After `torch.serialization.set_crc32_options(False)`, torch writes the same placeholder for every checksum.
        if len({record.CRC for record in archive.infolist() if record.file_size}) < 2:
            return False
        for record in archive.infolist():
            # `zipfile` compares a record's checksum when it reaches the record's end.
            with archive.open(record) as stream:
                while data := stream.read(_BYTES_AT_A_TIME):
                    advance(len(data))
    return True
