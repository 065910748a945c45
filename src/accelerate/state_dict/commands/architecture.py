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
Finds out whether a checkpoint has the whole of its model, where the files themselves do not say what belongs in them.

A load compares a state with the live model. A command has none, so it builds the model that the config describes on the
meta device. Only a class of transformers itself is built: never the code that comes with a checkpoint, and no class that
would turn to the Hub or to timm.
"""

from __future__ import annotations

import json
import logging
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..files.hub import read_config
from ..files.hub_shards import SHARD_FILES, read_hub_shards
from ..files.single import damaged
from ..files.storage import Location
from .config import CONFIG


# An implementation, as of attention, may be a kernel from the Hub, and a `backbone` is looked up there.
_NAMES_CODE = re.compile("auto_map|remote_code|implementation|^backbone$")
# The constructors of these models fetch a kernel from the Hub, or leave the work to timm.
_NEEDS_OTHER_CODE = re.compile("rwkv|yoso|mra|timm|gemma3n", re.IGNORECASE)


class Gaps(NamedTuple):
    """The names of a model's weights that the files lack, and of those that are smaller there."""

    missing: list[str]
    smaller: list[str]


def check_shards(folder: Location) -> str | None:
    """
    Raise if `folder` has `shard-*` files that are less than their model. If there is no telling, return that in words.
    Neither these files nor their names record the number of processes, and without the last the tensors only look smaller.
    """
    if not (paths := folder.glob(SHARD_FILES)):
        return None
    config = read_config(folder / CONFIG)
    if (gaps := find_gaps(read_hub_shards(folder, config.get("vocab_size")), config)) is None:
        return (
            f"Not checked: whether {paths[-1]} is the last of its files. They do not record their number, and "
            f"transformers cannot build their model from a {CONFIG} here to compare the shapes."
        )
    if names := gaps.smaller + gaps.missing:
        raise damaged(
            folder,
            f"it lacks some or all of {names[0]!r}, so one of its shard-* files is missing, or {CONFIG} is from another save.",
        )
    return None


def find_gaps(weights: Mapping[str, Any], config: Mapping[str, Any]) -> Gaps | None:
    """`None` if there is no telling, since the model cannot be built here, or `weights` are those of another class."""
    # A quantized model's files have other names and shapes than its class does.
    if not config.get("architectures") or "quantization_config" in config:
        return None
    saved_names = list(weights)
    try:
        from ..pipeline.pretrained import transformers_adapter

        with _quiet():
            model = _empty_model(config)
            own = model.state_dict(keep_vars=True)
            if weights.keys() - own.keys():
                weights = transformers_adapter.converted(weights, model, own)
    except Exception:
        # transformers 5 may not be installed, and a model's constructor may raise anything.
        return None
    # One name of a tied weight is enough.
    found = {id(own[name]) for name in weights if name in own}
    missing = {name for name, tensor in own.items() if id(tensor) not in found}
    # The config of a model with a head also goes with its body alone, as `AutoModel` saves that.
    body = f"{model.base_model_prefix}."
    if any(name.startswith(body) for name in own) and not any(name.startswith(body) for name in saved_names):
        missing = {name for name in missing if name.startswith(body)}
    unused, unsaved = transformers_adapter.ignored(model, weights.keys() - own.keys(), missing)
    if weights.keys() - own.keys() - set(unused):
        return None
    smaller = [name for name in own if name in weights and math.prod(weights[name].shape) < own[name].numel()]
    return Gaps(sorted(missing.difference(unsaved)), smaller)


def _empty_model(config: Mapping[str, Any]) -> torch.nn.Module:
    import transformers

    name = config["architectures"][0]
    if _NEEDS_OTHER_CODE.match(name):
        raise TypeError(f"`{name}` needs code from outside transformers.")
    cls = getattr(transformers, name)
    if not issubclass(cls, transformers.PreTrainedModel) or not _has_fixed_parts(cls.config_class):
        raise TypeError(f"`{name}` is not a model of fixed parts.")
    options = json.loads(json.dumps(config), object_hook=_without_code)
    with torch.device("meta"):
        return cls(cls.config_class.from_dict(options))


def _has_fixed_parts(config_class: Any) -> bool:
    """A part that may be any model, such as a backbone, has an `AutoConfig`. Even its default may be a model of timm's."""
    return config_class.__name__ != "AutoConfig" and all(map(_has_fixed_parts, config_class.sub_configs.values()))


def _without_code(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that name code, and the names of repositories."""
    if _NEEDS_OTHER_CODE.match(str(options.get("model_type"))):
        raise TypeError("A part of the model needs code from outside transformers.")
    return {
        key: value
        for key, value in options.items()
        if not (_NAMES_CODE.search(key) or (isinstance(value, str) and "/" in value))
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers remarks on a config is of no use here, and may repeat the file's text on the terminal."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
