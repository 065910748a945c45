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
"""Finds the files that `from_pretrained` needs beside the weights: the config, the tokenizer and the processor."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..files.storage import Location


CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# A list of what to take, since the rest of a training run's folder, such as its arguments, is not meant to be published.
_PATTERNS = [
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
]
_TEMPLATES = "additional_chat_templates"
# How a config names a class of the model's own code, and how that code imports the files beside it.
_CLASS_IN_CONFIG = re.compile(rb'"(\w+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(?: import )?(\w+)", re.MULTILINE)
# transformers 4 wrote the second of these.
_DTYPE_KEYS = ("dtype", "torch_dtype")


def is_companion(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _PATTERNS)


def companion_files(folders: Iterable[Location]) -> dict[str, bytes]:
    """The contents of each such file by name. Where several of `folders` have one name, the last of them counts."""
    paths = {}
    for folder in folders:
        paths.update({name: folder / name for name in folder.names()})
        paths.update({f"{_TEMPLATES}/{path.name}": path for path in (folder / _TEMPLATES).glob("*.jinja")})
    files, wanted = {}, [name for name in paths if is_companion(name) or name.startswith(f"{_TEMPLATES}/")]
    while wanted:
        if (name := wanted.pop()) in files or name not in paths or not paths[name].is_file():
            continue
        files[name] = contents = paths[name].read_bytes()
        if name.endswith(".py"):
            wanted += [f"{module.decode()}.py" for module in _RELATIVE_IMPORT.findall(contents)]
        elif name.endswith("config.json") and b'"auto_map"' in contents:
            wanted += [f"{module.decode()}.py" for module in _CLASS_IN_CONFIG.findall(contents)]
    return dict(sorted(files.items()))


def parsed(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The config that is called `name`, or `{}` if there is none."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"The checkpoint's {name} is not a JSON object: {error}") from None


def with_dtype(config: Mapping[str, Any], dtype: str) -> bytes:
    """The file for a `config` of transformers, saying that its weights and those of its inner models have `dtype`."""

    def corrected(node: Mapping[str, Any]) -> dict[str, Any]:
        inner = {key: corrected(item) for key, item in node.items() if isinstance(item, dict) and "model_type" in item}
        return {**node, **inner, **{key: dtype for key in _DTYPE_KEYS if key in node}}

    return (json.dumps({**corrected(config), "dtype": dtype}, indent=2) + "\n").encode()
