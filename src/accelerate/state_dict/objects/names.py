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
What a parameter is called.

DDP, FSDP, DeepSpeed, `torch.compile` and activation checkpointing each put a prefix into the keys of a `state_dict`. A
state has to load under any other set of them, so it uses bare names: those that the model has with no wrapper at all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..engines.base import Engine
from ..errors import StateMismatchError
from ..format.layout import Path, at
from ..torch_adapter import UNLISTED, WRAPPED, children, own_buffers, own_parameters


# Begins the name of an optimizer's parameter that is in no model. A number follows.
LOOSE = "_loose."


def without_wrappers(key: str) -> str:
    # This is a shortcut: every attribute in `WRAPPED` has "_mod" in it, and most keys do not.
    if "_mod" not in key:
        return key
    return ".".join(part for part in key.split(".") if part not in WRAPPED)


def without_peft_layers(name: str) -> str:
    """The name that an entry had before PEFT wrapped its module in a layer of its own."""
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module"))


class ModelIndex:
    """A model's modules, parameters and buffers by bare name, as the engine exposes them."""

    def __init__(self, model: nn.Module, engine: Engine) -> None:
        self.modules: list[tuple[str, nn.Module]] = []
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        # For each module's bare prefix: the prefix of its entries in the model's own `state_dict`.
        self._prefixes: dict[str, str] = {}
        self._wrappers = engine.traits.wrappers
        # Where a wrapper's `module` is. A user's submodule of that name is part of the model.
        self._wrapped: list[str] = []
        with engine.exposed(model):
            self._add(model, "", "", "")

    def _add(self, module: nn.Module, bare: str, actual: str, own: str) -> None:
        """`module` has three prefixes: with no wrappers, with only those that are called `module`, and in its keys."""
        self._prefixes[bare] = own
        self.modules.append((bare, module))
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                self.parameters[bare + name] = parameter
        for name, buffer in own_buffers(module).items():
            if buffer is not None:
                self.buffers[bare + name] = buffer
        for name, child in children(module).items():
            if child is None:
                continue
            if name in WRAPPED:
                self._add(child, bare, actual, own if name in UNLISTED else f"{own}{name}.")
            elif name == "module" and isinstance(module, self._wrappers):
                self._wrapped.insert(0, actual)
                self._add(child, bare, f"{actual}module.", f"{own}module.")
            else:
                self._add(child, f"{bare}{name}.", f"{actual}{name}.", f"{own}{name}.")

    def bare(self, key: str) -> str:
        """The bare name for a key of the model's own `state_dict`."""
        key = without_wrappers(key)
        for prefix in self._wrapped:
            if key.startswith(f"{prefix}module."):
                key = prefix + key[len(prefix) + len("module.") :]
        return key

    def own(self, name: str) -> str:
        """The reverse of `bare`, also for a name that the model does not have."""
        prefix = name
        while prefix not in self._prefixes:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        return self._prefixes[prefix] + name[len(prefix) :]


def name_parameters(
    parameters: Sequence[torch.Tensor], indexes: Iterable[ModelIndex]
) -> tuple[list[str], dict[str, torch.Tensor]]:
    """Names for an optimizer's `parameters`, and every parameter of their models under each name that it has."""
    owner_of: dict[int, tuple[ModelIndex, str]] = {}
    for index in indexes:
        for name, parameter in index.parameters.items():
            owner_of.setdefault(id(parameter), (index, name))
    found = [owner_of.get(id(parameter)) for parameter in parameters]
    owners = list(dict.fromkeys(entry[0] for entry in found if entry))
    prefixes = {owner: f"{i}." if len(owners) > 1 else "" for i, owner in enumerate(owners)}
    known = {prefixes[owner] + name: p for owner in owners for name, p in owner.parameters.items()}
    names, loose = [], 0
    for parameter, entry in zip(parameters, found):
        if entry:
            names.append(prefixes[entry[0]] + entry[1])
        else:
            names.append(f"{LOOSE}{loose}")
            known[names[-1]] = parameter
            loose += 1
    return names, known


def match_names(keys: Collection[Any], known: Collection[str], path: Path) -> dict[Any, Any]:
    """What each of the saved `keys` is called among the `known` names, once wrappers' prefixes are taken off."""
    names = [without_wrappers(key) if type(key) is str and key not in known else key for key in keys]
    best, most = names, sum(name in known for name in names)
    # `module.` may be DDP's or the model's own, so it goes only if all have it and more match without it.
    while most < len(names) and all(type(name) is str and name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
        matches = sum(name in known for name in names)
        if matches > most:
            best, most = names, matches
    if len(set(best)) < len(best):
        twice = next(name for name in best if best.count(name) > 1)
        spellings = " and ".join(repr(key) for key, name in zip(keys, best) if name == twice)
        raise StateMismatchError(at(path, f"{spellings} both stand for {twice!r}. Remove the one that is not meant."))
    return dict(zip(keys, best))
