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
"""Reads a model's or an adapter's weights as `save_pretrained` leaves them: one file, or several with an index."""

from __future__ import annotations

import json
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..format.layout import HEADER
from ..format.placements import with_header
from ..format.stored import LIBRARY, PEFT, SCALING, TENSOR_TYPES, TRANSFORMERS
from .single import damaged, inside, read_file, reading, unreadable
from .storage import Location


# In order of preference, since many repositories have the same weights both as safetensors and as a pickle.
_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_SCALING_OPTIONS = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")
INDEX_SUFFIX = ".index.json"


def read_hub(folder: Location) -> Any:
    weights, adapter = _find(folder, _WEIGHTS), _find(folder, _ADAPTERS)
    if weights and adapter:
        raise unreadable(folder, f"it has both {weights.name} and {adapter.name}. Pass the path of one.")
    return read_weights(path) if (path := weights or adapter) else None


def read_weights(path: Location) -> Any:
    """The state in a file or behind an index. A model's weights get a note of the library that may have saved them."""
    state = _read_index(path) if path.name.endswith(INDEX_SUFFIX) else read_file(path)
    is_weights = isinstance(state, Mapping) and all(isinstance(value, TENSOR_TYPES) for value in state.values())
    name = path.name.removesuffix(INDEX_SUFFIX)
    if not (is_weights and HEADER not in state and (name.endswith(".safetensors") or name in _WEIGHTS + _ADAPTERS)):
        return state
    if name not in _ADAPTERS:
        return with_header(state, {LIBRARY: TRANSFORMERS})
    config = path.parent / "adapter_config.json"
    with reading(config):
        options = json.loads(config.read_bytes()) if config.is_file() else {}
        scaling = {key: options[key] for key in _SCALING_OPTIONS if options.get(key) is not None}
    return with_header(state, {LIBRARY: PEFT, SCALING: scaling})


def _find(folder: Location, names: tuple[str, ...]) -> Location | None:
    for name in names:
        single, index = folder / name, folder / f"{name}{INDEX_SUFFIX}"
        if single.exists():
            # When `save_pretrained` replaces several files by a single one, it removes them but leaves their index behind.
            # An index whose files are still there belongs to another save.
            if index.exists() and any((folder / file).exists() for file in _contents(index).keys() - {name}):
                raise unreadable(folder, f"{name} and {index.name} are from different saves. Pass one.")
            return single
        if index.exists():
            return index
    return None


def _read_index(index: Location) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for file, names in _contents(index).items():
        path = index.parent / file
        weights = read_file(path)
        if odd := names ^ set(weights if isinstance(weights, Mapping) else ()):
            raise damaged(
                path,
                f"it and {index.name} disagree on {reprlib.repr(sorted(odd, key=str))}, so the "
                "folder is mixed from different saves.",
            )
        state.update(weights)
    return state


def _contents(index: Location) -> dict[str, set[str]]:
    """The names that `index` lists for each file."""
    try:
        document = json.loads(index.read_bytes()) if index.is_file() else None
    except (ValueError, RecursionError) as error:
        raise damaged(index, f"it is damaged ({error}).") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise damaged(index, "it is damaged, and has no `weight_map` from names to files.")
    contents = defaultdict(set)
    for name, file in files.items():
        contents[file].add(name)
    for file in contents:
        inside(index, file)
    return contents
