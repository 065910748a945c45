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
"""The conversions and ignored keys of `from_pretrained`, as of transformers 5.27.1. It loads nothing here."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import deepspeed

from ...collector import collector_running
from ...engines.base import swapped
from ...errors import StateMismatchError
from ...format.stored import LazyViews, StoredTensor, in_memory
from ...geometry.boxes import whole
from ...torch_adapter import plain_entries
from .pieces import Pieces


# The saved keys that go into one conversion, each with the pattern that it matched, if any.
_Sources = list[tuple[str, Any]]


def unprepared(model: Any) -> Any:
    """
    A model like `model` on the meta device. transformers goes by the names of classes and modules and by the shapes of
    parameters, and an engine may have changed all three.
    """
    # FSDP2 gives a module a subclass of its class.
    cls: Any = next(c for c in type(model).__mro__ if "FSDPModule" not in (base.__name__ for base in c.__mro__))
    _, *others = inspect.signature(cls.__init__).parameters.values()
    if any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in others[1:]):
        # Only its user knows how to build another.
        return model
    # While transformers knows of a ZeRO-3 config, it partitions each inner model, and so waits for the other processes.
    without_zero = swapped([(vars(deepspeed), "_hf_deepspeed_config_weak_ref", None)])
    with without_zero, torch.device("meta"), torch.random.fork_rng(devices=[]):
        return cls(copy.deepcopy(model.config))


def converted(state: Mapping[str, Any], model: nn.Module, live: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """`live` has the model's entries by bare name. No tensor's data is read."""
    twin = unprepared(model)
    transforms = get_model_conversion_mapping(twin)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    # A pipeline stage has only some of the model's entries, and all stages must come to the same names.
    known = {**dict(plain_entries(twin)), **live}
    groups: dict[str, _Sources] = {}
    # In this order, which is that of the experts in a stack.
    for key in sorted(state, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, twin.base_model_prefix, known)
        if name not in known and (pattern or key in known):
            name, pattern = key, None
        groups.setdefault(name, []).append((key, pattern))

    # A load reads one tensor after the other, so only the latest conversion is worth its memory.
    @lru_cache(maxsize=1)
    @collector_running()
    def computed(name: str) -> dict[str, torch.Tensor]:
        return run(name, in_memory)

    def run(name: str, stand_in: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(by_pattern[groups[name][0][1]])
        for key, pattern in groups[name]:
            converter.add_tensor(name, key, pattern, stand_in(state[key]))
        outputs = converter.convert(name, model=twin, config=twin.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}

    def on_demand(name: str, key: str, like: torch.Tensor) -> StoredTensor:
        shape = tuple(like.shape)
        return StoredTensor(shape, like.dtype, whole(shape), LazyViews(1, lambda _: computed(name)[key]))

    result = {}
    for name, sources in groups.items():
        if any(pattern is None for _, pattern in sources):
            if len(sources) > 1:
                raise StateMismatchError(f"{sources[0][0]!r} and {sources[1][0]!r} both stand for {name!r}.")
            result[name] = state[sources[0][0]]
        elif _only_joins(by_pattern[sources[0][1]].operations):
            result.update({key: pieces.stored() for key, pieces in run(name, Pieces.of).items()})
        else:
            outputs = run(name, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
            result.update({key: on_demand(name, key, like) for key, like in outputs.items()})
    return result


def _only_joins(operations: Sequence[Any]) -> bool:
    """Whether they only stack and concatenate, as for the experts that are most of their model."""
    return all(type(operation) in (loading.MergeModulelist, loading.Concatenate) for operation in operations)


def ignored(model: Any, unexpected: set[str], missing: set[str]) -> tuple[list[str], list[str]]:
    """Those of each that `from_pretrained` does not report."""
    left = SimpleNamespace(unexpected_keys=set(unexpected), missing_keys=set(missing))
    if unexpected or missing:
        model._adjust_missing_and_unexpected_keys(left)
    return sorted(unexpected - left.unexpected_keys), sorted(missing - left.missing_keys)


def ties(model: Any) -> dict[str, str]:
    """For each weight that `from_pretrained` ties to another one: that one's name."""
    return dict(getattr(model, "all_tied_weights_keys", {}))
