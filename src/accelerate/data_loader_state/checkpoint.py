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
"""Save a prepared dataloader's position, and check that a saved one fits."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from .. import data_loader
from ..state_dict.errors import ProcessCountError, StateMismatchError
from . import position as tracking
from . import replay, rng
from .entry import Entry, Progress, checksum, from_dict, to_dict
from .setup import (
    MAX_DATASETS,
    Setup,
    custom_samplers,
    datasets,
    describe,
    has_persistent_workers,
    reads_data,
    stateful_parts,
)


def is_dataloader(obj: object) -> bool:
    """Whether `obj` is a dataloader, prepared or not."""
    return isinstance(obj, DataLoader) or _is_xla_wrapper(obj)


def capture(dataloader: Any) -> dict[str, Any]:
    """This process's entry for a prepared dataloader. It changes nothing and draws no random number."""
    loader = _unwrap(dataloader)
    base, tracker = loader.base_dataloader, tracking.tracker_of(loader)
    if tracker.awaiting_prefetch:
        raise TypeError(
            "This dataloader has started to prefetch and has not yielded a batch yet, so it has no position. Take "
            "its state before `iter(dataloader)` or after a batch."
        )
    for note in _iter_caveats(loader) + _unsaved(loader):
        warnings.warn(note)
    now = rng.take(base, tracker.initial, with_globals=False)
    loaded = tracking.loaded_entry(loader)
    if loaded is not None:
        return to_dict(loaded if loaded.progress is not None else replace(loaded, rng=now))

    entry = Entry(
        epoch=loader.iteration + (tracker.finished_by_skipping == loader.iteration),
        batches_yielded=0,
        on_last_batch=False,
        setup=describe(loader),
        rng=now,
        workers_epoch=tracker.workers_epoch,
        early_opening=tracking.early_opening(loader),
        torchdata=None,
        parts={},
        progress=None,
    )
    position = tracking.current_position(loader)
    if tracker.running - {position and position.of}:
        warnings.warn(
            "Another iterator over this dataloader is still open. The state has the position of the one that was "
            "advanced last."
        )
    if getattr(base, "next_iter_state", None) is not None:
        warnings.warn(
            "The position that `load_state` or the dataloader's own `load_state_dict` restored is not in this state. "
            "It is known once the dataloader has yielded a batch."
        )
    if position is not None and not position.last:
        return to_dict(_in_mid_epoch(loader, entry, position))
    if position is not None:
        entry = replace(entry, epoch=position.of.epoch + 1, on_last_batch=True)
    return to_dict(replace(entry, torchdata=_dataset_state_between_epochs(loader), parts=rng.take_parts(base)))


def plan_restore(
    dataloader: Any, entries: list[dict[str, Any]], process_index: int, num_processes: int
) -> Callable[[], None]:
    """Check that `entries`, one for each saving process, fit `dataloader`. Returns the function that loads them."""
    loader = _unwrap(dataloader)
    base = loader.base_dataloader
    if tracking.is_skipping(loader):
        raise StateMismatchError(
            "this dataloader comes from `skip_first_batches`. Load into the one that `prepare` returned, which skips "
            "to the saved position by itself"
        )
    if not entries:
        raise StateMismatchError("the dataloader's state has no entry for any process")
    setup = describe(loader)
    first = _parse(entries, 0)
    entry = _parse(entries, process_index) if len(entries) == num_processes else first
    _check_same_data(entry.setup, setup)
    if setup.dispatched and entry.setup.dispatched:
        # Only the main process reads, so only it knows the position for certain.
        entry = replace(entry, epoch=first.epoch, batches_yielded=first.batches_yielded)
        if first.progress is not None and not reads_data(loader):
            entry = replace(entry, torchdata=None if first.torchdata is None else {})

    notes = _iter_caveats(loader)
    same_division = len(entries) == num_processes and _division(entry.setup) == _division(setup)
    if not same_division:
        _check_divisible(first, setup, len(entries), num_processes)
        entry = _redivide(first, setup, notes)
    if (entry.setup.num_workers, entry.setup.prefetch_factor) != (setup.num_workers, setup.prefetch_factor):
        entry = _for_other_workers(entry, setup)
    if entry.torchdata and not loader.use_stateful_dataloader:
        raise StateMismatchError(
            "the state was taken with `use_stateful_dataloader=True`, and holds state of the dataset or the sampler "
            "that only such a dataloader can load"
        )
    _check_generators(base, entry)
    _check_parts(base, entry)
    entry = replace(entry, setup=setup)

    iteration = entry.epoch
    if entry.progress is not None:
        notes += _caveats(loader, entry, entry.progress)
        if setup.indexed and not custom_samplers(base) and entry.batches_yielded >= len(loader):
            entry = replace(entry, epoch=entry.epoch + 1, batches_yielded=0, on_last_batch=True, progress=None)
    elif same_division and any(_is_within(other, entry.epoch - 1) for other in entries):
        # With uneven batches this process has finished an epoch that others have not. It joins them, with no batch.
        entry, iteration = replace(entry, on_last_batch=True), entry.epoch - 1

    def commit() -> None:
        tracking.load(loader, entry, iteration)
        if dataloader is not loader:
            # An epoch that was assigned to XLA's wrapper would hide the loaded one.
            vars(dataloader).pop("iteration", None)
        for note in notes:
            warnings.warn(note)

    return commit


def _is_xla_wrapper(obj: object) -> bool:
    # The class exists only where XLA is available.
    return isinstance(obj, getattr(data_loader, "MpDeviceLoaderWrapper", ()))


def _unwrap(dataloader: Any) -> Any:
    loader = dataloader.dataloader if _is_xla_wrapper(dataloader) else dataloader
    if not isinstance(loader, (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)):
        raise TypeError(
            f"This {type(loader).__name__} is not prepared, so its position is not known. Use the dataloader that "
            "`accelerator.prepare(dataloader)` returns."
        )
    return loader


def _iter_caveats(loader: Any) -> list[str]:
    tracked = data_loader.DataLoaderShard.__iter__, data_loader.DataLoaderDispatcher.__iter__
    if type(loader).__iter__ in tracked or tracking.tracker_of(loader).ever_started:
        return []
    return [
        f"{type(loader).__name__} has its own `__iter__`. Unless that iterates over `super().__iter__()`, the "
        "dataloader's position is neither saved nor restored, and it starts from the first batch."
    ]


def _unsaved(loader: Any) -> list[str]:
    base, notes = loader.base_dataloader, []
    if rng.has_unsaved_generators(base):
        notes.append(
            f"The generators of only the first {MAX_DATASETS} of this dataloader's datasets are saved, so the others "
            "draw differently after a resume. Let the datasets share one generator."
        )
    if loader.use_stateful_dataloader and has_persistent_workers(base) and "datasets[0]" in stateful_parts(base):
        notes.append(
            f"The state of {type(datasets(base)[0]).__name__} is in this dataloader's persistent workers, and cannot "
            "be saved while each process reads its own share. A resumed run may repeat data. Use "
            "`dispatch_batches=True`."
        )
    return notes


def _dataset_state_between_epochs(loader: Any) -> dict[str, Any] | None:
    base = loader.base_dataloader
    # Without an iterator, `state_dict` would create one.
    if not loader.use_stateful_dataloader or not reads_data(loader) or base._iterator is None:
        return None
    state = base.state_dict()
    # Other workers start each epoch from a new copy of the dataset.
    lasts = base.num_workers == 0 or (base.persistent_workers and state["_iterator_finished"])
    return state if lasts and replay.holds_dataset_state(state) else None


def _in_mid_epoch(loader: Any, entry: Entry, position: tracking.Position) -> Entry:
    base, this = loader.base_dataloader, position.of
    if this.problem is not None or this.opening is None:
        raise TypeError(f"The position of this dataloader cannot be saved: {this.problem}.")
    if not this.watches_all:
        warnings.warn(
            f"This dataloader has more than {rng.MAX_WATCHED} generators, too many to read before every batch, so the "
            "first batch after a resume may get other random draws. Let the datasets share one generator."
        )
    if this.opening.parts is None:
        warnings.warn(
            "The `state_dict` of this dataloader's sampler or dataset failed when the epoch started. If the order "
            "depends on that state, a resumed run repeats or misses samples."
        )
    in_step, indexed = not this.out_of_step, entry.setup.indexed
    # Random transforms in workers change the batch, so it is not compared where the order cannot differ.
    certain = base.num_workers > 0 and indexed and not custom_samplers(base) and not this.from_torchdata
    read_ahead_checksum = checksum(this.read_ahead) if this.read_ahead else this.read_ahead_checksum
    own_state = replay.holds_dataset_state(this.torchdata) or (indexed and replay.holds_sampler_state(this.torchdata))
    progress = Progress(
        opening=this.opening,
        read_ahead_rng=rng.Snapshot(this.read_ahead_rng) if in_step and this.read_ahead_rng else None,
        read_ahead_checksum=read_ahead_checksum if in_step and not certain else None,
        rng_is_current=in_step,
        left_early=this not in tracking.tracker_of(loader).running,
    )
    return replace(
        entry,
        epoch=this.epoch,
        batches_yielded=position.batches,
        early_opening=None,
        torchdata=this.torchdata if in_step and own_state else None,
        progress=progress,
    )


def _parse(entries: list[dict[str, Any]], index: int) -> Entry:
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


def _is_within(saved: Any, epoch: int) -> bool:
    return isinstance(saved, dict) and saved.get("epoch") == epoch and saved.get("progress") is not None


def _division(setup: Setup) -> tuple[Any, ...]:
    return setup.batch_size, setup.batches_per_step, setup.shard, setup.num_shards, setup.dispatched


def _check_same_data(saved: Setup, setup: Setup) -> None:
    kinds = {True: "an indexed", False: "an iterable"}
    if saved.indexed != setup.indexed:
        raise StateMismatchError(
            f"the state is of {kinds[saved.indexed]} dataset, and this is {kinds[setup.indexed]} one"
        )
    if saved.dataset_length != setup.dataset_length:
        raise StateMismatchError(
            f"the state is of a dataset of {saved.dataset_length} samples, and this one has {setup.dataset_length}"
        )
    if saved.samplers != setup.samplers:
        raise StateMismatchError(
            f"the state is of a dataloader that samples with {saved.samplers}, and this one uses {setup.samplers}"
        )


def _check_divisible(entry: Entry, setup: Setup, saved_processes: int, num_processes: int) -> None:
    """Check that a position can be carried over to batches that are divided in another way."""
    saved = entry.setup
    if not setup.indexed:
        what = "an iterable dataset"
    elif replay.holds_dataset_state(entry.torchdata):
        what = "a dataset with state of its own"
    elif entry.progress is not None and saved.batch_size != setup.batch_size and not _batches_in_order(saved, setup):
        raise StateMismatchError(
            f"the position counts batches of {setup.samplers[0]}, whose size has changed from {saved.batch_size} to "
            f"{setup.batch_size}. Resume with the same batch size, or from a state taken between two epochs"
        )
    else:
        return
    if saved_processes != num_processes:
        raise ProcessCountError(
            f"the position in {what} was saved on {saved_processes} process(es) and cannot be carried over to "
            f"{num_processes}"
        )
    if entry.progress is not None or entry.torchdata is not None or "datasets[0]" in entry.parts:
        raise StateMismatchError(
            f"the position in {what} needs the batch size, `split_batches`, `dispatch_batches` and device mesh of "
            f"the saved run, which took {saved.batches_per_step} batch(es) of {saved.batch_size} a step"
        )


def _batches_in_order(saved: Setup, setup: Setup) -> bool:
    """Whether the batches are consecutive runs of an order that does not depend on their size."""
    return setup.samplers[0] == "BatchSampler" and None not in (saved.batch_size, setup.batch_size)


def _redivide(entry: Entry, setup: Setup, notes: list[str]) -> Entry:
    """The first saving process's entry, as that of a process that reads other batches of the same order."""
    saved, progress = entry.setup, entry.progress
    entry = replace(entry, rng=_order_only(entry.rng), torchdata=None)
    if progress is None:
        return entry
    unit = "samples" if _batches_in_order(saved, setup) else "batches"
    saved_size, size = (saved.batch_size or 1, setup.batch_size or 1) if unit == "samples" else (1, 1)
    done = entry.batches_yielded * saved.batches_per_step * saved_size
    batches, repeated = divmod(done, setup.batches_per_step * size)
    if repeated:
        notes.append(
            f"The dataloader had yielded {done} {unit} of epoch {entry.epoch}, which is not a whole number of the "
            f"present steps of {setup.batches_per_step * size}. It goes on from {done - repeated}, so {repeated} are "
            "seen twice."
        )
    progress = replace(
        progress,
        opening=replace(progress.opening, rng=_order_only(progress.opening.rng)),
        read_ahead_rng=None,
        read_ahead_checksum=None,
        rng_is_current=False,
    )
    return replace(entry, batches_yielded=batches, progress=progress)


def _order_only(snapshot: rng.Snapshot) -> rng.Snapshot:
    """Without the streams of datasets and collators, which belong to one process."""
    generators = {
        path: state for path, state in snapshot.generators.items() if not path.startswith(("datasets", "collate_fn"))
    }
    return replace(snapshot, generators=generators)


def _for_other_workers(entry: Entry, setup: Setup) -> Entry:
    if entry.setup.num_workers != setup.num_workers:
        has_state = replay.holds_dataset_state(entry.torchdata) or "datasets[0]" in entry.parts
        if has_state or (entry.progress is not None and not setup.indexed):
            raise StateMismatchError(
                f"the position in this dataset depends on `num_workers`, which has changed from "
                f"{entry.setup.num_workers} to {setup.num_workers}"
            )
        entry = replace(entry, torchdata=None)
    if entry.progress is None:
        return entry
    # The sampler now runs another distance ahead of the loop.
    return replace(entry, progress=replace(entry.progress, rng_is_current=False))


def _check_generators(base: Any, entry: Entry) -> None:
    snapshots = [entry.rng, None if entry.early_opening is None else entry.early_opening.rng]
    if entry.progress is not None:
        snapshots += [entry.progress.opening.rng, entry.progress.read_ahead_rng]
    for snapshot in filter(None, snapshots):
        try:
            rng.check(base, snapshot)
        except (IndexError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise StateMismatchError(
                f"the state of one of the dataloader's generators cannot be loaded: {error}"
            ) from error


def _check_parts(base: Any, entry: Entry) -> None:
    openings = filter(None, (entry.early_opening, None if entry.progress is None else entry.progress.opening))
    live = stateful_parts(base)
    for parts in (entry.parts, *(opening.parts or {} for opening in openings)):
        for path, saved in parts.items():
            if path not in live:
                raise StateMismatchError(
                    f"the state is of a dataloader whose `{path}` has a `state_dict`, and this one's has none"
                )
            if not (isinstance(saved, dict) and "state" in saved and isinstance(saved.get("scalars"), dict)):
                raise StateMismatchError(f"the dataloader's state of `{path}` is damaged")


def _caveats(loader: Any, entry: Entry, progress: Progress) -> list[str]:
    """What may differ from the saved run, and will not be noticed when the epoch resumes."""
    base, notes = loader.base_dataloader, []
    if progress.left_early:
        notes.append(
            f"The dataloader's state was taken after its loop was left at batch {entry.batches_yielded} of epoch "
            f"{entry.epoch}, and its next iteration goes on from there. To start from the beginning instead, as an "
            "evaluation would, call `dataloader.restart_epoch()`."
        )
    if base.num_workers > 0 and not getattr(base, "in_order", True):
        notes.append(
            "With `in_order=False` it is not known which batches the dataloader had yielded, so a few may be "
            "repeated or missed."
        )
    elif progress.read_ahead_checksum is None and reads_data(loader):
        unknown = custom_samplers(base)
        if not entry.setup.indexed:
            unknown = [type(datasets(base)[0]).__name__]
        if unknown:
            notes.append(
                f"The dataloader resumes in the middle of an epoch, and cannot check that {' and '.join(unknown)} "
                "gives the same order as in the saved run. If not, this epoch repeats or misses samples."
            )
    return notes
