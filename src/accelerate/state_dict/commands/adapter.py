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
Cuts a PEFT adapter out of the state of the model that it was trained in.

In that state a weight is called `base_model.model.q_proj.lora_A.default.weight`, and the base model may be there too.
PEFT's own file has only the adapter, without its name `default`. PEFT needs the live model to work that out, so this module
goes by the names alone, for the methods whose file is no more than that: LoRA, DoRA and IA3.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from .contents import identity
from .terminal import counted


# In a model, the name of an adapter follows each of these.
_HOLDERS = "lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|modules_to_save|trainable_tokens_delta"
_ADAPTER_WEIGHT = re.compile(
    rf"(?P<module>.*)\.(?P<holder>{_HOLDERS})\.(?!weight$|bias$)(?P<adapter>[^.]+)(?P<rest>.*)"
)
_PREFIX, _DEFAULT = "base_model.model.", "default"


def adapter_weights(
    weights: Mapping[str, Any], trained: Collection[str], config: Mapping[str, Any]
) -> dict[str, Any] | None:
    """
    What PEFT would save of `weights`, or `None` if they have no adapter. `trained` has the names that the checkpoint's
    optimizers step, and `config` is the adapter's, or `{}`.
    """
    matches = {name: match for name in weights if (match := _ADAPTER_WEIGHT.fullmatch(name))}
    for name in weights.keys() - matches.keys():
        if name.startswith(("base_model.", "prompt_encoder.")) and _DEFAULT in name.split("."):
            raise ValueError(
                f"{name!r} is of a PEFT method that only PEFT can write. Load the checkpoint into the model, and call "
                "its `save_pretrained`."
            )
    if not matches:
        return None
    adapters = sorted({match["adapter"] for match in matches.values()})
    if len(adapters) > 1 and _DEFAULT not in adapters:
        raise ValueError(
            f"The model has the adapters {adapters}. Load the checkpoint into the model, and call its `save_pretrained`."
        )
    adapter = _DEFAULT if _DEFAULT in adapters else adapters[0]

    # A state that lacks the wrapped layers' own weights was saved without its frozen parameters, so all of it is wanted.
    has_base = any(name.endswith(".base_layer.weight") for name in weights)
    trains_biases = config.get("bias", "none") != "none"
    kept, seen = {}, set()
    for name, match in matches.items():
        # PEFT ties the output layer's trained tokens to the input layer's, and saves them once.
        is_tied = match["holder"] == "trainable_tokens_delta" and identity(weights[name]) in seen
        if match["adapter"] == adapter and not is_tied:
            kept[_name_in_file(match)] = weights[name]
            seen.add(identity(weights[name]))
    for name in weights.keys() - matches.keys():
        if not has_base or name in trained or (trains_biases and name.endswith(".bias")):
            kept[name] = weights[name]
    if left_out := len(weights) - len(kept):
        warnings.warn(f"Only the adapter {adapter!r} was exported, and not the other {counted(left_out, 'tensor')}.")
    # A model that got its adapter from `add_adapter` has no wrapper, and PEFT's file has the wrapper's prefix all the same.
    return {_PREFIX + name.removeprefix(_PREFIX): kept[name] for name in sorted(kept)}


def _name_in_file(match: re.Match[str]) -> str:
    if match["holder"] == "modules_to_save":
        return match["module"] + match["rest"]
    if match["holder"] == "lora_magnitude_vector":
        return f"{match['module']}.{match['holder']}"
    return f"{match['module']}.{match['holder']}{match['rest']}"
