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

The nodes are in a tensor of bytes, because safetensors limits the size of its header. There are three more kinds:

    ["piece", i, row]           a sharded dict's reference to a tensor, of which all but the row is item `i` of a table
    ["bits", dtype, node]       a tensor of a dtype that not every release of safetensors has, stored as integers
    ["versioned", node, node]   a module's state dict, with the versions of its modules

Version 2 of the files added the checksums, and left out the tensors of which another process writes a replica.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import StateMismatchError
from ..format.layout import MAX_DEPTH, Path
from ..format.nodes import Decoder, Encoder, Node
from ..format.sharded import TENSOR, is_reference
from ..format.stored import StoredTensor, in_memory, whole_piece
from ..format.subclass import SUBCLASS, from_stored, is_imported
from ..geometry.extents import Extent
from ..torch_adapter import module_versions, with_module_versions
from .safetensors_io import CHECKSUMS, DTYPE_CODES


FILE_KEY = "accelerate_file"
FILE_VERSION = 2
# No tensor of a state gets the empty name.
_NODES = ""
_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}


def encode(state: Any) -> dict[str, torch.Tensor | StoredTensor]:
    encoder = _Encoder()
    root = encoder.encode(state, ())
    table = [encoder.encode(piece[1:], ()) for piece in encoder.pieces]
    text = json.dumps({"pieces": table, "state": root}, separators=(",", ":"), check_circular=False)
    return {_NODES: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8), **encoder.tensors}


def decode(tensors: Mapping[str, torch.Tensor | StoredTensor], metadata: Mapping[str, str]) -> Any:
    if int(metadata[FILE_KEY]) > FILE_VERSION:
        raise StateMismatchError(
            f"It has format version {metadata[FILE_KEY]}, and this release reads up to version {FILE_VERSION}. "
            "Upgrade Accelerate to read it."
        )
    document = json.loads(in_memory(tensors[_NODES]).numpy().tobytes())
    decoder = _Decoder(tensors)
    decoder.pieces = [(TENSOR, *decoder.decode(node, ())) for node in document["pieces"]]
    return decoder.decode(document["state"], ())


class _Encoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: dict[tuple[Any, ...], int] = {}

    def encode(self, value: Any, path: Path, hashed: bool = False) -> Node:
        if type(value) is str:
            return value
        if is_reference(value) and len(value) == 6:
            return ["piece", self.pieces.setdefault(value[:5], len(self.pieces)), value[5]]
        if type(value) is dict and len(path) < MAX_DEPTH and set(map(type, value)) == {str}:
            # Nearly all of a state, and its keys need no encoding. A dict that contains itself ends at the depth limit.
            entries: list[Node] = ["dict"]
            for key, item in value.items():
                entries += key, self.encode(item, (*path, key))
            return entries
        node = super().encode(value, path, hashed)
        if type(value) is OrderedDict and (versions := module_versions(value)) is not None:
            return ["versioned", node, self.encode(versions, path)]
        return node

    def encode_tensor(self, tensor: torch.Tensor, path: Path) -> list[Any]:
        if tensor.dtype in DTYPE_CODES or tensor.is_complex() or tensor.is_quantized:
            return super().encode_tensor(tensor, path)
        bits = super().encode_tensor(tensor.detach().view(_INTEGERS[tensor.itemsize]), path)
        return ["bits", self.encode(tensor.dtype, path), bits]

    def encode_stored(self, stored: StoredTensor, path: Path) -> Node:
        if stored.dtype not in DTYPE_CODES:
            return super().encode_stored(stored, path)
        # It is read when its turn in the file comes, so converting a checkpoint takes the memory of one tensor.
        name = self.new_name(path)
        self.tensors[name] = stored
        return ["tensor", name]

    def new_name(self, path: Path) -> str:
        name = super().new_name(path)
        return super().new_name((*path, "tensor")) if name == CHECKSUMS else name


class _Decoder(Decoder):
    pieces: list[tuple[Any, ...]]

    def decode_subclass(self, settings: list[Any], parts: dict[str, Any], path: Path) -> Any:
        # A program that lacks a quantization library can still use the other entries, and look at this one's parts.
        composite = from_stored((SUBCLASS, *settings, parts))
        return super().decode_subclass(settings, parts, path) if is_imported(composite.kind) else composite

    def decode(self, node: Node, path: Path) -> Any:
        if type(node) is str:
            return node
        if type(node) is not list:
            return super().decode(node, path)
        kind = node[0]
        if kind == "piece":
            return self.pieces[node[1]] + (node[2],)
        if kind == "dict" and len(path) < MAX_DEPTH and set(map(type, keys := node[1::2])) == {str}:
            # Nearly all of a state, and its keys need no decoding.
            return {key: self.decode(item, (*path, key)) for key, item in zip(keys, node[2::2], strict=True)}
        if kind == "bits":
            bits, dtype = self.decode(node[2], path), self.decode(node[1], path)
            if isinstance(extent := whole_piece(bits), Extent):
                return StoredTensor.of(Extent(extent.file, extent.start, extent.layout.view(dtype))).simplified()
            return bits.view(dtype)
        if kind == "versioned":
            return with_module_versions(self.decode(node[1], path), self.decode(node[2], path))
        return super().decode(node, path)
