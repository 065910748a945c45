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
"""Keeps the random draws in a dataloader's worker processes exact across a resume.

Each worker has its own generators, which the main process cannot read, and it runs several batches ahead of the
training loop. So a worker sends the state of its generators along with every batch, and a `WorkerLog` in the main
process keeps the state that belongs to the latest batch that was taken from each worker. After a load, those states go
back to the new workers: in their `worker_init_fn`, or in place of the first indices.

A report is not part of the batch. It leaves the worker inside a wrapper, and unpickling that wrapper files the report
and gives the bare batch. So torch, its pinning thread and the user's code see the batches that they always see.
"""

from __future__ import annotations

import copy
import itertools
import pickle
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data._utils.worker import _generate_state, _IterableDatasetStopIteration

from .entry import Snapshot, WorkerStates
from .generators import GeneratorState, RandomGenerator, get_states, restore_generators, watched_generators
from .structure import Component, Structure, data_owners


# The states of one worker's generators, each pickled, by path. It has only those that have moved since the worker
# started, since the worker's seed gives the others.
Packed = dict[str, bytes]
# How many steps back a log can tell the workers' states. XLA's thread reads up to about 20 steps ahead of the loop.
_HISTORY = 64
_CPU = torch.device("cpu")
# The log of each of torch's iterators, and the same logs by the number that their workers' reports carry.
_logs: weakref.WeakKeyDictionary[object, WorkerLog] = weakref.WeakKeyDictionary()
_logs_by_number: weakref.WeakValueDictionary[int, WorkerLog] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Restore(NamedTuple):
    """What new workers take over from the workers of a saved run."""

    seed: int
    states: list[Snapshot]
    # Persistent workers may first be taken through epochs that nobody reads. They get `states` after that many.
    after_epochs: int = 0


@dataclass
class SetGenerators:
    """Is sent to a worker in place of a batch's indices. The worker answers with `None` in place of a batch."""

    worker: int
    states: Packed


class _Report(NamedTuple):
    log_number: int
    worker: int
    # Counts the epochs that this worker has served.
    epoch: int
    states: Packed
    # A worker also reports when its iterable dataset ends, since the dataset may have drawn after its last batch.
    has_batch: bool


class _Mark(NamedTuple):
    position: int
    states: tuple[Packed, ...]
    next_worker: int


class WorkerLog:
    """The main process's record of the generators in one iterator's workers."""

    def __init__(self, structure: Structure, restore: Restore | None) -> None:
        workers = structure.base.num_workers
        self.number, self.restore = next(_numbers), restore
        # torch's base seed, from which each worker seeds its generators. It is known once the iterator exists.
        self.seed = self.epoch = 0
        # For each worker, the reports whose batches have arrived and have not been taken from the iterator yet. The
        # length is bounded for a program that reads the underlying dataloader directly, and so never takes a report.
        self.arrived: list[deque[_Report]] = [
            deque(maxlen=(structure.base.prefetch_factor + 2) * workers) for _ in range(workers)
        ]
        self.at_start: tuple[Packed, ...] = ({},) * workers
        self.marks = deque([_Mark(0, self.at_start, 0)], maxlen=_HISTORY * structure.reads_per_step)
        _logs_by_number[self.number] = self

    def start_epoch(self, epoch: int) -> None:
        """Persistent workers go on from where the last epoch left them, also if it was left with batches unread."""
        self.epoch, states = epoch, list(self.marks[-1].states)
        for worker, reports in enumerate(self.arrived):
            while reports and reports[0].epoch < epoch:
                states[worker] = reports.popleft().states
        if self.restore and epoch == self.restore.after_epochs:
            states = [_pack(saved.generators) for saved in self.restore.states]
        self.at_start = tuple(states)
        self.marks.append(_Mark(0, self.at_start, 0))

    def follow(self, iterator: Iterator[object]) -> Iterator[object]:
        """Yield from `iterator`, and take the report of each batch."""
        for batch in iterator:
            # torch takes batches from its workers in turn, and passes over a worker whose dataset has ended.
            mark, workers = self.marks[-1], len(self.arrived)
            for worker in (turn % workers for turn in range(mark.next_worker, mark.next_worker + workers)):
                if (reports := self.arrived[worker]) and reports[0].has_batch:
                    states = (*mark.states[:worker], reports.popleft().states, *mark.states[worker + 1 :])
                    self.marks.append(_Mark(mark.position + 1, states, (worker + 1) % workers))
                    break
            yield batch
            del batch

    def seek(self, position: int, next_worker: int | None = None) -> None:
        """Note that the epoch's first `position` batches are behind, although the iterator has not yielded them all."""
        mark = self.marks[-1]
        self.marks.append(_Mark(position, mark.states, mark.next_worker if next_worker is None else next_worker))

    def states_at(self, position: int) -> WorkerStates | None:
        """The workers' states after the epoch's first `position` batches, unless that is too long ago."""
        for mark in reversed(list(self.marks)):
            if mark.position == position:
                return WorkerStates(self.seed, _unpack_all(self.at_start), _unpack_all(mark.states), mark.next_worker)
        return None

    def final_states(self) -> WorkerStates:
        """The states with which persistent workers will start the next epoch."""
        taken = self.marks[-1].states
        latest = [reports[-1].states if reports else states for reports, states in zip(self.arrived, taken)]
        return WorkerStates(self.seed, _unpack_all([{}] * len(latest)), _unpack_all(latest), 0)


class OpenIterator(NamedTuple):
    batches: Iterator[object]
    # `None` if there are no workers, or if they cannot draw.
    log: WorkerLog | None
    # torch's or torchdata's own iterator, of which we use private attributes.
    inner: Any


def log_of(structure: Structure) -> WorkerLog | None:
    """The log of the iterator that the dataloader keeps for its next epoch."""
    return None if structure.base._iterator is None else _logs.get(structure.base._iterator)


def open_iterator(
    structure: Structure, restore: Restore | None = None, indices: Iterable[object] | None = None
) -> OpenIterator:
    """`iter(structure.base)`, with a log of its workers. `indices` takes the sampler's place for this one epoch.

    `restore` applies only if this starts new workers.
    """
    base = structure.base
    logged = base.num_workers > 0 and structure.reads_data and (restore is not None or structure.may_draw())
    if not logged and indices is None:
        iterator = base.__iter__()
        return OpenIterator(iterator, None, iterator)

    # The user's dataloader keeps its own sampler and `worker_init_fn`. So the iterator comes from a copy that has ours,
    # and the original then adopts it.
    twin, kept, log = copy.copy(base), base._iterator, log_of(structure)
    if indices is not None:
        vars(twin)["sampler" if base.batch_sampler is None else "batch_sampler"] = indices
        if kept is not None:
            kept._index_sampler = indices
    new_log = WorkerLog(structure, restore) if logged else None
    if new_log:
        twin.worker_init_fn = _Worker(base.worker_init_fn, new_log.number, restore)
    # torchdata's first loop uses the iterator that was created in `prepare`, without starting a new epoch in it.
    epoch = 0 if log is None else log.epoch + (not getattr(base, "_initial_iter_for_state_dict", False))
    iterator = twin.__iter__()
    iterator._index_sampler, base._iterator = base._index_sampler, twin._iterator
    if hasattr(base, "next_iter_state"):
        base.next_iter_state, base._initial_iter_for_state_dict = twin.next_iter_state, False

    if iterator is not kept and new_log:
        log = _logs[iterator] = new_log
        log.seed, epoch = restore.seed if restore else iterator._base_seed, 0
    elif iterator is not kept or log is None:
        return OpenIterator(iterator, None, iterator)
    log.start_epoch(epoch)
    return OpenIterator(log.follow(iterator), log, iterator)


def restoring_tasks(saved: WorkerStates, sent: int) -> list[SetGenerators]:
    """The tasks that put workers into the `saved` states, after `sent` tasks of this epoch have gone out.

    torch deals tasks to its workers in turn. There is one task for each worker, and as many more as it takes for the
    turn to come to the worker that was next in the saved run.
    """
    workers = len(saved.current)
    turns = range(sent, sent + workers + (saved.next_worker - sent) % workers)
    return [SetGenerators(turn % workers, _pack(saved.current[turn % workers].generators)) for turn in turns]


class _Worker:
    """The `worker_init_fn` that makes a worker report. Apart from `__init__`, all of this runs in the worker."""

    def __init__(self, init_fn: Callable[[int], object] | None, log_number: int, restore: Restore | None) -> None:
        self.init_fn, self.log_number = init_fn, log_number
        self.seed = restore.seed if restore else None
        self.restore_in = restore.after_epochs if restore else None
        self.saved = [_pack(saved.generators) for saved in restore.states] if restore else []
        self.epoch = -1
        self.owners: dict[str, Component] = {}
        self.watched: dict[str, RandomGenerator] | None = None
        self.initial: Packed = {}
        self.final_reports: deque[_Report] = deque()

    def __call__(self, worker: int) -> None:
        self.worker, info = worker, get_worker_info()
        assert info is not None
        if self.seed is not None:
            # torch has seeded this worker from a new base seed. Do the same with the saved run's.
            object.__setattr__(info, "seed", self.seed + worker)
            random.seed(info.seed)
            torch.manual_seed(info.seed)
            np.random.seed(_generate_state(self.seed, worker))
        if self.init_fn is not None:
            self.init_fn(worker)
        # No public hook runs after each batch and at the start of each epoch, but torch's fetcher does both. This
        # replacement, like that of a pickler below, changes the worker process only.
        create_fetcher = partial(self._create_fetcher, _DatasetKind.create_fetcher, info.dataset)
        _DatasetKind.create_fetcher = create_fetcher  # type: ignore[method-assign]

    def _create_fetcher(self, create: Callable[..., Any], own_dataset: Component, *arguments: Any) -> object:
        """torch calls this when an epoch starts, and with that calls `iter` on an iterable dataset."""
        _, dataset, _, collate_fn, *_ = arguments
        if dataset is not own_dataset:
            # The user's dataset reads from a dataloader of its own.
            return create(*arguments)
        self.epoch, self.owners, self.watched = self.epoch + 1, data_owners(dataset, collate_fn), None
        if self.epoch == 0:
            self.initial = _pack(get_states(watched_generators(self.owners, _CPU)))
        if self.epoch == self.restore_in:
            self._set_generators(self.saved[self.worker])
        fetcher = create(*arguments)
        # A reference cycle would keep the dataset's iterator, and the files that it has open, beyond its epoch.
        fetcher.fetch = partial(self._fetch, type(fetcher).fetch, weakref.proxy(fetcher))
        return fetcher

    def _fetch(self, fetch: Callable[[object, object], object], fetcher: object, indices: object) -> _Reported:
        if isinstance(indices, SetGenerators):
            # With `in_order=False`, torch may hand a task to another worker than the one whose turn it is.
            if indices.worker == self.worker:
                self._set_generators(indices.states)
            report, self.watched = self._report(has_batch=True), None
            return _Reported(None, report)
        try:
            return _Reported(fetch(fetcher, indices), self._report(has_batch=True))
        except StopIteration:
            # There is no batch to carry this report, so it goes with the message that torch now sends.
            self.final_reports.append(self._report(has_batch=False))
            ForkingPickler.register(_IterableDatasetStopIteration, lambda _: (_end, (self.final_reports.popleft(),)))
            raise

    def _set_generators(self, states: Packed) -> None:
        restore_generators(self.owners, _unpack(self.initial | states), _CPU)
        self.watched = None

    def _report(self, has_batch: bool) -> _Report:
        # The generators are looked up after the epoch's first batch, since reading it may create some.
        watched = self.watched or watched_generators(self.owners, _CPU)
        moved = {path: state for path, state in _pack(get_states(watched)).items() if state != self.initial.get(path)}
        self.watched = watched
        return _Report(self.log_number, self.worker, self.epoch, moved, has_batch)


@dataclass
class _Reported:
    """A batch on its way to the main process, where it is unpickled as the batch alone."""

    batch: object
    report: _Report

    def __reduce__(self) -> tuple[Callable[[object, _Report], object], tuple[object, _Report]]:
        return _arrive, (self.batch, self.report)


def _arrive(message: object, report: _Report) -> object:
    if log := _logs_by_number.get(report.log_number):
        log.arrived[report.worker].append(report)
        # A program that reads the underlying dataloader directly starts epochs of which the log has not been told.
        log.epoch = max(log.epoch, report.epoch)
    return message


def _end(report: _Report) -> object:
    return _arrive(_IterableDatasetStopIteration(report.worker), report)


def _pack(states: Mapping[str, GeneratorState]) -> Packed:
    # A tensor is slow to pickle, and its pickle differs from one time to the next.
    return {
        path: pickle.dumps((kind, state.numpy() if kind == "torch" else state))
        for path, (kind, state) in states.items()
    }


def _unpack(packed: Packed) -> dict[str, GeneratorState]:
    """Only bytes that `_pack` has made in this job come here, and never bytes from a checkpoint."""
    states = {path: pickle.loads(data) for path, data in packed.items()}
    return {
        path: GeneratorState(kind, torch.from_numpy(state) if kind == "torch" else state)
        for path, (kind, state) in states.items()
    }


def _unpack_all(workers: Sequence[Packed]) -> list[Snapshot]:
    return [Snapshot(_unpack(packed), {}) for packed in workers]
