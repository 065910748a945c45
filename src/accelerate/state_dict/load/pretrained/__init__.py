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
"""Weights as a library has written them, under the names and in the shapes of the live model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ....utils import compare_versions
from ...errors import StateMismatchError
from ...format.layout import HEADER, Path, at, show
from ...format.placements import header_of
from ...format.stored import LIBRARY, PEFT, SCALING
from ...format.tree import find
from ...objects.base import LoadPlan, Target
from ...objects.context import LoadContext
from ...objects.model import ModelTarget
from ...torch_adapter import module_versions, plain_entries, with_module_versions
from ..base import BaseLoad
from ..source import BaseSource, Outline


class _Outline(Outline):
    def __init__(self) -> None:
        super().__init__()
        # The keys of models that their library does not save.
        self.unsaved: list[Path] = []


class PretrainedSource(BaseSource):
    outline: _Outline

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.outline = _Outline()

    def state_for(self, target: Target, state: Any) -> Any:
        if isinstance(target, ModelTarget) and find(module_versions(state), (HEADER, LIBRARY)):
            state, unused, unsaved = convert(state, header_of(state), target.obj, target.path, self.ctx)
            self.outline.skipped.update({(*target.path, key): None for key in unused})
            self.outline.unsaved += [(*target.path, key) for key in unsaved]
        return super().state_for(target, state)


class PretrainedLoad(BaseLoad):
    def check(self, outline: Outline) -> dict[Target, LoadPlan]:
        plans = super().check(outline)
        _excuse(cast(_Outline, outline).unsaved, self)
        return plans


def _excuse(unsaved: list[Path], ctx: LoadContext) -> None:
    """Those of `unsaved` that no tied weight has stood in for are skipped, not missing."""
    result, keys = ctx.report.result, set(map(show, unsaved))
    if skipped := [key for key in result.missing_keys if key in keys]:
        result.missing_keys = [key for key in result.missing_keys if key not in keys]
        result.skipped_keys += skipped
        ctx.warnings.append(
            f"{len(skipped)} entries, such as {skipped[0]}, were skipped and stay as they are, since the model's "
            "library does not save them."
        )


class Converted(NamedTuple):
    state: Mapping[str, Any]
    # The keys that the model's library passes over: those that only the files have, and those that only the model has.
    unused: list[str]
    unsaved: list[str]


def convert(state: Mapping[str, Any], header: Any, model: nn.Module, path: Path, ctx: LoadContext) -> Converted:
    """`header` is the one that `read_state_dict` gave `state`. Nothing here communicates, or changes the model."""
    versions = {key: entry for key, entry in module_versions(state).items() if key != HEADER}
    state = with_module_versions(state, versions) if versions else dict(state)
    index, bare = ctx.index(model), ctx.engine.unwrapped(model)
    with ctx.engine.exposed(model):
        live = {index.bare(key): tensor for key, tensor in plain_entries(model)}
    fits = all(key in live and getattr(value, "shape", None) == _shape(live[key]) for key, value in state.items())
    try:
        if header[LIBRARY] == PEFT and hasattr(bare, "peft_config"):
            from . import peft_adapter

            peft_adapter.check_scaling(bare, header.get(SCALING, {}))
            state = state if fits else peft_adapter.renamed(state, bare, index, live)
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


def _shape(tensor: torch.Tensor) -> Any:
    return None if nn.parameter.is_lazy(tensor) else tensor.shape


def _is_transformers_model(model: nn.Module) -> bool:
    # By name, so that no other model makes us import transformers. Before version 5 it has no conversions to ask for.
    bases = {(cls.__module__, cls.__name__) for cls in type(model).__mro__}
    return ("transformers.modeling_utils", "PreTrainedModel") in bases and compare_versions("transformers", ">=", "5")
