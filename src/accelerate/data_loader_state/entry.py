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
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from typing import Any, TypedDict, get_args, get_origin

import numpy as np

from .generators import GeneratorState


# What `StatefulDataLoader.state_dict` returns. It includes whatever the user's dataset and sampler return from theirs.
TorchdataState = dict[str, Any]
VERSION = 2
# Version 1 stored these fields under other names. The release that wrote it knows nothing of versions, and refuses a
# later entry because it misses these names.
_NAMES_IN_VERSION_1 = {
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
class WorkerStates:
    """The generators in the worker processes. A worker's snapshot has those that have moved since it was seeded."""

    # torch's base seed, from which each worker seeds its global generators.
    seed: int
    # For each worker: its state when the epoch started, and after the last of its batches that the loop has had.
    at_start: list[Snapshot]
    current: list[Snapshot]
    # The worker whose batch comes next.
    next_worker: int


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
    # The loop had run a backward pass.
    trains: bool = False
    # A loop inside this one has run to its end, which makes `GradientState` forget the dataloader for this epoch.
    # Version 1 did not record that.
    inner_loop_ended: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The state of a prepared dataloader on one rank."""

    version: int = 1
    # The position: the next batch is number `batches_yielded` of `epoch`, counting from 0.
    epoch: int
    batches_yielded: int
    # The state was taken on the last batch of `epoch - 1`, so the script's own count may still say `epoch - 1`.
    on_last_batch: bool
    # If the loop over `epoch - 1` was still open then, the number of its batches. The code after that loop has yet to
    # run, so the resumed run goes through the loop once more, with no batch.
    open_loop_length: int | None = None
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
    # `None` if the next epoch starts new workers, or if the workers cannot draw.
    workers: WorkerStates | None = None
    # With DeepSpeed's sequence parallelism: the size of a group, and what its adapter has yet to serve of the last step.
    sequence_parallel_size: int = 1
    micro_batches: list[dict[str, Any]] = field(default_factory=list)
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
        entry = replace(entry, on_last_batch=False, open_loop_length=None, nested_loops=0, repeats_epoch=False)
        return replace(entry, epoch=epoch, batches_yielded=0)


def to_dict(entry: Entry) -> dict[str, Any]:
    """`entry` as nested dicts that `torch.load(weights_only=True)` accepts."""
    return _store(replace(entry, version=VERSION))


def from_dict(saved: object) -> Entry:
    """The inverse of `to_dict`. Raises `ValueError`, with the path of the first value that is missing or wrong."""
    is_version_1 = isinstance(saved, dict) and "version" not in saved
    return _parse(saved, Entry, "entry", _NAMES_IN_VERSION_1 if is_version_1 else {})


def _store(value: Any) -> Any:
    if isinstance(value, Snapshot):
        generators = {path: _store_generator(saved) for path, saved in value.generators.items()}
        return {"generators": generators, "counters": value.counters}
    if is_dataclass(value):
        return {member.name: _store(getattr(value, member.name)) for member in fields(value)}
    return [_store(item) for item in value] if isinstance(value, list) else value


def _parse(saved: Any, expected: Any, path: str, stored_names: dict[str, str]) -> Any:
    """Check `saved` against its annotation, `expected`, and turn its dicts into the records that the annotation names."""
    if type(None) in get_args(expected):
        return None if saved is None else _parse(saved, get_args(expected)[0], path, stored_names)
    saved_type = dict if is_dataclass(expected) else get_origin(expected) or expected
    if not isinstance(saved, saved_type) or (expected is int and isinstance(saved, bool)):
        raise ValueError(f"`{path}` is of type {type(saved).__name__}, not {saved_type.__name__}")
    if type(saved) is int and saved < 0:
        raise ValueError(f"`{path}` is negative")
    if saved_type is list:
        return [_parse(item, get_args(expected)[0], f"{path}[{i}]", stored_names) for i, item in enumerate(saved)]
    if expected is Snapshot:
        try:
            generators = {key: _parse_generator(**value) for key, value in saved["generators"].items()}
            return Snapshot(generators, {str(key): operator.index(value) for key, value in saved["counters"].items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`{path}` does not hold generator states ({error!r})") from error
    if not (isinstance(expected, type) and is_dataclass(expected)):
        return saved
    values = {}
    for member in fields(expected):
        name = stored_names.get(member.name, member.name)
        if name in saved:
            values[member.name] = _parse(saved[name], member.type, f"{path}.{name}", stored_names)
        elif member.default is MISSING and member.default_factory is MISSING:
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
