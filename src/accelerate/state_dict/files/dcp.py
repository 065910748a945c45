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
not a tensor, is the output of a `torch.save` of its own.
"""

from __future__ import annotations

import io
import json
import math
import struct
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from ..format.stored import LazyViews, StoredTensor
from ..geometry.extents import Extent, FileViews
from ..geometry.shard import CPU
from .blocks import BlockFile
from .pickles import ENUM_MEMBER, PlainUnpickler, Stub, load_pickle
from .single import damaged, inside, reading, require_file
from .storage import Location


METADATA = ".metadata"
# A parameter that was frozen for a while has a lower step count than the others. If a file has only this few counts, they
# may all belong to such parameters, so a difference from the other files does not prove that it is from another save.
_FEW_COUNTS = 3
# By module, the names that the pickles of this format use.
_CLASSES = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "BytesStorageMetadata ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    # Earlier releases took these from here.
    "torch.distributed._shard.sharded_tensor.metadata": "TensorProperties MEM_FORMAT_ENCODING",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    # The rest is for the chunks.
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "collections": "OrderedDict",
    "torch.storage": "UntypedStorage",
    "torch": " ".join(name for name in vars(torch) if name.endswith("Storage")),
}
_ALLOWED = {
    **{f"{module}.{name}": Stub for module, names in _CLASSES.items() for name in names.split()},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "torch.Size": tuple,
    ENUM_MEMBER: Stub,
}


def read_dcp(folder: Location) -> Any:
    if not (folder / METADATA).is_file() and not folder.glob("*.distcp"):
        return None
    require_file(folder / METADATA)
    with reading(folder / METADATA):
        metadata = PlainUnpickler(io.BytesIO((folder / METADATA).read_bytes()), _ALLOWED).load()
        version = getattr(metadata, "version", None) or "1"
        if version.partition(".")[0] != "1":
            raise NotImplementedError(
                f"It has format version {version}, and this release reads version 1. Upgrade Accelerate."
            )
        items = _items(folder, metadata.storage_data)
        flat = {name: _value(name, entry, items[name]) for name, entry in metadata.state_dict_metadata.items()}
        # The default planner keeps the keys that lead to each value.
        paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
        _check_steps(flat, items)
        state: dict[Any, Any] = {}
        for name, value in flat.items():
            _put(state, paths.get(name, (name,)), value)
        return _restore_keys(state)


class _Item(io.RawIOBase):
    """The bytes of one chunk or value, as a file."""

    def __init__(self, path: Location, file: BlockFile, start: int, length: int) -> None:
        self.path, self.file, self.start, self.length, self.position = path, file, start, length, 0

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self.start + self.position, self.start + min(self.position + len(buffer), self.length))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max((0, self.position, self.length)[whence] + offset, 0)
        return self.position

    def seekable(self) -> bool:
        return True

    def value(self) -> Any:
        with reading(self.path):
            return load_pickle(io.BytesIO(self.read(self.length)))

    def extent(self, shape: tuple[int, ...], dtype: torch.dtype) -> Extent:
        """Where in the file the chunk's values are. `torch.load` would read all of them into memory."""
        with reading(self.path), zipfile.ZipFile(self) as archive:
            root = archive.namelist()[0].partition("/")[0]
            rebuilt = PlainUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), _ALLOWED).load()
            (_, _, key, *_), offset, size, strides = rebuilt.args[:4]
            if size != shape:
                raise ValueError(
                    f"It and {METADATA} disagree on a shape, so the folder is mixed from different saves."
                )
            record = archive.getinfo(f"{root}/data/{key}")
            # A zip record's header has 30 bytes, which end in the lengths of two more fields.
            self.seek(record.header_offset + 26)
            start = self.start + record.header_offset + 30 + sum(struct.unpack("<HH", self.read(4)))
            stop = start + record.file_size
            extent = self.file.extent(start + offset * dtype.itemsize, stop, dtype, size, strides)
            if extent.byte_range()[1] > min(stop, self.start + self.length):
                raise ValueError("It is damaged: a chunk has fewer values than its shape needs.")
            return extent


# The arguments of an `_Item`. They are listed by name, and then by a chunk's offset, or `None` for any other value.
_Place = tuple[Location, BlockFile, int, int]
_Items = Mapping[str, dict[tuple[int, ...] | None, _Place]]


def _open(path: Location, size: int) -> tuple[Location, BlockFile]:
    require_file(path)
    if (file := path.open()).size != size:
        raise damaged(
            path,
            f"it has {file.size} bytes where {METADATA} says {size}, so it is damaged, or the folder is mixed from "
            "different saves.",
        )
    return path, file


def _items(folder: Location, storage: Mapping[Any, Any]) -> _Items:
    sizes: dict[str, int] = defaultdict(int)
    for place in storage.values():
        if transforms := getattr(place, "transform_descriptors", None):
            raise NotImplementedError(f"Its data is encoded with {transforms}, and cannot be mapped. Use `dcp.load`.")
        sizes[place.relative_path] = max(sizes[place.relative_path], place.offset + place.length)
    files = {name: _open(inside(folder / METADATA, name), size) for name, size in sorted(sizes.items())}
    items: _Items = defaultdict(dict)
    for index, place in storage.items():
        items[index.fqn][getattr(index, "offset", None)] = *files[place.relative_path], place.offset, place.length
    return items


def _value(name: str, entry: Any, items: Mapping[Any, _Place]) -> Any:
    if not hasattr(entry, "chunks"):
        return _Item(*items[None]).value()
    shape, properties = entry.size, entry.properties
    dtype = properties.state[0] if properties.state else properties.dtype
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=CPU)
    # Replicas list the same chunk again.
    boxes = tuple(dict.fromkeys((chunk.offsets, chunk.sizes) for chunk in entry.chunks if math.prod(chunk.sizes)))
    places = [items[offset] for offset, _ in boxes]
    extents = LazyViews(len(boxes), cache(lambda i: _Item(*places[i]).extent(boxes[i][1], dtype)))
    tensor = StoredTensor(shape, dtype, boxes, FileViews(extents))
    if not tensor.is_complete:
        raise ValueError(f"The chunks of {name!r} do not add up to the whole.")
    return tensor.simplified()


def _check_steps(flat: Mapping[str, Any], items: _Items) -> None:
    """
    Raise if the files are from different saves, as after a kill while one save overwrote another. The format does not
    say which save a file belongs to. But it spreads an optimizer's step counts over the files, and those must agree.
    """
    counts = defaultdict(list)
    for name, value in flat.items():
        if name.endswith(".step") and "state." in name and isinstance(value, torch.Tensor) and value.shape == ():
            # Each optimizer has counts of its own.
            counts[name.partition("state.")[0], items[name][()][0]].append(value.item())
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
