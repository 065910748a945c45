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
"""What a prepared dataloader is made of: its samplers, and how its batches are divided among the processes."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


# The datasets are searched in every epoch, also of a program that never saves.
MAX_DATASETS = 1024
_DATA_LOADER = "accelerate.data_loader"


@dataclass(frozen=True)
class Setup:
    """What a position has to be read against. Its fields are part of the saved format."""

    indexed: bool
    dataset_length: int | None
    samplers: list[str]
    # The size of the sampler's or the dataset's batches, and how many of those one step of all processes uses.
    batch_size: int | None
    batches_per_step: int
    # This process reads part `shard` of `num_shards`. Tensor- and context-parallel processes read the same part.
    shard: int
    num_shards: int
    dispatched: bool
    num_workers: int
    prefetch_factor: int | None


def describe(loader: Any) -> Setup:
    """Describe a `DataLoaderShard` or `DataLoaderDispatcher` without running a sampler of the user's."""
    base = loader.base_dataloader
    indexed = is_indexed(base)
    batch_size = getattr(base._index_sampler, "batch_size", None)
    batches_per_step, shard, num_shards = fetches_per_step(loader), 0, 1
    for part in (base.dataset, *_sampler_tree(base)):
        if is_accelerates(part, "BatchSamplerShard", "IterableDatasetShard"):
            batch_size, shard, num_shards = part.batch_size, part.process_index, part.num_processes
            batches_per_step = 1 if part.split_batches else num_shards
    return Setup(
        indexed=indexed,
        dataset_length=len(base.dataset) if indexed and hasattr(base.dataset, "__len__") else None,
        samplers=[_describe_sampler(sampler) for sampler in samplers(base)],
        batch_size=None if batch_size is None else int(batch_size),
        batches_per_step=batches_per_step,
        shard=shard,
        num_shards=num_shards,
        dispatched=is_dispatched(loader),
        num_workers=base.num_workers,
        prefetch_factor=base.prefetch_factor,
    )


def is_accelerates(obj: object, *names: str) -> bool:
    """`isinstance` for the classes of `accelerate.data_loader`, by name, since that module imports this one."""
    return any(cls.__name__ in names and cls.__module__ == _DATA_LOADER for cls in type(obj).__mro__)


def is_indexed(base: Any) -> bool:
    return not isinstance(base.dataset, IterableDataset)


def is_dispatched(loader: Any) -> bool:
    return is_accelerates(loader, "DataLoaderDispatcher")


def reads_data(loader: Any) -> bool:
    """Whether this process reads batches itself, rather than receiving them."""
    return not is_dispatched(loader) or loader.state.process_index == 0


def fetches_per_step(loader: Any) -> int:
    """How many batches of the underlying dataloader make up one that `loader` yields."""
    if is_dispatched(loader) and not loader.split_batches and not loader.submesh_tp:
        return loader.state.num_processes
    return 1


def has_persistent_workers(base: Any) -> bool:
    return base.persistent_workers and base.num_workers > 0


def may_pad_last_batch(loader: Any) -> bool:
    """Whether a dispatcher may have to fill up its last batch with the first samples of the epoch."""
    if not is_dispatched(loader) or loader._drop_last or loader.state.num_processes == 1:
        return False
    found = samplers(loader.base_dataloader)
    if len(found) == 2 and type(found[0]) is BatchSampler and is_builtin(found[1]):
        return len(found[1]) % loader.state.num_processes != 0
    return True


def attributes(obj: object) -> Mapping[str, Any]:
    """The instance attributes of `obj`. Unlike `getattr`, this runs none of its properties."""
    return getattr(obj, "__dict__", {})


def samplers(base: Any) -> list[Any]:
    """The user's samplers, outermost first. The list is the same on any number of processes."""
    return [part for part in _sampler_tree(base) if not is_accelerates(part, "BatchSamplerShard", "SkipBatchSampler")]


def datasets(base: Any, limit: int | None = MAX_DATASETS) -> list[Any]:
    """The user's dataset and those that it wraps, as `Subset` and `ConcatDataset` do."""
    found = [base.dataset.dataset if is_accelerates(base.dataset, "IterableDatasetShard") else base.dataset]
    seen = {id(found[0])}
    for dataset in found:
        several: Any = attributes(dataset).get("datasets")
        for inner in (attributes(dataset).get("dataset"), *(several[:limit] if _is_a(several, list, tuple) else ())):
            if len(found) == limit:
                return found
            if _is_dataset(inner) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def stateful_parts(base: Any) -> dict[str, Any]:
    """What has a `state_dict` that torchdata may not keep: any sampler, and a dataset that `prepare` has wrapped."""
    parts = {f"samplers[{index}]": sampler for index, sampler in enumerate(samplers(base))}
    dataset = datasets(base, limit=1)[0]
    if dataset is not base.dataset:
        parts["datasets[0]"] = dataset
    return {
        path: part for path, part in parts.items() if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    }


def is_builtin(sampler: object) -> bool:
    """Whether the order of `sampler` is known to follow from the generators alone."""
    seedable = (type(sampler).__module__, type(sampler).__name__) == (_DATA_LOADER, "SeedableRandomSampler")
    return (
        seedable
        or _is_torchdatas(sampler)
        or type(sampler)
        in (
            BatchSampler,
            RandomSampler,
            SequentialSampler,
            SubsetRandomSampler,
            WeightedRandomSampler,
            list,
            range,
            tuple,
        )
    )


def custom_samplers(base: Any) -> list[str]:
    return [type(sampler).__name__ for sampler in samplers(base) if not is_builtin(sampler)]


def _sampler_tree(base: Any) -> list[Any]:
    if not is_indexed(base):
        return []
    found = [base._index_sampler]
    seen = {id(found[0])}
    for sampler in found:
        # `set_sampler` leaves a `sampler` attribute on these wrappers that they never read.
        wrapper = is_accelerates(sampler, "BatchSamplerShard", "SkipBatchSampler")
        for name, value in ({"batch_sampler": sampler.batch_sampler} if wrapper else attributes(sampler)).items():
            if _is_a(value, Sampler) or (name in ("sampler", "batch_sampler") and value is not None):
                inner = [value]
            elif _is_a(value, list, tuple) and value and _is_a(value[0], Sampler):
                inner = list(value)
            else:
                continue
            found.extend(part for part in inner if id(part) not in seen and not _is_a(part, *weakref.ProxyTypes))
            seen.update(map(id, inner))
    return found


def _is_a(value: object, *classes: type) -> bool:
    # `isinstance` also asks the object, which wakes a lazy one and fails on a dead weak proxy.
    return issubclass(type(value), classes)


def _is_dataset(value: object) -> bool:
    """A dataset need not inherit from torch's, and a list that is called `datasets` may hold samples."""
    if _is_a(value, Dataset):
        return True
    if _is_a(value, Mapping, torch.Tensor, *weakref.ProxyTypes):
        return False
    return (hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")) and bool(attributes(value))


def _is_torchdatas(sampler: object) -> bool:
    cls = type(sampler)
    return cls.__module__.startswith("torchdata.") and cls.__name__ in ("BatchSampler", "RandomSampler")


def _describe_sampler(sampler: Any) -> str:
    name = type(sampler).__name__
    if not is_builtin(sampler) or isinstance(sampler, (BatchSampler, SequentialSampler)):
        return name
    # It draws at another moment than torch's sampler of the same name.
    name = f"torchdata.{name}" if _is_torchdatas(sampler) else name
    return f"{name}({len(sampler)}{', with replacement' if getattr(sampler, 'replacement', False) else ''})"
