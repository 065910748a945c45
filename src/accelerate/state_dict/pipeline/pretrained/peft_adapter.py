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
"""The names that PEFT gives an adapter's weights when it loads them, as of PEFT 0.22.0."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft import set_peft_model_state_dict
from torch import nn

from ...errors import StateMismatchError
from ...objects.names import ModelIndex
from .peft_names import PLAIN_INITS, PREFIX


class _ModelProxy:
    """
    What PEFT is given in place of the model. It has the bare model's shapes and its names after `prefix`, and keeps what
    it is to load. An adapter whose load does more than rename, such as resizing the model, fails on an attribute
    that is not here.
    """

    def __init__(self, model: Any, index: ModelIndex, live: Mapping[str, torch.Tensor], prefix: str) -> None:
        self.model, self.peft_config = model, copy.deepcopy(model.peft_config)
        self.config = getattr(model, "config", None)
        self.base_model_prefix = getattr(model, "base_model_prefix", "")
        # Of a wrapper and its module, which have one bare name, the module comes last.
        self.by_name = {(prefix + name).removesuffix("."): module for name, module in index.modules}
        self.entries = {
            prefix + name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in live.items()
        }
        self.loaded: dict[str, Any] = {}

    def get_base_model(self) -> Any:
        from .transformers_adapter import unprepared

        return unprepared(self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model)

    def get_submodule(self, name: str) -> nn.Module:
        return self.by_name[name]

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return iter(self.by_name.items())

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.entries.items())

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self.entries)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        self.loaded = dict(state)


def adapter_for(model: Any, saved_name: str | None) -> str:
    """The name of the model's adapter that a file is for."""
    names = list(model.peft_config)
    if saved_name is not None:
        if saved_name not in names:
            raise StateMismatchError(f"The adapter was saved as {saved_name!r}, and the model has {names}.")
        return saved_name
    if len(names) > 1:
        active = getattr(model, "active_adapters", names)
        names = list(active() if callable(active) else active)
    if len(names) != 1:
        raise StateMismatchError(f"The file is for one adapter, and {names} are active. Call `set_adapter` first.")
    return names[0]


def check_scaling(model: Any, adapter: str, saved: Mapping[str, Any]) -> None:
    """The same weights would be another adapter under other options."""
    config = model.peft_config[adapter]
    for option, value in saved.items():
        live = getattr(config, option, value)
        if option == "alpha_pattern":
            # Where PEFT has turned targeted modules into fused experts, it has added patterns of its own.
            fused = getattr(config, "target_parameters", None)
            live = {pattern: alpha for pattern, alpha in (live or {}).items() if pattern in value or not fused}
        if option == "init_lora_weights" and live in PLAIN_INITS and value in PLAIN_INITS:
            # Any other, such as PiSSA's, changes the base model's weights, and the adapter fits only those.
            continue
        if live != value:
            raise StateMismatchError(
                f"The adapter was saved with `{option}={value}`, and this one has {live}. Build it from the "
                "folder's `adapter_config.json`."
            )


def renamed(
    state: Mapping[str, Any], model: Any, adapter: str, index: ModelIndex, live: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    config = model.peft_config[adapter]
    # For these two, PEFT would write to the live modules without going through the proxy.
    if config.is_prompt_learning:
        name = f"prompt_encoder.{adapter}.embedding.weight"
        return {name if key == "prompt_embeddings" else key: value for key, value in state.items()}
    if config.peft_type == "SHIRA":
        raise StateMismatchError("Its indices are in no state dict. Load it with PEFT before `prepare`.")
    # Files and models both come with and without the prefix, and PEFT finds `modules_to_save` only where they agree.
    prefix = "" if any(name.startswith(PREFIX) for name in live) else PREFIX
    proxy = _ModelProxy(model, index, live, prefix)
    try:
        set_peft_model_state_dict(proxy, {PREFIX + k.removeprefix(PREFIX): v for k, v in state.items()}, adapter)
    except KeyError as error:
        raise StateMismatchError(
            f"The adapter trains {error}, and the file lacks it. Build it from the folder's `adapter_config.json`."
        ) from None
    return {name.removeprefix(prefix): value for name, value in proxy.loaded.items()}
