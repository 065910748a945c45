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
"""`write_state_dict`: which part of which save a state is, and one write at a time for each folder."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

import torch

from ..collector import collector_paused
from ..format.layout import HEADER, Path
from ..format.stored import MappedTensor
from ..format.subclass import take_apart
from ..format.tree import find, is_dense, is_subclass, rebuild
from ..geometry.shard import CPU
from . import commit, job
from .contents import FILE_KEY, FILE_VERSION, encode
from .parts import parts_in, without_replicas
from .progress import process_index, progress_bar
from .safetensors_io import serialize
from .storage import LocalPath, Location, locate


logger = logging.getLogger(__name__)


class _Writer:
    """This process's writes to one folder."""

    def __init__(self) -> None:
        # Held from the call to the end of the write, which may be on another thread.
        self.busy = threading.Lock()
        # The thread that is inside `write`, if any.
        self.caller: int | None = None
        # How often each sharded state has been written. A second time is another save, and must not mix with the first.
        self.written: Counter[tuple[str, int]] = Counter()

    def release(self) -> None:
        self.caller = None
        self.busy.release()


_writers: dict[Location, _Writer] = {}
if hasattr(os, "register_at_fork"):
    # A child has none of the threads that would release the locks.
    os.register_at_fork(after_in_child=_writers.clear)


def write(state: Any, path: str | os.PathLike[str], blocking: bool, is_new_run: bool = False) -> Future[None] | None:
    """`is_new_run` says that this is its run's first save, whatever else this process has saved or loaded."""
    if isinstance(state, (str, bytes, os.PathLike)) or not isinstance(path, (str, os.PathLike)):
        raise TypeError("The order of the arguments is `write_state_dict(state, path)`.")
    if not _has_something_to_write(state):
        done: Future[None] = Future()
        done.set_result(None)
        return None if blocking else done

    folder = locate(path)
    if isinstance(folder, LocalPath):
        # Resolving a link to storage that is not mounted would create its folders on the local disk.
        folder.require_reachable()
        folder = LocalPath(folder.path.resolve())
    writer = _writers.setdefault(folder, _Writer())
    if writer.caller == threading.get_ident():
        raise RuntimeError(
            f"This call has interrupted a write to {folder}, and would wait for it forever. In a signal handler, only "
            "set a flag, and save from the training loop."
        )
    writer.busy.acquire()
    writer.caller = threading.get_ident()
    try:
        _raise_unseen_error(folder)
        state, tensors = _own_copy(state, copy_tensors=not blocking)
        finish = _begin(state, folder, writer, blocking, is_new_run or not job.has_progress)
        if not blocking:
            return _start(finish, job.BackgroundWrite(folder, tensors), writer)
        finish()
    except BaseException as error:
        writer.release()
        if not threading.main_thread().is_alive():
            job.errors_at_exit[folder] = error
        raise
    writer.release()
    return None


def _raise_unseen_error(folder: Location) -> None:
    if (error := job.take_unseen_error(folder)) is not None:
        note = f"This is from the previous write to {folder}. The state of this call was not written."
        if isinstance(error, OSError) and error.strerror:
            error.strerror += f". {note}"
        else:
            error.args = (f"{error}\n{note}",)
        raise error


def _own_copy(state: Any, copy_tensors: bool) -> tuple[Any, list[torch.Tensor]]:
    """
    `state` in new containers, since the caller may change its own during a background write. With `copy_tensors`, each
    tensor that training could change is copied too. Also returns the tensors that still are the caller's.
    """
    parts = parts_in(state)
    # The tree of a sharded dict is large and private, and has no tensor data.
    trees, stacks = {id(part["tree"]) for part in parts}, {id(stack) for part in parts for stack in part["tensors"]}
    shared: list[torch.Tensor] = []
    copies: dict[tuple[object, ...], torch.Tensor] = {}

    def leaf(value: Any, path: Path) -> Any:
        return rebuild(take_apart(value), keep_or_copy, path) if is_subclass(value) else keep_or_copy(value, path)

    def keep_or_copy(value: Any, path: Path) -> Any:
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter, MappedTensor) and is_dense(value)
        if not (copy_tensors and is_plain) or value.is_meta or value.is_nested:
            return value
        if id(value) in stacks or job.is_snapshot(value, path):
            shared.append(value)
            return value
        # Tied weights are two objects on the same memory, and must stay tied.
        view = (
            value.device,
            value.data_ptr(),
            value.dtype,
            value.shape,
            value.stride(),
            value.is_conj(),
            value.is_neg(),
        )
        if view not in copies:
            copies[view] = value.detach().to(CPU, copy=True)
        return copies[view]

    return rebuild(state, leaf, stop=lambda value: id(value) in trees), shared


def _begin(state: Any, folder: Location, writer: _Writer, blocking: bool, is_first_save: bool) -> Callable[[], None]:
    """Take this save's place in the order of saves, and return the function that writes it."""
    calls, rank, size = _place_in_save(state)
    if size > 1:
        process, save_id = rank, hashlib.sha256(f"{calls} {writer.written[calls, rank]}".encode()).hexdigest()[:16]
        without_replicas(state)
    else:
        process, save_id = process_index(), secrets.token_hex(8)
    part = commit.begin(folder, save_id, rank, size, process, is_first_save)

    def finish() -> None:
        # The collector serves all threads, so it is not paused while training goes on.
        with collector_paused() if blocking else nullcontext():
            tensors = encode(state)
        total, chunks = serialize(tensors, {FILE_KEY: str(FILE_VERSION), "part": part.label})
        with progress_bar("Writing the checkpoint", [total]) as advance:
            commit.finish(folder, part, _counted(chunks, advance), total)
        writer.written[calls, rank] += 1
        job.note_progress()
        job.errors_at_exit.pop(folder, None)

    return finish


def _counted(chunks: Iterator[memoryview], advance: Callable[[int], object]) -> Iterator[memoryview]:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))


def _start(finish: Callable[[], None], future: job.BackgroundWrite, writer: _Writer) -> Future[None]:
    def run() -> None:
        error = None
        try:
            finish()
        except BaseException as caught:
            # Whatever it is goes into the future. It is logged too, since it may be long before anyone looks there.
            logger.exception("The state could not be written to %s.", future.folder)
            error = caught
        future.end(error)
        # Before the future's callbacks, since one of them may write again.
        writer.release()
        if error is None:
            future.set_result(None)
        else:
            future.set_exception(error)

    if threading.main_thread().is_alive():
        writer.caller = None
        with suppress(RuntimeError):
            # Not a daemon, even if this thread is one, so that the interpreter waits for it.
            threading.Thread(target=run, name="write_state_dict", daemon=False).start()
            return future
    # Either no thread can be started, or the interpreter is exiting and would not wait for it, as in `atexit`.
    run()
    return future


def _place_in_save(state: Any) -> tuple[str, int, int]:
    """The ids of the gets that `state` is from, which part of the save it is, and of how many."""
    ranks = defaultdict(set)
    for header in (part[HEADER] for part in parts_in(state)):
        ranks[str(header["save_id"]), header["num_processes"]].add(header["process_index"])
    places = {(tuple(held), size) for (_, size), held in ranks.items() if len(held) < size}
    if not places:
        return "", 0, 1
    (rank, *others), size = places.pop()
    if places or others:
        raise ValueError("The state has the sharded dicts of several processes. Pass one process's, or those of all.")
    return " ".join(sorted(call for call, _ in ranks)), rank, size


def _has_something_to_write(state: Any) -> bool:
    if state is None or (isinstance(state, Mapping) and not state):
        return False
    if not process_index() or find(state, (HEADER,)) or parts_in(state):
        return True
    # It may be what the user has added to `{}`, and that must not take the place of the main process's save.
    warnings.warn(
        f"Process {process_index()} writes nothing: only the main process writes a dict of your own, or the full state "
        "of a single model or custom object. Make this call under `if accelerator.is_main_process`.",
        stacklevel=4,
    )
    return False
