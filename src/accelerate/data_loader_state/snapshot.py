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
"""Reads and sets the state that decides what a dataloader yields.

Each piece has a path: `torch`, `numpy`, `python` and `device` for the global generators, and otherwise an owner and
one of its attributes, such as `samplers[1].generator`.
"""

import copy
import pickle
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ..state import PartialState
from .entry import Snapshot, checksum
from .structure import Structure, attributes, is_a, is_builtin


# The samplers' attributes that were integers or `None` when the dataloader was prepared.
Initial = dict[str, int | None]
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def _kinds() -> dict[str, type]:
    """By their stored names. It is a function because naming `np.random` imports it, which `import accelerate` must not."""
    return {
        "torch": torch.Generator,
        "numpy": np.random.Generator,
        "numpy_legacy": np.random.RandomState,
        "python": random.Random,
    }


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    """Samplers draw on the default device, unless another is named."""
    device = device or torch.get_default_device()
    found = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    module: Any = getattr(torch, device.type, None)
    if generators := getattr(module, "default_generators", ()):
        found["device"] = generators[module.current_device() if device.index is None else device.index]
    return found


def own_generators(structure: Structure) -> dict[str, Any]:
    """The generators that are attributes of a dataloader, its samplers, its datasets or its collator."""
    classes = tuple(_kinds().values())
    return {
        f"{path}.{name}": value
        for path, owner in structure.owners.items()
        for name, value in attributes(owner).items()
        if issubclass(type(value), classes) or value is np.random or value is random
    }


def all_generators(structure: Structure) -> dict[str, Any]:
    return global_generators() | own_generators(structure)


def distinct_generators(structure: Structure) -> dict[str, Any]:
    return dict({id(generator): (path, generator) for path, generator in own_generators(structure).items()}.values())


def reader(generator: Any) -> tuple[str, Callable[[], Any]]:
    """The kind of a generator, and the function that gives its state."""
    if is_a(generator, torch.Generator):
        return "torch", generator.get_state
    if is_a(generator, np.random.Generator):
        return "numpy", partial(getattr, generator.bit_generator, "state")
    if generator is np.random or is_a(generator, np.random.RandomState):
        return "numpy_legacy", partial(generator.get_state, legacy=False)
    return "python", generator.getstate


def read(generators: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    states = {}
    for path, generator in generators.items():
        kind, get_state = reader(generator)
        # Some have no state to give, as `random.SystemRandom`.
        with suppress(Exception):
            states[path] = kind, get_state()
    return states


def write(generators: dict[str, Any], states: dict[str, tuple[str, Any]]) -> None:
    for path, (kind, state) in states.items():
        if path in generators and kind == "numpy":
            generators[path].bit_generator.state = state
        elif path in generators:
            getattr(generators[path], "setstate" if kind == "python" else "set_state")(state)


def hold_globals() -> Callable[[], None]:
    """Returns the function that undoes every later draw from the global generators."""
    on_device = global_generators(PartialState().device)
    generators = global_generators() | {f"training.{path}": generator for path, generator in on_device.items()}
    return partial(write, generators, read(generators))


def guess_counters(structure: Structure) -> dict[str, int]:
    """The one guess: any integer of a custom sampler may decide its order, as an epoch or a seed does."""
    return {
        f"samplers[{index}].{name}": int(value)
        for index, sampler in enumerate(structure.samplers)
        for name, value in attributes(sampler).items()
        if type(value) is int or (is_a(value, np.integer) and "seed" in name.lower())
        if name in ("epoch", "initial_seed") or not is_builtin(sampler)
    }


def initial_values(structure: Structure) -> Initial:
    """A counter that keeps this value is configuration. A seed is always state, since it may have been drawn."""
    found: Initial = {path: n for path, n in guess_counters(structure).items() if "seed" not in path.lower()}
    for index, sampler in enumerate(structure.samplers):
        found.update((f"samplers[{index}].{name}", None) for name, v in attributes(sampler).items() if v is None)
    return found


def take(structure: Structure, initial: Initial, with_globals: bool = True) -> Snapshot:
    generators = all_generators(structure) if with_globals else own_generators(structure)
    return Snapshot(read(generators), {p: n for p, n in guess_counters(structure).items() if initial.get(p) != n})


def apply(structure: Structure, snapshot: Snapshot, initial: Initial) -> None:
    """A counter or a generator that a sampler has gained since `snapshot` goes back to its initial value."""
    gained = (guess_counters(structure).keys() | own_generators(structure).keys()) - snapshot.generators.keys()
    values: dict[str, Any] = {path: initial[path] for path in gained & initial.keys()} | snapshot.counters
    for path, (kind, state) in snapshot.generators.items():
        owner, _, name = path.partition(".")
        if name and owner != "loader" and attributes(structure.owners.get(owner)).get(name) is None:
            # The owner creates it on first use, or `prepare` added it for several processes and there is now one.
            values[path] = _new_generator(kind, state, torch.get_default_device())
    for path, value in values.items():
        owner, _, name = path.partition(".")
        getattr(structure.owners.get(owner), "__dict__", {})[name] = value
    write(all_generators(structure), snapshot.generators)


def try_out(structure: Structure, snapshots: Iterable[Snapshot]) -> None:
    """Raise whatever `apply` would raise, without changing anything."""
    live = all_generators(structure)
    live_states = read(live)
    for path, (kind, state) in (item for snapshot in snapshots for item in snapshot.generators.items()):
        live_kind, live_state = live_states.get(path, (kind, state))
        if kind != live_kind or (kind.startswith("numpy") and state["bit_generator"] != live_state["bit_generator"]):
            raise ValueError(f"`{path}` is now another kind of generator")
        if path in live or path != "device":
            _new_generator(kind, state, getattr(live.get(path), "device", torch.get_default_device()))


def _new_generator(kind: str, state: Any, device: torch.device) -> Any:
    bits: dict[str, Any] = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    argument = bits[state["bit_generator"]]() if kind.startswith("numpy") else device if kind == "torch" else 0
    generator = _kinds()[kind](argument)
    write({"": generator}, {"": (kind, state)})
    return generator


def stateful_parts(structure: Structure) -> dict[str, Any]:
    """The samplers that have a `state_dict`, and such a dataset if `prepare` has hidden it from torchdata."""
    parts = {f"samplers[{index}]": sampler for index, sampler in enumerate(structure.samplers)}
    if structure.shard is structure.base.dataset and hasattr(structure.base, "state_dict"):
        parts["datasets[0]"] = structure.datasets[0]
    return {
        p: part
        for p, part in parts.items()
        if hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")
    }


def take_parts(structure: Structure) -> dict[str, Any] | None:
    """The state of the `stateful_parts`, or `None` if one fails, which must not stop a program that never saves."""

    def copy_state(state: Any) -> Any:
        if not hasattr(structure.base, "state_dict"):
            # The program has not asked for this state, so it must not keep a file from opening with `weights_only`.
            return _copy_plain(state)
        # A `state_dict` that returns all attributes must not make each epoch copy the data.
        return copy.deepcopy(state, {id(data): data for data in structure.datasets})

    with suppress(Exception):
        return {
            path: {
                "state": copy_state(part.state_dict()),
                "scalars": {name: v for name, v in attributes(part).items() if v is None or type(v) in (int, bool)},
            }
            for path, part in stateful_parts(structure).items()
            # A dataset that workers read has its state in them.
            if structure.base.num_workers == 0 or path != "datasets[0]"
        }
    return None


def _copy_plain(value: Any) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in (list, tuple) or (kind is set and _ATOMS.issuperset(map(type, value))):
        return kind(map(_copy_plain, value))
    if kind in (dict, OrderedDict, Counter) and _ATOMS.issuperset(map(type, value)):
        return kind({key: _copy_plain(item) for key, item in value.items()})
    if kind is torch.Tensor:
        return value.detach().clone()
    if (kind is np.ndarray or is_a(value, np.generic)) and not value.dtype.hasobject:
        return value.copy()
    raise TypeError(f"{kind.__name__} is not a plain value")


def changed_parts(saved: dict[str, Any], other: dict[str, Any] | None) -> dict[str, Any]:
    """The parts in `saved` that have another state in `other`."""
    other = other or {}
    return {p: part for p, part in saved.items() if p not in other or not _equal(part["state"], other[p]["state"])}


def _equal(a: Any, b: Any) -> bool:
    with suppress(Exception):
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
        if isinstance(a, (list, tuple)):
            return len(a) == len(b) and all(map(_equal, a, b))
        if isinstance(a, (torch.Tensor, np.ndarray)):
            return bool(a.tolist() == b.tolist())
        return bool(a == b) or pickle.dumps(a) == pickle.dumps(b)
    return False


def apply_parts(structure: Structure, saved: dict[str, Any] | None) -> None:
    for path, part in (saved or {}).items():
        owner = structure.owners[path]
        before = attributes(owner)
        owner.load_state_dict(copy.deepcopy(part["state"]))
        # Many a `load_state_dict` notes where the next `iter` is to go on, which here is the end of the last epoch.
        for name, value in part["scalars"].items():
            if attributes(owner).get(name) is not before.get(name):
                vars(owner)[name] = value


def checksums(structure: Structure) -> dict[str, int]:
    """Of the attributes in which a sampler or a stream may carry its order, and which are not saved."""
    found = {}
    for index, part in enumerate(structure.samplers or structure.ordering):
        has_state = hasattr(type(part), "state_dict")
        kinds: tuple[type, ...] = () if has_state else (list, dict, np.ndarray, torch.Tensor, float)
        # A stream may count its own epochs, unless it is told them or torchdata keeps its state.
        counts = not structure.indexed and not hasattr(type(part), "set_epoch")
        if counts and not (has_state and hasattr(structure.base, "state_dict")):
            kinds += (int,)
        for name, value in attributes(part).items():
            if type(value) in kinds and name not in ("data_source", "dataset"):
                found[f"{type(part).__name__}[{index}].{name}"] = checksum(value)
    return {path: crc for path, crc in found.items() if crc is not None}


def unsaved_changes(structure: Structure, saved: dict[str, int] | None) -> list[str]:
    """A warning if the `saved` checksums are not the present ones. An attribute that is yet to be created differs."""
    live = checksums(structure) if saved else {}
    if not (changed := [path for path, crc in (saved or {}).items() if live.get(path) != crc]):
        return []
    return [
        f"The saved dataloader had other values in {', '.join(changed[:3])}, which are not saved. If the order "
        "depends on them, it differs from the saved run's. Shuffle a copy, or keep them in a `state_dict`."
    ]
