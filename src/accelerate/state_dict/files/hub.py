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
"""Reads a model's weights as `save_pretrained` and `save_model` leave them: one file, or several with an index."""

from __future__ import annotations

import json
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from .single import read_file


# Many repositories have the same weights in both formats.
_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"


def read_hub(folder: Path) -> Any:
    for name in _WEIGHTS:
        single, index = folder / name, folder / f"{name}{INDEX_SUFFIX}"
        if single.exists() or single.is_symlink():
            # Saving one file over several removes those, and leaves their index.
            if index.exists() and any((folder / file).exists() for file in _contents(index).keys() - {name}):
                raise ValueError(f"Cannot read {folder}: {name} and {index.name} are from different saves. Pass one.")
            return read_file(single)
        if index.exists() or index.is_symlink():
            return read_index(index)
    return None


def read_index(index: Path) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for file, names in _contents(index).items():
        path = index.parent / file
        weights = read_file(path)
        if odd := names ^ set(weights if isinstance(weights, Mapping) else ()):
            raise ValueError(
                f"Cannot read {path}: it and {index.name} disagree on {reprlib.repr(sorted(odd, key=str))}, so the "
                "folder is mixed from different saves."
            )
        state.update(weights)
    return state


def _contents(index: Path) -> dict[str, set[str]]:
    """The names that `index` lists for each file."""
    try:
        document = json.loads(index.read_bytes()) if index.is_file() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read {index}: it is damaged ({error}).") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise ValueError(f"Cannot read {index}: it is damaged, and has no `weight_map` from names to files.")
    contents = defaultdict(set)
    for name, file in files.items():
        contents[file].add(name)
    for file in contents:
        # By the name alone, since the Hub's cache is made of links that lead outside. This class knows both separators.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"Cannot read {index}: it names {file!r}, which is outside its folder.")
    return contents
