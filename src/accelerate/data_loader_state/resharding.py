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
"""

from dataclasses import replace

from torch.utils.data import BatchSampler, SequentialSampler

from ..state_dict.errors import ProcessCountError, StateMismatchError
from .entry import Entry, Progress, Setup, Snapshot
from .replay import DATASET_KEYS, holds
from .structure import Component, Structure, is_builtin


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
    # The position can be counted in samples if the batches are consecutive runs of an order that does not depend on
    # their size. Otherwise it is counted in batches.
    by_samples = setup.samplers[0] == "BatchSampler" if setup.indexed else setup.num_workers <= 1
    by_samples = by_samples and None not in (saved.batch_size, setup.batch_size)
    saved_step, step = (s.batches_per_step * ((s.batch_size or 1) if by_samples else 1) for s in (saved, setup))
    # A dispatcher's main rank reads the same stream, however many ranks share it.
    same_reads = saved.batch_size == setup.batch_size or (by_samples and saved_step == step)
    same_stream = saved.dispatched and setup.dispatched and same_reads
    has_dataset_state = holds(entry.torchdata, DATASET_KEYS)
    if not same_stream and (not setup.indexed or has_dataset_state):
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

    def shared(rng: Snapshot) -> Snapshot:
        # The generators of datasets and collators belong to the rank that reads, so other ranks must not copy them.
        kept = {p: s for p, s in rng.generators.items() if same_stream or not p.startswith(("datasets", "collate_fn"))}
        return replace(rng, generators=kept)

    entry = replace(entry, rng=shared(entry.rng), torchdata=entry.torchdata if has_dataset_state else None)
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
    # This rank reads another batch ahead than the saved rank did, so only the start of the epoch still applies.
    start = replace(progress.epoch_start, rng=shared(progress.epoch_start.rng))
    return replace(entry, batches_yielded=steps, progress=Progress(start, None, None, False, progress.left_early))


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
