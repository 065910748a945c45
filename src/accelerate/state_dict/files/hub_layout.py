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
Splits a model's weights into the files of a Hub folder, for `Accelerator.save_model` and `accelerate checkpoint export`.

Both write one file at a time, so the split goes by shapes and dtypes alone, before any data has moved.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
from huggingface_hub import split_torch_state_dict_into_shards

from ..geometry.shard import Shard
from .hub import INDEX_SUFFIX


class HubLayout(NamedTuple):
    # The names of the weights in each file.
    files: dict[str, list[str]]
    # For each further name of a tied weight: its first name.
    aliases: dict[str, str]
    # If there are several files, the name and the contents of their index.
    index_file: tuple[str, bytes] | None


def hub_layout(weights: Mapping[str, Shard], filename: str, max_shard_size: int | str) -> HubLayout:
    """
    `filename` is what the file is called if there is only one. Names that have the same shard are a tied weight, which
    counts once. safetensors stores it under its first name only, and a pickle has all its names in one file.
    """
    first: dict[Shard, str] = {}
    aliases = {name: first[shard] for name, shard in weights.items() if first.setdefault(shard, name) != name}
    stem, extension = os.path.splitext(filename)
    split = split_torch_state_dict_into_shards(
        {name: torch.empty(shard.shape, dtype=shard.dtype, device="meta") for shard, name in first.items()},
        filename_pattern=f"{stem}{{suffix}}{extension}",
        max_shard_size=max_shard_size,
    )
    files, weight_map = split.filename_to_tensors, split.tensor_to_filename
    if extension != ".safetensors":
        for alias, name in aliases.items():
            weight_map[alias] = weight_map[name]
            files[weight_map[name]].append(alias)
    index = json.dumps({"metadata": split.metadata, "weight_map": weight_map}, indent=2, sort_keys=True) + "\n"
    return HubLayout(files, aliases, (filename + INDEX_SUFFIX, index.encode()) if split.is_sharded else None)
