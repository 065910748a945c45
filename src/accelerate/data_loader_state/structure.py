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
"""What a prepared dataloader is made of: its samplers, its datasets, and how its batches are divided."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data


# Samplers and datasets are searched in every epoch, also in a program that never saves.
MAX_SEARCHED = 1024
# Samplers whose order follows from the generators alone, by package.
_BUILTIN = {
    "accelerate": ("SeedableRandomSampler",),
    "builtins": ("list", "range", "tuple"),
    "torch": ("BatchSampler", "RandomSampler", "SequentialSampler", "SubsetRandomSampler", "WeightedRandomSampler"),
    "torchdata": ("BatchSampler", "RandomSampler"),
}


class Structure:
    """The objects inside a `DataLoaderShard` or `DataLoaderDispatcher`, with up to `limit` samplers and datasets."""

    def __init__(self, loader: Any, limit: int | None = MAX_SEARCHED) -> None:
        self.base = base = loader.base_dataloader
        self.indexed = not is_a(base.dataset, data.IterableDataset)
        self.persistent = base.persistent_workers and base.num_workers > 0
        self.dispatched = is_ours(loader, "DataLoaderDispatcher")
        # A dispatcher is first looked at before its `__init__` has set these.
        state = vars(loader).get("state") if self.dispatched else None
        processes = state.num_processes if state else 1
        self.reads_data: bool = not state or state.process_index == 0
        # How many batches of `base` make up one that `loader` yields.
        self.reads_per_step = processes if state and not loader.split_batches and not loader.submesh_tp else 1

        # Accelerate's wrappers are left out, so that the lists are the same on any number of processes.
        found = _search(base._index_sampler, _inner_samplers, limit) if self.indexed else []
        self.samplers = [part for part in found if not is_ours(part, "BatchSamplerShard", "SkipBatchSampler")]
        self.custom_samplers = [sampler for sampler in self.samplers if not is_builtin(sampler)]
        self.shard: Any = next((part for part in found if is_ours(part, "BatchSamplerShard")), None)
        dataset = base.dataset
        if is_ours(dataset, "IterableDatasetShard"):
            self.shard, dataset = dataset, dataset.dataset
        self.datasets = _search(dataset, _inner_datasets, limit)
        # The user's objects that decide the order.
        self.ordering = self.custom_samplers if self.indexed else self.datasets[:1]
        # By the paths under which their state is stored.
        self.owners = {"loader": base, "collate_fn": base.collate_fn}
        self.owners.update((f"datasets[{index}]", dataset) for index, dataset in enumerate(self.datasets))
        self.owners.update((f"samplers[{index}]", sampler) for index, sampler in enumerate(self.samplers))

        # A dispatcher fills up an uneven last batch with the first samples of the epoch.
        self.may_pad = processes > 1 and not loader._drop_last
        if self.may_pad and len(found) == 2 and type(found[0]) is data.BatchSampler and not self.custom_samplers:
            self.may_pad = len(found[1]) % processes != 0

    def may_draw(self) -> bool:
        """Whether reading a batch may run code in this process that draws random numbers."""
        known = (data.TensorDataset, data.Subset, data.ConcatDataset, torch.Tensor, np.ndarray, range)
        inner = [part for dataset in self.datasets for part in _wrapped_datasets(dataset, MAX_SEARCHED)]
        plain = len(inner) < MAX_SEARCHED and all(type(part) in known for part in self.datasets + inner)
        plain = plain and self.base.collate_fn is data.default_collate and not self.custom_samplers
        return self.base.num_workers == 0 and not plain

    def hears_epoch(self) -> bool:
        """Whether the batches may depend on the number of the epoch."""
        return any(hasattr(type(part), "set_epoch") for part in (*self.samplers, self.datasets[0], self.shard))

    def ordering_names(self) -> list[str]:
        return list(dict.fromkeys(type(part).__name__ for part in self.ordering))


def is_a(value: object, *classes: type) -> bool:
    # `isinstance` also asks the object, which wakes a lazy one and fails on a dead weak proxy.
    return issubclass(type(value), classes)


def is_ours(obj: object, *names: str) -> bool:
    """`isinstance` for the classes of `accelerate.data_loader`, by name, since that module imports this one."""
    return any(cls.__name__ in names and cls.__module__ == "accelerate.data_loader" for cls in type(obj).__mro__)


def is_builtin(sampler: object) -> bool:
    return type(sampler).__name__ in _BUILTIN.get(type(sampler).__module__.partition(".")[0], ())


def attributes(obj: object) -> dict[str, Any]:
    """A copy of the instance attributes, since a thread may be changing them. A proxy may refuse to show any."""
    try:
        return obj.__dict__.copy()
    except Exception:
        return {}


def _search(root: Any, inner: Callable[[Any, int | None], Iterator[Any]], limit: int | None) -> list[Any]:
    found, seen = [root], {id(root)}
    for outer in found:
        for part in inner(outer, limit):
            if len(found) == limit:
                return found
            if id(part) not in seen and not is_a(part, *weakref.ProxyTypes):
                seen.add(id(part))
                found.append(part)
    return found


def _inner_samplers(sampler: Any, limit: int | None) -> Iterator[Any]:
    for name, value in attributes(sampler).items():
        if is_a(value, data.Sampler) or (name in ("sampler", "batch_sampler") and value is not None):
            # `set_sampler` leaves a `sampler` on Accelerate's wrappers that they never read.
            if name == "batch_sampler" or not is_ours(sampler, "BatchSamplerShard", "SkipBatchSampler"):
                yield value
        elif type(value) in (list, tuple) and any(is_a(first, data.Sampler) for first in value[:1]):
            yield from value[:limit]


def _wrapped_datasets(dataset: Any, limit: int | None) -> list[Any]:
    """What `Subset`, `ConcatDataset` and their like hold."""
    one, several = map(attributes(dataset).get, ("dataset", "datasets"))
    listed = list(several[:limit]) if several is not None and is_a(several, list, tuple) else []
    return listed if one is None else [one, *listed]


def _inner_datasets(dataset: Any, limit: int | None) -> Iterator[Any]:
    # A dataset need not inherit from torch's, and a list that is called `datasets` may hold samples.
    for part in _wrapped_datasets(dataset, limit):
        readable = hasattr(type(part), "__getitem__") or hasattr(type(part), "__iter__")
        if is_a(part, data.Dataset) or (readable and not is_a(part, Mapping, torch.Tensor) and attributes(part)):
            yield part
