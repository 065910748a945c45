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
"""Takes a prepared dataloader's state, and checks and loads a saved state.

Warnings are appended to `notes` and not given here, since a filter that turns warnings into errors must not interrupt
a call that all ranks are in.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..data_loader import DataLoaderDispatcher, DataLoaderShard
from ..state_dict.errors import StateMismatchError
from . import resharding, snapshot
from .checksums import attribute_checksums, checksum, unsaved_changes
from .entry import VERSION, Entry, Progress, Snapshot, from_dict, to_dict
from .generators import MAX_WATCHED, distinct_generators
from .replay import DATASET_KEYS, SAMPLER_KEYS, holds
from .structure import MAX_SEARCHED, PreparedDataLoader, Structure, is_accelerate
from .tracker import EpochLoop, skipped_by_sampler, tracker_of, trackers
from .workers import log_of


def is_dataloader(obj: object) -> bool:
    """A dataloader that was not prepared counts too, so that it gets a clear error, unless it has a `state_dict`."""
    plain = isinstance(obj, torch.utils.data.DataLoader) and not hasattr(obj, "state_dict")
    return plain or is_accelerate(obj, "DataLoaderAdapter", "MpDeviceLoaderWrapper") or _is_sequence_parallel(obj)


def _is_sequence_parallel(obj: object) -> bool:
    # By name, since importing the class would import DeepSpeed.
    return any(cls.__module__ == f"{__package__}.sequence_parallel" for cls in type(obj).__mro__)


def capture(dataloader: object, notes: list[str]) -> dict[str, Any]:
    """This rank's entry for a prepared dataloader. Taking it changes nothing and draws no random number."""
    loader = _unwrap(dataloader, notes)
    entry = _take_entry(loader, notes)
    if (adapter := tracker_of(loader).adapter()) is not None:
        entry = replace(entry, sequence_parallel_size=adapter.sp_world_size, micro_batches=list(adapter.micro_batches))
    return to_dict(entry)


def _take_entry(loader: PreparedDataLoader, notes: list[str]) -> Entry:
    tracker, structure, base = tracker_of(loader), Structure(loader), loader.base_dataloader
    loop, rng = tracker.current_loop(loader), snapshot.take(structure, tracker.initial, with_globals=False)
    notes += _capture_warnings(loader, structure)
    if loaded := tracker.pending(loader):
        # No loop has run since a load, so the position is still the loaded one, unless a `zip` has dropped it.
        if loaded.progress and tracker.passed_over and tracker.unstarted and tracker.unstarted() is None:
            loaded = loaded.at_start_of(loaded.epoch)
        if loaded.progress is None:
            # The next epoch starts from what the samplers hold now, which the script may have changed since the load.
            state_dicts = loaded.state_dicts and snapshot.get_state_dicts(structure)
            loaded = replace(loaded, rng=rng, state_dicts=state_dicts or loaded.state_dicts)
        return loaded
    if loop is not None and not loop.has_yielded:
        raise TypeError(
            "This dataloader has started to prefetch and has not yielded a batch yet, so it has no position. Take "
            "its state before `iter(dataloader)` or after a batch."
        )
    if loop is not None and _is_given_up(loop):
        loop = None

    # A dataloader from `skip_first_batches` that finishes its epoch does not advance the original's `iteration`.
    latest, state_dicts = tracker.latest, snapshot.get_state_dicts(structure)
    lags = latest is not None and latest.finished and latest.skipping and latest.epoch == loader.iteration
    if state_dicts is None or (loop is not None and loop.epoch_start.state_dicts is None):
        notes.append(
            "The `state_dict` of this dataloader's sampler or dataset is not saved. It failed when the epoch started "
            "or now, or it holds objects other than tensors, arrays and plain values, which need "
            "`use_stateful_dataloader=True`. If the order depends on it, a resumed run repeats or misses samples."
        )
    # This is the entry for a state from between two epochs. The other positions are changes to it.
    entry = Entry(
        epoch=loader.iteration + lags,
        batches_yielded=0,
        on_last_batch=False,
        setup=resharding.describe_setup(Structure(loader, None)),
        rng=rng,
        checksums=attribute_checksums(structure),
        workers_epoch=tracker.workers_epoch,
        workers_start=None if structure.indexed else tracker.workers_start,
        workers_loops=tracker.workers_loops,
        workers=log.final_states() if structure.persistent and (log := log_of(structure)) else None,
        early_start=tracker.unused_early_start(structure),
        torchdata=None,
        state_dicts=state_dicts or {},
        progress=None,
    )
    if loop is not None:
        nested = max(loader.iteration - loop.epoch, 0) if loop.in_sync else 0
        # After a state from inside the loop, the resumed run will show by itself whether a `zip` asks for the end.
        repeats = loop.repeats_epoch if loop.is_open() else loop.will_repeat_epoch()
        repeats = repeats and loop.in_sync and structure.depends_on_epoch()
        entry = replace(entry, epoch=loop.epoch, nested_loops=nested, repeats_epoch=repeats)
        if loop.batches != loop.length:
            return _in_mid_epoch(loader, structure, entry, loop, notes)
        # On the last batch, the read ahead has already taken the samplers to the end of the epoch.
        entry = replace(entry, nested_loops=nested if structure.depends_on_epoch() else 0)
        if loop.is_open():
            entry = replace(entry, epoch=loop.epoch + 1, on_last_batch=True, open_loop_length=loop.length)
        elif not repeats:
            entry = replace(entry, epoch=loop.epoch + 1, on_last_batch=True)
    # Without an iterator, torchdata's `state_dict` would create one.
    if loader.use_stateful_dataloader and structure.reads_data and base._iterator is not None:
        state = base.state_dict()
        # Workers that are not persistent start each epoch from a new copy of the dataset, so their state is not needed.
        carries_over = not base.num_workers or (structure.persistent and state["_iterator_finished"])
        if carries_over and holds(state, DATASET_KEYS):
            entry = replace(entry, torchdata=state)
    return entry


def _is_given_up(loop: EpochLoop) -> bool:
    """Whether a loop that was left early is sure to start from the beginning next time, and so has no position.

    A training loop that is left at its last step and then saved must go on from there, if the run is extended later.
    But an evaluation of a few batches must not, nor a loop that is left at the same batch in each epoch.
    """
    if loop.tracker.running or loop.batches == loop.length:
        return False
    another_trains = any(tracker.ever_trained for tracker in list(trackers.values()))
    evaluates = another_trains and not loop.tracker.ever_trained and not loop.resumes
    zip_has_ended = loop.outlived is not None and loop.outlived.has_ended()
    return evaluates or zip_has_ended or loop.batches == loop.expected_exit


def _in_mid_epoch(
    loader: PreparedDataLoader, structure: Structure, entry: Entry, loop: EpochLoop, notes: list[str]
) -> Entry:
    if loop.partial_step:
        raise TypeError(
            "The position of this dataloader cannot be saved: `skip_first_batches` cut a dispatched batch. "
            "Skip whole steps."
        )
    if structure.may_draw() and len(distinct_generators(structure.owners)) > MAX_WATCHED:
        notes.append(
            f"This dataloader has more than {MAX_WATCHED} generators, too many to read before every batch, so the "
            "first batch after a resume may get other random draws. Let the datasets share one generator."
        )
    workers = loop.log.states_at(loop.batches * structure.reads_per_step) if loop.log else None
    comparable = loop.in_sync and (not structure.base.num_workers or getattr(structure.base, "in_order", True))
    if loop.overtaken and structure.custom_samplers and any(p.startswith("samplers") for p in entry.rng.generators):
        # Two loops have drawn from one generator, so a single batch that agrees would prove nothing.
        comparable = False
    progress = Progress(
        epoch_start=loop.epoch_start,
        read_ahead_rng=Snapshot(loop.read_ahead_rng, {}) if loop.in_sync and loop.read_ahead_rng else None,
        read_ahead_checksum=checksum([loop.read_ahead]) if comparable else None,
        rng_is_current=loop.in_sync,
        left_early=loop not in loop.tracker.running,
        trains=loop.trains,
        inner_loop_ended=all(other is not loader for other in loader.gradient_state.dataloader_references),
    )
    entry = replace(
        entry, batches_yielded=loop.batches, workers_loops=loop.workers_loops, workers=workers, early_start=None
    )
    if not structure.indexed or loop.epoch_start.state_dicts is None:
        # The replay alone brings an iterable dataset to its position, and it has no use for the present state.
        entry = replace(entry, state_dicts={}, checksums=None)
    own_state = holds(loop.torchdata, DATASET_KEYS) or (structure.indexed and holds(loop.torchdata, SAMPLER_KEYS))
    return replace(entry, torchdata=loop.torchdata if loop.in_sync and own_state else None, progress=progress)


def _capture_warnings(loader: PreparedDataLoader, structure: Structure) -> Iterator[str]:
    """What the entry will lack."""
    tracker, searches = tracker_of(loader), (structure, Structure(loader, None))
    saved, whole = ((len(distinct_generators(found.owners)), snapshot.counters(found)) for found in searches)
    if saved != whole:
        yield (
            f"The generators of only the first {MAX_SEARCHED} of this dataloader's datasets and samplers are saved, "
            "so the others draw differently after a resume. Let them share one generator."
        )
    if structure.persistent and "datasets[0]" in snapshot.stateful_components(structure):
        yield (
            f"The state of {structure.ordering_names()[0]} is in this dataloader's persistent workers, and cannot be "
            "saved while each process reads its own share. A resumed run may repeat data. Use `dispatch_batches=True`."
        )
    if any(other is not tracker.latest for other in tracker.running):
        loop = tracker.current_loop(loader)
        yield (
            "Another iterator over this dataloader is still open, or has run since the loop's last batch, so a resume "
            f"may differ. The state is at batch {loop.batches if loop else 0} of epoch "
            f"{loop.epoch if loop else loader.iteration}."
        )
    if getattr(structure.base, "next_iter_state", None) is not None and not tracker.loaded:
        yield (
            "The position that `load_state` or the dataloader's own `load_state_dict` restored is not in this state. "
            "It is known once the dataloader has yielded a batch."
        )


def plan_restore(
    dataloader: object, entries: Sequence[object], rank: int, size: int, notes: list[str]
) -> Callable[[], None]:
    """Check that `entries`, one for each rank of the saved run, fit `dataloader`. Returns the function that loads them."""
    loader = _unwrap(dataloader, notes)
    if loader.skip_batches or loader.base_dataloader in skipped_by_sampler:
        raise StateMismatchError(
            "this dataloader comes from `skip_first_batches`. Load into the one that `prepare` returned, which skips "
            "to the saved position by itself"
        )
    structure = Structure(loader, None)
    setup, first = resharding.describe_setup(structure), _parse(entries, 0)
    entry = _parse(entries, rank) if len(entries) == size else first
    resharding.check_same_data(entry.setup, setup)
    same_batches = len(entries) == size and resharding.same_batches(entry.setup, setup)
    if not same_batches:
        entry = resharding.for_other_batches(first, setup, len(entries), size, notes)
    elif not structure.reads_data:
        # With a dispatcher only the main rank reads, so only that rank knows the position for certain.
        entry = replace(entry, epoch=first.epoch, batches_yielded=first.batches_yielded)
        if first.progress:
            # This rank has no use for torchdata's state, but must know whether the main rank resumes from such a state.
            entry = replace(entry, torchdata=None if first.torchdata is None else {})
    entry, adapter = resharding.for_workers(entry, setup), tracker_of(loader).adapter()
    entry = resharding.for_sequence_parallel_size(
        entry, 1 if adapter is None else adapter.sp_world_size, same_batches, notes
    )
    _check_loadable(structure, entry)
    entry = replace(resharding.for_new_readers(entry, structure, setup, same_batches), setup=setup)
    notes += _restore_warnings(structure, entry)

    if setup.indexed and not structure.custom_samplers:
        # With larger batches and `drop_last`, the samples that were left may not fill another batch.
        if entry.progress and entry.batches_yielded >= len(loader):
            entry = replace(entry, epoch=entry.epoch + 1, batches_yielded=0, progress=None)
            entry = replace(entry, on_last_batch=True, open_loop_length=len(loader))
        elif entry.open_loop_length is not None:
            entry = replace(entry, open_loop_length=len(loader))
    # With uneven batches this rank may have finished an epoch that others have not. It joins them, with an empty loop.
    # Such a loop is also how the loops that ran inside the last step get counted.
    ahead = same_batches and any(_open_epoch(other) == entry.epoch - 1 for other in entries)
    goes_back = not entry.progress and bool(
        ahead or entry.open_loop_length is not None or (entry.on_last_batch and entry.nested_loops)
    )
    entry = replace(entry, on_last_batch=entry.on_last_batch or goes_back)

    def commit() -> None:
        tracker_of(loader).load(loader, entry, entry.epoch - goes_back)
        if dataloader is not loader:
            # An epoch that the script has assigned to a wrapper would hide the loaded epoch.
            vars(dataloader).pop("iteration", None)

    return commit


def _open_epoch(stored: object) -> int | None:
    """The epoch that a rank's loop was in, from its stored entry. Parsing the entries of all ranks would be slow."""
    if not isinstance(stored, dict) or not isinstance(epoch := stored.get("epoch"), int):
        return None
    if stored.get("open_loop_length"):
        return epoch - 1
    return epoch if stored.get("progress") else None


def _unwrap(dataloader: object, notes: list[str]) -> PreparedDataLoader:
    """The dataloader that is tracked, which is inside a wrapper on XLA and with DeepSpeed's sequence parallelism."""
    loader = vars(dataloader)["_loader"] if is_accelerate(dataloader, "MpDeviceLoaderWrapper") else dataloader
    if _is_sequence_parallel(loader):
        loader = vars(loader)["dl"]
    if not isinstance(loader, (DataLoaderShard, DataLoaderDispatcher)):
        raise TypeError(
            f"This {type(loader).__name__} is not prepared, so its position is not known. Use the dataloader that "
            "`accelerator.prepare(dataloader)` returns."
        )
    overrides_iter = type(loader).__iter__ not in (DataLoaderShard.__iter__, DataLoaderDispatcher.__iter__)
    if overrides_iter and not tracker_of(loader).ever_started:
        notes.append(
            f"{type(loader).__name__} has its own `__iter__`. Unless that iterates over `super().__iter__()`, the "
            "dataloader's position is neither saved nor restored, and it starts from the first batch."
        )
    return loader


def _parse(entries: Sequence[object], rank: int) -> Entry:
    stored = entries[rank]
    if isinstance(stored, dict) and isinstance(version := stored.get("version"), int) and version > VERSION:
        raise StateMismatchError(
            f"the dataloader's state has version {version}, and this Accelerate reads up to {VERSION}. Upgrade it"
        )
    try:
        entry = from_dict(stored)
        if entry.progress is None and entry.batches_yielded > 0:
            raise ValueError("`entry.progress` is missing in the middle of an epoch")
        if entry.on_last_batch and (entry.progress is not None or entry.epoch == 0):
            raise ValueError("`entry.on_last_batch` contradicts the position")
        if 0 in (entry.setup.batch_size, entry.setup.batches_per_step):
            raise ValueError("`entry.setup` has empty batches")
        if entry.open_loop_length is not None and not entry.on_last_batch:
            raise ValueError("`entry.open_loop_length` contradicts the position")
        if (workers := entry.workers) and not (
            workers.next_worker < len(workers.at_start) == len(workers.current) == entry.setup.num_workers
        ):
            raise ValueError("`entry.workers` does not have the state of each worker")
    except ValueError as error:
        raise StateMismatchError(f"the dataloader's state of process {rank} is damaged: {error}") from error
    return entry


def _check_loadable(structure: Structure, entry: Entry) -> None:
    """Raise now what the load or the replay would raise later, when the other targets have already been changed."""
    if entry.torchdata and not hasattr(structure.base, "state_dict"):
        raise StateMismatchError(
            "the state was taken with `use_stateful_dataloader=True`, and holds state of the dataset or the sampler "
            "that only such a dataloader can load"
        )
    progress, live = entry.progress, snapshot.stateful_components(structure)
    starts = list(filter(None, (entry.early_start, entry.workers_start, progress.epoch_start if progress else None)))
    snapshots = [entry.rng, progress.read_ahead_rng if progress else None, *(start.rng for start in starts)]
    if entry.workers:
        snapshots += entry.workers.at_start + entry.workers.current
    try:
        snapshot.validate(structure, filter(None, snapshots))
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise StateMismatchError(
            f"the state of one of the dataloader's generators cannot be loaded: {error}"
        ) from error
    for state_dicts in (entry.state_dicts, *(start.state_dicts or {} for start in starts)):
        for path, saved in state_dicts.items():
            if path not in live:
                raise StateMismatchError(
                    f"the state is of a dataloader whose `{path}` has a `state_dict`, and this one's has none"
                )
            if not (isinstance(saved, dict) and "state" in saved and isinstance(saved.get("scalars"), dict)):
                raise StateMismatchError(f"the dataloader's state of `{path}` is damaged")


def _restore_warnings(structure: Structure, entry: Entry) -> Iterator[str]:
    """What may differ from the saved run, and will not be noticed when the epoch resumes."""
    base, progress = structure.base, entry.progress
    if progress is None:
        yield from unsaved_changes(structure, entry.checksums)
        return
    if not progress.rng_is_current and snapshot.changed_state_dicts(
        entry.state_dicts, progress.epoch_start.state_dicts
    ):
        yield (
            "The dataloader reads another distance ahead than in the saved run, so its sampler goes back to the "
            "`state_dict` with which the epoch started. What the training loop has changed in it since is lost."
        )
    if progress.left_early:
        yield (
            f"The dataloader's state was taken after its loop was left at batch {entry.batches_yielded} of epoch "
            f"{entry.epoch}, and its next iteration goes on from there. To start from the beginning instead, as an "
            "evaluation would, call `dataloader.restart_epoch()`."
        )
    if base.num_workers > 0 and not getattr(base, "in_order", True):
        yield "With `in_order=False` a few of the dataloader's batches may be repeated or missed."
    elif progress.read_ahead_checksum is None and structure.reads_data and structure.ordering:
        yield (
            f"The dataloader resumes in the middle of an epoch, and cannot check that "
            f"{' and '.join(structure.ordering_names())} gives the same order as in the saved run. If not, this epoch "
            "repeats or misses samples."
        )
