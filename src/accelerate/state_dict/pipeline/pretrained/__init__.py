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

transformers and PEFT rename, stack and leave out weights when they save, and undo that when they load. The adapters here
ask each library what it would do, without letting it touch the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ....utils import compare_versions
from ...errors import StateMismatchError
from ...format.layout import HEADER, Path, at
from ...format.placements import header_of
from ...format.stored import ADAPTER, LIBRARY, PEFT, SCALING
from ...format.tree import find
from ...objects.context import LoadContext
from ...torch_adapter import module_versions, plain_entries, with_module_versions


def is_pretrained(state: Any) -> bool:
    """Whether `read_state_dict` has marked `state` as a library's weights."""
    return bool(find(module_versions(state), (HEADER, LIBRARY)))


class Converted(NamedTuple):
    state: Mapping[str, Any]
    # The keys that the model's library passes over: those that only the files have, and those that only the model has.
    unused: list[str]
    unsaved: list[str]


def convert(state: Mapping[str, Any], model: nn.Module, path: Path, ctx: LoadContext) -> Converted:
    """Nothing here communicates, reads a tensor's data, or changes the model."""
    header = header_of(state)
    versions = {key: entry for key, entry in module_versions(state).items() if key != HEADER}
    state = with_module_versions(state, versions) if versions else dict(state)
    index, bare = ctx.index(model), ctx.engine.unwrapped(model)
    with ctx.engine.exposed(model):
        live = {index.bare(key): tensor for key, tensor in plain_entries(model)}
    fits = all(key in live and getattr(value, "shape", None) == _shape(live[key]) for key, value in state.items())
    try:
        if header[LIBRARY] == PEFT and hasattr(bare, "peft_config"):
            from . import peft_adapter

            adapter = peft_adapter.adapter_for(bare, header.get(ADAPTER))
            peft_adapter.check_scaling(bare, adapter, header.get(SCALING, {}))
            state = state if fits else peft_adapter.renamed(state, bare, adapter, index, live)
            # An adapter's file has none of the base model's buffers.
            return Converted(state, [], [name for name in live if name in index.buffers and name not in state])
        if header[LIBRARY] != PEFT and _is_transformers_model(bare):
            from . import transformers_adapter

            state = state if fits else transformers_adapter.converted(state, bare, live)
            unused, unsaved = transformers_adapter.ignored(
                bare, state.keys() - live.keys(), live.keys() - state.keys()
            )
            return Converted({k: v for k, v in state.items() if k not in unused} if unused else state, unused, unsaved)
    except (ValueError, RuntimeError, LookupError, AttributeError) as error:
        why = error if isinstance(error, StateMismatchError) else f"{type(error).__name__}: {error}"
        raise StateMismatchError(
            at(path, f"{header[LIBRARY]} cannot convert these weights for this model, and nothing was loaded. {why}")
        ) from error
    return Converted(state, [], [])


def _shape(tensor: torch.Tensor) -> torch.Size | None:
    return None if nn.parameter.is_lazy(tensor) else tensor.shape


def _is_transformers_model(model: nn.Module) -> bool:
    # By name, so that no other model makes us import transformers. Before version 5 it has no conversions to ask for.
    bases = {(cls.__module__, cls.__name__) for cls in type(model).__mro__}
    return ("transformers.modeling_utils", "PreTrainedModel") in bases and compare_versions("transformers", ">=", "5")
