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
"""The hooks for XLA's `MpDeviceLoaderWrapper`, whose thread runs the dataloader far ahead of the training loop.

The position to save is the training loop's, so batches are counted here, as they leave the thread's queue.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch_xla

from .hooks import follow, new_loop
from .tracker import EpochLoop, tracker_of


if TYPE_CHECKING:
    from torch_xla.distributed.parallel_loader import PerDeviceLoader

    from ..data_loader import MpDeviceLoaderWrapper

    # The wrapper's own `__iter__`, which starts the thread.
    WrapperIter = Callable[[MpDeviceLoaderWrapper, EpochLoop], PerDeviceLoader]


def tracked(own_iter: WrapperIter) -> Callable[[MpDeviceLoaderWrapper], Iterator[object]]:
    """Like `hooks.tracked`, for the wrapper's `__iter__`."""
    return lambda wrapper: _PrefetchIterator(wrapper, own_iter)


def iteration(wrapper: MpDeviceLoaderWrapper) -> int:
    """The epoch that the training loop is in. The thread may have finished that epoch already."""
    loop = tracker_of(wrapper.dataloader).current_loop(wrapper.dataloader)
    return wrapper.dataloader.iteration if loop is None else loop.epoch


class _PrefetchIterator:
    """Takes the place of XLA's `PerDeviceLoader`, and has its methods."""

    def __init__(self, wrapper: MpDeviceLoaderWrapper, own_iter: WrapperIter) -> None:
        loader, tracker = wrapper.dataloader, tracker_of(wrapper.dataloader)

        def start(loop: EpochLoop) -> Iterator[object]:
            loop.in_sync, tracker.for_thread, tracker.latest = False, loop, loop
            batches = own_iter(wrapper, loop)
            tracker.prefetcher = weakref.ref(batches._loader)
            return batches

        if tracker.passed_over and tracker.loaded and tracker.loaded.on_last_batch:
            # The saved run's thread went on to the end of the epoch, although `zip` never asked for that.
            loader.iteration = tracker.loaded.epoch
        # XLA starts its thread in `iter`. After a load it has to wait for the first `next`: a replay borrows the global
        # generators, which is safe only while the main thread is waiting for a batch.
        started = None if tracker.loaded else (first := new_loop(loader), start(first))
        self._wrapper, self._batches = wrapper, follow(loader, start, _end_epoch, started)

    def __iter__(self) -> _PrefetchIterator:
        return self

    def __next__(self) -> object:
        return next(self._batches)

    next = __next__

    def __len__(self) -> int:
        return len(self._wrapper)


def _end_epoch() -> None:
    """XLA's loader syncs twice after its last batch, which reseeds the device. A resumed run must do so too."""
    torch_xla.sync()
    torch_xla.sync()
