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
"""Follows each pass over a prepared dataloader. Until a state is loaded, nothing here changes what it yields."""

import functools
import gc
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from . import replay, snapshot
from .entry import Entry, Opening, Snapshot
from .structure import Structure, is_ours


# A dataloader's own generators are read before every batch, up to this many.
MAX_WATCHED = 16
# Kept beside the dataloaders, so that their attributes, pickles and copies hold nothing of this. The key is the
# underlying dataloader, which unpickling replaces. A value must not refer to its dataloader, or neither is freed.
_trackers: weakref.WeakKeyDictionary[Any, "Tracker"] = weakref.WeakKeyDictionary()
# For a dataloader from `skip_first_batches`: how many batches its samplers leave out.
skipped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# The running passes of all dataloaders that have yielded their last batch.
_on_last_batch: set["Pass"] = set()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Hides `function` from `torch.compile`, without importing the compiler into a program that does not use it."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args)

    return cast(_Function, call)


class Tracker:
    """What is known of one dataloader, and of those that `skip_first_batches` makes from it."""

    def __init__(self, loader: Any) -> None:
        structure = Structure(loader)
        self.initial = snapshot.initial_values(structure)
        # The passes whose loop is running, and the one that yielded last.
        self.running: list[Pass] = []
        self.latest: Pass | None = None
        self.ever_started = False
        # A state that was loaded and that no pass has used yet.
        self.loaded: Entry | None = None
        # These four are described in `Entry`.
        self.early_opening = self.note(structure, True) if loader.use_stateful_dataloader else None
        self.workers_opening = self.early_opening if structure.persistent else None
        self.workers_epoch = None if self.workers_opening is None else 0
        self.workers_passes = 0
        self.torchdata: dict[str, Any] | None = None
        # XLA's thread, and the pass that it is to run.
        self.prefetcher: Callable[[], Any] = lambda: None
        self.for_thread: Pass | None = None

    def note(self, structure: Structure, new_iterator: bool) -> Opening:
        """The state that an epoch is about to start with."""
        base, source = structure.base, None
        if new_iterator:
            generators = snapshot.all_generators(structure) if base.generator else snapshot.global_generators()
            # The last path of a generator is a sampler's, which is the one that every engine has.
            paths = [path for path, generator in generators.items() if generator is base.generator]
            source = paths[-1] if paths else "device" if "device" in generators else "torch"
        starts = 2 if new_iterator and base.num_workers > 0 else 1
        return Opening(snapshot.take(structure, self.initial), source, starts, False, snapshot.take_parts(structure))

    def unused_opening(self, structure: Structure) -> Opening | None:
        """How the iterator that a stateful dataloader holds ready was created, if it still has it."""
        if self.early_opening is None or not getattr(structure.base, "_initial_iter_for_state_dict", False):
            return None
        seedable = any(is_ours(sampler, "SeedableRandomSampler") for sampler in structure.samplers)
        had_seed = any(path.endswith(".initial_seed") for path in self.early_opening.rng.counters)
        return replace(self.early_opening, before_seedable=seedable and not had_seed)

    def pending(self, loader: Any) -> Entry | None:
        """The loaded state, less the position if the user has since moved to another epoch."""
        entry = self.loaded
        if entry is None or loader.iteration in (entry.epoch, entry.epoch - entry.on_last_batch):
            return entry
        return _from_start(entry, loader.iteration)

    def position(self, loader: Any) -> "Pass | None":
        """The pass that the loop is in, or in which it was left, unless the user has since moved to another epoch."""
        this = self.latest
        if this is None or this in self.running:
            return this
        # That pass ran inside another's loop. An iterator that has given one batch may be a mere look at the data.
        if loops := [other for other in self.running if other.batches > 1]:
            return loops[-1]
        # XLA's thread goes on to the end of the epoch, and advances `iteration` there.
        ahead = this.length is not None and not this.in_step and loader.iteration == this.epoch + 1
        return this if not this.finished and (ahead or loader.iteration == this.left_at) else None

    def load(self, loader: Any, entry: Entry, iteration: int) -> None:
        if (prefetcher := self.prefetcher()) is not None:
            prefetcher.close()
        structure = Structure(loader, None)
        snapshot.apply_parts(structure, entry.parts)
        snapshot.apply(structure, entry.rng, self.initial)
        # This run may have generators that the saved one lacked. A state taken before the next batch includes them.
        generators = snapshot.read(snapshot.own_generators(structure))
        self.loaded = replace(entry, rng=Snapshot(generators, entry.rng.counters))
        self.latest, self.running, self.for_thread, loader.iteration = None, [], None, iteration


class Pass:
    """One iteration over a dataloader."""

    # Set by `open`.
    opening: Opening
    # The position of its last batch, once that has been read.
    length: int | None = None
    # Whether the loop has had a batch, the underlying iterator has ended, and the loop has seen the end.
    has_yielded = exhausted = finished = False
    # The step that was read ahead, and the generators and torchdata's state from before that read.
    read_ahead: Any = None
    read_ahead_rng: dict[str, tuple[str, Any]] | None = None
    torchdata: dict[str, Any] | None = None
    # Those do not belong to the position if a thread is ahead of the loop, or if a read has failed.
    in_step = True
    # Another pass has started since, and may have changed the samplers in a way that no replay repeats.
    overtaken = False

    @untraced
    def __init__(self, loader: Any, tracker: Tracker) -> None:
        entry, before = tracker.pending(loader), tracker.position(loader)
        self.skipping = loader.base_dataloader in skipped
        if self.skipping or loader.skip_batches:
            _refuse_skipping_twice(loader)
        _warn_at_start(loader, tracker, entry, before)
        self.tracker, self.loaded, self.epoch, self.left_at = tracker, entry, loader.iteration, loader.iteration
        self.resumes = entry is not None and entry.progress is not None
        self.batches = entry.batches_yielded if entry and self.resumes else loader.skip_batches
        # A loop that has left every pass on its last batch is expected to do so again.
        stuck = before is not None and before.batches == before.length and self.epoch == 0
        self.repeats_epoch = entry.repeats_epoch if entry else stuck
        # What a state from between two epochs has assumed about that. The end of this pass tests it.
        tested = entry is not None and not self.resumes and (self.epoch > 0 or self.repeats_epoch)
        self.assumed_repeat = self.repeats_epoch if tested else None
        # `set_epoch` and the replay may draw, and the saved run had made those draws before it was saved.
        self._undo_draws = snapshot.hold_globals() if self.resumes else lambda: None
        tracker.loaded, tracker.ever_started = None, True

    @untraced
    def open(self, loader: Any) -> Iterator[Any]:
        """`iter(loader.base_dataloader)`, at the loaded position if there is one."""
        tracker, entry, structure = self.tracker, self.loaded, Structure(loader)
        steps, self.cut_in_two = divmod(skipped.get(structure.base, 0), structure.reads_per_step)
        self.batches += steps
        self.dispatched = structure.dispatched
        # A dispatcher pads with the first step. Only a dataset with state of its own cannot go back to read it.
        needs_first_step = self.resumes and structure.may_pad and self.batches > 0
        self.repeats_first_step = needs_first_step and entry is not None and entry.torchdata is None
        self.pads_wrongly = needs_first_step and not self.repeats_first_step
        for other in tracker.running:
            other.overtaken |= other is not self
        if entry is not None:
            tracker.early_opening, tracker.workers_opening = entry.early_opening, entry.workers_opening
            tracker.workers_epoch, tracker.workers_passes = entry.workers_epoch, entry.workers_passes

        if entry is not None and entry.progress is not None:
            self.opening = entry.progress.opening
            try:
                iterator = replay.resume_epoch(loader, entry, entry.progress, self.repeats_first_step, tracker.initial)
            finally:
                self._undo_draws()
        else:
            if entry is not None:
                replay.prepare_next_epoch(loader, entry, tracker.initial)
            iterator = self._open_epoch(structure)

        self.workers_passes = tracker.workers_passes
        if not self.skipping:
            tracker.early_opening = None
            tracker.workers_passes += structure.persistent
            if structure.persistent and (tracker.workers_epoch is None or self.opening.seed_source is not None):
                tracker.workers_epoch, tracker.workers_opening = self.epoch, self.opening
        return self._read(iterator, structure)

    def _open_epoch(self, structure: Structure) -> Iterator[Any]:
        base, early = structure.base, self.tracker.unused_opening(structure)
        reused = early is not None or (structure.persistent and base._iterator is not None)
        # torchdata's first iterator has started its sampler, unless that is a generator that no worker has asked yet.
        started = early and structure.indexed and not inspect.isgenerator(base._iterator._sampler_iter)
        self.opening = early if early and (started or base.num_workers) else self.tracker.note(structure, not reused)
        from_torchdata = getattr(base, "next_iter_state", None) is not None
        iterator = base.__iter__()
        if from_torchdata:
            self.batches += iterator._num_yielded // structure.reads_per_step
        return iterator

    def _read(self, iterator: Iterator[Any], structure: Structure) -> Iterator[Any]:
        """Yield from `iterator`, and note what it would take to read the latest step again."""
        readers, per_step, base = [], structure.reads_per_step, structure.base
        own_iterator = base._iterator
        for reads in itertools.count():
            if reads == per_step:
                # Looked up after the first step, which may create some.
                readers = _watch(structure)
            if reads > 0 and reads % per_step == 0:
                # torchdata describes its newest iterator, which may be that of a pass inside the loop.
                self.torchdata = self.tracker.torchdata if base._iterator is own_iterator else None
                self.read_ahead_rng = {}
                for path, kind, get_state in readers:
                    try:
                        self.read_ahead_rng[path] = kind, get_state()
                    except Exception:
                        pass  # As in `snapshot.read`.
            try:
                self.read_ahead = next(iterator)
            except StopIteration:
                self.exhausted = True
                return
            yield self.read_ahead

    def produce(self, loader: Any, iterate: Callable[..., Any]) -> Iterator[Any]:
        """Run the dataloader's own `__iter__`. On XLA a thread does this, ahead of the loop."""
        produced = None
        try:
            with closing(iterate(loader, self)) as batches:
                for batch in batches:
                    if produced is None:
                        produced = self.batches
                        if self.repeats_first_step:
                            continue
                    produced += 1
                    # An inner pass leaves `end_of_dataloader` set.
                    if (self.exhausted or self.dispatched) and loader.end_of_dataloader:
                        self.length = produced
                        if self.pads_wrongly and loader.remainder % loader.state.num_processes:
                            warnings.warn(
                                "The last batch of this epoch is filled up with the first samples after the resume, "
                                "not with the first of the epoch: a dataset that restores its own state cannot go "
                                "back to those."
                            )
                    yield batch
                    # The next batch reaches the device before the loop rebinds this name.
                    del batch
            if self.resumes and produced is None:
                # A dataloader that yields nothing does not count the epoch.
                loader.iteration += 1
        except BaseException as error:
            self.in_step = self.in_step and type(error) is GeneratorExit
            raise
        finally:
            self.read_ahead, self.loaded, self.left_at = None, None, loader.iteration


def _warn_at_start(loader: Any, tracker: Tracker, entry: Entry | None, before: Pass | None) -> None:
    saved, last = tracker.loaded, tracker.latest
    if saved and entry is not saved and (saved.progress is not None or loader.iteration < saved.epoch):
        warnings.warn(
            f"The dataloader was loaded at batch {saved.batches_yielded} of epoch {saved.epoch}, and then set to "
            f"epoch {loader.iteration}, which it runs from the start. To resume, loop over "
            "`range(dataloader.iteration, num_epochs)`."
        )
    if before and before.resumes and before.batches != before.length and before not in tracker.running:
        warnings.warn(
            f"The iteration that resumed from the loaded state was left at batch {before.batches} of epoch "
            f"{before.epoch}, and this one starts from the beginning. If that was only a look at a batch, as with "
            "`next(iter(dataloader))`, do it before the load."
        )
    if last and last.batches == last.length and last not in tracker.running:
        repeated = last.epoch == loader.iteration
        if last.assumed_repeat not in (None, repeated) and Structure(loader).hears_epoch():
            warnings.warn(
                "Whether a dataloader's `iteration` advances after its last batch depends on the loop. This loop has "
                "ended otherwise than the load assumed, so the epochs may have other orders than in an uninterrupted "
                "run. Call `dataloader.set_epoch(epoch)` before each."
            )


@untraced
def warn_if_cycled(this: Pass, iterator: weakref.ref[Any]) -> None:
    # This looks through every object of the program, and so is done only for the first pass after a load.
    if this.loaded and any(type(user) is itertools.cycle for user in gc.get_referrers(iterator())):
        warnings.warn(
            "`itertools.cycle` keeps the batches of one pass over the dataloader and repeats them, so after a load it "
            "repeats only what was left of the epoch, or another epoch. Use "
            "`(batch for _ in itertools.count() for batch in dataloader)`."
        )


@untraced
def _watch(structure: Structure) -> list[tuple[str, str, Callable[[], Any]]]:
    if not structure.may_draw():
        return []
    own = snapshot.distinct_generators(structure)
    watched = snapshot.global_generators() | (own if len(own) <= MAX_WATCHED else {})
    return [(path, *snapshot.reader(generator)) for path, generator in watched.items()]


def follow(
    loader: Any,
    start: Callable[[Pass], Iterator[Any]],
    end_epoch: Callable[[], None] = lambda: None,
    started: tuple[Pass, Iterator[Any]] | None = None,
) -> Iterator[Any]:
    """Hand the batches of a pass to the user's loop. A load inside the loop starts another in its place."""
    tracker = tracker_of(loader)
    this: Pass | None = None
    while True:
        entry = tracker.loaded and tracker.pending(loader)
        if entry is not None and entry.on_last_batch:
            end_epoch()
            if (this.epoch if this else loader.iteration) == entry.epoch - 1:
                # The loop is in the epoch on whose last batch the state was taken, so nothing is left.
                loader.iteration = entry.epoch + entry.inner_passes
                tracker.loaded = _from_start(entry, loader.iteration)
                return
        if this and entry and entry.epoch != this.epoch:
            warnings.warn(
                f"A state of epoch {entry.epoch} was loaded inside a loop over epoch {this.epoch}, and that loop now "
                "goes on from the loaded position. Count epochs with `dataloader.iteration`."
            )
        if started and not entry and not this:
            this, batches = started
        else:
            batches = start(this := Pass(loader, tracker))
        tracker.running.append(this)
        try:
            for batch in batches:
                this.batches += 1
                tracker.latest, this.has_yielded = this, True
                if this.batches == this.length:
                    # `zip` stops when its first iterator ends, and never asks the others again. So they fall behind it
                    # in their count of epochs, which cannot show yet in the first.
                    this.repeats_epoch |= any(
                        other.length == this.length and (not this.epoch or this.epoch < other.epoch)
                        for other in list(_on_last_batch)
                    )
                    _on_last_batch.add(this)
                yield batch
                del batch
                if tracker.loaded is not None:
                    break
            else:
                this.finished, tracker.latest = True, this
                return
        finally:
            _on_last_batch.discard(this)
            tracker.running = [other for other in tracker.running if other is not this]
            if isinstance(batches, Generator):
                batches.close()
        loader.end()


def tracked(iterate: Callable[[Any, Pass], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Makes an `__iter__` from a method that also takes a `Pass`, and gets its iterator from `Pass.open`."""

    @untraced
    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Iterator[Any]:
        tracker = tracker_of(loader)
        if (this := tracker.for_thread) is not None:
            tracker.for_thread = None
            return this.produce(loader, iterate)

        def start(this: Pass) -> Iterator[Any]:
            warn_if_cycled(this, reference)
            return this.produce(loader, iterate)

        reference = weakref.ref(batches := follow(loader, start))
        return batches

    return __iter__


@untraced
def tracker_of(loader: Any) -> Tracker:
    return _trackers.get(loader.base_dataloader) or _trackers.setdefault(loader.base_dataloader, Tracker(loader))


def note_torchdata(loader: Any) -> None:
    """Keep torchdata's state before a dispatcher adjusts it in place, so that the dataset is not asked twice."""
    state = tracker_of(loader).torchdata = dict(loader.dl_state_dict)
    if isinstance(state.get("_index_sampler_state"), dict):
        state["_index_sampler_state"] = state["_index_sampler_state"].copy()


def share_position(source: Any, skipping: Any, num_batches: int) -> None:
    """Count the batches of a dataloader from `skip_first_batches` as those of `source`, whose state gets saved."""
    if is_ours(source, "DataLoaderShard", "DataLoaderDispatcher"):
        _refuse_skipping_twice(source)
        _trackers[skipping.base_dataloader] = tracker_of(source)
        by_sampler = num_batches - skipping.skip_batches
        skipped[skipping.base_dataloader] = skipped.get(source.base_dataloader, 0) + by_sampler


def _refuse_skipping_twice(loader: Any) -> None:
    if (entry := tracker_of(loader).pending(loader)) and entry.progress is not None:
        raise ValueError(
            f"This dataloader already resumes at batch {entry.batches_yielded}, from the state that was loaded into "
            "it. Iterate over it without `skip_first_batches`."
        )


def _from_start(entry: Entry, epoch: int) -> Entry:
    if entry.progress is not None:
        entry = replace(entry, torchdata=None, workers_passes=entry.workers_passes + 1, progress=None)
    return replace(entry, epoch=epoch, batches_yielded=0, on_last_batch=False, inner_passes=0, repeats_epoch=False)


def restart_epoch(loader: Any) -> None:
    """Gives up the position in the epoch, so that the next iteration starts from the first batch."""
    tracker = tracker_of(loader)
    tracker.latest, tracker.loaded = None, tracker.loaded and _from_start(tracker.loaded, loader.iteration)


class Computed:
    """A read-only property that gives way to an assignment, since a program may have an attribute of that name."""

    def __init__(self, getter: Callable[[Any], int]) -> None:
        self._getter, self.__doc__ = untraced(getter), getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)


@Computed
def batches_yielded(loader: Any) -> int:
    """The number of batches of epoch `iteration` that have been yielded, counting those before a resume."""
    entry, this = tracker_of(loader).pending(loader), tracker_of(loader).position(loader)
    return entry.batches_yielded if entry else this.batches if this else 0
