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
from collections.abc import Collection, Mapping
from typing import Any


# In a model, the name of an adapter follows each of these.
_HOLDERS = "lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|modules_to_save|trainable_tokens_delta"
_ADAPTER_WEIGHT = re.compile(
    rf"(?P<module>.*)\.(?P<holder>{_HOLDERS})\.(?!weight$|bias$)(?P<adapter>[^.]+)(?P<rest>.*)"
)
# What the models of transformers call their input and output embeddings, with the wrappers that PEFT may add.
_EMBEDDINGS = "embed_tokens|embed_in|embed_out|tok_embeddings|word_embeddings|wte|shared|lm_head|decoder"
_EMBEDDING = re.compile(rf"(.*\.)?({_EMBEDDINGS})(\.token_adapter)?(\.base_layer)?\.(weight|bias)")
_PREFIX, _DEFAULT = "base_model.model.", "default"
_ADVICE = "Load the checkpoint into the model, and call its `save_pretrained`."


def has_adapter(weights: Collection[str]) -> bool:
    """Whether `weights` have an adapter under the names of a live model. In PEFT's file it has others."""
    return any(map(_ADAPTER_WEIGHT.fullmatch, weights))


def require_known_method(weights: Collection[str]) -> None:
    for name in weights:
        is_of_adapter = name.startswith(("base_model.", "prompt_encoder.")) and _DEFAULT in name.split(".")
        if is_of_adapter and not _ADAPTER_WEIGHT.fullmatch(name):
            raise ValueError(f"{name!r} is of a PEFT method that only PEFT can write. {_ADVICE}")


def adapter_weights(
    weights: Mapping[str, Any], stepped: Collection[Any], config: Mapping[str, Any], in_file: Collection[str] | None
) -> dict[str, Any]:
    """
    What PEFT's file needs of `weights`, which have an adapter. `stepped` has the parameters that were trained, `config`
    is the adapter's, and `in_file` has the keys of a file that PEFT has written for this model, if there is one.
    """
    matches = {name: match for name in weights if (match := _ADAPTER_WEIGHT.fullmatch(name))}
    adapters = sorted({match["adapter"] for match in matches.values()})
    if len(adapters) > 1 and _DEFAULT not in adapters:
        raise ValueError(f"The model has the adapters {adapters}. {_ADVICE}")
    adapter = _DEFAULT if _DEFAULT in adapters else adapters[0]
    kept = {
        _prefixed(_name_in_file(match)): weights[name]
        for name, match in matches.items()
        if match["adapter"] == adapter
    }

    # Of the base model, keep all that may differ from the pretrained one. Too much only makes the file larger.
    others = [name for name in weights if name not in matches]
    has_frozen = any(".base_layer." in name and not name.endswith(".bias") for name in others)
    # If an optimizer only numbers its parameters, and has more than the adapters, there is no telling which they are.
    has_unknown = sum(type(key) is int for key in stepped) > len(matches)
    for name in others:
        is_trained = name in stepped or (config.get("bias", "none") != "none" and name.endswith(".bias"))
        # Embeddings get new rows when tokens are added, even if they stay frozen. Only PEFT knows their earlier size.
        may_be_resized = _EMBEDDING.fullmatch(name) if in_file is None else _prefixed(name) in in_file
        if not has_frozen or has_unknown or is_trained or may_be_resized:
            kept[_prefixed(name)] = weights[name]
    return kept


def _prefixed(name: str) -> str:
    # A model that got its adapter from `add_adapter` has no wrapper, and PEFT's file has the wrapper's prefix all the same.
    return _PREFIX + name.removeprefix(_PREFIX)


def _name_in_file(match: re.Match[str]) -> str:
    if match["holder"] == "modules_to_save":
        return match["module"] + match["rest"]
    if match["holder"] == "lora_magnitude_vector":
        return f"{match['module']}.{match['holder']}"
    return f"{match['module']}.{match['holder']}{match['rest']}"
