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
"""Follow a prepared dataloader through its epochs, and make it go on from a position that was loaded.

`accelerate.data_loader` calls into this module. Until a state is loaded, nothing here changes what a dataloader does:
it reads generators and counts batches.
"""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

from . import replay, rng
from .entry import Entry, Opening, checksum
from .setup import fetches_per_step, has_persistent_workers, is_accelerates, is_indexed, may_pad_last_batch, samplers


@dataclass(eq=False)
class Pass:
    """One iteration over a dataloader."""

    epoch: int
    # The position of the first batch that it yields, and of the next.
    batches: int = 0
    loaded: Entry | None = None
    # It began in the middle of the epoch, from a loaded state.
    resumed: bool = False
    opening: Opening | None = None
    # About the step that was read ahead. The batch gives way to its checksum once the loop is left.
    read_ahead_rng: dict[str, rng.GeneratorState] | None = None
    watches_all: bool = True
    read_ahead: list[Any] = field(default_factory=list)
    read_ahead_checksum: int | None = None
    torchdata: dict[str, Any] | None = None
    # The generators and the read-ahead do not belong to the position: a thread is ahead, or a read failed.
    out_of_step: bool = False
    # torchdata opened it in the middle of the epoch, after the dataloader's own `load_state_dict`.
    from_torchdata: bool = False
    # Why its position cannot be saved.
    problem: str | None = None
    completed: bool = False
    # Holds the global generators as they were loaded, until the replay is over.
    undo: ExitStack = field(default_factory=ExitStack)


class Position(NamedTuple):
    """The batch that the user's loop received last."""

    of: Pass
    batches: int
    last: bool


@dataclass(eq=False)
class Tracker:
    initial: rng.Initial
    position: Position | None = None
    # The passes whose loop is still running.
    running: set[Pass] = field(default_factory=set)
    # A state that was loaded and that no iteration has used yet.
    loaded: Entry | None = None
    early_opening: Opening | None = None
    workers_epoch: int | None = None
    # By thread, the pass for which `open_iterator` is about to be called.
    starting: dict[int, Pass] = field(default_factory=dict)
    ever_started: bool = False
    # An epoch that a dataloader from `skip_first_batches` finished, which leaves the original's `iteration` behind.
    finished_by_skipping: int | None = None
    # torchdata's latest state, before a dispatcher adjusts it by an estimate of its read-ahead.
    torchdata: dict[str, Any] | None = None
    # On XLA a thread iterates. It queues its positions here, and they count when the user's loop gets the batch.
    queue: deque[Position] | None = None
    prefetcher: weakref.ref[Any] | None = None
    awaiting_prefetch: bool = False


class Computed:
    """A read-only property that gives way to an assignment, since a program may have an attribute of that name."""

    def __init__(self, getter: Callable[[Any], int]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)


# Kept beside the dataloaders, so that their attributes, pickles and copies hold nothing of this. The key is the
# underlying dataloader, which unpickling replaces. A tracker must not refer to its dataloader, or neither is freed.
_trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()
# For a dataloader from `skip_first_batches`: how many batches its samplers leave out.
_skipped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def tracker_of(loader: Any) -> Tracker:
    base = loader.base_dataloader
    if base not in _trackers:
        _trackers.setdefault(base, Tracker(rng.initial_values(base)))
    return _trackers[base]


def is_skipping(loader: Any) -> bool:
    return loader.skip_batches > 0 or loader.base_dataloader in _skipped


def start_tracking(loader: Any) -> None:
    """Note the samplers as they are before any use. A stateful dataloader creates its first iterator right after."""
    tracker = tracker_of(loader)
    if loader.use_stateful_dataloader:
        tracker.early_opening = _opening(loader.base_dataloader, tracker, new_iterator=True)
        if has_persistent_workers(loader.base_dataloader):
            tracker.workers_epoch = 0


def note_torchdata(loader: Any) -> None:
    """Keep the state that a stateful dataloader has just taken, so that the dataset is not asked for it twice."""
    state = dict(loader.dl_state_dict)
    if isinstance(state.get("_index_sampler_state"), dict):
        state["_index_sampler_state"] = state["_index_sampler_state"].copy()
    tracker_of(loader).torchdata = state


def early_opening(loader: Any) -> Opening | None:
    """How the iterator that a stateful dataloader holds ready was created, if it still has it."""
    base, opening = loader.base_dataloader, tracker_of(loader).early_opening
    if opening is None or not getattr(base, "_initial_iter_for_state_dict", False):
        return None
    seedable = any(is_accelerates(sampler, "SeedableRandomSampler") for sampler in samplers(base))
    had_seed = any(path.endswith(".initial_seed") for path in opening.rng.counters)
    return replace(opening, before_seedable=seedable and not had_seed)


def share_position(source: Any, skipping: Any, num_batches: int) -> None:
    """Count the batches of a dataloader from `skip_first_batches` as those of `source`, whose state gets saved."""
    if not is_accelerates(source, "DataLoaderShard", "DataLoaderDispatcher"):
        return
    _refuse_skipping_twice(source)
    base = skipping.base_dataloader
    _trackers[base] = tracker_of(source)
    _skipped[base] = _skipped.get(source.base_dataloader, 0) + num_batches if is_indexed(base) else 0


def loaded_entry(loader: Any) -> Entry | None:
    """The loaded state, less the position if the user has since moved to another epoch."""
    entry = tracker_of(loader).loaded
    if entry is None or loader.iteration == entry.epoch or _nothing_left(loader, entry):
        return entry
    return _from_start(entry, loader.iteration)


def current_position(loader: Any) -> Position | None:
    """Where the loop is, or where it was left, unless the user has since moved to another epoch."""
    tracker = tracker_of(loader)
    position = tracker.position
    if position is None or position.of in tracker.running:
        return position
    epochs = position.of.epoch + position.of.completed, tracker.finished_by_skipping
    return position if loader.iteration in epochs else None


def is_resuming(loader: Any) -> bool:
    """Whether the iteration that is starting continues an epoch, whose generators were synchronized long ago."""
    starting = tracker_of(loader).starting.get(threading.get_ident())
    entry = loaded_entry(loader) if starting is None else starting.loaded
    return entry is not None and (entry.progress is not None or _nothing_left(loader, entry))


def get_batches_yielded(loader: Any) -> int:
    entry = loaded_entry(loader)
    if entry is not None:
        return entry.batches_yielded
    position = current_position(loader)
    return 0 if position is None else position.batches


def restart_epoch(loader: Any) -> None:
    tracker = tracker_of(loader)
    tracker.position = None
    if tracker.loaded is not None:
        tracker.loaded = _from_start(tracker.loaded, loader.iteration)


def warn_if_abandoned(loader: Any) -> None:
    """For the start of a pass. A look at one batch uses up a position that was loaded."""
    position = current_position(loader)
    if position is not None and position.of.resumed and not position.last:
        warnings.warn(
            f"The iteration that resumed from the loaded state was left at batch {position.batches} of epoch "
            f"{position.of.epoch}, and this one starts from the beginning. If that was only a look at a batch, as "
            "with `next(iter(dataloader))`, do it before the load."
        )


def load(loader: Any, entry: Entry, iteration: int) -> None:
    tracker = tracker_of(loader)
    _stop_prefetching(tracker)
    rng.apply_parts(loader.base_dataloader, entry.parts)
    rng.apply(loader.base_dataloader, entry.rng, tracker.initial)
    # This run may have generators that the saved one lacked. A state taken before the next batch includes them.
    generators = rng.read(rng.own_generators(loader.base_dataloader))
    tracker.loaded, tracker.position = replace(entry, rng=replace(entry.rng, generators=generators)), None
    loader.iteration, tracker.finished_by_skipping = iteration, None


def tracked(iterate: Callable[[Any], Generator[Any, None, None]]) -> Callable[[Any], Iterator[Any]]:
    """Decorates the `__iter__` of a prepared dataloader, which gets its iterator from `open_iterator`."""

    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Iterator[Any]:
        tracker = tracker_of(loader)
        queue, tracker.queue = tracker.queue, None
        while True:
            interrupted = yield from _run_pass(loader, tracker, iterate, queue)
            if interrupted is None:
                return
            loader.end()
            if not continues_after_load(loader, interrupted):
                return

    return __iter__


def open_iterator(loader: Any) -> Iterator[Any]:
    """`iter(loader.base_dataloader)`, at the loaded position if there is one."""
    tracker, base = tracker_of(loader), loader.base_dataloader
    this = tracker.starting.pop(threading.get_ident(), None)
    if this is None:
        raise RuntimeError("`open_iterator` is only for an `__iter__` that is decorated with `tracked`.")
    entry = this.loaded
    if entry is not None:
        tracker.early_opening, tracker.workers_epoch = entry.early_opening, entry.workers_epoch

    if entry is not None and entry.progress is not None:
        this.opening = entry.progress.opening
        with this.undo:
            iterator = replay.resume_epoch(
                loader, entry, entry.progress, _rereads_first_step(loader, entry), tracker.initial
            )
    else:
        if entry is not None:
            replay.prepare_next_epoch(loader, entry, tracker.initial)
        iterator = _open_epoch(loader, tracker, this)
    if base not in _skipped:
        tracker.early_opening = None
        if tracker.workers_epoch is None and has_persistent_workers(base):
            tracker.workers_epoch = this.epoch
    return _record_reads(loader, this, iterator)


def _stop_prefetching(tracker: Tracker) -> None:
    prefetcher = None if tracker.prefetcher is None else tracker.prefetcher()
    if prefetcher is not None:
        prefetcher.close()
    tracker.prefetcher, tracker.queue, tracker.awaiting_prefetch = None, None, False


def _run_pass(
    loader: Any, tracker: Tracker, iterate: Callable[[Any], Generator[Any, None, None]], queue: deque[Position] | None
) -> Generator[Any, None, Pass | None]:
    """Yield the batches of one pass. Returns the pass if a load interrupted it."""
    if is_skipping(loader):
        _refuse_skipping_twice(loader)
    if queue is None:
        warn_if_abandoned(loader)
    entry = _take_loaded(loader, tracker)
    tracker.ever_started, tracker.finished_by_skipping = True, None
    if entry is not None and _nothing_left(loader, entry):
        _finish_loaded_epoch(loader, entry)
        return None

    this = Pass(loader.iteration, loaded=entry, out_of_step=queue is not None)
    if entry is not None and entry.progress is not None:
        this.batches, this.resumed = entry.batches_yielded, True
        this.undo.enter_context(rng.preserving_globals())
    else:
        skipped, rest = divmod(_skipped.get(loader.base_dataloader, 0), fetches_per_step(loader))
        this.batches = skipped + loader.skip_batches
        if rest:
            this.problem = "`skip_first_batches` left out part of a dispatched batch"
    thread = threading.get_ident()
    tracker.starting[thread] = this
    if queue is None:
        tracker.running.add(this)

    try:
        with this.undo, closing(iterate(loader)) as batches:
            if entry is not None and _rereads_first_step(loader, entry):
                next(batches)
            for batch in batches:
                this.batches += 1
                position = Position(this, this.batches, loader.end_of_dataloader)
                if position.last:
                    _warn_about_padding(loader, entry)
                if queue is None:
                    tracker.position = position
                else:
                    queue.append(position)
                yield batch
                # The next batch reaches the device before the loop rebinds this name.
                del batch
                if queue is None and tracker.loaded is not None:
                    return this
    except GeneratorExit:
        if this.read_ahead and queue is None:
            this.read_ahead_checksum = checksum(this.read_ahead)
        raise
    except BaseException:
        this.out_of_step = True
        raise
    finally:
        this.read_ahead, this.loaded = [], None
        if tracker.starting.get(thread) is this:
            del tracker.starting[thread]
        if queue is None:
            tracker.running.discard(this)

    if this.resumed and loader.iteration == this.epoch:
        # A dataloader that yields nothing does not count the epoch.
        loader.iteration += 1
    this.completed = True
    if loader.base_dataloader in _skipped:
        tracker.finished_by_skipping = this.epoch
    if queue is None:
        tracker.position = None
    return None


def _refuse_skipping_twice(loader: Any) -> None:
    loaded = loaded_entry(loader)
    if loaded is not None and loaded.progress is not None:
        raise ValueError(
            f"This dataloader already resumes at batch {loaded.batches_yielded}, from the state that was loaded into "
            "it. Iterate over it without `skip_first_batches`."
        )


def _take_loaded(loader: Any, tracker: Tracker) -> Entry | None:
    saved, entry = tracker.loaded, loaded_entry(loader)
    tracker.loaded = None
    if saved is not None and entry is not saved and (saved.progress is not None or loader.iteration < saved.epoch):
        warnings.warn(
            f"The dataloader was loaded at batch {saved.batches_yielded} of epoch {saved.epoch}, and then set to "
            f"epoch {loader.iteration}, which it runs from the start. To resume, loop over "
            "`range(dataloader.iteration, num_epochs)`."
        )
    return entry


def _from_start(entry: Entry, epoch: int) -> Entry:
    torchdata = entry.torchdata if entry.progress is None else None
    return replace(entry, epoch=epoch, batches_yielded=0, on_last_batch=False, progress=None, torchdata=torchdata)


def _nothing_left(loader: Any, entry: Entry) -> bool:
    """Whether the loop is back in the epoch on whose last batch the state was taken."""
    return entry.on_last_batch and loader.iteration == entry.epoch - 1


def _finish_loaded_epoch(loader: Any, entry: Entry) -> None:
    loader.iteration = entry.epoch
    tracker_of(loader).loaded = replace(entry, on_last_batch=False)


def continues_after_load(loader: Any, interrupted: Pass) -> bool:
    """Whether a loop in which a state was loaded has batches left."""
    entry = loaded_entry(loader)
    if entry is None:
        return True
    if entry.on_last_batch and entry.epoch - 1 == interrupted.epoch:
        _finish_loaded_epoch(loader, entry)
        return False
    if entry.epoch != interrupted.epoch:
        warnings.warn(
            f"A state of epoch {entry.epoch} was loaded inside a loop over epoch {interrupted.epoch}, and that loop "
            "now goes on from the loaded position. Count epochs with `dataloader.iteration`."
        )
    return True


def _rereads_first_step(loader: Any, entry: Entry) -> bool:
    return entry.batches_yielded > 0 and entry.torchdata is None and may_pad_last_batch(loader)


def _warn_about_padding(loader: Any, entry: Entry | None) -> None:
    if entry is None or entry.progress is None or entry.torchdata is None or not may_pad_last_batch(loader):
        return
    if loader.remainder % loader.state.num_processes:
        warnings.warn(
            "The last batch of this epoch is filled up with the first samples after the resume, not with the first "
            "of the epoch: a dataset that restores its own state cannot go back to those."
        )


def _opening(base: Any, tracker: Tracker, new_iterator: bool) -> Opening:
    seed_source = None
    if new_iterator:
        generators = rng.global_generators() | rng.own_generators(base)
        # The last path of a generator is a sampler's, which is the one that every engine has.
        paths = [path for path, generator in generators.items() if generator is base.generator]
        seed_source = paths[-1] if paths else "device" if "device" in generators else "torch"
    sampler_starts = 2 if new_iterator and base.num_workers > 0 else 1
    parts = None
    # A program that never saves must not fail over this. One that does is warned then.
    with suppress(Exception):
        parts = rng.take_parts(base)
    return Opening(rng.take(base, tracker.initial), seed_source, sampler_starts, before_seedable=False, parts=parts)


def _open_epoch(loader: Any, tracker: Tracker, this: Pass) -> Iterator[Any]:
    base = loader.base_dataloader
    early = early_opening(loader)
    if early is not None and (base.num_workers > 0 or not inspect.isgenerator(base._iterator._sampler_iter)):
        # The sampler has started already. A generator function that no worker has asked yet has not.
        this.opening = early if is_indexed(base) or base.num_workers > 0 else _opening(base, tracker, False)
    else:
        reused = early is not None or (has_persistent_workers(base) and base._iterator is not None)
        this.opening = _opening(base, tracker, new_iterator=not reused)
    this.from_torchdata = getattr(base, "next_iter_state", None) is not None
    iterator = base.__iter__()
    if this.from_torchdata:
        this.batches += iterator._num_yielded // fetches_per_step(loader)
    return iterator


def _record_reads(loader: Any, this: Pass, iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield from `iterator`, and note what it would take to read the latest step again."""
    base, per_step = loader.base_dataloader, fetches_per_step(loader)
    tracker, stateful = tracker_of(loader), loader.use_stateful_dataloader
    read_generators = None
    for fetches in count():
        step, within_step = divmod(fetches, per_step)
        if step > 0 and within_step == 0:
            if base.num_workers == 0:
                if read_generators is None:
                    # Looked up after the first step, which may create some.
                    read_generators, this.watches_all = rng.watch(base)
                this.read_ahead_rng = read_generators()
            if stateful:
                this.torchdata = tracker.torchdata
        try:
            this.read_ahead = [next(iterator)]
        except StopIteration:
            return
        yield this.read_ahead[0]
