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
"""Reads and sets the random generators of torch, NumPy and Python, each of which has its own interface.

Generators are named by a path. The global ones are `torch`, `numpy`, `python` and `device`. Any other is named by its
owner and an attribute, such as `samplers[1].generator`.

`import accelerate` must not import `np.random`, so this module names it only inside functions.
"""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..state import PartialState
from .structure import Component, attributes


# A dataloader's own generators are read for every batch, if there are at most this many.
MAX_WATCHED = 16
_CPU = torch.device("cpu")
# The modules `np.random` and `random` stand for their global generators.
RandomGenerator: TypeAlias = (
    "torch.Generator | np.random.Generator | np.random.RandomState | random.Random | ModuleType"
)


class GeneratorState(NamedTuple):
    # "torch", "numpy", "numpy_legacy" or "python".
    kind: str
    # As its library gives it: a tensor from torch, a dict from NumPy, and a tuple from Python.
    state: Any


def global_generators(device: torch.device | None = None) -> dict[str, RandomGenerator]:
    """The global generators, with that of `device`. Samplers draw on torch's default device, so that is the default."""
    device = device or torch.get_default_device()
    found: dict[str, RandomGenerator] = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    if on_devices := getattr(getattr(torch, device.type, None), "default_generators", ()):
        index = getattr(torch, device.type).current_device() if device.index is None else device.index
        found["device"] = on_devices[index]
    return found


def own_generators(owners: Mapping[str, Component]) -> dict[str, RandomGenerator]:
    """The generators that are attributes of `owners`. A generator that several share is listed under each path."""
    classes = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    return {
        f"{path}.{name}": value
        for path, owner in owners.items()
        for name, value in attributes(owner).items()
        if issubclass(type(value), classes) or value is np.random or value is random
    }


def all_generators(owners: Mapping[str, Component]) -> dict[str, RandomGenerator]:
    return global_generators() | own_generators(owners)


def distinct_generators(owners: Mapping[str, Component]) -> dict[str, RandomGenerator]:
    """Like `own_generators`, with a shared generator only under the last of its paths."""
    return dict({id(generator): (path, generator) for path, generator in own_generators(owners).items()}.values())


def watched_generators(
    owners: Mapping[str, Component], device: torch.device | None = None
) -> dict[str, RandomGenerator]:
    """The generators that are read for every batch."""
    own = distinct_generators(owners)
    return global_generators(device) | (own if len(own) <= MAX_WATCHED else {})


def get_states(generators: Mapping[str, RandomGenerator]) -> dict[str, GeneratorState]:
    states = {}
    for path, generator in generators.items():
        # `random.SystemRandom` has no state to give, and the user's own subclass may refuse with any error. That must
        # not stop a program that never saves.
        with suppress(Exception):
            states[path] = _get_state(generator)
    return states


def _get_state(generator: RandomGenerator) -> GeneratorState:
    if isinstance(generator, torch.Generator):
        return GeneratorState("torch", generator.get_state())
    if isinstance(generator, np.random.Generator):
        return GeneratorState("numpy", generator.bit_generator.state)
    if isinstance(generator, random.Random) or (isinstance(generator, ModuleType) and generator is random):
        return GeneratorState("python", generator.getstate())
    return GeneratorState("numpy_legacy", generator.get_state(legacy=False))


def set_states(generators: Mapping[str, RandomGenerator], states: Mapping[str, GeneratorState]) -> None:
    """Set each generator that has a state in `states`."""
    for path, saved in states.items():
        if path in generators:
            _set_state(generators[path], saved)


def _set_state(generator: RandomGenerator, saved: GeneratorState) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved.state
    else:
        getattr(generator, "setstate" if saved.kind == "python" else "set_state")(saved.state)


def restore_generators(
    owners: Mapping[str, Component], states: Mapping[str, GeneratorState], device: torch.device | None = None
) -> None:
    """Set the global generators and those of `owners`, and create each generator in `states` that its owner lacks."""
    for path, saved in states.items():
        owner, _, name = path.partition(".")
        if name and owner != "loader" and attributes(owners.get(owner)).get(name) is None:
            # The owner creates this generator on first use, or `prepare` added it for several ranks and now has not.
            generator = new_generator(saved, device or torch.get_default_device())
            getattr(owners.get(owner), "__dict__", {})[name] = generator
    set_states(global_generators(device) | own_generators(owners), states)


def new_generator(saved: GeneratorState, device: torch.device) -> RandomGenerator:
    """A new generator in the state `saved`. Only torch's generators have a device."""
    generator = _seeded_like(saved, 0, device)
    _set_state(generator, saved)
    return generator


def _seeded_like(like: GeneratorState, seed: int, device: torch.device) -> RandomGenerator:
    if like.kind == "torch":
        return torch.Generator(device).manual_seed(seed)
    if like.kind == "python":
        return random.Random(seed)
    algorithms: dict[str, type] = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    wrappers: dict[str, type] = {"numpy": np.random.Generator, "numpy_legacy": np.random.RandomState}
    return wrappers[like.kind](algorithms[like.state["bit_generator"]](seed))


def derive_seed(*values: object) -> int:
    """A seed that follows from `values`, which may hold tensors and arrays, and is the same in every process."""
    text = json.dumps(values, default=lambda value: value.tolist() if hasattr(value, "tolist") else None)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def fresh_states(generators: Mapping[str, RandomGenerator], salt: int) -> dict[str, GeneratorState]:
    """New states for `generators`, for a resume in which the saved states have no meaning. Nothing is changed.

    Left as the script has seeded them, the generators would repeat the draws with which the saved run began. A new state
    follows from `salt`, which stands for the checkpoint, and from the generator's present state. So generators that the
    script has seeded alike on all ranks stay alike, and those that it has seeded differently stay different.
    """
    return {
        path: _get_state(_seeded_like(now, derive_seed(salt, now), getattr(generators[path], "device", _CPU)))
        for path, now in get_states(generators).items()
    }


def seeded_globals(seed: int) -> dict[str, GeneratorState]:
    """States for the global generators of the CPU that follow from `seed` alone."""
    return {
        path: _get_state(_seeded_like(now, derive_seed(seed, path), _CPU))
        for path, now in get_states(global_generators(_CPU)).items()
    }


def hold_globals() -> Callable[[], None]:
    """Returns a function that undoes every later draw from the global generators, also on the training device."""
    on_device = global_generators(PartialState().device)
    generators = global_generators() | {f"training.{path}": generator for path, generator in on_device.items()}
    return partial(set_states, generators, get_states(generators))
