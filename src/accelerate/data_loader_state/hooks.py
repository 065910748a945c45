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
"""

from __future__ import annotations

import functools
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

from .structure import PreparedDataLoader, Structure, is_accelerate
from .tracker import EpochLoop, OwnIter, Tracker, skipped_by_sampler, tracker_of, trackers, untraced


# The open loops of all dataloaders that have yielded their last batch.
_on_last_batch: set[EpochLoop] = set()
_Owner = TypeVar("_Owner")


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

        def start(loop: EpochLoop) -> Iterator[object]:
            warn_if_cycled(loop, reference)
            return loop.produce(loader, own_iter)

        reference = weakref.ref(batches := follow(loader, start))
        return batches

    return __iter__


def follow(
    loader: PreparedDataLoader,
    start: Callable[[EpochLoop], Iterator[object]],
    end_epoch: Callable[[], None] = lambda: None,
    started: tuple[EpochLoop, Iterator[object]] | None = None,
) -> Iterator[object]:
    """Hand batches to the training loop and count them. A load inside that loop starts a new `EpochLoop` in its place.

    `start` gives the batches of an `EpochLoop`. The other two arguments are for XLA: `end_epoch` repeats what its loader
    does after a last batch, and `started` is a loop with its batches, if the thread has already begun to fetch them.
    """
    tracker = tracker_of(loader)
    loop: EpochLoop | None = None
    while True:
        entry = tracker.loaded and tracker.pending(loader)
        if entry is not None and entry.on_last_batch:
            end_epoch()
            if (loop.epoch if loop else loader.iteration) == entry.epoch - 1:
                # The script is in the epoch on whose last batch the state was taken, so no batch is left.
                loader.iteration = entry.epoch + entry.nested_loops
                tracker.loaded = entry.at_start_of(loader.iteration)
                return
        if loop and entry and entry.epoch != loop.epoch:
            warnings.warn(
                f"A state of epoch {entry.epoch} was loaded inside a loop over epoch {loop.epoch}, and that loop now "
                "goes on from the loaded position. Count epochs with `dataloader.iteration`."
            )
        if started and not entry and not loop:
            loop, batches = started
        else:
            batches = start(loop := new_loop(loader))
        tracker.running.append(loop)
        try:
            for batch in batches:
                loop.batches += 1
                tracker.latest, loop.has_yielded = loop, True
                if loop.batches == loop.length:
                    # `zip` stops when its first iterator ends, and never asks the others again. So the others fall
                    # behind the first in their count of epochs, although that cannot show yet in epoch 0.
                    loop.repeats_epoch |= any(
                        other.length == loop.length and (loop.epoch == 0 or loop.epoch < other.epoch)
                        for other in list(_on_last_batch)
                    )
                    _on_last_batch.add(loop)
                yield batch
                del batch
                if tracker.loaded is not None:
                    break
            else:
                loop.finished, tracker.latest = True, loop
                return
        finally:
            _on_last_batch.discard(loop)
            tracker.running = [other for other in tracker.running if other is not loop]
            if isinstance(batches, Generator):
                batches.close()
        # A state was loaded inside the loop. Accelerate's `__iter__` was closed before it could make this call.
        loader.end()


@untraced
def new_loop(loader: PreparedDataLoader) -> EpochLoop:
    if loader.base_dataloader in skipped_by_sampler or loader.skip_batches:
        _refuse_skipping_twice(loader)
    _warn_of_lost_position(loader, tracker_of(loader))
    return EpochLoop(loader, tracker_of(loader))


def _warn_of_lost_position(loader: PreparedDataLoader, tracker: Tracker) -> None:
    """Before a loop starts: warn if the script has given up a loaded position, probably without meaning to."""
    saved, previous, latest = tracker.loaded, tracker.current_loop(loader), tracker.latest
    if saved and tracker.pending(loader) is not saved and (saved.progress or loader.iteration < saved.epoch):
        warnings.warn(
            f"The dataloader was loaded at batch {saved.batches_yielded} of epoch {saved.epoch}, and then set to "
            f"epoch {loader.iteration}, which it runs from the start. To resume, loop over "
            "`range(dataloader.iteration, num_epochs)`."
        )
    if previous and previous.resumes and previous.batches != previous.length and previous not in tracker.running:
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
def warn_if_cycled(loop: EpochLoop, iterator: Callable[[], object]) -> None:
    """`iterator` is a weak reference to what `iter(dataloader)` has returned."""
    # This looks through every object of the program, and so is done only for the first loop after a load.
    if loop.loaded and any(type(user) is itertools.cycle for user in gc.get_referrers(iterator())):
        warnings.warn(
            "`itertools.cycle` keeps the batches of one pass over the dataloader and repeats them, so after a load it "
            "repeats only what was left of the epoch, or another epoch. Use "
            "`(batch for _ in itertools.count() for batch in dataloader)`."
        )


def record_torchdata(loader: PreparedDataLoader) -> None:
    """Keep the state that Accelerate has just got from torchdata, so that the dataset need not be asked twice."""
    # A dispatcher goes on to adjust these two dicts in place.
    state = tracker_of(loader).torchdata = dict(loader.dl_state_dict)
    if isinstance(state.get("_index_sampler_state"), dict):
        state["_index_sampler_state"] = state["_index_sampler_state"].copy()


def share_position(source: PreparedDataLoader, skipping: PreparedDataLoader, num_batches: int) -> None:
    """Count the batches of a dataloader from `skip_first_batches` as those of `source`, whose state gets saved."""
    if is_accelerate(source, "DataLoaderShard", "DataLoaderDispatcher"):
        _refuse_skipping_twice(source)
        trackers[skipping.base_dataloader] = tracker_of(source)
        earlier = skipped_by_sampler.get(source.base_dataloader, 0)
        skipped_by_sampler[skipping.base_dataloader] = earlier + num_batches - skipping.skip_batches


def _refuse_skipping_twice(loader: PreparedDataLoader) -> None:
    if (entry := tracker_of(loader).pending(loader)) and entry.progress is not None:
        raise ValueError(
            f"This dataloader already resumes at batch {entry.batches_yielded}, from the state that was loaded into "
            "it. Iterate over it without `skip_first_batches`."
        )


def restart_epoch(loader: PreparedDataLoader) -> None:
    """Gives up the position in the epoch, so that the next iteration starts from the first batch."""
    tracker = tracker_of(loader)
    tracker.latest, tracker.loaded = None, tracker.loaded and tracker.loaded.at_start_of(loader.iteration)


class Computed(Generic[_Owner]):
    """A read-only property that gives way to an assignment, since a program may have an attribute of the same name."""

    def __init__(self, getter: Callable[[_Owner], int]) -> None:
        self._getter, self.__doc__ = untraced(getter), getter.__doc__

    def __get__(self, instance: _Owner | None, owner: type | None = None) -> int | Computed[_Owner]:
        return self if instance is None else self._getter(instance)


@Computed
def batches_yielded(loader: PreparedDataLoader) -> int:
    """The number of batches of epoch `iteration` that have been yielded, counting those before a resume."""
    entry, loop = tracker_of(loader).pending(loader), tracker_of(loader).current_loop(loader)
    return entry.batches_yielded if entry else loop.batches if loop else 0
