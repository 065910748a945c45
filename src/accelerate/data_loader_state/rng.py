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

import copy
import ctypes
import functools
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..state import PartialState
from .setup import MAX_DATASETS, attributes, datasets, is_accelerates, is_builtin, samplers, stateful_parts


# A kind of generator, and the state in the form that such a generator takes.
GeneratorState = tuple[str, Any]
# The samplers' attributes that were integers or `None` when the dataloader was prepared.
Initial = dict[str, int | None]

# A dataloader's own generators are read before every batch, at about 10 microseconds each, up to this many.
MAX_WATCHED = 16
# 624 words and a position.
_MT19937_BYTES = 625 * 4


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


def has_unsaved_generators(base: Any) -> bool:
    """Whether a dataset beyond those that are searched has a generator."""
    if len(datasets(base)) < MAX_DATASETS:
        return False
    saved = set(map(id, own_generators(base).values()))
    rest = datasets(base, limit=None)[MAX_DATASETS:]
    return any(_kind(value) and id(value) not in saved for dataset in rest for value in attributes(dataset).values())


def counters(base: Any) -> dict[str, int]:
    """The integer attributes of the samplers whose order may depend on one, such as an epoch or a seed."""
    found = {}
    for index, sampler in enumerate(samplers(base)):
        for name, value in attributes(sampler).items():
            if is_accelerates(sampler, "SeedableRandomSampler") and name in ("epoch", "initial_seed"):
                found[f"samplers[{index}].{name}"] = int(value)
            elif (type(value) is int or (_is_seed(name) and issubclass(type(value), np.integer))) and not is_builtin(
                sampler
            ):
                found[f"samplers[{index}].{name}"] = int(value)
    return found


def initial_values(base: Any) -> Initial:
    # A seed may have been drawn, or default to the process's own, so it is state even though it never changes.
    found: Initial = {path: value for path, value in counters(base).items() if not _is_seed(path)}
    for index, sampler in enumerate(samplers(base)):
        found.update((f"samplers[{index}].{name}", None) for name, v in attributes(sampler).items() if v is None)
    return found


def read(generators: dict[str, Any]) -> dict[str, GeneratorState]:
    return {path: _get_state(generator) for path, generator in generators.items()}


def watch(base: Any) -> tuple[Callable[[], dict[str, GeneratorState]], bool]:
    """A `read` that is cheap enough for every batch, and whether it covers the dataloader's own generators."""
    own = dict({id(generator): (path, generator) for path, generator in own_generators(base).items()}.values())
    complete = len(own) <= MAX_WATCHED
    readers = {
        path: _reader(generator) for path, generator in (global_generators() | (own if complete else {})).items()
    }
    return lambda: {path: reader() for path, reader in readers.items()}, complete


def take_parts(base: Any) -> dict[str, Any]:
    """The state of a stateful dataloader's `stateful_parts`. A dataset that workers read has its state in them."""
    return {
        path: {
            "state": copy.deepcopy(part.state_dict()),
            "scalars": {
                name: value for name, value in attributes(part).items() if value is None or type(value) is int
            },
        }
        for path, part in (stateful_parts(base) if hasattr(base, "state_dict") else {}).items()
        if base.num_workers == 0 or path != "datasets[0]"
    }


def apply_parts(base: Any, saved: dict[str, Any]) -> None:
    for path, part in stateful_parts(base).items():
        if path not in saved:
            continue
        before = dict(attributes(part))
        part.load_state_dict(copy.deepcopy(saved[path]["state"]))
        # Many a `load_state_dict` notes where the next `iter` is to go on, which here is the end of the last epoch.
        for name, value in saved[path]["scalars"].items():
            if attributes(part).get(name) is not before.get(name):
                vars(part)[name] = value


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


def _is_seed(name: str) -> bool:
    return "seed" in name.lower()


def _kind(value: object) -> str | None:
    # By type, since `isinstance` fails on a dead weak proxy.
    cls: type = np.random.RandomState if value is np.random else random.Random if value is random else type(value)
    return _kind_of_class(cls)


@functools.lru_cache(maxsize=256)
def _kind_of_class(cls: type) -> str | None:
    if issubclass(cls, torch.Generator):
        return "torch"
    if issubclass(cls, np.random.Generator):
        return "numpy"
    if issubclass(cls, np.random.RandomState):
        return "numpy_legacy"
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return "python"
    return None


def _reader(generator: Any) -> Callable[[], GeneratorState]:
    """NumPy takes 40 microseconds to copy a Mersenne Twister, so it is asked only if the raw words have changed."""
    if _kind(generator) != "numpy_legacy":
        return functools.partial(_get_state, generator)
    owner: Any = np.random.mtrand._rand if generator is np.random else generator
    last_words: bytes | None = None
    last: GeneratorState = ("", None)

    def read_if_changed() -> GeneratorState:
        nonlocal last_words, last
        bits = getattr(owner, "_bit_generator", None)
        words = (
            ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if type(bits) is np.random.MT19937 else None
        )
        # Drawing a normal number that was held in reserve leaves the words as they are.
        if words is None or words != last_words or last[1]["has_gauss"]:
            last_words, last = words, _get_state(generator)
        return last

    return read_if_changed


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
