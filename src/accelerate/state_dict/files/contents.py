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
What one file of our folders holds: safetensors, with the nodes of `format/nodes.py` for all that is not a tensor.

The nodes are in a tensor of bytes, because safetensors refuses a header of over 100 MB. There are three more kinds:
`["piece", i, row]` is a sharded dict's reference, of which all but the row is item `i` of a table. `["bits", dtype, node]`
is a tensor of a dtype that not every release of safetensors has. `["versioned", node, node]` is a dict with the
versions of its modules.
"""

from __future__ import annotations

import json
import os
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

from ..format.layout import MAX_DEPTH, Path, at
from ..format.nodes import Decoder, Encoder
from ..format.sharded import TENSOR, is_reference
from ..format.stored import StoredTensor
from ..torch_adapter import module_versions, with_module_versions
from .folder import SaveFile


FILE_KEY = "accelerate_file"
FILE_VERSION = 1
# No tensor of a state gets the empty name.
_NODES = ""
_DTYPE_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}
_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}
_CHUNK_BYTES = 8 << 20


def label(file: SaveFile) -> dict[str, str]:
    """The metadata of `file`. It repeats the name, so that a file of another save cannot pass for it."""
    return {FILE_KEY: str(FILE_VERSION), "part": f"{file.rank} of {file.size} of save {file.save_id}"}


def encode(state: Any) -> dict[str, torch.Tensor]:
    encoder = _Encoder()
    root = encoder.encode(state, ())
    table = [encoder.encode(piece[1:], ()) for piece in encoder.pieces]
    text = json.dumps({"pieces": table, "state": root}, separators=(",", ":"), check_circular=False)
    return {_NODES: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8), **encoder.tensors}


def decode(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Any:
    if metadata[FILE_KEY] != str(FILE_VERSION):
        raise ValueError(
            f"It has format version {metadata[FILE_KEY]}, and this release reads up to version {FILE_VERSION}. "
            "Upgrade Accelerate to read it."
        )
    document = json.loads(tensors[_NODES].numpy().tobytes())
    decoder = _Decoder(tensors)
    decoder.pieces = [(TENSOR, *decoder.decode(node, ())) for node in document["pieces"]]
    return decoder.decode(document["state"], ())


class _Encoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: dict[tuple[Any, ...], int] = {}

    def encode(self, value: Any, path: Path, hashed: bool = False) -> Any:
        if type(value) is str:
            return value
        if isinstance(value, StoredTensor):
            raise TypeError(at(path, "lies in another checkpoint's files. Read that with `form='full'` to write it."))
        if is_reference(value) and len(value) == 6:
            return "piece", self.pieces.setdefault(value[:5], len(self.pieces)), value[5]
        node = super().encode(value, path, hashed)
        if type(value) is OrderedDict and (versions := module_versions(value)) is not None:
            return ["versioned", node, self.encode(versions, path)]
        return node

    def encode_tensor(self, tensor: torch.Tensor, path: Path) -> list[Any]:
        if tensor.dtype in _DTYPE_CODES or tensor.is_complex() or tensor.is_quantized:
            return super().encode_tensor(tensor, path)
        bits = super().encode_tensor(tensor.detach().view(_INTEGERS[tensor.itemsize]), path)
        return ["bits", self.encode(tensor.dtype, path), bits]


class _Decoder(Decoder):
    pieces: list[tuple[Any, ...]]

    def decode(self, node: Any, path: Path) -> Any:
        if type(node) is not list:
            return super().decode(node, path)
        kind = node[0]
        if kind == "piece":
            return (*self.pieces[node[1]], node[2])
        if kind == "dict" and len(path) < MAX_DEPTH and set(map(type, keys := node[1::2])) == {str}:
            # Nearly all of a state, and its keys need no decoding.
            return {key: self.decode(item, (*path, key)) for key, item in zip(keys, node[2::2], strict=True)}
        if kind == "bits":
            return self.decode(node[2], path).view(self.decode(node[1], path))
        if kind == "versioned":
            return with_module_versions(self.decode(node[1], path), self.decode(node[2], path))
        return super().decode(node, path)


def write_safetensors(file: BinaryIO, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """
    Not `save_file`, which depending on its release copies every tensor first, holds the GIL, or leaves a file of its own
    behind when it is killed. Nor does it raise `OSError` for a full disk.
    """
    if sys.byteorder != "little":
        raise NotImplementedError("`write_state_dict` needs a little-endian machine.")
    # Wide dtypes first keeps every tensor aligned. Small ones first keeps the step counts, which all read, together.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[1].numel() > 1))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(len(header) + 8) % 64)
    file.write(len(header).to_bytes(8, "little") + header)

    sent = 0
    for _, tensor in ordered:
        data = tensor.cpu().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        for start in range(0, len(data), _CHUNK_BYTES):
            file.write(data[start : start + _CHUNK_BYTES].data)
            if (written := file.tell()) - sent >= _CHUNK_BYTES and hasattr(os, "posix_fadvise"):
                # This starts the disk on what has been written, which would otherwise all wait for the `fsync`.
                os.posix_fadvise(file.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
                sent = written
