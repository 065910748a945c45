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
"""The random generators and counters that decide what a dataloader yields.

Each is known by a path: `torch`, `numpy`, `python` and `device` for the global generators, and otherwise an owner and
one of its attributes, such as `samplers[1].generator`.
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...state import PartialState
from .dataloader_setup import attributes, datasets, is_builtin, samplers


# A kind of generator, and the state in the form that such a generator takes.
GeneratorState = tuple[str, Any]
# The samplers' attributes that were integers or `None` when the dataloader was prepared.
Initial = dict[str, int | None]


@dataclass(frozen=True)
class Snapshot:
    """Generators and counters at one moment, by path."""

    generators: dict[str, GeneratorState] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The saved form. NumPy's states hold 128-bit integers and unsigned arrays, which JSON text carries safely."""
        generators = {
            path: {"kind": kind, "state": state if kind == "torch" else json.dumps(state, default=np.ndarray.tolist)}
            for path, (kind, state) in self.generators.items()
        }
        return {"generators": generators, "counters": dict(self.counters)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Snapshot:
        generators: dict[str, GeneratorState] = {}
        for path, generator in saved["generators"].items():
            kind, state = generator["kind"], generator["state"]
            if kind == "torch":
                # A view at an offset of a larger buffer is misread by `Generator.set_state`.
                state = state.cpu().clone()
            elif kind == "python":
                version, words, gauss = json.loads(state)
                state = (version, tuple(words), gauss)
            else:
                state = json.loads(state)
            generators[path] = (kind, state)
        if not all(isinstance(path, str) and type(value) is int for path, value in saved["counters"].items()):
            raise TypeError("a sampler's counter is not an integer")
        return cls(generators, dict(saved["counters"]))


def global_generators() -> dict[str, Any]:
    found = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    # Samplers draw on the default device.
    return found | _device_generator(torch.get_default_device())


def own_generators(base: Any) -> dict[str, Any]:
    """The generators that are attributes of a dataloader, its samplers, its datasets or its collator."""
    return {
        f"{owner_path}.{name}": value
        for owner_path, owner in _owners(base).items()
        for name, value in attributes(owner).items()
        if _kind(value) is not None
    }


def counters(base: Any) -> dict[str, int]:
    """The integer attributes of the samplers whose order may depend on one, such as an epoch or a seed."""
    from ...data_loader import SeedableRandomSampler

    found = {}
    for index, sampler in enumerate(samplers(base)):
        for name, value in attributes(sampler).items():
            if isinstance(sampler, SeedableRandomSampler) and name in ("epoch", "initial_seed"):
                found[f"samplers[{index}].{name}"] = int(value)
            elif type(value) is int and not is_builtin(sampler):
                found[f"samplers[{index}].{name}"] = value
    return found


def initial_values(base: Any) -> Initial:
    # The seedable sampler's seed defaults to the process's own, so it is state even though it never changes.
    found: Initial = {path: value for path, value in counters(base).items() if not path.endswith(".initial_seed")}
    for index, sampler in enumerate(samplers(base)):
        found.update((f"samplers[{index}].{name}", None) for name, v in attributes(sampler).items() if v is None)
    return found


def read(generators: dict[str, Any]) -> dict[str, GeneratorState]:
    return {path: _get_state(generator) for path, generator in generators.items()}


def take(base: Any, initial: Initial, with_globals: bool = True) -> Snapshot:
    """Counters that still have their initial value are left out: they are configuration, not state."""
    generators = (global_generators() if with_globals else {}) | own_generators(base)
    changed = {path: value for path, value in counters(base).items() if initial.get(path) != value}
    return Snapshot(read(generators), changed)


def apply(base: Any, snapshot: Snapshot, initial: Initial) -> None:
    """A counter or a generator that a sampler gained after `snapshot` was taken goes back to its initial value."""
    gained = (counters(base).keys() | own_generators(base).keys()) - snapshot.generators.keys()
    owners = _owners(base)
    for path, value in ({path: initial[path] for path in gained & initial.keys()} | snapshot.counters).items():
        owner_path, _, name = path.partition(".")
        if hasattr(owners.get(owner_path), "__dict__"):
            vars(owners[owner_path])[name] = value
    write(base, snapshot.generators)


def write(base: Any, states: dict[str, GeneratorState]) -> None:
    live, owners = global_generators() | own_generators(base), _owners(base)
    for path, (kind, state) in states.items():
        owner_path, _, name = path.partition(".")
        owner = owners.get(owner_path)
        if path in live:
            _set_state(live[path], state)
        elif owner is not base and hasattr(owner, "__dict__") and vars(owner).get(name) is None:
            # The owner creates it on first use, or `prepare` added it for several processes and there is now one.
            vars(owner)[name] = _new_generator(kind, state, torch.get_default_device())


def check(base: Any, snapshot: Snapshot) -> None:
    """Raise whatever `apply` would raise, without changing anything."""
    live = global_generators() | own_generators(base)
    for path, (kind, state) in snapshot.generators.items():
        if path not in live:
            if path != "device":
                _new_generator(kind, state, torch.get_default_device())
            continue
        live_kind, live_state = _get_state(live[path])
        if kind != live_kind or (kind.startswith("numpy") and state["bit_generator"] != live_state["bit_generator"]):
            raise ValueError(f"`{path}` is now another kind of generator")
        _new_generator(kind, state, getattr(live[path], "device", None))


@contextmanager
def preserving_globals() -> Iterator[None]:
    """Undo every draw from the global generators, the training device's included."""
    generators = [*global_generators().values(), *_device_generator(PartialState().device).values()]
    states = [_get_state(generator)[1] for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            _set_state(generator, state)


def _device_generator(device: Any) -> dict[str, Any]:
    module: Any = getattr(torch, device.type, None)
    generators = getattr(module, "default_generators", ())
    if not generators:
        return {}
    return {"device": generators[module.current_device() if device.index is None else device.index]}


def _owners(base: Any) -> dict[str, Any]:
    owners = {"loader": base, "collate_fn": base.collate_fn}
    owners.update((f"datasets[{index}]", dataset) for index, dataset in enumerate(datasets(base)))
    owners.update((f"samplers[{index}]", sampler) for index, sampler in enumerate(samplers(base)))
    return owners


def _kind(value: object) -> str | None:
    if isinstance(value, torch.Generator):
        return "torch"
    if isinstance(value, np.random.Generator):
        return "numpy"
    if value is np.random or isinstance(value, np.random.RandomState):
        return "numpy_legacy"
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return "python"
    return None


def _get_state(generator: Any) -> GeneratorState:
    kind = _kind(generator)
    if kind == "torch":
        return kind, generator.get_state()
    if kind == "numpy":
        return kind, generator.bit_generator.state
    if kind == "numpy_legacy":
        return kind, generator.get_state(legacy=False)
    return "python", generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    kind = _kind(generator)
    if kind == "numpy":
        generator.bit_generator.state = state
    elif kind == "python":
        generator.setstate(state)
    else:
        generator.set_state(state)


def _new_generator(kind: str, state: Any, device: torch.device | None) -> Any:
    generator: Any
    if kind == "torch":
        generator = torch.Generator(device=device)
    elif kind == "python":
        generator = random.Random()
    elif kind in ("numpy", "numpy_legacy"):
        known = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
        bits = known[state["bit_generator"]]()
        generator = np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
    else:
        raise ValueError(f"unknown kind of generator {kind!r}")
    _set_state(generator, state)
    return generator
