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
"""What a user's object holds beside its state, which tells how to shard the tensors that it has not made yet."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..format.tree import dicts_with, find
from .context import LoadContext


# An object may also refer to a whole dataset.
_MAX_OBJECTS = 100_000


def held_by(root: Any) -> Iterator[Any]:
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
    `obj.state_dict()`. Where an optimizer inside it has yet to make a slot that `saved` has, its sharded parameter
    stands in for that slot. This needs no header, and so also serves a state from another engine.
    """
    paths = [(*path, "state") for path in dicts_with(saved, "param_groups")]
    # By the `id` of each `"state"` dict that an optimizer returns: that dict, and the parameter for each of its keys.
    packed: dict[int, tuple[dict[Any, Any], dict[Any, torch.Tensor]]] = {}

    def note(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        pairs = (zip(a["params"], b["params"]) for a, b in zip(state["param_groups"], optimizer.param_groups))
        sharded = {
            key: ctx.future.get(id(p), p)
            for group in pairs
            for key, p in group
            if ctx.engine.tensors.is_distributed(p)
        }
        packed[id(state["state"])] = state["state"], sharded

    with ExitStack() as hooks:
        for held in held_by(obj) if paths else ():
            if issubclass(type(held), torch.optim.Optimizer):
                # A wrapper that never ran torch's constructor takes no hooks.
                with suppress(AttributeError):
                    hooks.enter_context(held.register_state_dict_post_hook(note, prepend=True))
        live = obj.state_dict()

    for path in paths:
        by_key, parameters = packed.get(id(find(live, path)), ({}, {}))
        for key, parameter in parameters.items():
            slots = find(saved, (*path, key))
            if isinstance(slots, dict) and parameter.shape:
                alike = [slot for slot, value in slots.items() if ctx.shape_of(value) == parameter.shape]
                by_key[key] = {**dict.fromkeys(alike, parameter), **by_key.get(key, {})}
    return live
