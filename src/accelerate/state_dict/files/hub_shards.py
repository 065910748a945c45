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
Reads the files of torch's `HuggingFaceStorageWriter(save_distributed=True)`, which transformers'
`save_pretrained(distributed_checkpoint=True)` uses.

Each process writes safetensors files with its own pieces, whose offsets are in the metadata. No file has the shape of a
whole tensor, so a tensor ends where its last piece does.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from typing import Any

from ..format.stored import StoredTensor
from ..geometry.boxes import Box, volume
from ..geometry.extents import Extent, FileViews
from .safetensors_io import find_tensors, read_header
from .single import damaged, reading, require_file
from .storage import Location


SHARD_FILES = "shard-?????-model-?????-of-?????.safetensors"


def read_hub_shards(folder: Location, vocab_size: int | None) -> dict[str, Any]:
    pieces: dict[str, dict[Box, Extent]] = defaultdict(dict)
    for path in folder.glob(SHARD_FILES):
        require_file(path)
        with reading(path):
            entries, metadata, data_start = read_header(file := path.open())
            places = json.loads(metadata["DCP_SHARDING_INFO"])
            for name, extent in find_tensors(file, entries, data_start).items():
                pieces[name][tuple(places[name]["saved_offsets"]), tuple(extent.shape)] = extent
    state = {name: _joined(name, found, folder) for name, found in pieces.items()}
    # Without the last process's files, the tensors only look smaller. The config has the true size of a few.
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        if vocab_size and name in state and state[name].shape[0] < vocab_size:
            why = (
                f"{name!r} has fewer rows than the config's `vocab_size`, so the last of its shard-* files is missing."
            )
            raise damaged(folder, why)
    return state


def _joined(name: str, pieces: dict[Box, Extent], folder: Location) -> Any:
    pieces = {box: extent for box, extent in pieces.items() if volume(box)} or pieces
    ends = [[start + length for start, length in zip(*box)] for box in pieces]
    extents = list(pieces.values())
    tensor = StoredTensor(tuple(map(max, zip(*ends))), extents[0].dtype, tuple(pieces), FileViews(extents))
    if not tensor.is_complete or sum(map(volume, pieces)) != math.prod(tensor.shape):
        raise damaged(
            folder,
            f"the pieces of {name!r} do not add up to the whole, so one of its shard-* files is missing, or is from "
            "another save.",
        )
    return tensor.simplified()
