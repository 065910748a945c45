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
"""Follows XLA's wrapper, whose thread runs a dataloader far ahead of the user's loop."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch_xla

from .tracker import Pass, follow, tracker_of, warn_if_cycled


def tracked(iterate: Callable[[Any, Pass], Any]) -> Callable[[Any], Iterator[Any]]:
    """Like `tracker.tracked`, for a method that starts the thread."""
    return lambda wrapper: _PrefetchIterator(wrapper, iterate)


def iteration(wrapper: Any) -> int:
    """The epoch that the user's loop is in. The thread may have finished it already."""
    this = tracker_of(wrapper.dataloader).position(wrapper.dataloader)
    return wrapper.dataloader.iteration if this is None else this.epoch


class _PrefetchIterator:
    """Has the methods of XLA's `PerDeviceLoader`."""

    def __init__(self, wrapper: Any, iterate: Callable[[Any, Pass], Any]) -> None:
        loader, tracker, reference = wrapper.dataloader, tracker_of(wrapper.dataloader), weakref.ref(self)

        def start(this: Pass) -> Iterator[Any]:
            warn_if_cycled(this, reference)
            this.in_step, tracker.for_thread, tracker.latest = False, this, this
            batches = iterate(wrapper, this)
            tracker.prefetcher = weakref.ref(batches._loader)
            return batches

        # A replay borrows the global generators, so it must run while the main thread waits for a batch.
        started = None if tracker.loaded else (first := Pass(loader, tracker), start(first))
        self._wrapper, self._batches = wrapper, follow(loader, start, _end_epoch, started)

    def __iter__(self) -> "_PrefetchIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__

    def __len__(self) -> int:
        return len(self._wrapper)


def _end_epoch() -> None:
    """XLA's loader syncs twice after its last batch, which reseeds the device. A resumed run must do so too."""
    torch_xla.sync()
    torch_xla.sync()
