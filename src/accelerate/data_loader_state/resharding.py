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
"""Adapts a saved entry to a dataloader with another batch size, or another number of ranks or workers.

All ranks take their batches from one order of the samples. So a position in that order can be counted anew in the
steps of the resumed run. What cannot be carried over, such as a position in one rank's share of a stream, is refused.
The random draws of datasets cannot be carried over either, since they belong to the rank or worker that read a sample.
They are seeded afresh.
"""

from dataclasses import replace

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from ..state_dict.errors import ProcessCountError, StateMismatchError
from .entry import Entry, Setup, Snapshot, WorkerStates
from .generators import (
    GeneratorState,
    RandomGenerator,
    all_generators,
    derive_seed,
    fresh_states,
    global_generators,
    new_generator,
    seeded_globals,
)
from .replay import DATASET_KEYS, holds
from .structure import Component, Structure, is_builtin


_READING_OWNERS = ("datasets", "transforms", "collate_fn")


def describe_setup(structure: Structure) -> Setup:
    base, shard = structure.base, structure.shard
    batch_size = getattr(base._index_sampler if shard is None else shard, "batch_size", None)
    return Setup(
        indexed=structure.indexed,
        dataset_length=len(base.dataset) if structure.indexed and hasattr(base.dataset, "__len__") else None,
        samplers=[_describe_sampler(sampler) for sampler in structure.samplers],
        batch_size=None if batch_size is None else int(batch_size),
        batches_per_step=structure.reads_per_step if shard is None or shard.split_batches else shard.num_processes,
        shard=getattr(shard, "process_index", 0),
        num_shards=getattr(shard, "num_processes", 1),
        dispatched=structure.dispatched,
        num_workers=base.num_workers,
        prefetch_factor=base.prefetch_factor,
    )


def _describe_sampler(sampler: Component) -> str:
    name = type(sampler).__name__
    if not is_builtin(sampler) or isinstance(sampler, (BatchSampler, SequentialSampler)):
        return name
    # torchdata's sampler draws at another moment than torch's sampler of the same name.
    name = f"torchdata.{name}" if type(sampler).__module__.startswith("torchdata.") else name
    return f"{name}({len(sampler)}{', with replacement' if getattr(sampler, 'replacement', False) else ''})"


def check_same_data(saved: Setup, setup: Setup) -> None:
    """Raise unless both dataloaders put the same samples into the same order."""
    kinds = {True: "an indexed", False: "an iterable"}
    for then, now, words in (
        (kinds[saved.indexed], kinds[setup.indexed], "{} dataset, and this is {} one"),
        (saved.dataset_length, setup.dataset_length, "a dataset of {} samples, and this one has {}"),
        (saved.samplers, setup.samplers, "a dataloader that samples with {}, and this one uses {}"),
    ):
        if then != now:
            raise StateMismatchError(f"the state is of {words.format(then, now)}")


def same_batches(saved: Setup, setup: Setup) -> bool:
    """Whether both dataloaders give this rank the same batches of that order."""
    names = "batch_size", "batches_per_step", "shard", "num_shards", "dispatched"
    return all(getattr(saved, name) == getattr(setup, name) for name in names)


def for_other_batches(entry: Entry, setup: Setup, saved_size: int, size: int, notes: list[str]) -> Entry:
    """Turn the entry of the saved run's first rank into that of a rank that reads other batches of the same order."""
    saved, progress = entry.setup, entry.progress
    # The position is counted in samples if it can be, and otherwise in batches.
    by_samples = _counts_samples(saved, setup)
    saved_step, step = _step_size(saved, by_samples), _step_size(setup, by_samples)
    has_dataset_state = holds(entry.torchdata, DATASET_KEYS)
    if not same_stream(saved, setup) and (not setup.indexed or has_dataset_state):
        what = "a dataset with state of its own" if setup.indexed else "an iterable dataset"
        if saved_size != size:
            raise ProcessCountError(
                f"the position in {what} was saved on {saved_size} process(es) and cannot be carried over to {size}"
            )
        if progress or entry.torchdata is not None or "datasets[0]" in entry.state_dicts:
            raise StateMismatchError(
                f"the position in {what} needs the batch size, `split_batches`, `dispatch_batches` and device mesh of "
                f"the saved run, which took {saved.batches_per_step} batch(es) of {saved.batch_size} a step"
            )
    if progress and saved.batch_size != setup.batch_size and not by_samples:
        raise StateMismatchError(
            f"the position counts batches of {setup.samplers[0]}, whose size has changed from {saved.batch_size} to "
            f"{setup.batch_size}. Resume with the same batch size, or from a state taken between two epochs"
        )

    entry = replace(entry, torchdata=entry.torchdata if has_dataset_state else None)
    if progress is None:
        return entry
    done = entry.batches_yielded * saved_step
    steps, repeated = divmod(done, step)
    if repeated and entry.torchdata is None:
        notes.append(
            f"The dataloader had yielded {done} {'samples' if by_samples else 'batches'} of epoch {entry.epoch}, which "
            f"is not a whole number of the present steps of {step}. It goes on from {done - repeated}, so "
            f"{repeated} are seen twice."
        )
    # This rank reads another batch ahead than the saved rank did. Only a stream that goes on from the very same sample
    # can go on with the same draws.
    same_sample = not setup.indexed and (not repeated or entry.torchdata is not None)
    rng = progress.read_ahead_rng if same_sample else None
    progress = replace(progress, read_ahead_rng=rng, read_ahead_checksum=None, rng_is_current=False)
    return replace(entry, batches_yielded=steps, progress=progress)


def same_stream(saved: Setup, setup: Setup) -> bool:
    """Whether the main rank of a dispatcher reads the same samples as before, however many ranks now share them."""
    by_samples = _counts_samples(saved, setup)
    same_step = by_samples and _step_size(saved, by_samples) == _step_size(setup, by_samples)
    return saved.dispatched and setup.dispatched and (saved.batch_size == setup.batch_size or same_step)


def _counts_samples(saved: Setup, setup: Setup) -> bool:
    """Whether the batches are consecutive runs of an order that does not depend on their size."""
    consecutive = setup.samplers[0] == "BatchSampler" if setup.indexed else setup.num_workers <= 1
    return consecutive and None not in (saved.batch_size, setup.batch_size)


def _step_size(setup: Setup, by_samples: bool) -> int:
    return setup.batches_per_step * ((setup.batch_size or 1) if by_samples else 1)


def for_workers(entry: Entry, setup: Setup) -> Entry:
    """Adapt `entry` to the dataloader's `num_workers` and `prefetch_factor`."""
    saved = entry.setup
    if saved.num_workers != setup.num_workers:
        has_dataset_state = holds(entry.torchdata, DATASET_KEYS) or "datasets[0]" in entry.state_dicts
        if has_dataset_state or (entry.progress and not setup.indexed):
            raise StateMismatchError(
                f"the position in this dataset depends on `num_workers`, which has changed from {saved.num_workers} "
                f"to {setup.num_workers}"
            )
        entry = replace(entry, torchdata=None)
    if entry.progress and (saved.num_workers, saved.prefetch_factor) != (setup.num_workers, setup.prefetch_factor):
        # The sampler now runs another distance ahead of the training loop.
        return replace(entry, progress=replace(entry.progress, rng_is_current=False))
    return entry


def for_sequence_parallel_size(entry: Entry, size: int, same_batches: bool, notes: list[str]) -> Entry:
    """The micro-batches that DeepSpeed's adapter was holding are cut for one rank of a group of one size."""
    if entry.micro_batches and not (same_batches and entry.sequence_parallel_size == size):
        notes.append(
            f"Each sequence-parallel group had {len(entry.micro_batches)} batch(es) of its last step still to train on. "
            "They fit only the same number of processes and `sp_size`, so this epoch leaves them out."
        )
        return replace(entry, micro_batches=[])
    return entry


def for_new_readers(entry: Entry, structure: Structure, setup: Setup, same_batches: bool) -> Entry:
    """Seed afresh whatever generators of datasets and workers the entry cannot restore."""
    same_reads = same_batches or (not setup.indexed and same_stream(entry.setup, setup))
    # On XLA, a thread had taken this process's generators beyond the saved position.
    ran_ahead = setup.indexed and not setup.num_workers and entry.progress and not entry.progress.rng_is_current
    if ran_ahead or not same_reads or entry.setup.num_workers != setup.num_workers:
        return _with_fresh_draws(entry, structure)
    # An entry of version 1 has no states of the workers. An iterable dataset is read again, and needs none.
    if entry.workers is None and setup.indexed:
        return replace(entry, workers=_fresh_workers(entry, structure))
    return entry


def _with_fresh_draws(entry: Entry, structure: Structure) -> Entry:
    """For a dataloader whose samples are now read by other ranks or workers: new states for every generator that reads.

    The generators that decide the order keep their saved states.
    """
    salt = _salt(entry)
    fresh = fresh_states(_reading_generators(structure), salt)
    if not structure.base.num_workers:
        fresh |= _fresh_for_first_use(entry, structure, salt)

    def renew(rng: Snapshot) -> Snapshot:
        kept = {path: saved for path, saved in rng.generators.items() if not path.startswith(_READING_OWNERS)}
        return replace(rng, generators=kept | fresh)

    if progress := entry.progress:
        # The batch that was read ahead is read again, and must not get the draws of the epoch's first batch. With other
        # draws it may be another batch, so it is compared only if the user's sampler could have changed the order.
        progress = replace(
            progress,
            epoch_start=replace(progress.epoch_start, rng=renew(progress.epoch_start.rng)),
            read_ahead_rng=Snapshot(fresh_states(global_generators(), derive_seed(salt, "read ahead")), {}),
            read_ahead_checksum=progress.read_ahead_checksum if structure.ordering else None,
        )
    workers = _fresh_workers(entry, structure)
    return replace(entry, rng=renew(entry.rng), progress=progress, workers_start=None, workers=workers)


def _fresh_workers(entry: Entry, structure: Structure) -> WorkerStates | None:
    """New states for the workers, which would otherwise repeat the draws that began the epoch."""
    # Between two epochs, workers that have yet to start get a new seed from torch.
    had_started = entry.progress is not None or (structure.persistent and entry.workers_epoch is not None)
    if not (had_started and structure.base.num_workers and structure.may_draw()):
        return None
    # A worker's global generators all follow from one seed, which torch draws from this generator.
    source = structure.base.generator or torch.default_generator
    salt = _salt(entry)
    seed = derive_seed(salt, source.get_state())
    states = []
    for worker in range(structure.base.num_workers):
        own = fresh_states(_reading_generators(structure), derive_seed(salt, worker))
        own |= _fresh_for_first_use(entry, structure, derive_seed(salt, worker))
        states.append(Snapshot(seeded_globals(derive_seed(seed, worker)) | own, {}))
    # A dispatcher reads the epoch's first step again, from `at_start`. Left empty, that follows from the seed alone.
    return WorkerStates(seed, [Snapshot({}, {})] * len(states), states, 0)


def _fresh_for_first_use(entry: Entry, structure: Structure, salt: int) -> dict[str, GeneratorState]:
    """New states for the generators that the saved run had created on first use, and that this run does not have yet."""
    saved = entry.rng.generators | (entry.workers.current[0].generators if entry.workers else {})
    live = all_generators(structure.owners)
    missing = {
        path: new_generator(state, torch.get_default_device())
        for path, state in saved.items()
        if structure.indexed and path.startswith(_READING_OWNERS) and path not in live
    }
    # There is no present state to tell the ranks apart, so those that read other samples get other draws.
    return fresh_states(missing, derive_seed(salt, getattr(structure.shard, "process_index", 0)))


def _salt(entry: Entry) -> int:
    """Differs from one checkpoint of a run to the next."""
    return derive_seed(entry.epoch, entry.batches_yielded, entry.rng.generators)


def _reading_generators(structure: Structure) -> dict[str, RandomGenerator]:
    """The generators of datasets, transforms and the collator, unless they are also a sampler's or a global one."""
    generators = all_generators(structure.owners)
    others = {id(generator) for path, generator in generators.items() if not path.startswith(_READING_OWNERS)}
    return {path: generator for path, generator in generators.items() if id(generator) not in others}
