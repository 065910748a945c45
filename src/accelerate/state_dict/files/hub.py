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
Reads weights as transformers, diffusers and PEFT leave them: one file, or several with an index.

    model.safetensors         model.safetensors.index.json         the usual weights
    model.fp16.safetensors    model.safetensors.index.fp16.json    those of `variant="fp16"`
"""

from __future__ import annotations

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import DamagedCheckpointError
from ..format.layout import HEADER
from ..format.placements import with_header
from ..format.stored import LIBRARY, PEFT, SCALING, TENSOR_TYPES, TRANSFORMERS
from .hub_shards import SHARD_FILES, read_hub_shards
from .safetensors_io import read_header
from .single import damaged, deferred, inside, read_file, reading, require_file, unreadable
from .storage import Location


_MODELS = ("model", "diffusion_pytorch_model", "pytorch_model")
_ADAPTERS = ("adapter_model", "pytorch_lora_weights")
_SINGLE = re.compile(r"(?P<stem>\w+)(\.(?P<variant>.+))?\.(?P<format>safetensors|bin)")
# Earlier releases of diffusers put the variant before "index".
_INDEX = re.compile(r"(?P<stem>\w+)\.(?P<format>safetensors|bin)(\.(?P<old>.+))?\.index(\.(?P<variant>.+))?\.json")
_NUMBERED = re.compile(r"-\d{5}-of-\d{5}")
_SCALING_OPTIONS = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling", "init_lora_weights")
INDEX_SUFFIX = ".index.json"


def read_hub(folder: Location) -> Any:
    weights, adapter = _find(folder, _MODELS), _find(folder, _ADAPTERS[:1])
    if weights and adapter:
        raise unreadable(folder, f"it has both {weights.name} and {adapter.name}. Pass the path of one.")
    if shards := folder.glob(SHARD_FILES):
        # `consolidate_distributed_checkpoint` joins the shards into this file. Any other weights are from another save.
        if weights and not (folder / "model-00001-of-00001.safetensors").exists():
            raise unreadable(
                folder, f"{weights.name} and {shards[0].name} are from different saves. Remove the older files."
            )
        vocab_size = read_config(folder / "config.json").get("vocab_size")
        return with_header(read_hub_shards(folder, vocab_size), {LIBRARY: TRANSFORMERS})
    # Repositories of diffusers often have a LoRA as an extra beside the model.
    path = weights or adapter or _find(folder, _ADAPTERS[1:])
    return read_weights(path) if path else None


def read_pipeline(folder: Location) -> Any:
    """A pipeline of diffusers has each of its models in a folder with that component's name."""
    return (read_subfolders(folder) or None) if (folder / "model_index.json").is_file() else None


def read_subfolders(folder: Location) -> dict[str, Any]:
    """The weights of each folder in `folder` that has any, by its name."""
    found = {path.name: deferred(read_hub, path) for path in folder.glob("[!.]*") if path.is_dir()}
    return {name: weights for name, weights in found.items() if weights is not None}


def is_index(path: Location) -> bool:
    return path.name.endswith(".json") and ".index." in path.name


def read_weights(path: Location) -> Any:
    """The state in a file or behind an index. A model's weights get a note of the library that may have saved them."""
    state = _read_index(path) if is_index(path) else read_file(path)
    stem = path.name.partition(".")[0]
    is_weights = isinstance(state, Mapping) and all(isinstance(value, TENSOR_TYPES) for value in state.values())
    if not (is_weights and HEADER not in state and (".safetensors" in path.name or stem in _MODELS + _ADAPTERS)):
        return state
    if stem not in _ADAPTERS:
        return with_header(state, {LIBRARY: TRANSFORMERS})
    return with_header(state, {LIBRARY: PEFT, SCALING: _scaling(path)})


def read_config(path: Location) -> dict[str, Any]:
    """The options in a JSON file, if it exists."""
    with reading(path):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _scaling(path: Location) -> dict[str, Any]:
    """The options on which the effect of the adapter's weights in `path` depends."""
    with reading(path):
        if path.name == "pytorch_lora_weights.safetensors":
            options = json.loads(read_header(path.open())[1].get("lora_adapter_metadata", "{}"))
        else:
            options = read_config(path.parent / "adapter_config.json")
    # A pipeline puts the name of its component before each option.
    return {k: v for k, v in options.items() if k.rpartition(".")[2] in _SCALING_OPTIONS and v is not None}


def _find(folder: Location, stems: tuple[str, ...]) -> Location | None:
    """The file or index that `from_pretrained` would open. If the folder has only one variant, it is that one's."""
    # For each variant, and in that for each stem and format: the single file and the index.
    found: dict[str, dict[tuple[bool, int], dict[re.Pattern[str], Location]]] = defaultdict(lambda: defaultdict(dict))
    for name in folder.names():
        match = _SINGLE.fullmatch(name) or _INDEX.fullmatch(name)
        if match and match["stem"] in stems and not _NUMBERED.search(name):
            variant = match["variant"] or match.groupdict().get("old") or ""
            # Many repositories have the same weights both as safetensors and as a pickle, and the lowest is taken.
            preference = match["format"] == "bin", stems.index(match["stem"])
            found[variant][preference][match.re] = folder / name
    best = {variant: formats[min(formats)] for variant, formats in found.items()}
    if "" not in best and len(best) > 1:
        names = ", ".join(next(iter(paths.values())).name for paths in best.values())
        raise unreadable(folder, f"it has several variants of the weights. Pass the path of one: {names}.")
    paths = best.get("") or next(iter(best.values()), {})
    single, index = paths.get(_SINGLE), paths.get(_INDEX)
    if single and index:
        # When `save_pretrained` replaces several files by a single one, it removes them but leaves their index behind.
        # An index whose files are still there belongs to another save.
        files: set[str] = set()
        with suppress(DamagedCheckpointError):
            files = _contents(index).keys() - {single.name}
        if any((folder / file).exists() for file in files):
            raise unreadable(folder, f"{single.name} and {index.name} are from different saves. Pass one.")
    return single or index


def _read_index(index: Location) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for file, names in _contents(index).items():
        path = index.parent / file
        if not path.is_file():
            raise damaged(index, f"it lists {file!r}, which is missing, or is not a file.")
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
    require_file(index)
    try:
        document = json.loads(index.read_bytes())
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
