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
Reads a folder from `torch.distributed.checkpoint`.

`.metadata` lists each tensor's chunks, and where in which `.distcp` file each lies. A chunk, like each value that is
not a tensor, is the output of a `torch.save` of its own. With `use_collectives=False` there is no `.metadata`: each
process writes a list of its own, and saves its replicas too.
"""

from __future__ import annotations

import json
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from ..format.stored import LazyViews, StoredTensor
from ..geometry.boxes import Box, Shape, volume
from ..geometry.extents import Extent, FileViews
from ..geometry.shard import CPU
from .archive import Archive
from .blocks import BlockFile
from .pickles import PlainUnpickler, Stub
from .single import damaged, deferred, inside, reading, require_file, unreadable
from .storage import Location


METADATA = ".metadata"
# A process's own list, and its files of data.
_OF_PROCESS = re.compile(r"__(\d+)(\.metadata|_\d+\.distcp)")
# A parameter that was frozen for a while has a lower step count than the others. If a file has only this few counts, they
# may all belong to such parameters, so a difference from the other files does not prove that it is from another save.
_FEW_COUNTS = 3
_PATHS = {
    f"{module}.{name}": Stub for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")
}
# The arguments of an `Archive`.
_Place = tuple[Location, BlockFile, int, int]


@dataclass
class _Entry:
    """One tensor or other value of the saved dict."""

    # The keys that lead to it.
    keys: tuple[Any, ...]
    # `None` for a value that is not a tensor.
    layout: tuple[Shape, torch.dtype] | None
    # Where each chunk lies, once for each process that has saved it. Any other value lies under `None`.
    places: dict[Box | None, list[_Place]] = field(default_factory=dict)
    # Whether the processes have listed it with different shapes or dtypes.
    differs: bool = False


def read_dcp(folder: Location) -> Any:
    listings = _listings(folder)
    if not listings:
        return None
    entries: dict[str, _Entry] = {}
    for listing in listings:
        require_file(listing)
        with reading(listing):
            _add_entries(listing, entries)
    with reading(listings[0] if len(listings) == 1 else folder):
        flat = {name: deferred(_value, name, entry, folder) for name, entry in entries.items()}
        _check_steps(flat, entries)
        state: dict[Any, Any] = {}
        for name, value in flat.items():
            _put(state, entries[name].keys, value)
        return _restore_keys(state)


def _listings(folder: Location) -> list[Location]:
    """The metadata files that the folder should have. Like `dcp.load`, this prefers the common one."""
    names = folder.names()
    matches = list(filter(None, map(_OF_PROCESS.fullmatch, names)))
    if METADATA not in names and any(match[2] == METADATA for match in matches):
        return [folder / f"__{rank}{METADATA}" for rank in sorted({int(match[1]) for match in matches})]
    return [folder / METADATA] if (folder / METADATA).is_file() or folder.glob("*.distcp") else []


def _add_entries(listing: Location, entries: dict[str, _Entry]) -> None:
    metadata = PlainUnpickler(listing.read_bytes(), _PATHS).load()
    version = getattr(metadata, "version", None) or "1"
    if version.partition(".")[0] != "1":
        raise NotImplementedError(
            f"It has format version {version}, and this release reads version 1. Upgrade Accelerate."
        )
    # The default planner keeps the keys that lead to each value.
    keys = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    stored = {(index.fqn, getattr(index, "offset", None)): info for index, info in metadata.storage_data.items()}
    # For each chunk or other value: the list that its place goes into, and where it is stored.
    found = []
    for name, item in metadata.state_dict_metadata.items():
        layout = None
        if hasattr(item, "chunks"):
            layout = item.size, item.properties.state[0] if item.properties.state else item.properties.dtype
        entry = entries.setdefault(name, _Entry(keys.get(name, (name,)), layout))
        entry.differs |= entry.layout != layout
        if layout is None:
            found.append((entry.places.setdefault(None, []), stored[name, None]))
            continue
        # Replicas list the same chunk again.
        for box in filter(volume, dict.fromkeys((chunk.offsets, chunk.sizes) for chunk in item.chunks)):
            info = stored[name, box[0]]
            if info.length == volume(box) * layout[1].itemsize and not hasattr(info, "transform_descriptors"):
                raise NotImplementedError(
                    "It was saved with `SerializationFormat.SAFETENSORS`, whose chunks it does not locate, so "
                    "`FileSystemReader` cannot load it either."
                )
            found.append((entry.places.setdefault(box, []), info))
    files = _open_files(listing, list(stored.values()))
    for places, info in found:
        places.append((*files[info.relative_path], info.offset, info.length))


def _open_files(listing: Location, stored: list[Any]) -> dict[str, tuple[Location, BlockFile]]:
    sizes: dict[str, int] = defaultdict(int)
    for info in stored:
        if transforms := getattr(info, "transform_descriptors", None):
            raise NotImplementedError(f"Its data is encoded with {transforms}, and cannot be mapped. Use `dcp.load`.")
        sizes[info.relative_path] = max(sizes[info.relative_path], info.offset + info.length)
    files = {}
    for name, size in sorted(sizes.items()):
        require_file(path := inside(listing, name))
        if (file := path.open()).size != size:
            raise damaged(
                path,
                f"it has {file.size} bytes where {listing.name} says {size}, so it is damaged, or the folder is mixed "
                "from different saves.",
            )
        files[name] = path, file
    return files


def _value(name: str, entry: _Entry, folder: Location) -> Any:
    # Taking the first process's copy would give every process that one's generator, or its place in the data.
    replicated = [places for places in entry.places.values() if len(places) > 1]
    if entry.differs or any(len({Archive(*place).checksums() for place in places}) > 1 for places in replicated):
        raise unreadable(
            folder,
            f"its processes have each saved a different {name!r}. Only `dcp.load` gives each process its own again.",
        )
    if entry.layout is None:
        return Archive(*entry.places[None][0]).value()
    shape, dtype = entry.layout
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=CPU)
    boxes = tuple(filter(None, entry.places))
    extents = LazyViews(len(boxes), cache(lambda i: _chunk(entry.places[boxes[i]][0], boxes[i][1], dtype)))
    tensor = StoredTensor(shape, dtype, boxes, FileViews(extents))
    if not tensor.is_complete:
        raise ValueError(f"The chunks of {name!r} do not add up to the whole. Is a process's file missing?")
    return tensor.simplified()


def _chunk(place: _Place, shape: Shape, dtype: torch.dtype) -> Extent:
    extent = Archive(*place).outline()
    if not isinstance(extent, Extent):
        raise unreadable(place[0], "a chunk in it is not a plain tensor. Use `dcp.load`.")
    if (extent.shape, extent.dtype) != (shape, dtype):
        raise damaged(place[0], f"it and {METADATA} disagree on a chunk, so the folder is mixed from different saves.")
    return extent


def _check_steps(flat: Mapping[str, Any], entries: Mapping[str, _Entry]) -> None:
    """
    Raise if the files are from different saves, as after a kill while one save overwrote another. The format does not
    say which save a file belongs to. But it spreads an optimizer's step counts over the files, and those must agree.
    """
    counts = defaultdict(list)
    for name, value in flat.items():
        if name.endswith(".step") and "state." in name and isinstance(value, torch.Tensor) and value.shape == ():
            # Each optimizer has counts of its own.
            counts[name.partition("state.")[0], entries[name].places[(), ()][0][0]].append(value.item())
    for optimizer in dict.fromkeys(optimizer for optimizer, _ in counts):
        files = {path: steps for (owner, path), steps in counts.items() if owner == optimizer}
        if any(len(set(steps)) > 1 for steps in files.values()):
            continue
        (first, expected), *others = sorted(files.items(), key=lambda item: -len(item[1]))
        for path, steps in (item for item in others if item[1][0] != expected[0]):
            why = f"it is of step {steps[0]:.0f} and {first.name} of step {expected[0]:.0f}"
            if len(steps) > _FEW_COUNTS:
                raise damaged(path, f"{why}, so the folder is mixed from different saves.")
            warnings.warn(f"{path}: {why}. Unless some parameters skipped steps, they are from different saves.")


def _put(node: Any, path: tuple[Any, ...], value: Any) -> None:
    """Put `value` at `path`, making the containers on the way: a dict for a string key, and a list for an integer."""
    for key, following in zip(path, (*path[1:], None)):
        if isinstance(node, list):
            node += [None] * (key + 1 - len(node))
        if following is None:
            node[key] = value
        elif (node[key] if isinstance(node, list) else node.get(key)) is None:
            node[key] = [] if type(following) is int else {}
        node = node[key]


def _restore_keys(node: Any) -> Any:
    """The format turns keys into strings and leaves out empty dicts. Undo that for torch's optimizers and schedulers."""
    if type(node) is list:
        return list(map(_restore_keys, node))
    if type(node) is not dict:
        return node
    node = {key: _restore_keys(value) for key, value in node.items()}
    if type(groups := node.get("param_groups")) is list and all(type(group) is dict for group in groups):
        numbers = {str(key): key for group in groups for key in group.get("params", ())}
        node["state"] = {numbers.get(key, key): slots for key, slots in node.get("state", {}).items()}
    if "last_epoch" in node and type(node.get("milestones")) is dict:
        node["milestones"] = Counter({json.loads(key): count for key, count in node["milestones"].items()})
    return node
