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
"""The renames and ignored keys of diffusers' `from_pretrained` and `load_lora_adapter`, as of diffusers 0.44.0."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from ...errors import StateMismatchError
from ...objects.names import ModelIndex
from .peft_names import PREFIX


# What a pipeline's `save_lora_weights` puts before the names of each of its models.
_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d)?\.")


def renamed(state: Mapping[str, Any], model: Any, index: ModelIndex) -> dict[str, Any]:
    """Older files, such as the VAE of Stable Diffusion, have other names in their attention blocks."""
    # diffusers finds those blocks by walking the modules, where it would meet an engine's wrappers. So it gets a flat list.
    blocks = [
        (prefix.removesuffix("."), SimpleNamespace(_from_deprecated_attn_block=True, named_children=list))
        for prefix, module in index.modules
        if vars(module).get("_from_deprecated_attn_block")
    ]
    state = dict(state)
    type(model)._fix_state_dict_keys_on_load(SimpleNamespace(named_children=lambda: blocks), state)
    return state


def ignored(model: Any, unexpected: Collection[str]) -> list[str]:
    """Those that `from_pretrained` does not report."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return sorted(key for key in unexpected if any(re.search(pattern, key) for pattern in patterns))


def own_options(options: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """A pipeline saves an adapter's options for each component. These are the ones for the weights in `state`."""
    found = {}
    for key, value in options.items():
        component, _, option = key.rpartition(".")
        if not component or all(name.startswith(f"{component}.") for name in state):
            found[option] = value
    return found


def lora_as_in_peft(state: Mapping[str, Any], live: Collection[str]) -> Mapping[str, Any]:
    """`state` with PEFT's names, if it is from `save_lora_weights`. Any other adapter has those already."""
    matches = [_COMPONENT.match(key) for key in state]
    components = sorted({match[0] for match in matches if match})
    # A model may have a part of its own with such a name, as GPT-2 has.
    if state and all(matches) and not any(name.removeprefix(PREFIX).startswith(tuple(components)) for name in live):
        if len(components) > 1:
            raise StateMismatchError(
                f"The file has an adapter for each of {components}. Load them with the pipeline's `load_lora_weights`, "
                "or delete the other models' keys from the dict."
            )
        state = {key.removeprefix(components[0]): value for key, value in state.items()}
    if any(".lora_linear_layer." in key for key in state):
        from diffusers.utils import convert_state_dict_to_peft

        return convert_state_dict_to_peft(state)
    if any("lora.down." in key for key in state):
        from diffusers.utils import convert_unet_state_dict_to_peft

        return convert_unet_state_dict_to_peft(state)
    return state
