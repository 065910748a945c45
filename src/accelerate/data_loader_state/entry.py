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
"""One rank's saved dataloader state, and its conversion to and from plain dicts.

The fields of these records are the stored format. A field with a default may be absent from a stored entry.
"""

import json
import operator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any, TypedDict, get_args, get_origin

import numpy as np

from .generators import GeneratorState


# What `StatefulDataLoader.state_dict` returns. It includes whatever the user's dataset and sampler return from theirs.
TorchdataState = dict[str, Any]
# The fields that are stored under another name.
_STORED_NAMES = {
    "epoch_start": "opening",
    "early_start": "early_opening",
    "workers_start": "workers_opening",
    "workers_loops": "workers_passes",
    "nested_loops": "inner_passes",
    "state_dicts": "parts",
}


class SavedStateDict(TypedDict):
    """The state of a sampler or a dataset that has a `state_dict` method."""

    state: Any
    # Its integer, boolean and `None` attributes. `snapshot.load_state_dicts` says why they are needed.
    scalars: dict[str, int | None]


@dataclass(frozen=True)
class Snapshot:
    """The random generators and the samplers' integer attributes at one moment, by path."""

    generators: dict[str, GeneratorState]
    counters: dict[str, int]


@dataclass(frozen=True)
class Setup:
    """The configuration of a dataloader. A position means the same samples only under the same configuration."""

    # True for a map-style dataset, and false for an iterable dataset.
    indexed: bool
    dataset_length: int | None
    # The samplers' classes from the outermost inwards, such as `["BatchSampler", "RandomSampler(100)"]`.
    samplers: list[str]
    # The size of the sampler's or the dataset's batches, and how many of those batches all ranks use in one step.
    batch_size: int | None
    batches_per_step: int
    # This rank reads part `shard` of `num_shards`. Tensor- and context-parallel ranks read the same part.
    shard: int
    num_shards: int
    dispatched: bool
    num_workers: int
    prefetch_factor: int | None


@dataclass(frozen=True)
class EpochStart:
    """The state with which an epoch's iterator was created. Creating another with this state gives the same order."""

    rng: Snapshot
    # The path of the generator from which torch drew the workers' base seed. It is `None` if the iterator of an
    # earlier epoch was reused, as it is with persistent workers, since torch then draws no seed.
    seed_source: str | None
    # How often torch called `iter(sampler)`: twice when it starts workers, and otherwise once.
    sampler_starts: int
    # A stateful dataloader starts its workers before `prepare` has put the seedable sampler in place.
    before_seedable: bool
    # `None` if a `state_dict` method failed.
    state_dicts: dict[str, SavedStateDict] | None


@dataclass(frozen=True)
class Progress:
    """What it takes to go on from the middle of an epoch."""

    epoch_start: EpochStart
    # The next batch had been read already. These are the generators just before that read, and the batch's checksum.
    read_ahead_rng: Snapshot | None
    read_ahead_checksum: int | None
    # Whether `Entry.rng` belongs to this position. It does not if the sampler ran another distance ahead of the
    # training loop than it will after the resume. The generators then stay as the replay leaves them.
    rng_is_current: bool
    # The state was taken after a `break` or an exception had ended the loop.
    left_early: bool


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The state of a prepared dataloader on one rank."""

    # The position: the next batch is number `batches_yielded` of `epoch`, counting from 0.
    epoch: int
    batches_yielded: int
    # The state was taken on the last batch of `epoch - 1`, so the script's own count may still say `epoch - 1`.
    on_last_batch: bool
    # Loops over the same dataloader that ran to their end inside the training loop. Each has advanced `iteration`.
    nested_loops: int = 0
    # The loop stops on the last batch without asking for more, as `zip` does, so `iteration` never advances.
    repeats_epoch: bool = False
    setup: Setup
    # The dataloader's own generators and counters when the state was taken. The global generators are not in here.
    rng: Snapshot
    # From `attribute_checksums`.
    checksums: dict[str, int] | None = None
    # Persistent workers keep the copy of the dataset that they started with. These are the epoch in which they
    # started, the state at that moment, and how many loops they have served before the present loop.
    workers_epoch: int | None
    workers_start: EpochStart | None = None
    workers_loops: int = 0
    # A stateful dataloader creates its first iterator when it is prepared. This is set until a loop uses that iterator.
    early_start: EpochStart | None
    # Only where the dataset or the sampler contributes state of its own to torchdata's.
    torchdata: TorchdataState | None
    # From `snapshot.get_state_dicts`. In the middle of an epoch it has only the samplers'.
    state_dicts: dict[str, SavedStateDict]
    # `None` between two epochs.
    progress: Progress | None

    def at_start_of(self, epoch: int) -> "Entry":
        """This entry with its position given up, so that it runs `epoch` from the first batch."""
        entry = self
        if self.progress is not None:
            entry = replace(self, torchdata=None, workers_loops=self.workers_loops + 1, progress=None)
        return replace(entry, epoch=epoch, batches_yielded=0, on_last_batch=False, nested_loops=0, repeats_epoch=False)


def to_dict(record: Entry | Progress | EpochStart | Setup | Snapshot) -> dict[str, Any]:
    """`record` as nested dicts that `torch.load(weights_only=True)` accepts."""
    if isinstance(record, Snapshot):
        generators = {path: _store_generator(saved) for path, saved in record.generators.items()}
        return {"generators": generators, "counters": record.counters}
    values = {_STORED_NAMES.get(field.name, field.name): getattr(record, field.name) for field in fields(record)}
    return {name: to_dict(value) if is_dataclass(type(value)) else value for name, value in values.items()}


def from_dict(saved: Any, expected: Any = Entry, path: str = "entry") -> Any:
    """The inverse of `to_dict`, led by the annotations of the records. `expected` is the annotation of `saved`.

    Raises `ValueError`, with the path of the first value that is missing or wrong.
    """
    if type(None) in get_args(expected):
        return None if saved is None else from_dict(saved, get_args(expected)[0], path)
    saved_type = dict if is_dataclass(expected) else get_origin(expected) or expected
    if not isinstance(saved, saved_type) or (expected is int and isinstance(saved, bool)):
        raise ValueError(f"`{path}` is of type {type(saved).__name__}, not {saved_type.__name__}")
    if type(saved) is int and saved < 0:
        raise ValueError(f"`{path}` is negative")
    if expected is Snapshot:
        try:
            generators = {key: _parse_generator(**value) for key, value in saved["generators"].items()}
            return Snapshot(generators, {str(key): operator.index(value) for key, value in saved["counters"].items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`{path}` does not hold generator states ({error!r})") from error
    if not (isinstance(expected, type) and is_dataclass(expected)):
        return saved
    values = {}
    for field in fields(expected):
        name = _STORED_NAMES.get(field.name, field.name)
        if name in saved:
            values[field.name] = from_dict(saved[name], field.type, f"{path}.{name}")
        elif field.default is MISSING:
            raise ValueError(f"`{path}.{name}` is missing")
    return expected(**values)


def _store_generator(saved: GeneratorState) -> dict[str, object]:
    # NumPy's states hold 128-bit integers and unsigned arrays, which not every file format has. JSON text carries them.
    state = saved.state if saved.kind == "torch" else json.dumps(saved.state, default=np.ndarray.tolist)
    return {"kind": saved.kind, "state": state}


def _parse_generator(kind: str, state: Any) -> GeneratorState:
    if kind == "torch":
        # `Generator.set_state` misreads a view at an offset of a larger buffer.
        return GeneratorState(kind, state.cpu().clone())
    if kind == "python":
        version, words, gauss = json.loads(state)
        return GeneratorState(kind, (version, tuple(words), gauss))
    return GeneratorState(kind, json.loads(state))
