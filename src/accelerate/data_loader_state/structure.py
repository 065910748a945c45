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
"""Finds what a prepared dataloader is made of: its samplers, its datasets, and how its batches are divided.

Samplers and datasets wrap one another, and any of them may hold state that decides the order. The search runs in every
program, over objects that we know nothing about, so it reads `__dict__` and types and calls none of their code.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch.utils import data


if TYPE_CHECKING:
    from ..data_loader import DataLoaderDispatcher, DataLoaderShard

PreparedDataLoader: TypeAlias = "DataLoaderShard | DataLoaderDispatcher"
# A sampler, dataset or collator of the user's. torch asks for no base class, so it can be any object.
Component: TypeAlias = Any

# Samplers and datasets are searched in every epoch, also in a program that never saves. This bounds the cost.
MAX_SEARCHED = 1024
# The samplers whose order is known to follow from the random generators alone, by package.
_BUILTIN_SAMPLERS = {
    "accelerate": ("SeedableRandomSampler",),
    "builtins": ("list", "range", "tuple"),
    "torch": ("BatchSampler", "RandomSampler", "SequentialSampler", "SubsetRandomSampler", "WeightedRandomSampler"),
    "torchdata": ("BatchSampler", "RandomSampler"),
}
# Reading from these datasets draws no random number.
_PLAIN_DATASETS = (data.TensorDataset, data.Subset, data.ConcatDataset, torch.Tensor, np.ndarray, range)
_SAMPLER_WRAPPERS = ("BatchSamplerShard", "SkipBatchSampler")


class Structure:
    """The objects inside a prepared dataloader, with up to `limit` samplers and as many datasets."""

    def __init__(self, loader: PreparedDataLoader, limit: int | None = MAX_SEARCHED) -> None:
        # torch's `DataLoader` or torchdata's `StatefulDataLoader`, which the prepared dataloader wraps.
        self.base = base = loader.base_dataloader
        # True for a map-style dataset, and false for an iterable dataset.
        self.indexed = not is_a(base.dataset, data.IterableDataset)
        self.persistent: bool = base.persistent_workers and base.num_workers > 0
        # With a dispatcher, the main rank reads the batches of all ranks and broadcasts them.
        self.dispatched = is_accelerate(loader, "DataLoaderDispatcher")
        # The tracker is created in the middle of a dispatcher's `__init__`, before `state` is set.
        state = vars(loader).get("state") if self.dispatched else None
        self.dispatched_ranks = ranks = state.num_processes if state else 1
        self.reads_data: bool = not state or state.process_index == 0
        # How many batches of `base` make up one step, which is one batch that `loader` yields.
        self.reads_per_step: int = ranks if state and not loader.split_batches and not loader.submesh_tp else 1

        # Accelerate's wrappers are left out, so that the lists are the same on any number of ranks.
        found = _search(base._index_sampler, _inner_samplers, limit) if self.indexed else []
        self.samplers = [sampler for sampler in found if not is_accelerate(sampler, *_SAMPLER_WRAPPERS)]
        self.custom_samplers = [sampler for sampler in self.samplers if not is_builtin(sampler)]
        # The wrapper that picks this rank's share of the data, if there is one.
        self.shard = next((sampler for sampler in found if is_accelerate(sampler, "BatchSamplerShard")), None)
        if is_accelerate(base.dataset, "IterableDatasetShard"):
            self.shard = base.dataset
        # Everything that may hold state, by the path under which that state is stored.
        self.owners: dict[str, Component] = {"loader": base, **data_owners(base.dataset, base.collate_fn, limit)}
        self.owners.update((f"samplers[{index}]", sampler) for index, sampler in enumerate(self.samplers))
        self.datasets = [owner for path, owner in self.owners.items() if path.startswith("datasets")]
        # The user's own objects that decide the order of the samples.
        self.ordering = self.custom_samplers if self.indexed else self.datasets[:1]

        # A dispatcher fills up an uneven last batch with the first samples of the epoch. Only torch's own samplers
        # tell beforehand whether the last batch will be uneven.
        self.may_pad: bool = ranks > 1 and not loader._drop_last
        if self.may_pad and len(found) == 2 and type(found[0]) is data.BatchSampler and not self.custom_samplers:
            self.may_pad = len(found[1]) % ranks != 0

    def may_draw(self) -> bool:
        """Whether reading a batch may run code that draws random numbers, in this process or in a worker."""
        inner = [wrapped for dataset in self.datasets for wrapped in _wrapped_datasets(dataset, MAX_SEARCHED)]
        plain = len(inner) < MAX_SEARCHED and all(type(part) in _PLAIN_DATASETS for part in self.datasets + inner)
        return not plain or self.base.collate_fn is not data.default_collate or bool(self.custom_samplers)

    def depends_on_epoch(self) -> bool:
        """Whether the batches may depend on the number that `set_epoch` passes on."""
        return any(hasattr(type(part), "set_epoch") for part in (*self.samplers, self.datasets[0], self.shard))

    def ordering_names(self) -> list[str]:
        """The classes of the objects that decide the order, for messages."""
        return list(dict.fromkeys(type(part).__name__ for part in self.ordering))


def data_owners(dataset: Component, collate_fn: Component, limit: int | None = MAX_SEARCHED) -> dict[str, Component]:
    """The objects that turn indices into a batch, by path. Each worker has its own copy of these."""
    datasets = _search(
        dataset.dataset if is_accelerate(dataset, "IterableDatasetShard") else dataset, _inner_datasets, limit
    )
    _, *transforms = _search(datasets, _inner_transforms, limit)
    # A collator may also keep its generators in the object that it is a method of, or in a `partial`'s arguments.
    if type(collate_fn) is MethodType:
        transforms.append(collate_fn.__self__)
    elif type(collate_fn) is partial:
        positional = {f"arg{index}": value for index, value in enumerate(collate_fn.args)}
        transforms.append(SimpleNamespace(**positional | collate_fn.keywords))
    owners = {"collate_fn": collate_fn}
    owners.update((f"datasets[{index}]", dataset) for index, dataset in enumerate(datasets))
    owners.update((f"transforms[{index}]", transform) for index, transform in enumerate(transforms))
    return owners


def is_a(value: object, *classes: type) -> bool:
    """`isinstance` without asking the object for its `__class__`, which wakes a lazy proxy and fails on a dead one."""
    return issubclass(type(value), classes)


def is_accelerate(obj: object, *names: str) -> bool:
    """`isinstance` for the classes of `accelerate.data_loader`, by name, since that module imports this package."""
    return any(cls.__name__ in names and cls.__module__ == "accelerate.data_loader" for cls in type(obj).__mro__)


def is_builtin(sampler: object) -> bool:
    return type(sampler).__name__ in _BUILTIN_SAMPLERS.get(type(sampler).__module__.partition(".")[0], ())


def attributes(obj: object) -> dict[str, Any]:
    """The instance attributes of `obj`. They are copied, since another thread may be changing them."""
    try:
        return obj.__dict__.copy()
    except Exception:
        # For an object with `__slots__` this reaches the user's `__getattr__`, which may raise anything.
        return {}


def _search(
    root: Component, children: Callable[[Component, int | None], Iterator[Component]], limit: int | None
) -> list[Component]:
    """`root` and the objects below it, breadth first. Stored paths are positions in this list, so its order is fixed."""
    found, seen = [root], {id(root)}
    for parent in found:
        for child in children(parent, limit):
            if len(found) == limit:
                return found
            if id(child) not in seen and not is_a(child, *weakref.ProxyTypes):
                seen.add(id(child))
                found.append(child)
    return found


def _inner_samplers(sampler: Component, limit: int | None) -> Iterator[Component]:
    for name, value in attributes(sampler).items():
        if is_a(value, data.Sampler) or (name in ("sampler", "batch_sampler") and value is not None):
            # `set_sampler` leaves a `sampler` on Accelerate's wrappers that they never read.
            if name == "batch_sampler" or not is_accelerate(sampler, *_SAMPLER_WRAPPERS):
                yield value
        elif type(value) in (list, tuple) and value and is_a(value[0], data.Sampler):
            yield from value[:limit]


def _inner_transforms(parent: Component, limit: int | None) -> Iterator[Component]:
    """What a list of datasets, or one transform, holds in attributes such as `transform` and `transforms`."""
    for owner in parent if type(parent) is list else [parent]:
        for value in map(attributes(owner).get, ("transform", "transforms", "target_transform")):
            if value is not None:
                yield from value[:limit] if type(value) in (list, tuple) else [value]


def _wrapped_datasets(dataset: Component, limit: int | None) -> list[Component]:
    """What `Subset`, `ConcatDataset` and their like hold."""
    one, several = map(attributes(dataset).get, ("dataset", "datasets"))
    listed = list(several[:limit]) if several is not None and is_a(several, list, tuple) else []
    return listed if one is None else [one, *listed]


def _inner_datasets(dataset: Component, limit: int | None) -> Iterator[Component]:
    # A dataset need not inherit from torch's class, and a list that is called `datasets` may hold mere samples.
    for inner in _wrapped_datasets(dataset, limit):
        readable = hasattr(type(inner), "__getitem__") or hasattr(type(inner), "__iter__")
        if is_a(inner, data.Dataset) or (readable and not is_a(inner, Mapping, torch.Tensor) and attributes(inner)):
            yield inner
