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
"""What `data_loader.py` calls: the wrapper around a prepared dataloader's `__iter__`, and the members that users see.

The wrapper stands between Accelerate's own `__iter__` and the training loop. It counts the batches, switches to a state
that is loaded inside the loop, and warns of loops that would not resume as their author expects.

A dataloader sees only `iter` and `next`, so the shape of the script has to be inferred. These are all the inferences:

    the script                          shows by                                           recorded in
    is past a `break` on a last batch   its iterator is closed, or its line is outside     `last_call_site`
    has ended a `zip`                   a loop that kept step has ended, with no           `partners`, `outlived`
                                        backward pass since
    skips a resumed loop, in a `zip`    another dataloader's resumed loop was empty        `unstarted`, `passed_over`
    takes a fixed number of batches     the loop before was left at the same batch         `expected_exit`
    evaluates                           only other dataloaders have seen a backward pass   `ever_trained`
    looks at one batch after a load     the saved loop trained, and this loop did not      `resumed_from`, `trains`
    knows which epoch comes next        it has read or set `iteration`                     `epoch_is_known`
"""

from __future__ import annotations

import functools
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from .call_site import find_call_site
from .entry import Entry
from .generators import global_generators, set_states
from .replay import create_early_iterator
from .skipping import pass_on, refuse_skipping_twice, resuming_source
from .structure import PreparedDataLoader, Structure
from .tracker import EpochLoop, OwnIter, Tracker, tracker_of, trackers, untraced


# The loops of all dataloaders that are open.
_open_loops: set[EpochLoop] = set()
_Owner = TypeVar("_Owner")
_find_call_site = untraced(find_call_site)


def tracked(own_iter: OwnIter) -> Callable[[PreparedDataLoader], Iterator[object]]:
    """Decorates Accelerate's own `__iter__`, which gets an `EpochLoop` as its second argument."""

    @untraced
    @functools.wraps(own_iter)
    def __iter__(loader: PreparedDataLoader) -> Iterator[object]:
        tracker = tracker_of(loader)
        if (loop := tracker.for_thread) is not None:
            # The caller is XLA's thread. `prefetch` follows the training loop, on the other side of the thread's queue.
            tracker.for_thread = None
            return loop.produce(loader, own_iter)
        if (source := resuming_source(loader)) is not None:
            return pass_on(__iter__(source), source, loader)

        return follow(loader, lambda loop: loop.produce(loader, own_iter))

    return __iter__


def attach(loader: PreparedDataLoader) -> None:
    """Start tracking a new dataloader."""
    tracker_of(loader)
    if loader.use_stateful_dataloader and loader.base_dataloader.num_workers:
        create_early_iterator(Structure(loader))


def follow(
    loader: PreparedDataLoader,
    start: Callable[[EpochLoop], Iterator[object]],
    end_epoch: Callable[[], None] = lambda: None,
    started: tuple[EpochLoop, Iterator[object]] | None = None,
) -> Iterator[object]:
    """The iterator for a training loop. A load inside that loop starts a new `EpochLoop` in place of the running one.

    `start` gives the batches of an `EpochLoop`. The other two arguments are for XLA: `end_epoch` repeats what its loader
    does after a last batch, and `started` is a loop with its batches, if the thread has already begun to fetch them.
    """
    tracker = tracker_of(loader)

    def loops() -> Iterator[object]:
        loop: EpochLoop | None = None
        if tracker.unstarted is reference:
            tracker.unstarted, tracker.passed_over = None, False
        while True:
            entry = tracker.loaded and tracker.pending(loader)
            if entry is not None:
                _refuse_cycle(entry, reference)
                if entry.on_last_batch:
                    end_epoch()
                if not _has_batches_left(loader, entry, loop):
                    return
            if started and not entry and not loop:
                loop, batches = started
            else:
                batches = start(loop := new_loop(loader))
            yield from _count(loop, batches)
            if loop.finished:
                return
            # A state was loaded inside the loop. Accelerate's `__iter__` was closed before it could make this call.
            loader.end()

    reference = weakref.ref(iterator := loops())
    _settle_earlier_iterator(loader, tracker)
    if tracker.loaded:
        tracker.unstarted = reference
    return iterator


def _count(loop: EpochLoop, batches: Iterator[object]) -> Iterator[object]:
    """Yield `batches` and count them, until they end or a state is loaded."""
    tracker, first = loop.tracker, True
    tracker.running.append(loop)
    _open_loops.add(loop)
    try:
        for batch in batches:
            loop.batches += 1
            loop.resumed_from, first = loop.resumed_from if first else None, False
            tracker.latest, loop.has_yielded, loop.outlived = loop, True, None
            if loop.batches == loop.length:
                loop.last_call_site = _find_call_site()
                loop.partners = tuple(o for o in list(_open_loops) if o is not loop and o.batches == o.length)
            yield batch
            del batch
            if tracker.loaded is not None:
                return
        loop.finished, loop.partners, tracker.latest = True, (), loop
        for other in list(_open_loops):
            # `zip` has asked the dataloaders before this one once more, and will not ask those after it.
            if loop.trains and other.batches - loop.batches in (0, 1):
                other.outlived = loop
    finally:
        _open_loops.discard(loop)
        tracker.running = [other for other in tracker.running if other is not loop]
        if isinstance(batches, Generator):
            batches.close()


@untraced
def record_backward() -> None:
    """`Accelerator.backward` calls this, so that a training loop can be told from other loops."""
    for loop in list(_open_loops):
        loop.trains = loop.tracker.ever_trained = True
        # The script is still training, so a loop of another dataloader that has ended was not zipped with this loop.
        loop.partners, loop.outlived = tuple(other for other in loop.partners if not other.finished), None


def is_on_last_batch() -> bool:
    """Whether the script is in a loop that has no batch left. `end_of_dataloader` is set too early for this on XLA."""
    return any(loop.batches == loop.length for loop in list(_open_loops))


@untraced
def _has_batches_left(loader: PreparedDataLoader, entry: Entry, loop: EpochLoop | None) -> bool:
    """Whether the script's loop gets batches from the loaded `entry`. If not, this ends the epoch.

    `loop` is the loop that the load has interrupted, if there is one.
    """
    tracker, was_open = tracker_of(loader), entry.open_loop_length is not None
    if loop is None:
        _warn_of_own_count(entry, tracker)
        ends = tracker.ends_epoch(loader)
    else:
        ends = entry.on_last_batch and (was_open or loop.epoch == entry.epoch - 1)
        if loop.epoch != entry.epoch - ends:
            warnings.warn(
                f"A state of epoch {entry.epoch - ends} was loaded inside a loop over epoch {loop.epoch}, and that "
                "loop now goes on from the loaded position. Count epochs with `dataloader.iteration`."
            )
    if ends:
        loader.iteration = entry.epoch + entry.nested_loops - entry.repeats_epoch
        loader.end_of_dataloader = True
        tracker.loaded = replace(entry.at_start_of(loader.iteration), repeats_epoch=entry.repeats_epoch)
        for other in list(trackers.values()):
            if other.unstarted is not None:
                # If this is a `zip`, the script will not ask that iterator, and needs no second warning if it does.
                other.passed_over = other.epoch_is_known = True
        for other_loop in list(_open_loops):
            # `zip` has already taken a batch from the dataloaders before this one, and will leave their loops.
            other_loop.resumed_from, other_loop.expected_exit = None, other_loop.batches
    return not ends


def _warn_of_own_count(entry: Entry, tracker: Tracker) -> None:
    """A script's own count of epochs may or may not include an epoch on whose last batch the state was taken."""
    if tracker.epoch_is_known:
        return
    advice = (
        "Loop over `range(dataloader.iteration, num_epochs)`, or call `dataloader.set_epoch(epoch)` before each. A "
        "script that counts only steps is not affected."
    )
    if entry.open_loop_length is not None:
        warnings.warn(
            f"The dataloader's state was taken on the last batch of epoch {entry.epoch - 1}, so this loop is empty and "
            f"ends that epoch. A script that counts this loop as epoch {entry.epoch} loses an epoch. {advice}"
        )
    elif entry.on_last_batch and entry.version == 1:
        warnings.warn(
            f"The dataloader's state was taken on the last batch of epoch {entry.epoch - 1}, and this loop is epoch "
            f"{entry.epoch}. A script that counts this loop as epoch {entry.epoch - 1} runs one too many. {advice}"
        )


@untraced
def _settle_earlier_iterator(loader: PreparedDataLoader, tracker: Tracker) -> None:
    """When a new iterator is created after a load, decide whether the earlier iterator has used up the loaded position."""
    look = tracker.current_loop(loader)
    if tracker.loaded and tracker.unstarted:
        # The earlier iterator was never asked. If the script has moved on, the saved run would have done so too.
        if not tracker.passed_over and tracker.unstarted() is None and tracker.ends_epoch(loader):
            tracker.passed_over = True
            warnings.warn(
                "The dataloader's state was taken on an epoch's last batch, and the first iterator after the load was "
                "dropped unread. That counts as the end of the saved loop, so this loop is a whole epoch."
            )
        if tracker.passed_over and (entry := tracker.pending(loader)):
            tracker.loaded = entry.at_start_of(loader.iteration) if entry.progress else entry
            tracker.passed_over = False
    elif look and (entry := look.resumed_from) and entry.progress and entry.progress.trains:
        # The saved loop trained, and this loop took one batch and did not, as `next(iter(dataloader))` does.
        if not look.trains and look not in tracker.running:
            tracker.load(loader, entry, look.epoch)
            # The look has read one batch further ahead. Undo those draws.
            set_states(global_generators(), look.read_ahead_rng or {})


@untraced
def new_loop(loader: PreparedDataLoader) -> EpochLoop:
    refuse_skipping_twice(loader)
    _warn_of_lost_position(loader, tracker_of(loader))
    return EpochLoop(loader, tracker_of(loader))


def _warn_of_lost_position(loader: PreparedDataLoader, tracker: Tracker) -> None:
    """Before a loop starts: warn if the script has given up a loaded position, probably without meaning to."""
    saved, previous, latest = tracker.loaded, tracker.current_loop(loader), tracker.latest
    if (
        saved
        and not tracker.passed_over
        and tracker.pending(loader) is not saved
        and (saved.progress or loader.iteration < saved.epoch)
    ):
        warnings.warn(
            f"The dataloader was loaded at batch {saved.batches_yielded} of epoch {saved.epoch}, and then set to "
            f"epoch {loader.iteration}, which it runs from the start. To resume, loop over "
            "`range(dataloader.iteration, num_epochs)`."
        )
    unexpected = (
        previous and not previous.outlived and previous.batches not in (previous.length, previous.expected_exit)
    )
    if previous and previous.resumes and unexpected and previous not in tracker.running:
        warnings.warn(
            f"The iteration that resumed from the loaded state was left at batch {previous.batches} of epoch "
            f"{previous.epoch}, and this one starts from the beginning. If that was only a look at a batch, as with "
            "`next(iter(dataloader))`, do it before the load."
        )
    if latest and latest.batches == latest.length and latest not in tracker.running:
        repeated = latest.epoch == loader.iteration
        if latest.guessed_repeat not in (None, repeated) and Structure(loader).depends_on_epoch():
            warnings.warn(
                "Whether a dataloader's `iteration` advances after its last batch depends on the loop. This loop has "
                "ended otherwise than the load assumed, so the epochs may have other orders than in an uninterrupted "
                "run. Call `dataloader.set_epoch(epoch)` before each."
            )


@untraced
def _refuse_cycle(entry: Entry, iterator: Callable[[], object]) -> None:
    """`iterator` is a weak reference to the iterator that is about to use `entry`."""
    if entry.epoch == 0 and entry.progress is None:
        return
    # Each round looks through every object of the program, so this is done only for the first loop after a load.
    # Iterators such as `enumerate` and `zip` may stand between the two, and hold ours in a tuple or a dict.
    users: tuple[object, ...] = (iterator(),)
    for _ in range(4):
        referrers = gc.get_referrers(*users) if users else []
        users = tuple(user for user in referrers if type(user) in (tuple, dict) or hasattr(type(user), "__next__"))
        if any(type(user) is itertools.cycle for user in users):
            raise RuntimeError(
                "`itertools.cycle` keeps the batches of one pass over the dataloader and repeats them, so after a load "
                "it would repeat only what was left of the epoch, or another epoch. Use "
                "`(batch for _ in itertools.count(dataloader.iteration) for batch in dataloader)`, which resumes exactly."
            )


def record_torchdata(loader: PreparedDataLoader) -> None:
    """Keep the state that Accelerate has just got from torchdata, so that the dataset need not be asked twice."""
    # A dispatcher goes on to adjust these two dicts in place.
    state = tracker_of(loader).torchdata = dict(loader.dl_state_dict)
    if isinstance(state.get("_index_sampler_state"), dict):
        state["_index_sampler_state"] = state["_index_sampler_state"].copy()


def restart_epoch(loader: PreparedDataLoader) -> None:
    """Gives up the position in the epoch, so that the next iteration starts from the first batch."""
    tracker = tracker_of(loader)
    tracker.latest, tracker.loaded = None, tracker.loaded and tracker.loaded.at_start_of(loader.iteration)


@untraced
def _get_iteration(loader: PreparedDataLoader) -> int:
    tracker_of(loader).epoch_is_known = True
    return vars(loader)["iteration"]


@untraced
def _set_iteration(loader: PreparedDataLoader, epoch: int) -> None:
    tracker_of(loader).epoch_is_known = True
    vars(loader)["iteration"] = epoch


# Accelerate's own attribute, watched so that `_warn_of_own_count` knows whether the script goes by it.
iteration = property(_get_iteration, _set_iteration, doc="The epoch.")


class Computed(Generic[_Owner]):
    """A read-only property that gives way to an assignment, since a program may have an attribute of the same name."""

    def __init__(self, getter: Callable[[_Owner], int]) -> None:
        self._getter, self.__doc__ = untraced(getter), getter.__doc__

    def __get__(self, instance: _Owner | None, owner: type | None = None) -> int | Computed[_Owner]:
        return self if instance is None else self._getter(instance)


def _batches_yielded(loader: PreparedDataLoader) -> int:
    """The number of batches of epoch `iteration` that have been yielded, counting those before a resume."""
    tracker = tracker_of(loader)
    if entry := tracker.pending(loader):
        return (entry.open_loop_length or 0) if tracker.ends_epoch(loader) else entry.batches_yielded
    loop = tracker.current_loop(loader)
    return loop.batches if loop else 0


batches_yielded = Computed(_batches_yielded)
