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
"""Reads and sets the state of the samplers and datasets that decides what a dataloader yields.

That state is of three kinds: random generators, integer attributes such as an epoch or a seed ("counters"), and what a
`state_dict` method returns. A `Snapshot` has the first two. Each value is named by its path in `Structure.owners`.
"""

import copy
import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .entry import SavedStateDict, Snapshot
from .generators import all_generators, get_states, new_generator, own_generators, restore_generators
from .structure import Component, Structure, attributes, is_a, is_builtin


# The samplers' attributes that were integers or `None` when the dataloader was prepared, by path.
InitialValues = dict[str, int | None]
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def counters(structure: Structure) -> dict[str, int]:
    """The samplers' integer attributes. Any integer of a custom sampler may decide its order, so all are included."""
    return {
        f"samplers[{index}].{name}": int(value)
        for index, sampler in enumerate(structure.samplers)
        for name, value in attributes(sampler).items()
        if type(value) is int or (is_a(value, np.integer) and "seed" in name.lower())
        if name in ("epoch", "initial_seed") or not is_builtin(sampler)
    }


def initial_values(structure: Structure) -> InitialValues:
    """What the samplers hold before the first epoch.

    A counter that keeps its initial value is configuration, such as a batch size. It is not saved, so that a resumed
    run may change it. A seed is always saved, since the script may have drawn it at random.
    """
    found: InitialValues = {path: value for path, value in counters(structure).items() if "seed" not in path.lower()}
    for index, sampler in enumerate(structure.samplers):
        found.update((f"samplers[{index}].{name}", None) for name, v in attributes(sampler).items() if v is None)
    return found


def take(structure: Structure, initial: InitialValues, with_globals: bool = True) -> Snapshot:
    generators = all_generators(structure.owners) if with_globals else own_generators(structure.owners)
    changed = {path: value for path, value in counters(structure).items() if initial.get(path) != value}
    return Snapshot(get_states(generators), changed)


def apply(structure: Structure, snapshot: Snapshot, initial: InitialValues) -> None:
    """Go back to `snapshot`. A counter or a generator that a sampler has gained since then gets its initial value."""
    gained = (counters(structure).keys() | own_generators(structure.owners).keys()) - snapshot.generators.keys()
    values: dict[str, object] = {path: initial[path] for path in gained & initial.keys()}
    values.update(snapshot.counters)
    for path, value in values.items():
        owner, _, name = path.partition(".")
        getattr(structure.owners.get(owner), "__dict__", {})[name] = value
    restore_generators(structure.owners, snapshot.generators)


def validate(structure: Structure, snapshots: Iterable[Snapshot]) -> None:
    """Raise whatever `apply` would raise, by loading into spare generators."""
    live = all_generators(structure.owners)
    live_states = get_states(live)
    for path, saved in (item for snapshot in snapshots for item in snapshot.generators.items()):
        now = live_states.get(path, saved)
        is_numpy = saved.kind.startswith("numpy")
        if saved.kind != now.kind or (is_numpy and saved.state["bit_generator"] != now.state["bit_generator"]):
            raise ValueError(f"`{path}` is now another kind of generator")
        if path in live or path != "device":
            new_generator(saved, getattr(live.get(path), "device", torch.get_default_device()))


def stateful_components(structure: Structure) -> dict[str, Component]:
    """The samplers that have a `state_dict`, and such a dataset if `IterableDatasetShard` hides it from torchdata."""
    found = {f"samplers[{index}]": sampler for index, sampler in enumerate(structure.samplers)}
    if structure.shard is structure.base.dataset and hasattr(structure.base, "state_dict"):
        found["datasets[0]"] = structure.datasets[0]
    return {
        path: owner
        for path, owner in found.items()
        if hasattr(type(owner), "state_dict") and hasattr(type(owner), "load_state_dict")
    }


def get_state_dicts(structure: Structure) -> dict[str, SavedStateDict] | None:
    """A copy of the state of the `stateful_components`, or `None` if any of it cannot be had."""

    def copy_state(state: object) -> object:
        if not hasattr(structure.base, "state_dict"):
            # The script has not asked for this state, so it must not keep a file from opening with `weights_only`.
            return _copy_plain(state)
        # A `state_dict` that returns all attributes must not make each epoch copy the data.
        return copy.deepcopy(state, {id(dataset): dataset for dataset in structure.datasets})

    # Stock Accelerate never calls these methods, so no error of theirs may stop a program. `capture` warns of the loss.
    with suppress(Exception):
        return {
            path: SavedStateDict(
                state=copy_state(owner.state_dict()),
                scalars={name: v for name, v in attributes(owner).items() if v is None or type(v) in (int, bool)},
            )
            for path, owner in stateful_components(structure).items()
            # Workers read from their own copies of the dataset, so the state of this process's copy means nothing.
            if structure.base.num_workers == 0 or path != "datasets[0]"
        }
    return None


def load_state_dicts(structure: Structure, state_dicts: dict[str, SavedStateDict] | None) -> None:
    for path, saved in (state_dicts or {}).items():
        owner = structure.owners[path]
        before = attributes(owner)
        owner.load_state_dict(copy.deepcopy(saved["state"]))
        # Many a `load_state_dict` sets a flag that makes the next `iter` go on from the loaded position, which here is
        # the end of the last epoch. So the scalars that the load has touched go back to what the saved run had.
        for name, value in saved["scalars"].items():
            if attributes(owner).get(name) is not before.get(name):
                owner.__dict__[name] = value


def changed_state_dicts(
    saved: dict[str, SavedStateDict], other: dict[str, SavedStateDict] | None
) -> dict[str, SavedStateDict]:
    """The entries of `saved` that `other` lacks, or has with another state."""
    other = other or {}
    return {
        path: own for path, own in saved.items() if path not in other or not _equal(own["state"], other[path]["state"])
    }


def _copy_plain(value: Any) -> Any:
    """A deep copy of tensors, arrays and plain values. Raises `TypeError` for any other object."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (list, tuple) or (kind is set and _SCALARS.issuperset(map(type, value))):
        return kind(map(_copy_plain, value))
    if kind in (dict, OrderedDict, Counter) and _SCALARS.issuperset(map(type, value)):
        return kind({key: _copy_plain(item) for key, item in value.items()})
    if kind is torch.Tensor:
        return value.detach().clone()
    if (kind is np.ndarray or is_a(value, np.generic)) and not value.dtype.hasobject:
        return value.copy()
    raise TypeError(f"{kind.__name__} is not a plain value")


def _equal(a: Any, b: Any) -> bool:
    # The user's objects may fail to compare or to pickle in any way. They then count as changed, and are loaded again.
    with suppress(Exception):
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
        if isinstance(a, (list, tuple)):
            return len(a) == len(b) and all(map(_equal, a, b))
        if isinstance(a, (torch.Tensor, np.ndarray)):
            return bool(a.tolist() == b.tolist())
        return bool(a == b) or pickle.dumps(a) == pickle.dumps(b)
    return False
