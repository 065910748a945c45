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
"""Records where each prepared dataloader is, and the state that its epoch started with.

A `Tracker` belongs to a dataloader, and an `EpochLoop` to one `for batch in dataloader`. Several loops can be open at
once, as when a training step evaluates on the training set. Until a state is loaded, nothing here changes a batch.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from . import replay, snapshot
from .call_site import CallSite
from .entry import Entry, EpochStart, Snapshot, TorchdataState
from .generators import (
    GeneratorState,
    RandomGenerator,
    all_generators,
    get_states,
    global_generators,
    hold_globals,
    own_generators,
    watched_generators,
)
from .structure import PreparedDataLoader, Structure, is_accelerate
from .workers import OpenIterator, WorkerLog, open_iterator


if TYPE_CHECKING:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
    from torch_xla.distributed.parallel_loader import ParallelLoader

# Trackers are kept beside the dataloaders, so that attributes, pickles and copies of a dataloader are as on stock
# Accelerate. The key is `base_dataloader`. A tracker must not refer to its dataloader, or neither is ever freed.
trackers: weakref.WeakKeyDictionary[object, Tracker] = weakref.WeakKeyDictionary()
# For the `base_dataloader` of a dataloader from `skip_first_batches`: how many batches its samplers leave out.
skipped_by_sampler: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

# Accelerate's own `__iter__`, which takes the loop as an argument and gets its iterator from `EpochLoop.open`.
OwnIter = Callable[[PreparedDataLoader, "EpochLoop"], Generator[object, None, None]]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hides `function` from `torch.compile`, without importing the compiler into a program that does not use it."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


@untraced
def tracker_of(loader: PreparedDataLoader) -> Tracker:
    """The dataloader's tracker. A copied or unpickled dataloader gets a new one here."""
    return trackers.get(loader.base_dataloader) or trackers.setdefault(loader.base_dataloader, Tracker(loader))


class Tracker:
    """What is known of one dataloader. The dataloaders that `skip_first_batches` makes from it share its tracker."""

    def __init__(self, loader: PreparedDataLoader) -> None:
        structure = Structure(loader)
        self.initial = snapshot.initial_values(structure)
        # The loops that are open, and the loop that has most recently yielded a batch or ended.
        self.running: list[EpochLoop] = []
        self.latest: EpochLoop | None = None
        self.ever_started = self.ever_trained = False
        # A state that was loaded, and that no loop has used yet.
        self.loaded: Entry | None = None
        # Whether the script has read or set `iteration` since the load, and so knows which epoch comes next.
        self.epoch_is_known = False
        # An iterator that was created after the load and has not been asked for a batch, and whether the script has
        # moved on without asking. `zip` does so when another of its dataloaders has no batch left.
        self.unstarted: Callable[[], object] | None = None
        self.passed_over = False
        # Whether a loop over a dataloader from `skip_first_batches` has used a loaded position.
        self.resumed_by_skipping = False
        # `Entry` describes these four.
        self.early_start = self.record_start(structure, True) if loader.use_stateful_dataloader else None
        self.workers_start = self.early_start if structure.persistent else None
        self.workers_epoch = None if self.workers_start is None else 0
        self.workers_loops = 0
        # torchdata's state, as the dataloader last asked for it.
        self.torchdata: TorchdataState | None = None
        # On XLA: a weak reference to the object that owns the prefetch thread, and the loop that the thread is to run.
        self.prefetcher: Callable[[], ParallelLoader | None] = lambda: None
        self.for_thread: EpochLoop | None = None
        # With DeepSpeed's sequence parallelism: a weak reference to the adapter around the dataloader.
        self.adapter: Callable[[], UlyssesSPDataLoaderAdapter | None] = lambda: None

    def record_start(self, structure: Structure, new_iterator: bool) -> EpochStart:
        """The state that an epoch is about to start with, on a new iterator or on one that is reused."""
        base, seed_source = structure.base, None
        if new_iterator:
            generators = all_generators(structure.owners) if base.generator else global_generators()
            # A shared generator's last path is a sampler's. That path exists also where a dispatcher has dropped the
            # dataloader's own `generator`.
            paths = [path for path, generator in generators.items() if generator is base.generator]
            seed_source = paths[-1] if paths else "device" if "device" in generators else "torch"
        return EpochStart(
            rng=snapshot.take(structure, self.initial),
            seed_source=seed_source,
            sampler_starts=2 if new_iterator and base.num_workers > 0 else 1,
            before_seedable=False,
            state_dicts=snapshot.get_state_dicts(structure),
        )

    def unused_early_start(self, structure: Structure) -> EpochStart | None:
        """How a stateful dataloader created its first iterator, as long as no loop has used that iterator."""
        if self.early_start is None or not getattr(structure.base, "_initial_iter_for_state_dict", False):
            return None
        seedable = any(is_accelerate(sampler, "SeedableRandomSampler") for sampler in structure.samplers)
        was_seedable = any(path.endswith(".initial_seed") for path in self.early_start.rng.counters)
        return replace(self.early_start, before_seedable=seedable and not was_seedable)

    def pending(self, loader: PreparedDataLoader) -> Entry | None:
        """The loaded state that the next loop will use. It loses its position if the script has set another epoch."""
        entry, epoch = self.loaded, vars(loader)["iteration"]
        if entry is not None and self.passed_over and entry.on_last_batch and epoch == entry.epoch - 1:
            return replace(entry.at_start_of(epoch), repeats_epoch=True)
        if entry is None or epoch in (entry.epoch, entry.epoch - entry.on_last_batch):
            return entry
        return entry.at_start_of(epoch)

    def ends_epoch(self, loader: PreparedDataLoader) -> bool:
        """Whether the next loop is empty, since the loaded state was taken on the last batch of the present epoch."""
        entry = self.pending(loader)
        return entry is not None and entry.on_last_batch and vars(loader)["iteration"] == entry.epoch - 1

    def current_loop(self, loader: PreparedDataLoader) -> EpochLoop | None:
        """The loop that the script is in, or that it left early. This is `None` between two epochs."""
        loop = self.latest
        if loop is None or loop in self.running:
            return loop
        # The latest loop ran inside another. An open iterator that has given one batch may be a mere look at the data.
        if outer := [other for other in self.running if other.batches > 1]:
            return outer[-1]
        # After a `break`, XLA's thread goes on to the end of the epoch, and advances `iteration` there.
        thread_finished = loop.length is not None and not loop.in_sync and loader.iteration == loop.epoch + 1
        same_epoch = thread_finished or loader.iteration == loop.iteration_at_exit
        return loop if same_epoch and not loop.finished else None

    def load(self, loader: PreparedDataLoader, entry: Entry, iteration: int) -> None:
        """Set the samplers to `entry`, and keep its position for the next loop."""
        if (prefetcher := self.prefetcher()) is not None:
            prefetcher.close()
        structure = Structure(loader, None)
        snapshot.load_state_dicts(structure, entry.state_dicts)
        snapshot.apply(structure, entry.rng, self.initial)
        # This run may have generators that the saved run lacked. A state taken before the next batch must include them.
        generators = get_states(own_generators(structure.owners))
        self.loaded = replace(entry, rng=Snapshot(generators, entry.rng.counters), micro_batches=[])
        if (adapter := self.adapter()) is not None:
            adapter.micro_batches = deque(copy.deepcopy(entry.micro_batches))
        self.latest, self.running, self.for_thread = None, [], None
        loader.iteration = iteration
        self.epoch_is_known, self.unstarted, self.passed_over = False, None, False


class EpochLoop:
    """One `for batch in dataloader`. It takes over the tracker's loaded state, if there is one."""

    # Set by `open`.
    epoch_start: EpochStart
    # The number of batches in the epoch, once the last batch has been read.
    length: int | None = None
    # Whether the script has had a batch, the underlying iterator has ended, and the script has seen that end.
    has_yielded = exhausted = finished = False
    # The batch that was read ahead, and the generators and torchdata's state from before that read.
    read_ahead: object = None
    read_ahead_rng: dict[str, GeneratorState] | None = None
    torchdata: TorchdataState | None = None
    # Whether those three belong to the script's position. They do not if XLA's thread runs ahead, or if a read failed.
    in_sync = True
    # Another loop has started since this one, and may have changed the samplers in a way that no replay repeats.
    overtaken = False
    # Whether a backward pass has run while the loop was open. That tells training from an evaluation or a mere look.
    trains = False
    # The generators of the loop's workers.
    log: WorkerLog | None = None
    # The loops of other dataloaders that were on their last batch when this loop came to its own, as in a `zip`.
    partners: tuple[EpochLoop, ...] = ()
    # A training loop that kept step with this loop and has ended since this loop's latest batch, as in a `zip`.
    outlived: EpochLoop | None = None
    # Where the script has asked for the epoch's last batch.
    last_call_site: CallSite | None = None

    @untraced
    def __init__(self, loader: PreparedDataLoader, tracker: Tracker) -> None:
        entry, previous = tracker.pending(loader), tracker.current_loop(loader)
        self.tracker, self.loaded = tracker, entry
        self.epoch: int = loader.iteration
        self.iteration_at_exit: int = loader.iteration
        # Whether the dataloader comes from `skip_first_batches`.
        self.skipping = loader.base_dataloader in skipped_by_sampler
        # Whether the loop starts in the middle of an epoch, from a loaded state.
        self.resumes = entry is not None and entry.progress is not None
        # The batches of the epoch that the script has had, with those before a resume.
        self.batches: int = entry.batches_yielded if entry and self.resumes else loader.skip_batches
        # A script that has left every loop on its last batch, and so is still in epoch 0, is expected to do so again.
        stuck = previous is not None and previous.batches == previous.length and self.epoch == 0
        self.repeats_epoch = entry.repeats_epoch if entry else stuck
        # The batch after which the script is expected to leave this loop as a matter of course. A script that takes a
        # fixed number of batches leaves each loop at the same place, and a `zip` where its shortest dataloader ends.
        self.expected_exit = previous.batches if previous and previous not in tracker.running else None
        # A loop that has resumed keeps its entry until its second batch, in case it is only a look at the data.
        self.resumed_from = entry if self.resumes else None
        # A state from between two epochs had to guess `repeats_epoch`. The way in which this loop ends tests the guess.
        guessed = entry is not None and not self.resumes and (self.epoch > 0 or self.repeats_epoch)
        self.guessed_repeat = self.repeats_epoch if guessed else None
        # `set_epoch` and the replay may draw. The saved run had made those draws before its generators were saved.
        self._undo_draws = hold_globals() if self.resumes else lambda: None
        tracker.loaded, tracker.ever_started, tracker.passed_over = None, True, False

    def is_open(self) -> bool:
        """Whether the script is still in this loop. A `zip` or a progress bar may hold on to a loop that was left."""
        if self.batches == self.length and self.last_call_site and self.last_call_site.is_left():
            return False
        return self in self.tracker.running and not any(other.has_ended() for other in self.partners)

    def has_ended(self) -> bool:
        """Whether the loop has run to its end, and no other has taken over, as in an endless generator."""
        return self.finished and self.tracker.latest is self

    def will_repeat_epoch(self) -> bool:
        """For a loop that was left on its last batch: whether the script will go on without advancing `iteration`."""
        # `zip` stops when its first iterator ends, and never asks the others again. So the others fall behind the first
        # in their count of epochs, although that cannot show yet in epoch 0.
        zipped = (other for other in self.partners if other.length == self.length)
        return self.repeats_epoch or any(self.epoch == 0 or self.epoch < other.epoch for other in zipped)

    @untraced
    def open(self, loader: PreparedDataLoader) -> Iterator[object]:
        """Takes the place of `iter(loader.base_dataloader)`. The iterator is at the loaded position, if there is one."""
        tracker, entry, structure = self.tracker, self.loaded, Structure(loader)
        # `skip_first_batches` counts batches of the underlying dataloader, of which a dispatcher joins several.
        steps, self.partial_step = divmod(skipped_by_sampler.get(structure.base, 0), structure.reads_per_step)
        self.batches += steps
        self.dispatched, self.ranks = structure.dispatched, structure.dispatched_ranks
        # A dispatcher pads its last step with its first. Only a dataset with state of its own cannot go back to that.
        needs_first_step = self.resumes and structure.may_pad and self.batches > 0
        self.repeats_first_step = needs_first_step and entry is not None and entry.torchdata is None
        self.pads_wrongly = needs_first_step and not self.repeats_first_step
        for other in tracker.running:
            other.overtaken |= other is not self
        if entry is not None:
            tracker.early_start, tracker.workers_start = entry.early_start, entry.workers_start
            tracker.workers_epoch, tracker.workers_loops = entry.workers_epoch, entry.workers_loops

        if entry is not None and entry.progress is not None:
            self.epoch_start = entry.progress.epoch_start
            try:
                opened = replay.resume_epoch(loader, entry, entry.progress, self.repeats_first_step, tracker.initial)
            finally:
                self._undo_draws()
        else:
            if entry is not None:
                replay.prepare_next_epoch(loader, entry, tracker.initial)
            opened = self._start_epoch(loader, structure)

        self.log, self.workers_loops = opened.log, tracker.workers_loops
        # A dataloader from `skip_first_batches` has workers of its own, so the tracker's are untouched by its loop.
        if not self.skipping:
            tracker.early_start = None
            tracker.workers_loops += structure.persistent
            if structure.persistent and (tracker.workers_epoch is None or self.epoch_start.seed_source is not None):
                tracker.workers_epoch, tracker.workers_start = self.epoch, self.epoch_start
        return self._read(opened.batches, structure)

    def _start_epoch(self, loader: PreparedDataLoader, structure: Structure) -> OpenIterator:
        base, early = structure.base, self.tracker.unused_early_start(structure)
        reused = early is not None or (structure.persistent and base._iterator is not None)
        # torchdata's first iterator has already started the sampler, unless the sampler's `__iter__` is a Python
        # generator and no worker has asked it for an index.
        eager = early and structure.indexed and not inspect.isgenerator(base._iterator._sampler_iter)
        started = early if eager or base.num_workers else None
        self.epoch_start = started or self.tracker.record_start(structure, not reused)
        # The script may have given a position to torchdata itself, with `load_state` or `load_state_dict`.
        from_torchdata = getattr(base, "next_iter_state", None) is not None
        opened = open_iterator(structure)
        if from_torchdata:
            self.batches += opened.inner._num_yielded // structure.reads_per_step
        if opened.log:
            # The batches that `skip_batches` counts are read and thrown away, so the log will see those.
            position = (self.batches - loader.skip_batches) * structure.reads_per_step
            opened.log.seek(position, (getattr(opened.inner, "_last_yielded_worker_id", -1) + 1) % base.num_workers)
        return opened

    def _read(self, iterator: Iterator[object], structure: Structure) -> Iterator[object]:
        """Yield from `iterator`, and record before each step what it would take to read that step again."""
        watched: dict[str, RandomGenerator] = {}
        own_iterator = structure.base._iterator
        for reads in itertools.count():
            if reads == structure.reads_per_step:
                # The generators are looked up after the first step, since reading it may create some.
                watched = _watched_generators(structure)
            if reads > 0 and reads % structure.reads_per_step == 0:
                # torchdata describes its newest iterator, which may be that of a loop inside this one.
                self.torchdata = self.tracker.torchdata if structure.base._iterator is own_iterator else None
                self.read_ahead_rng = _get_states(watched) if watched else None
            try:
                self.read_ahead = next(iterator)
            except StopIteration:
                self.exhausted = True
                return
            yield self.read_ahead

    def produce(self, loader: PreparedDataLoader, own_iter: OwnIter) -> Iterator[object]:
        """Run Accelerate's own `__iter__`, and find the epoch's last batch. On XLA, the prefetch thread runs this."""
        # The position of the latest batch. It starts from `self.batches`, which is known once `open` has run.
        produced = None
        try:
            with closing(own_iter(loader, self)) as batches:
                for batch in batches:
                    if produced is None:
                        produced = self.batches
                        if self.repeats_first_step:
                            continue
                    produced += 1
                    # `end_of_dataloader` alone is not enough, since a loop inside this one leaves it set.
                    if (self.exhausted or self.dispatched) and loader.end_of_dataloader:
                        self.length = produced
                        if self.pads_wrongly and loader.remainder % self.ranks:
                            warnings.warn(
                                "The last batch of this epoch is filled up with the first samples after the resume, "
                                "not with the first of the epoch: a dataset that restores its own state cannot go "
                                "back to those."
                            )
                    yield batch
                    # The next batch reaches the device before this name is bound again, so free this batch first.
                    del batch
            if self.resumes and produced is None:
                # Accelerate does not count an epoch that yields nothing, but the saved run had batches in this epoch.
                loader.iteration += 1
        except BaseException as error:
            # A `break` arrives as `GeneratorExit`. Anything else has interrupted a read, and is raised again.
            self.in_sync = self.in_sync and type(error) is GeneratorExit
            raise
        finally:
            self.read_ahead, self.loaded, self.iteration_at_exit = None, None, vars(loader)["iteration"]


_get_states = untraced(get_states)


@untraced
def _watched_generators(structure: Structure) -> dict[str, RandomGenerator]:
    """The generators that reading a batch may draw from in this process."""
    return watched_generators(structure.owners) if not structure.base.num_workers and structure.may_draw() else {}
