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
"""Takes a prepared dataloader's state, and checks that a saved one fits. Warnings are appended to `notes`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from .. import data_loader
from ..state_dict.errors import ProcessCountError, StateMismatchError
from . import snapshot
from .entry import Entry, Progress, Setup, Snapshot, checksum, from_dict, to_dict
from .replay import DATASET_KEYS, SAMPLER_KEYS, holds
from .structure import MAX_SEARCHED, Structure, is_builtin, is_ours
from .tracker import MAX_WATCHED, Pass, skipped, tracker_of


_PREPARED = data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher


def is_dataloader(obj: object) -> bool:
    """One that was not prepared counts too, for the error's sake, unless its `state_dict` makes it a custom object."""
    plain = isinstance(obj, torch.utils.data.DataLoader) and not hasattr(obj, "state_dict")
    return plain or is_ours(obj, "DataLoaderAdapter", "MpDeviceLoaderWrapper")


def capture(dataloader: Any, notes: list[str]) -> dict[str, Any]:
    """This process's entry for a prepared dataloader. It changes nothing and draws no random number."""
    loader = _unwrap(dataloader, notes)
    tracker, structure, base = tracker_of(loader), Structure(loader), loader.base_dataloader
    this, now = tracker.position(loader), snapshot.take(structure, tracker.initial, with_globals=False)
    notes += _unsaved(loader, structure)
    if loaded := tracker.pending(loader):
        if loaded.progress is None:
            # The next epoch starts from what the samplers hold now, which the program may have changed since the load.
            loaded = replace(loaded, rng=now, parts=loaded.parts and (snapshot.take_parts(structure) or loaded.parts))
        return to_dict(loaded)

    # A dataloader from `skip_first_batches` leaves the original's `iteration` behind.
    last, parts = tracker.latest, snapshot.take_parts(structure)
    lags = last is not None and last.finished and last.skipping and last.epoch == loader.iteration
    if parts is None or (this is not None and this.has_yielded and this.opening.parts is None):
        notes.append(
            "The `state_dict` of this dataloader's sampler or dataset is not saved. It failed when the epoch started "
            "or now, or it holds objects other than tensors, arrays and plain values, which need "
            "`use_stateful_dataloader=True`. If the order depends on it, a resumed run repeats or misses samples."
        )
    entry = Entry(
        epoch=loader.iteration + lags,
        batches_yielded=0,
        on_last_batch=False,
        setup=_describe(loader),
        rng=now,
        checksums=snapshot.checksums(structure),
        workers_epoch=tracker.workers_epoch,
        workers_opening=None if structure.indexed else tracker.workers_opening,
        workers_passes=tracker.workers_passes,
        early_opening=tracker.unused_opening(structure),
        torchdata=None,
        parts=parts or {},
        progress=None,
    )
    if this is not None:
        if not this.has_yielded:
            raise TypeError(
                "This dataloader has started to prefetch and has not yielded a batch yet, so it has no position. Take "
                "its state before `iter(dataloader)` or after a batch."
            )
        inner_passes = max(loader.iteration - this.epoch, 0) if this.in_step else 0
        repeats = this.repeats_epoch and this.in_step and structure.hears_epoch()
        entry = replace(entry, epoch=this.epoch, inner_passes=inner_passes, repeats_epoch=repeats)
        if this.batches != this.length:
            return to_dict(_in_mid_epoch(structure, entry, this, notes))
        inner_passes = inner_passes if structure.hears_epoch() else 0
        entry = replace(entry, epoch=this.epoch + (not repeats), on_last_batch=not repeats, inner_passes=inner_passes)
    # Without an iterator, `state_dict` would create one.
    if loader.use_stateful_dataloader and structure.reads_data and base._iterator is not None:
        state = base.state_dict()
        # Other workers start each epoch from a new copy of the dataset.
        if holds(state, DATASET_KEYS) and (
            not base.num_workers or (structure.persistent and state["_iterator_finished"])
        ):
            entry = replace(entry, torchdata=state)
    return to_dict(entry)


def _in_mid_epoch(structure: Structure, entry: Entry, this: Pass, notes: list[str]) -> Entry:
    if this.cut_in_two:
        raise TypeError(
            "The position of this dataloader cannot be saved: `skip_first_batches` cut a dispatched batch. "
            "Skip whole steps."
        )
    if structure.may_draw() and len(snapshot.distinct_generators(structure)) > MAX_WATCHED:
        notes.append(
            f"This dataloader has more than {MAX_WATCHED} generators, too many to read before every batch, so the "
            "first batch after a resume may get other random draws. Let the datasets share one generator."
        )
    own_state = holds(this.torchdata, DATASET_KEYS) or (structure.indexed and holds(this.torchdata, SAMPLER_KEYS))
    # Random transforms in workers change the batch, so there it is compared only if the order may differ.
    checked = bool(structure.ordering) or not structure.base.num_workers
    if this.overtaken and structure.custom_samplers and any(p.startswith("samplers") for p in entry.rng.generators):
        # Two passes have drawn from one generator, so a single batch that agrees proves nothing.
        checked = False
    progress = Progress(
        opening=this.opening,
        read_ahead_rng=Snapshot(this.read_ahead_rng, {}) if this.in_step and this.read_ahead_rng else None,
        read_ahead_checksum=checksum([this.read_ahead]) if this.in_step and checked else None,
        rng_is_current=this.in_step,
        left_early=this not in this.tracker.running,
    )
    entry = replace(entry, batches_yielded=this.batches, workers_passes=this.workers_passes, early_opening=None)
    if not structure.indexed or this.opening.parts is None:
        # A stream is brought to its position by the replay alone, and a replay cannot start from the present state.
        entry = replace(entry, parts={}, checksums=None)
    return replace(entry, torchdata=this.torchdata if this.in_step and own_state else None, progress=progress)


def _unsaved(loader: Any, structure: Structure) -> Iterator[str]:
    tracker, both = tracker_of(loader), (structure, Structure(loader, None))
    saved, whole = ((len(snapshot.distinct_generators(found)), snapshot.guess_counters(found)) for found in both)
    if saved != whole:
        yield (
            f"The generators of only the first {MAX_SEARCHED} of this dataloader's datasets and samplers are saved, "
            "so the others draw differently after a resume. Let them share one generator."
        )
    if structure.persistent and "datasets[0]" in snapshot.stateful_parts(structure):
        yield (
            f"The state of {structure.ordering_names()[0]} is in this dataloader's persistent workers, and cannot be "
            "saved while each process reads its own share. A resumed run may repeat data. Use `dispatch_batches=True`."
        )
    if any(other is not tracker.latest for other in tracker.running):
        this = tracker.position(loader)
        yield (
            "Another iterator over this dataloader is still open, or has run since the loop's last batch, so a resume "
            f"may differ. The state is at batch {this.batches if this else 0} of epoch "
            f"{this.epoch if this else loader.iteration}."
        )
    if getattr(structure.base, "next_iter_state", None) is not None and not tracker.loaded:
        yield (
            "The position that `load_state` or the dataloader's own `load_state_dict` restored is not in this state. "
            "It is known once the dataloader has yielded a batch."
        )


def plan_restore(dataloader: Any, entries: list[Any], rank: int, size: int, notes: list[str]) -> Callable[[], None]:
    """Check that `entries`, one for each saving process, fit `dataloader`. Returns the function that loads them."""
    loader = _unwrap(dataloader, notes)
    if loader.skip_batches or loader.base_dataloader in skipped:
        raise StateMismatchError(
            "this dataloader comes from `skip_first_batches`. Load into the one that `prepare` returned, which skips "
            "to the saved position by itself"
        )
    structure, setup, first = Structure(loader, None), _describe(loader), _parse(entries, 0)
    entry = _parse(entries, rank) if len(entries) == size else first
    _check_same_data(entry.setup, setup)
    same_division = len(entries) == size and _division(entry.setup) == _division(setup)
    if not same_division:
        entry = _redivide(first, setup, len(entries), size, notes)
    elif not structure.reads_data:
        # Only the main process reads, so only it knows the position for certain.
        entry = replace(entry, epoch=first.epoch, batches_yielded=first.batches_yielded)
        if first.progress:
            # It has no use for torchdata's state, but must know whether the main process resumes from one.
            entry = replace(entry, torchdata=None if first.torchdata is None else {})
    entry = replace(_for_workers(entry, setup), setup=setup)
    _check_loadable(structure, entry)

    notes += _caveats(structure, entry)
    if entry.progress and setup.indexed and not structure.custom_samplers and entry.batches_yielded >= len(loader):
        entry = replace(entry, epoch=entry.epoch + 1, batches_yielded=0, on_last_batch=True, progress=None)
    # With uneven batches this process may have finished an epoch that others have not. It joins them, with no batch.
    ahead = same_division and any(
        isinstance(e, dict) and e.get("progress") and e.get("epoch") == entry.epoch - 1 for e in entries
    )
    goes_back = not entry.progress and bool(ahead or (entry.on_last_batch and entry.inner_passes))

    def commit() -> None:
        tracker_of(loader).load(
            loader, replace(entry, on_last_batch=entry.on_last_batch or goes_back), entry.epoch - goes_back
        )
        if dataloader is not loader:
            # An epoch that was assigned to XLA's wrapper would hide the loaded one.
            vars(dataloader).pop("iteration", None)

    return commit


def _unwrap(dataloader: Any, notes: list[str]) -> Any:
    loader: Any = dataloader.dataloader if is_ours(dataloader, "MpDeviceLoaderWrapper") else dataloader
    if not isinstance(loader, _PREPARED):
        raise TypeError(
            f"This {type(loader).__name__} is not prepared, so its position is not known. Use the dataloader that "
            "`accelerator.prepare(dataloader)` returns."
        )
    if all(type(loader).__iter__ is not cls.__iter__ for cls in _PREPARED) and not tracker_of(loader).ever_started:
        notes.append(
            f"{type(loader).__name__} has its own `__iter__`. Unless that iterates over `super().__iter__()`, the "
            "dataloader's position is neither saved nor restored, and it starts from the first batch."
        )
    return loader


def _describe(loader: Any) -> Setup:
    structure = Structure(loader, None)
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


def _describe_sampler(sampler: Any) -> str:
    name = type(sampler).__name__
    if not is_builtin(sampler) or isinstance(sampler, (BatchSampler, SequentialSampler)):
        return name
    # It draws at another moment than torch's sampler of the same name.
    name = f"torchdata.{name}" if type(sampler).__module__.startswith("torchdata.") else name
    return f"{name}({len(sampler)}{', with replacement' if getattr(sampler, 'replacement', False) else ''})"


def _parse(entries: list[Any], index: int) -> Entry:
    try:
        entry: Entry = from_dict(entries[index])
        if entry.progress is None and entry.batches_yielded > 0:
            raise ValueError("`entry.progress` is missing in the middle of an epoch")
        if entry.on_last_batch and (entry.progress is not None or entry.epoch == 0):
            raise ValueError("`entry.on_last_batch` contradicts the position")
        if 0 in (entry.setup.batch_size, entry.setup.batches_per_step):
            raise ValueError("`entry.setup` has empty batches")
    except ValueError as error:
        raise StateMismatchError(f"the dataloader's state of process {index} is damaged: {error}") from error
    return entry


def _division(setup: Setup) -> tuple[Any, ...]:
    return setup.batch_size, setup.batches_per_step, setup.shard, setup.num_shards, setup.dispatched


def _check_same_data(saved: Setup, setup: Setup) -> None:
    kinds = {True: "an indexed", False: "an iterable"}
    for then, now, words in (
        (kinds[saved.indexed], kinds[setup.indexed], "{} dataset, and this is {} one"),
        (saved.dataset_length, setup.dataset_length, "a dataset of {} samples, and this one has {}"),
        (saved.samplers, setup.samplers, "a dataloader that samples with {}, and this one uses {}"),
    ):
        if then != now:
            raise StateMismatchError(f"the state is of {words.format(then, now)}")


def _redivide(entry: Entry, setup: Setup, saved_size: int, size: int, notes: list[str]) -> Entry:
    """The first saving process's entry, as that of a process that reads other batches of the same order."""
    saved, progress = entry.setup, entry.progress
    # Whether the batches are consecutive runs of an order that does not depend on their size.
    by_samples = setup.samplers[0] == "BatchSampler" if setup.indexed else setup.num_workers <= 1
    by_samples = by_samples and None not in (saved.batch_size, setup.batch_size)
    then, now = (s.batches_per_step * ((s.batch_size or 1) if by_samples else 1) for s in (saved, setup))
    # A dispatcher's main process reads the same stream, however many processes share it.
    same_stream = (
        saved.dispatched
        and setup.dispatched
        and (saved.batch_size == setup.batch_size or (by_samples and then == now))
    )
    if not same_stream and (not setup.indexed or holds(entry.torchdata, DATASET_KEYS)):
        what = "a dataset with state of its own" if setup.indexed else "an iterable dataset"
        if saved_size != size:
            raise ProcessCountError(
                f"the position in {what} was saved on {saved_size} process(es) and cannot be carried over to {size}"
            )
        if progress or entry.torchdata is not None or "datasets[0]" in entry.parts:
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
        # The generators of datasets and collators belong to the process that reads.
        kept = {p: s for p, s in rng.generators.items() if same_stream or not p.startswith(("datasets", "collate_fn"))}
        return replace(rng, generators=kept)

    entry = replace(
        entry, rng=shared(entry.rng), torchdata=entry.torchdata if holds(entry.torchdata, DATASET_KEYS) else None
    )
    if progress is None:
        return entry
    done = entry.batches_yielded * then
    if done % now and entry.torchdata is None:
        notes.append(
            f"The dataloader had yielded {done} {'samples' if by_samples else 'batches'} of epoch {entry.epoch}, which "
            f"is not a whole number of the present steps of {now}. It goes on from {done - done % now}, so "
            f"{done % now} are seen twice."
        )
    opening = replace(progress.opening, rng=shared(progress.opening.rng))
    return replace(
        entry, batches_yielded=done // now, progress=Progress(opening, None, None, False, progress.left_early)
    )


def _for_workers(entry: Entry, setup: Setup) -> Entry:
    saved = entry.setup
    if saved.num_workers != setup.num_workers:
        if (
            holds(entry.torchdata, DATASET_KEYS)
            or "datasets[0]" in entry.parts
            or (entry.progress and not setup.indexed)
        ):
            raise StateMismatchError(
                f"the position in this dataset depends on `num_workers`, which has changed from {saved.num_workers} "
                f"to {setup.num_workers}"
            )
        entry = replace(entry, torchdata=None)
    if entry.progress and (saved.num_workers, saved.prefetch_factor) != (setup.num_workers, setup.prefetch_factor):
        # The sampler now runs another distance ahead of the loop.
        return replace(entry, progress=replace(entry.progress, rng_is_current=False))
    return entry


def _check_loadable(structure: Structure, entry: Entry) -> None:
    if entry.torchdata and not hasattr(structure.base, "state_dict"):
        raise StateMismatchError(
            "the state was taken with `use_stateful_dataloader=True`, and holds state of the dataset or the sampler "
            "that only such a dataloader can load"
        )
    progress, live = entry.progress, snapshot.stateful_parts(structure)
    openings = [o for o in (entry.early_opening, entry.workers_opening, progress.opening if progress else None) if o]
    snapshots = [entry.rng, progress.read_ahead_rng if progress else None, *(opening.rng for opening in openings)]
    try:
        snapshot.try_out(structure, filter(None, snapshots))
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise StateMismatchError(
            f"the state of one of the dataloader's generators cannot be loaded: {error}"
        ) from error
    for path, saved in (item for parts in (entry.parts, *(o.parts or {} for o in openings)) for item in parts.items()):
        if path not in live:
            raise StateMismatchError(
                f"the state is of a dataloader whose `{path}` has a `state_dict`, and this one's has none"
            )
        if not (isinstance(saved, dict) and "state" in saved and isinstance(saved.get("scalars"), dict)):
            raise StateMismatchError(f"the dataloader's state of `{path}` is damaged")


def _caveats(structure: Structure, entry: Entry) -> Iterator[str]:
    """What may differ from the saved run, and will not be noticed when the epoch resumes."""
    base = structure.base
    if entry.progress is None:
        yield from snapshot.unsaved_changes(structure, entry.checksums)
        return
    if not entry.progress.rng_is_current and snapshot.changed_parts(entry.parts, entry.progress.opening.parts):
        yield (
            "The dataloader reads another distance ahead than in the saved run, so its sampler goes back to the "
            "`state_dict` with which the epoch started. What the training loop has changed in it since is lost."
        )
    if entry.progress.left_early:
        yield (
            f"The dataloader's state was taken after its loop was left at batch {entry.batches_yielded} of epoch "
            f"{entry.epoch}, and its next iteration goes on from there. To start from the beginning instead, as an "
            "evaluation would, call `dataloader.restart_epoch()`."
        )
    if base.num_workers > 0 and not getattr(base, "in_order", True):
        yield "With `in_order=False` a few of the dataloader's batches may be repeated or missed."
    elif entry.progress.read_ahead_checksum is None and structure.reads_data and structure.ordering:
        yield (
            f"The dataloader resumes in the middle of an epoch, and cannot check that "
            f"{' and '.join(structure.ordering_names())} gives the same order as in the saved run. If not, this epoch "
            "repeats or misses samples."
        )
