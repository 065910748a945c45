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
meta device. Only a class of transformers itself is built, and never the code that comes with a checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...utils import compare_versions, is_transformers_available


class Gaps(NamedTuple):
    """The names of a model's weights that the files lack, and of those that have another shape there."""

    missing: list[str]
    misshapen: list[str]


def find_gaps(weights: Mapping[str, Any], config: Mapping[str, Any]) -> Gaps | None:
    """`None` if there is no telling, since the model cannot be built here, or `weights` are those of another class."""
    # A quantized model's files have other names and shapes than its class does.
    if not config.get("architectures") or "quantization_config" in config:
        return None
    if not (is_transformers_available() and compare_versions("transformers", ">=", "5")):
        return None
    from ..pipeline.pretrained import transformers_adapter

    try:
        model = _empty_model(config)
        own = model.state_dict(keep_vars=True)
        weights = transformers_adapter.converted(weights, model, own)
    except Exception:
        # A model's constructor may raise anything, as for a library that is not installed.
        return None
    # One name of a tied weight is enough.
    found = {id(own[name]) for name in weights if name in own}
    missing = {name for name, tensor in own.items() if id(tensor) not in found}
    unused, unsaved = transformers_adapter.ignored(model, weights.keys() - own.keys(), missing)
    if weights.keys() - own.keys() - set(unused):
        return None
    misshapen = [name for name in own if name in weights and tuple(weights[name].shape) != own[name].shape]
    return Gaps(sorted(missing.difference(unsaved)), misshapen)


def _empty_model(config: Mapping[str, Any]) -> torch.nn.Module:
    import transformers

    cls = getattr(transformers, config["architectures"][0])
    if not issubclass(cls, transformers.PreTrainedModel):
        raise TypeError(f"`{cls.__name__}` is not a model.")
    options = json.loads(json.dumps(config), object_hook=_without_code)
    with torch.device("meta"):
        return cls(cls.config_class.from_dict(options))


def _without_code(options: dict[str, Any]) -> dict[str, Any]:
    """These options can name code to download, such as a kernel for attention. None of them changes a weight's shape."""
    return {key: value for key, value in options.items() if key != "auto_map" and "implementation" not in key}
