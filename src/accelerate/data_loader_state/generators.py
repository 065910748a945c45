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


def new_generator(saved: GeneratorState, device: torch.device) -> RandomGenerator:
    """A new generator in the state `saved`. Only torch's generators have a device."""
    generator: RandomGenerator
    if saved.kind == "torch":
        generator = torch.Generator(device)
    elif saved.kind == "python":
        generator = random.Random()
    else:
        algorithms: dict[str, type] = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
        wrappers: dict[str, type] = {"numpy": np.random.Generator, "numpy_legacy": np.random.RandomState}
        generator = wrappers[saved.kind](algorithms[saved.state["bit_generator"]]())
    _set_state(generator, saved)
    return generator


def hold_globals() -> Callable[[], None]:
    """Returns a function that undoes every later draw from the global generators, also on the training device."""
    on_device = global_generators(PartialState().device)
    generators = global_generators() | {f"training.{path}": generator for path, generator in on_device.items()}
    return partial(set_states, generators, get_states(generators))
