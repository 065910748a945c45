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
"""
Keeps dataloader workers alive through the signal that stops a job. It uses private names of torch 2.13 and torchdata 0.11.

Launchers and schedulers signal every process of a job. torch's workers die of that, and the training process then raises
at whatever line it is on, before it can save. So while a `Checkpointer` is open, the workers ignore those signals.

Workers that are already running can be reached only through their queue of tasks. They get a message that calls a function
as it is unpickled, and then raises `queue.Empty`, so the worker goes on as if nothing had come. New workers get the same
message, and start with the signals blocked, so that none can arrive before it.

The workers still end with the job: torch tells them to through the same queue, and they notice a parent that was killed.
"""

from __future__ import annotations

import functools
import gc
import multiprocessing
import multiprocessing.util
import os
import queue
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakSet

import psutil
from torch.utils.data._utils import signal_handling, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter


# In the training process: the iterators whose workers ignore the signals now, and the workers that may still be alive.
# `multiprocessing` could not tell that, since it takes the children of a fork server that has died for dead too.
_iterators: WeakSet[Any] = WeakSet()
_workers: list[psutil.Process] = []
# In a worker: the handlers that it had before.
_earlier: dict[int, Any] = {}


@contextmanager
def shielded_workers(numbers: Sequence[int]) -> Iterator[None]:
    # torch has no hook for the start of workers, and keeps no list of its iterators.
    constructors = {kind: kind.__init__ for kind in _subclasses(_BaseDataLoaderIter) if "MultiProc" in kind.__name__}
    if multiprocessing.active_children():
        for iterator in [each for each in gc.get_objects() if type(each) in constructors]:
            _shield(iterator, numbers)
    for kind, constructor in constructors.items():
        kind.__init__ = _shielding(constructor, numbers)
    try:
        yield
    finally:
        for kind, constructor in constructors.items():
            kind.__init__ = constructor
        while _iterators:
            _send(_iterators.pop(), _heed)


def _subclasses(base: type[Any]) -> list[Any]:
    return [kind for child in base.__subclasses__() for kind in (child, *_subclasses(child))]


def _shielding(constructor: Callable[..., None], numbers: Sequence[int]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        # A child inherits the blocked signals. A fork server would pass them on to every process that it ever starts.
        uses_server = (loader.multiprocessing_context or multiprocessing).get_start_method() == "forkserver"
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [] if uses_server else numbers)
        try:
            constructor(iterator, loader, *args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            _shield(iterator, numbers)

    return __init__


def _shield(iterator: Any, numbers: Sequence[int]) -> None:
    if not _send(iterator, functools.partial(_ignore, numbers)):
        return
    _iterators.add(iterator)
    _workers[:] = filter(psutil.Process.is_running, _workers)
    for process in iterator._workers:
        with suppress(psutil.NoSuchProcess):
            _workers.append(psutil.Process(process.pid))
    _kill_workers_at_exit(os.getpid())


def _send(iterator: Any, function: Callable[[], None]) -> bool:
    """Returns whether the iterator has workers. One whose constructor has failed may lack these attributes."""
    queues = [] if getattr(iterator, "_shutdown", True) else getattr(iterator, "_index_queues", [])
    for tasks in queues:
        tasks.put(_Message(function))
    return bool(queues)


@functools.cache
def _kill_workers_at_exit(pid: int) -> None:
    """At exit, `multiprocessing` sends SIGTERM to the workers that are left, and would wait for ever for a stuck one."""

    def kill() -> None:
        # torch's handler would report each of these deaths as an error.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for process in _workers:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    multiprocessing.util.Finalize(None, kill, exitpriority=0)


if hasattr(os, "register_at_fork"):
    # These are not a forked child's to end.
    os.register_at_fork(after_in_child=_workers.clear)
    os.register_at_fork(after_in_child=_iterators.clear)


@dataclass
class _Message:
    function: Callable[[], None]

    def __reduce__(self) -> tuple[Callable[..., NoReturn], tuple[Callable[[], None]]]:
        return _deliver, (self.function,)


# The rest runs in a worker.


def _deliver(function: Callable[[], None]) -> NoReturn:
    function()
    raise queue.Empty


def _ignore(numbers: Sequence[int]) -> None:
    for number in numbers:
        # Not `SIG_IGN`, which any program that the dataset starts would inherit.
        _earlier.setdefault(number, signal.signal(number, lambda *_: None))
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    trainer = multiprocessing.parent_process()
    if trainer and trainer.pid != os.getppid():
        # torch ends a worker whose parent has died. That is a fork server here, which the signal does kill.
        worker.ManagerWatchdog.is_alive = lambda self: trainer.is_alive()  # type: ignore[method-assign]


def _heed() -> None:
    while _earlier:
        number, handler = _earlier.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    signal_handling._set_worker_signal_handlers()
