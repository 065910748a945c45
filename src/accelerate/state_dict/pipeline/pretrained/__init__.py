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
Gives the weights in a library's files the names and shapes of the live model.

transformers, diffusers and PEFT rename, stack and leave out weights when they save, and undo that when they load. The
adapters here ask each library what it would do, without letting it touch the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ....utils import compare_versions
from ...errors import StateMismatchError
from ...format.layout import HEADER, Path, at
from ...format.placements import header_of
from ...format.stored import ADAPTER, FROM_TRAINING, LIBRARY, PEFT, SCALING
from ...format.tree import find
from ...objects.context import LoadContext
from ...objects.model.quantized import quantized_layers
from ...objects.names import ModelIndex
from ...torch_adapter import module_versions, plain_entries, with_module_versions
from . import diffusers_adapter, peft_names


# In the header of an adapter: the caller knows that the model has its base weights, so skipping them needs no warning.
HAS_BASE = "has_base"
_NO_ADAPTER = (
    "The state has only the base model's weights, and no adapter. To start a new adapter on them, load the model alone "
    "from a `save_pretrained` folder. To resume, load the adapter's folder."
)
_NO_BASE = (
    "an adapter's file does not have the base model. Load that separately. `trainable_only=True` avoids this warning."
)
_NEW_ADAPTER = "a base model's files have no adapter. An adapter on the meta device has no values until you load or initialize it."


def is_pretrained(state: Any) -> bool:
    """Whether `read_state_dict` has marked `state` as a library's weights."""
    return bool(find(module_versions(state), (HEADER, LIBRARY)))


@dataclass
class Converted:
    state: Mapping[str, Any]
    # The keys that the model's library passes over: those that only the files have, and those that only the model has.
    unused: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    # How the warning about `unsaved` ends, or `None` for no warning.
    why_unsaved: str | None = "the model's library does not save them."
    # The weights that the library ties to another one, unless the files have different values for the two.
    ties: dict[str, str] = field(default_factory=dict)
    # The entries of PEFT's `modules_to_save` that get a base model's values, each with the name of its original.
    copies: dict[str, str] = field(default_factory=dict)
    # Likely causes, in case the load fails.
    hints: list[str] = field(default_factory=list)


def convert(state: Mapping[str, Any], model: nn.Module, path: Path, only_models: bool, ctx: LoadContext) -> Converted:
    """
    `only_models` says that the load has no other kind of target. Nothing here communicates, reads a tensor's data, or
    changes the model.
    """
    header = header_of(state)
    versions = {key: entry for key, entry in module_versions(state).items() if key != HEADER}
    state = with_module_versions(state, versions) if versions else dict(state)
    index, bare = ctx.index(model), ctx.engine.unwrapped(model)
    with ctx.engine.exposed(model):
        live = {index.bare(key): tensor for key, tensor in plain_entries(model)}
    has_adapters = bool(getattr(bare, "peft_config", None))
    try:
        if header[LIBRARY] == PEFT:
            return _adapter(state, header, bare, index, live, ctx) if has_adapters else Converted(state)
        if has_adapters and peft_names.is_base_model(state):
            is_fresh_start = only_models and not (ctx.trainable_only or header.get(FROM_TRAINING))
            return _base_model(state, bare, index, live, is_fresh_start)
        return _model(state, bare, index, live)
    except (ValueError, RuntimeError, LookupError, AttributeError) as error:
        why = error if isinstance(error, StateMismatchError) else f"{type(error).__name__}: {error}"
        raise StateMismatchError(
            at(path, f"These weights cannot be converted for this model, and nothing was loaded. {why}")
        ) from error


def _model(state: Mapping[str, Any], model: Any, index: ModelIndex, live: Mapping[str, torch.Tensor]) -> Converted:
    """The weights as the model's own `from_pretrained` would take them."""
    unused: list[str] = []
    unsaved: list[str] = []
    ties = {}
    # Before version 5, transformers has no conversions to ask for.
    if _inherits(model, "transformers", "PreTrainedModel") and compare_versions("transformers", ">=", "5"):
        from . import transformers_adapter

        if not all(key in live and getattr(value, "shape", None) == _shape(live[key]) for key, value in state.items()):
            state = transformers_adapter.converted(state, model, live)
        unused, unsaved = transformers_adapter.ignored(model, state.keys() - live.keys(), live.keys() - state.keys())
        ties = transformers_adapter.ties(model)
    elif _inherits(model, "diffusers", "ModelMixin") and state.keys() - live.keys():
        state = diffusers_adapter.renamed(state, model, index)
        unused = diffusers_adapter.ignored(model, state.keys() - live.keys())
    return Converted(
        {k: v for k, v in state.items() if k not in unused} if unused else state, unused, unsaved, ties=ties
    )


def _adapter(
    state: Mapping[str, Any],
    header: Mapping[str, Any],
    model: Any,
    index: ModelIndex,
    live: Mapping[str, torch.Tensor],
    ctx: LoadContext,
) -> Converted:
    """An adapter's weights, for a model that has such an adapter."""
    from . import peft_adapter

    # FSDP and DeepSpeed may have saved the weights under the model's own names.
    adapters = {adapter for key in state if key in live for adapter in peft_names.adapters_in(key, model)}
    has_own_names = bool(adapters)
    if header.get(SCALING) or not has_own_names:
        adapter = peft_adapter.adapter_for(model, header.get(ADAPTER))
        peft_adapter.check_scaling(model, adapter, diffusers_adapter.own_options(header.get(SCALING, {}), state))
    if not has_own_names:
        state = peft_adapter.renamed(diffusers_adapter.lora_as_in_peft(state, live), model, adapter, index, live)
        adapters = {adapter}
    # What the adapter leaves as it is: the base model's frozen weights and its buffers, and other adapters that are frozen.
    frozen = [
        name
        for name, tensor in live.items()
        if name in index.buffers or not (tensor.requires_grad or adapters & peft_names.adapters_in(name, model))
    ]
    if not ctx.trainable_only:
        # A quantized weight's scales are entries of their own. DeepSpeed saves them even where it leaves the weight out.
        layers = quantized_layers(index, {name: live[name] for name in frozen if name not in state}, ())
        scales = dict.fromkeys(name for layer in layers.values() for name in layer.entries)
        state, frozen = {name: value for name, value in state.items() if name not in scales}, [*frozen, *scales]
    why = None if header.get(HAS_BASE) else _NO_BASE
    converted = Converted(state, unsaved=[name for name in frozen if name not in state], why_unsaved=why)
    if ctx.trainable_only and any(name in state and name not in index.buffers for name in frozen):
        converted.hints.append(
            "The adapter was saved with frozen weights, such as resized embeddings, which `strict=False` would drop. "
            "Load it without `trainable_only=True`."
        )
    return converted


def _base_model(
    state: Mapping[str, Any], model: Any, index: ModelIndex, live: Mapping[str, torch.Tensor], is_fresh_start: bool
) -> Converted:
    """A base model's weights, for a model with adapters. The result is that of loading them before PEFT wraps them."""
    peft_names.require_independent_adapters(model, index)
    own = peft_names.base_entries(live)
    base_live = {name: live[wrapped] for name, wrapped in own.items()}
    base = _model(state, model.get_base_model() if hasattr(model, "get_base_model") else model, index, base_live)
    # The files have a tied weight once, and PEFT may have copied it under another of its names.
    tied = {name: base.state[source] for name, source in base.ties.items() if name in own and source in base.state}
    weights = {own.get(name, name): value for name, value in {**tied, **base.state}.items()}
    # PEFT starts each of its `modules_to_save` as a copy.
    copies = {copy: name for copy, name in peft_names.copied_entries(live).items() if name in weights}
    weights |= {copy: weights[name] for copy, name in copies.items()}

    converted = Converted(weights, base.unused, [own[name] for name in base.unsaved], copies=copies)
    converted.ties = {own[name]: own[source] for name, source in base.ties.items() if name in own and source in own}
    # Were a resume to go on with a new adapter, it would lose all that it had learned.
    if is_fresh_start:
        converted.unsaved += peft_names.added_entries(live)
        converted.why_unsaved = _NEW_ADAPTER
        if copies:
            converted.why_unsaved = (
                f"{_NEW_ADAPTER} Its `modules_to_save`, such as {min(copies)}, now have the base model's values."
            )
    else:
        converted.hints.append(_NO_ADAPTER)
    return converted


def _shape(tensor: torch.Tensor) -> torch.Size | None:
    return None if nn.parameter.is_lazy(tensor) else tensor.shape


def _inherits(model: nn.Module, library: str, name: str) -> bool:
    # By name, so that no other model makes us import the library.
    return any(cls.__name__ == name and cls.__module__.startswith(f"{library}.") for cls in type(model).__mro__)
