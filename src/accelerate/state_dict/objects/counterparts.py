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
Finds and checks the live counterparts of a saved state: the values that an object has under the same keys.

`place.py` goes by them to put each saved tensor on the right device, with the right sharding.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..format.layout import Path
from ..format.tree import dicts_with, find, is_composite, is_dense, rebuild
from ..geometry.composite import Composite
from ..geometry.shard import SavedTensor
from .context import LoadContext


# The search through an object stops here, since the object may also refer to a whole dataset.
_MAX_OBJECTS = 100_000


def held_by(root: object) -> Iterator[Any]:
    """`root` and the objects that it refers to, nearest first. Runs none of their code."""
    queue, seen = [root], {id(root)}
    for obj in queue:
        yield obj
        if len(queue) < _MAX_OBJECTS and not issubclass(type(obj), (type, ModuleType, FunctionType, torch.Tensor)):
            new = {
                id(other): other for other in gc.get_referents(obj) if gc.is_tracked(other) and id(other) not in seen
            }
            seen.update(new)
            queue += new.values()


def counterparts(obj: Any, saved: Any, ctx: LoadContext) -> Any:
    """
    `obj.state_dict()`, with a counterpart for the slots that an optimizer inside the object has not made yet.

    A fresh optimizer has no moments, so nothing would say that the saved ones must be sharded. The sharded parameter
    stands in for each such slot. This needs no header, and so also serves a state from another engine.
    """
    paths = [(*path, "state") for path in dicts_with(saved, "param_groups")]
    if not paths:
        return obj.state_dict()
    # By the `id` of each `"state"` dict that an optimizer returns: that dict, and the parameter for each of its keys.
    packed: dict[int, tuple[dict[Any, Any], dict[Any, torch.Tensor]]] = {}

    def remember_parameters(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        pairs = (zip(a["params"], b["params"]) for a, b in zip(state["param_groups"], optimizer.param_groups))
        sharded = {
            key: ctx.replacements.get(id(p), p)
            for group in pairs
            for key, p in group
            if ctx.engine.tensors.is_distributed(p)
        }
        packed[id(state["state"])] = state["state"], sharded

    with ExitStack() as hooks:
        for held in held_by(obj):
            if issubclass(type(held), torch.optim.Optimizer):
                # A wrapper that never ran torch's constructor takes no hooks.
                with suppress(AttributeError):
                    hooks.enter_context(held.register_state_dict_post_hook(remember_parameters, prepend=True))
        live = obj.state_dict()

    for path in paths:
        by_key, parameters = packed.get(id(find(live, path)), ({}, {}))
        for key, parameter in parameters.items():
            slots = find(saved, (*path, key))
            if isinstance(slots, dict) and parameter.shape:
                alike = [
                    k
                    for k, v in slots.items()
                    if isinstance(v, (SavedTensor, Composite)) and v.shape == parameter.shape
                ]
                by_key[key] = {**dict.fromkeys(alike, parameter), **by_key.get(key, {})}
    return live


def check_counterparts(saved: Any, live: Any, path: Path, ctx: LoadContext) -> None:
    """
    Report each saved tensor that cannot be sharded like its counterpart. A tensor that is not sharded may have grown or
    shrunk, as a replay buffer does, so its owner is the judge of its shape.
    """

    def check(value: Any, where: Path) -> None:
        counterpart = find(live, where[len(path) :])
        is_distributed = ctx.engine.tensors.is_distributed(counterpart)
        if isinstance(value, SavedTensor) and is_dense(counterpart):
            if not ctx.engine.tensors.has_parts(counterpart):
                # This raises for a tensor that cannot be loaded, such as a view of a weight that DeepSpeed manages.
                ctx.leaf(counterpart, where)
            if is_distributed:
                ctx.report.fits(value, counterpart.shape, counterpart.dtype, where)
        elif isinstance(value, Composite) and is_distributed and value.shape != counterpart.shape:
            ctx.report.mismatch(where, f"has shape {value.shape} in the state, and {counterpart.shape} here.")

    rebuild(saved, check, path, stop=is_composite)
