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
"""Follow XLA's wrapper, whose thread runs a dataloader far ahead of the user's loop."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .position import Position, continues_after_load, current_position, tracker_of, warn_if_abandoned


def tracked(iterate: Callable[[Any], Any]) -> Callable[[Any], Iterator[Any]]:
    """Decorates the `__iter__` of XLA's wrapper, which runs the dataloader ahead in a thread."""

    @functools.wraps(iterate)
    def __iter__(wrapper: Any) -> Iterator[Any]:
        return _PrefetchIterator(wrapper, iterate)

    return __iter__


def get_iteration(loader: Any) -> int:
    """The epoch that the user's loop is in. The thread may have finished it already."""
    position = current_position(loader)
    return loader.iteration if position is None else position.of.epoch


class _PrefetchIterator:
    """Has the methods of XLA's `PerDeviceLoader`."""

    def __init__(self, wrapper: Any, iterate: Callable[[Any], Any]) -> None:
        self._wrapper = wrapper
        # A replay borrows the global generators, so it must run while the main thread waits for a batch.
        started = _start_prefetching(wrapper, iterate) if tracker_of(wrapper.dataloader).loaded is None else None
        self._batches = _receive_prefetched(wrapper, iterate, started)

    def __iter__(self) -> _PrefetchIterator:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__

    def __len__(self) -> int:
        return len(self._wrapper)


def _start_prefetching(wrapper: Any, iterate: Callable[[Any], Any]) -> tuple[Any, deque[Position]]:
    tracker = tracker_of(wrapper.dataloader)
    entry = tracker.loaded
    if entry is not None and entry.on_last_batch and wrapper.dataloader.iteration == entry.epoch:
        _end_xla_epoch()
    warn_if_abandoned(wrapper.dataloader)
    queue: deque[Position] = deque()
    tracker.queue, tracker.position, tracker.awaiting_prefetch = queue, None, True
    iterator = iterate(wrapper)
    tracker.prefetcher = weakref.ref(iterator._loader)
    return iterator, queue


def _end_xla_epoch() -> None:
    """XLA's loader syncs twice after its last batch, and each sync reseeds the device. A resumed run must do so too."""
    import torch_xla

    torch_xla.sync()
    torch_xla.sync()


def _receive_prefetched(
    wrapper: Any, iterate: Callable[[Any], Any], started: tuple[Any, deque[Position]] | None
) -> Iterator[Any]:
    loader = wrapper.dataloader
    tracker = tracker_of(loader)
    while True:
        iterator, queue = started if started and tracker.loaded is None else _start_prefetching(wrapper, iterate)
        this = None
        try:
            for batch in iterator:
                tracker.position, tracker.awaiting_prefetch = queue.popleft(), False
                this = tracker.position.of
                tracker.running.add(this)
                yield batch
                if tracker.loaded is not None:
                    break
            else:
                tracker.position, tracker.awaiting_prefetch = None, False
                return
        finally:
            tracker.running.discard(this)
        loader.end()
        if not continues_after_load(loader, this):
            _end_xla_epoch()
            return
