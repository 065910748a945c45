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
What `write_state_dict` has to know about the rest of this process's life, and what a get has to know about its writes.

A background write reads its tensors while training goes on. That is safe only for a snapshot that `get_state_dict` has
made, and only until a get with `out=` overwrites it. And a write that fails must not go unnoticed when the program ends.
"""

from __future__ import annotations

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from ..format.layout import Path
from ..format.tree import is_subclass, rebuild
from ..torch_adapter import version_of


logger = logging.getLogger(__name__)

# Whether this process has saved or resumed. If it has, an unfinished save of its own is no sign of a fresh start.
has_progress = False
# The tensors that gets have returned in the full form, each with its path and its version counter. They are listed by `id`
# and last key, so a tied weight has an entry for each of its names.
_snapshots: dict[tuple[int, Path], tuple[weakref.ref[torch.Tensor], Path, int]] = {}
# The writes that are under way, and those that have failed.
_writes: set[BackgroundWrite] = set()
# By folder, what a write has raised in an `atexit` handler. Python only prints such an error, and exits with status 0.
errors_at_exit: dict[object, BaseException] = {}


def note_progress() -> None:
    global has_progress
    has_progress = True


def note_snapshot(tensors: Iterable[tuple[torch.Tensor, Path]]) -> None:
    """`tensors` are those of a get's result, each with its path there."""
    global _snapshots
    _snapshots = {key: entry for key, entry in _snapshots.items() if entry[0]() is not None}
    for tensor, path in tensors:
        _snapshots[id(tensor), path[-1:]] = weakref.ref(tensor), path, version_of(tensor)


def is_snapshot(tensor: torch.Tensor, path: Path) -> bool:
    """
    Whether the tensor at `path` in a state is still only part of a get's result. It is not if it has been changed in
    place, as an average of weights is, or if it is under other keys, as after an optimizer has adopted it.
    """
    entry = _snapshots.get((id(tensor), path[-1:]))
    if entry is None:
        return False
    reference, keys, version = entry
    return reference() is tensor and path[len(path) - len(keys) :] == keys and version_of(tensor) == version


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """`value` if it is an ordinary tensor, and the tensors inside it if it is a tensor subclass."""
    if is_subclass(value):
        return [tensor for name in value.__tensor_flatten__()[0] for tensor in _tensors_in(getattr(value, name))]
    return [value] if type(value) is torch.Tensor else []


class BackgroundWrite(Future[None]):
    """A future that knows whether anyone has seen its error."""

    def __init__(self, folder: object, tensors: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.folder = folder
        self.error: BaseException | None = None
        self.tensor_ids = set(map(id, tensors))
        # Set before the future's callbacks run, since one of them may itself take a state and write it.
        self.ended = threading.Event()
        _writes.add(self)
        if multiprocessing.parent_process():
            _check_at_exit_of_child(os.getpid())

    def end(self, error: BaseException | None) -> None:
        self.error, self.tensor_ids = error, set()
        if error is None:
            _writes.discard(self)
        self.ended.set()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _writes.discard(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


def take_unseen_error(folder: object) -> BaseException | None:
    """The error of a background write to `folder` that nobody has asked for. From now on it counts as seen."""
    for write in _writes.copy():
        if write.folder == folder and write.error is not None:
            _writes.discard(write)
            return write.error
    return None


def wait_for_writes_of(state: Any) -> None:
    """Wait until no background write reads a tensor of `state`."""
    if running := [write for write in _writes.copy() if not write.ended.is_set()]:
        ids: set[int] = set()
        rebuild(state, lambda value, _: ids.update(map(id, _tensors_in(value))))
        for write in running:
            if not ids.isdisjoint(write.tensor_ids):
                write.ended.wait()


class ThreadPool(ThreadPoolExecutor):
    """
    Python closes all thread pools as soon as the main thread ends, while the last background write may still need them.
    From then on, this pool runs its tasks in the caller.
    """

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


@atexit.register
def _fail_if_a_write_was_lost() -> None:
    """
    This is registered when Accelerate is imported, so it runs after the handlers that the program has registered since.
    Only `os._exit` can still change the exit status.
    """
    for write in _writes.copy():
        write.ended.wait()
    if lost := errors_at_exit | {write.folder: write.error for write in _writes if write.error is not None}:
        logger.error("Exiting with status 1, since a save to %s has failed: %s", *lost.popitem())
        try:
            logging.shutdown()
            sys.stdout.flush()
        finally:
            os._exit(1)


@cache
def _check_at_exit_of_child(pid: int) -> None:
    """A process that `multiprocessing` has forked, as `notebook_launcher` does, runs no `atexit` handlers."""
    multiprocessing.util.Finalize(None, _fail_if_a_write_was_lost, exitpriority=-100)


if hasattr(os, "register_at_fork"):
    # A child, such as a dataloader's worker, has none of the writing threads.
    os.register_at_fork(after_in_child=_writes.clear)
