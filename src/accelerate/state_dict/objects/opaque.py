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
"""Places the tensors inside an object that travels pickled, such as a dataclass in a custom object's state."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn

from ..format.tree import ATOMS


def place_within(saved: Any, live: Any, device: torch.device) -> Any:
    """`saved` with each tensor inside it where its counterpart inside `live` is, or else on `device`."""
    moved = {}
    # Holds on to what it has seen, since a mapping may make its values on demand, and their ids would be used again.
    seen: dict[int, Any] = {}
    for tensor, counterpart in _tensors(saved, live, seen):
        home = counterpart.device if isinstance(counterpart, torch.Tensor) and not counterpart.is_meta else device
        if tensor.device != home:
            data = tensor.detach().to(home)
            new = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
            moved[id(tensor)] = new.requires_grad_(tensor.requires_grad)
    # `deepcopy` takes these for copies that it has already made.
    return copy.deepcopy(saved, moved) if moved else saved


def _tensors(saved: Any, live: Any, seen: dict[int, Any]) -> Iterator[tuple[torch.Tensor, Any]]:
    if type(saved) in ATOMS or id(saved) in seen:
        return
    seen[id(saved)] = saved
    if isinstance(saved, torch.Tensor):
        yield saved, live
        return
    counterparts = _members(live)
    for key, member in _members(saved).items():
        yield from _tensors(member, counterparts.get(key), seen)


def _members(value: Any) -> dict[tuple[str, Any], Any]:
    """The attributes and items of `value`. A class, function or module is never copied, and so has none."""
    if isinstance(value, (type, FunctionType, ModuleType)):
        return {}
    members = {("attribute", name): member for name, member in getattr(value, "__dict__", {}).items()}
    for cls in type(value).__mro__:
        slots = (name for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType)
        members.update({("attribute", name): getattr(value, name, None) for name in slots if "__slots__" in vars(cls)})
    if isinstance(value, (Mapping, list, tuple, deque)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        members.update({("item", key): item for key, item in items})
    return members
