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
Reads and writes the safetensors format: 8 bytes of length, a JSON header that lists the tensors, and their data.

The `safetensors` library does not serve here. It cannot read a range from a URL or open a file that is larger than the
memory. Depending on its release, its `save_file` copies every tensor first, holds the GIL, or renames a file.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..format.stored import StoredTensor
from ..geometry.boxes import strides_of
from ..geometry.extents import Extent
from .blocks import BlockFile, table_bytes, with_checksums


# The name of the last tensor in each of our files, which is the table that `blocks.py` describes.
CHECKSUMS = "#checksums"
# safetensors refuses a header of over 100 MB, or about 650,000 tensors. A file with more has one tensor of bytes under
# this name, and those bytes are in the safetensors format again, with the long header.
_NESTED = "#safetensors"
_MAX_HEADER_BYTES = 99_000_000
_METADATA = "__metadata__"
# The dtypes that every release of safetensors has.
DTYPE_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}
# The others, which our own files avoid. Earlier releases of torch lack some.
_RARE_DTYPES = {
    **{"U64": "uint64", "U32": "uint32", "U16": "uint16", "C64": "complex64", "F4": "float4_e2m1fn_x2"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_DTYPES |= {code: getattr(torch, name) for code, name in _RARE_DTYPES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_CHUNK_BYTES = 8 << 20


class Serialized(NamedTuple):
    size: int
    # Made as they are asked for, so that at most one tensor at a time is copied from its device.
    chunks: Iterator[memoryview]


def serialize(tensors: Mapping[str, torch.Tensor | StoredTensor], metadata: Mapping[str, str]) -> Serialized:
    """The bytes of a safetensors file that has `tensors`, followed by its checksums."""
    entries, end = _entries(tensors)
    listing, inner_header = _json(entries), b""
    if len(listing) > _MAX_HEADER_BYTES:
        inner_header = _header(listing, len(listing))
        end += len(inner_header)
        listing = _json({_NESTED: _bytes_entry(0, end)})

    # The header lists the table of checksums, whose size depends on the header's. So the header gets its length first,
    # with room for that entry.
    metadata = {"format": "pt", **metadata}
    room = len(listing) + len(_json(metadata)) + 192
    covered = len(_header("", room)) + end
    ours = _json({_METADATA: metadata, CHECKSUMS: _bytes_entry(end, end + table_bytes(covered))})
    header = _header(f"{ours[:-1]},{listing[1:]}", room)
    chunks = _chunks(header + inner_header, [tensors[name] for name in entries])
    return Serialized(covered + table_bytes(covered), with_checksums(chunks))


def serialize_plain(tensors: Mapping[str, torch.Tensor | StoredTensor]) -> Serialized:
    """The bytes of a safetensors file for other libraries, which would take the checksums for a weight."""
    entries, end = _entries(tensors)
    listing = _json({_METADATA: {"format": "pt"}, **entries})
    header = _header(listing, len(listing))
    return Serialized(len(header) + end, _chunks(header, [tensors[name] for name in entries]))


def _entries(tensors: Mapping[str, torch.Tensor | StoredTensor]) -> tuple[dict[str, Any], int]:
    """What the header says of each tensor, in the order of their data, and the size of that data."""
    _require_little_endian()
    # Wide dtypes first keeps every tensor aligned. Small tensors first keeps the step counts, which all processes
    # read, in the same few blocks.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, math.prod(item[1].shape) > 1))
    entries, end = {}, 0
    for name, tensor in ordered:
        if tensor.dtype not in _CODES:
            raise TypeError(f"safetensors has no dtype for the {tensor.dtype} of {name!r}.")
        code, shape = _CODES[tensor.dtype], tensor.shape
        start, end = end, end + math.prod(shape) * tensor.dtype.itemsize
        if code == "F4":
            # torch counts pairs of 4-bit numbers, and the format counts the numbers.
            shape = (*shape[:-1], shape[-1] * 2)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    return entries, end


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _bytes_entry(start: int, end: int) -> dict[str, object]:
    return {"dtype": "U8", "shape": (end - start,), "data_offsets": (start, end)}


def _header(text: str, room: int) -> bytes:
    """`text` after its length, padded to at least `room` bytes and so that the data is aligned."""
    room += -(room + 8) % 64
    return room.to_bytes(8, "little") + text.ljust(room).encode("ascii")


def _chunks(header: bytes, tensors: Sequence[torch.Tensor | StoredTensor]) -> Iterator[memoryview]:
    yield memoryview(header)
    for each in tensors:
        tensor = each.full_tensor() if isinstance(each, StoredTensor) else each.cpu()
        data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]


def read_header(file: BlockFile, start: int = 0) -> tuple[dict[str, Any], dict[str, str], int]:
    """The entries of the tensors, the metadata, and where the data starts."""
    _require_little_endian()
    data_start = start + 8 + int.from_bytes(file.read(start, start + 8), "little")
    if data_start > file.size:
        raise ValueError("It is damaged, or was cut short: its header is longer than the file.")
    entries = json.loads(bytes(file.read(start + 8, data_start)))
    return entries, entries.pop(_METADATA, None) or {}, data_start


def find_tensors(file: BlockFile, entries: Mapping[str, Any], data_start: int) -> dict[str, Extent]:
    """Where each tensor of a header is. They must fill the file, with no gap and no overlap."""
    if file.has_checksums and entries.keys() == {_NESTED, CHECKSUMS}:
        entries, _, data_start = read_header(file, data_start)
    elif file.has_checksums:
        entries = {name: entry for name, entry in entries.items() if name != CHECKSUMS}
    extents, position = {}, data_start
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise NotImplementedError(f"torch has no dtype for the {entry['dtype']!r} of {name!r}.")
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        if entry["dtype"] == "F4":
            # The format counts 4-bit numbers, and torch counts pairs of them.
            shape = (*shape[:-1], shape[-1] // 2)
        start, position = position, position + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [start - data_start, position - data_start] or position > file.end:
            raise ValueError(f"It is damaged, or was cut short: {name!r} is not where its header says.")
        extents[name] = file.extent(start, position, dtype, shape, strides_of(shape))
    if position != file.end:
        raise ValueError("It is damaged: it is longer than its header says.")
    return dict(sorted(extents.items()))


def _require_little_endian() -> None:
    if sys.byteorder != "little":
        raise NotImplementedError("Checkpoint files need a little-endian machine.")
