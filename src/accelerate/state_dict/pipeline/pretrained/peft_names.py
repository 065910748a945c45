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
Tells the entries of a base model from those that PEFT has added, by their names, as of PEFT 0.22.0.

    base_model.model.q_proj.base_layer.weight             the base model's `q_proj.weight`
    base_model.model.q_proj.lora_A.default.weight         added for the adapter "default"
    base_model.model.head.original_module.weight          the base model's `head.weight`
    base_model.model.head.modules_to_save.default.weight  the adapter's own copy of that

A model that has had an adapter put into it by `add_adapter` has the same names without the prefix.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from ...errors import StateMismatchError
from ...objects.names import ModelIndex, without_peft_layers


PREFIX = "base_model.model."
# The values of `init_lora_weights` that leave the base model's weights as they are.
PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")
_ADDED = re.compile(r"\.(lora_\w+|ia3_l)\.")
_COPY = re.compile(r"\.modules_to_save\.[^.]+")


def adapters_in(name: str, model: Any) -> set[str]:
    """The adapters of `model` that the entry `name` belongs to."""
    return model.peft_config.keys() & name.split(".")


def is_base_model(keys: Collection[str]) -> bool:
    """Whether the saved `keys` are those of a model without adapters."""
    return not any(
        key.startswith("base_model.") or ".base_layer." in key or _ADDED.search(key) or _COPY.search(key)
        for key in keys
    )


def base_entries(live: Collection[str]) -> dict[str, str]:
    """For each name in the base model, the name that it has now."""
    names = [name for name in live if not (_ADDED.search(name) or _COPY.search(name))]
    return {without_peft_layers(name.removeprefix(PREFIX)): name for name in names}


def copied_entries(live: Collection[str]) -> dict[str, str]:
    """For each entry of `modules_to_save`, the name of its original."""
    return {name: _COPY.sub(".original_module", name) for name in live if _COPY.search(name)}


def added_entries(live: Collection[str]) -> list[str]:
    return [name for name in live if _ADDED.search(name)]


def require_independent_adapters(model: Any, index: ModelIndex) -> None:
    """
    Raise unless the base model's weights can be replaced under its adapters. Many methods compute an adapter from those
    weights when they wrap the model, as DoRA does, or change the weights, as PiSSA does.
    """
    for name, config in model.peft_config.items():
        is_independent = (
            config.peft_type in ("LORA", "IA3")
            and getattr(config, "init_lora_weights", True) in PLAIN_INITS
            and not getattr(config, "trainable_token_indices", None)
            and not getattr(config, "layer_replication", None)
            and not any(name in vars(module).get("lora_variant", ()) for _, module in index.modules)
            and not any(name in vars(module).get("merged_adapters", ()) for _, module in index.modules)
        )
        if not is_independent:
            raise StateMismatchError(
                f"They are a base model's, and the adapter {name!r} may have been derived from the weights that it "
                "has now, or merged into them. Load the base model first, and add the adapter afterwards."
            )
