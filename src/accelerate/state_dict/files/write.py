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
"""`write_state_dict`: which file of which save a state is, and one write at a time for each folder."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ...state import PartialState, is_initialized
from ..format.layout import HEADER
from ..format.tree import find, is_subclass, rebuild
from ..torch_adapter import version_of
from . import commit
from .contents import encode, label, write_safetensors
from .folder import local_path
from .parts import headers_in


logger = logging.getLogger(__name__)


class _Writer:
    """This process's writes to one folder."""

    def __init__(self) -> None:
        # Held from the call to the end of the write, which may be on another thread.
        self.busy = threading.Lock()
        # That of a background write, until the next write has raised it.
        self.error: BaseException | None = None
        # The thread that is inside `write`, if any.
        self.caller: int | None = None
        # How often each sharded state has been written. A second time is another save, and must not mix with the first.
        self.written: Counter[tuple[str, int]] = Counter()

    def release(self) -> None:
        self.caller = None
        self.busy.release()


_writers: dict[Path, _Writer] = {}
if hasattr(os, "register_at_fork"):
    # A child has none of the threads that would release the locks.
    os.register_at_fork(after_in_child=_writers.clear)


def write(state: Any, path: str | os.PathLike[str], blocking: bool) -> Future[None] | None:
    if isinstance(state, (str, bytes, os.PathLike)) or not isinstance(path, (str, os.PathLike)):
        raise TypeError("The order of the arguments is `write_state_dict(state, path)`.")
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    if not _has_something_to_write(state):
        future.set_result(None)
        return None if blocking else future

    folder = local_path(path).resolve()
    writer = _writers.setdefault(folder, _Writer())
    if writer.caller == threading.get_ident():
        raise RuntimeError(
            f"This call has interrupted a write to {folder}, and would wait for it forever. In a signal handler, only "
            "set a flag, and save from the training loop."
        )
    writer.busy.acquire()
    writer.caller = threading.get_ident()
    try:
        error, writer.error = writer.error, None
        if error is not None:
            note = f"This is from the previous write to {folder}. The state of this call was not written."
            if isinstance(error, OSError) and error.strerror:
                error.strerror += f". {note}"
            else:
                error.args = (f"{error}\n{note}",)
            raise error
        finish = _begin(state, folder, writer)
        if not blocking:
            # Not a daemon, even if this thread is one, so that the interpreter waits for it.
            arguments, writer.caller = (finish, folder, writer, future), None
            threading.Thread(target=_in_background, args=arguments, name="write_state_dict", daemon=False).start()
            return future
        finish()
    except BaseException:
        writer.release()
        raise
    writer.release()
    return None


def _in_background(finish: Callable[[], None], folder: Path, writer: _Writer, future: Future[None]) -> None:
    error = None
    try:
        finish()
    except BaseException as caught:
        # There may be no next write, and nobody may ask the future.
        logger.exception("The state could not be written to %s.", folder)
        error = writer.error = caught
    # First, since a callback of the future may write again.
    writer.release()
    if error is None:
        future.set_result(None)
    else:
        future.set_exception(error)


def _begin(state: Any, folder: Path, writer: _Writer) -> Callable[[], None]:
    """Do what cannot wait until the caller has gone on, and return the function that does the rest."""
    calls, rank, size = _place_in_save(state)
    if size > 1:
        process, save_id = rank, hashlib.sha256(f"{calls} {writer.written[calls, rank]}".encode()).hexdigest()[:16]
    else:
        process, save_id = _process_index(), secrets.token_hex(8)
    versions: list[tuple[torch.Tensor, int]] = []

    def note_version(value: Any, _: Any) -> Any:
        if isinstance(value, torch.Tensor):
            versions.append((value, version_of(value)))
        if is_subclass(value):
            for name in value.__tensor_flatten__()[0]:
                note_version(getattr(value, name), _)
        return value

    # The caller may change its dicts and lists afterwards. A sharded dict's tuple is large, and not the caller's.
    state = rebuild(state, note_version, stop=lambda _: size > 1)
    file = commit.begin(folder, save_id, rank, size, process)

    def fill(opened: BinaryIO) -> None:
        write_safetensors(opened, encode(state), label(file))
        if any(version_of(tensor) != version for tensor, version in versions):
            raise RuntimeError(
                f"The state changed while it was being written to {folder}, so that save was given up. Write a "
                "snapshot, not live tensors, and wait for the write before you pass it as `out`."
            )

    def finish() -> None:
        commit.finish(folder, file, fill)
        writer.written[calls, rank] += 1

    return finish


def _place_in_save(state: Any) -> tuple[str, int, int]:
    """The ids of the calls that `state` is from, which file of the save it is, and of how many."""
    ranks = defaultdict(set)
    for header in headers_in(state):
        ranks[str(header["save_id"]), header["num_processes"]].add(header["process_index"])
    places = {(tuple(held), size) for (_, size), held in ranks.items() if len(held) < size}
    if not places:
        return "", 0, 1
    (rank, *others), size = places.pop()
    if places or others:
        raise ValueError("The state has the sharded dicts of several processes. Pass one process's, or those of all.")
    return " ".join(sorted(call for call, _ in ranks)), rank, size


def _process_index() -> int:
    return PartialState().process_index if is_initialized() else 0  # type: ignore[has-type]


def _has_something_to_write(state: Any) -> bool:
    if state is None or (isinstance(state, Mapping) and not state):
        return False
    if not _process_index() or find(state, (HEADER,)) or headers_in(state):
        return True
    # It may be what the user has added to `{}`, and that must not take the place of the main process's save.
    warnings.warn(
        f"Process {_process_index()} writes nothing: only the main process writes a dict of your own, or the full state "
        "of a single model or custom object. Make this call under `if accelerator.is_main_process`.",
        stacklevel=4,
    )
    return False
