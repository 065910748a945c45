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
`Checkpointer`, which leads a whole run through `get_state_dict`, `write_state_dict`, `read_state_dict` and
`load_from_state_dict`. This file has the order of events, and each other file one of the parts:

    policy.py            when to save and what to keep, as pure functions
    counter.py           how many optimizer steps the run has made
    folders.py           the step folders on the storage
    writing.py           the thread that writes a save and removes older ones
    peers.py             how the processes agree
    checks.py            what is refused before the first save
    signals.py           the handlers, with workers_adapter.py for the dataloaders' workers
"""

from __future__ import annotations

import logging
import os
import time
import warnings
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch

from ...data_loader_state.hooks import is_on_last_batch
from ...utils.other import convert_bytes
from ..api import ALL, LoadResult
from ..errors import DamagedCheckpointError, name_processes
from ..files import read_state_dict
from ..transport.call import Call
from . import signals
from .checks import check_state
from .counter import StepCounter
from .folders import Candidate, RunFolder, Survey, folder_name, size_of
from .peers import Flags, Polls, meet, on_all, on_main
from .policy import Policy
from .writing import BackgroundSave


if TYPE_CHECKING:
    from ...accelerator import Accelerator

logger = logging.getLogger(__name__)

# After this many batches with no optimizer step, the script is probably stepping an optimizer that we do not see.
_SUSPICIOUS_BATCHES = 2000


class Checkpointer:
    """
    Saves a training run in the background, at intervals and when the job is told to stop, and resumes it from the newest
    save that loads. Make it after [`~Accelerator.prepare`], and make every call on every process.

    Inside `with`, SIGTERM or SIGUSR1 to any process makes all of them save within three calls of [`~Checkpointer.step`],
    and then raise `SystemExit` with 128 plus the signal's number.

    Args:
        accelerator ([`Accelerator`]):
            The job's accelerator.
        path (`str` or `os.PathLike`):
            A folder or an fsspec URL, which gets a folder such as `step_00000500` for each save. If every process sees it,
            each writes its own part of the state. Otherwise the main process writes and reads all of it.
        targets (*optional*):
            What to save, as for [`~Accelerator.get_state_dict`]. Defaults to everything that was prepared or registered,
            and the RNGs.
        every (`int` or `datetime.timedelta`, *optional*):
            The optimizer steps or the time between saves. By default only a signal, `save` and `close` save.
        keep (`int` or `None`, *optional*, defaults to 2):
            How many of the newest saves to keep. `None` keeps all.
        keep_best (`int`, *optional*, defaults to 0):
            How many of the saves with the lowest `metric` to keep as well.
        trainable_only (`bool`, *optional*, defaults to `False`):
            Whether to leave out frozen parameters.

    Example:

    ```python
    >>> from accelerate import Checkpointer

    >>> model, optimizer, dataloader = accelerator.prepare(model, optimizer, dataloader)
    >>> with Checkpointer(accelerator, "s3://bucket/run", every=500) as checkpoints:
    ...     checkpoints.resume()
    ...     for epoch in range(dataloader.iteration, num_epochs):
    ...         for batch in dataloader:
    ...             train_step(batch)
    ...             checkpoints.step()
    ```
    """

    def __init__(
        self,
        accelerator: Accelerator,
        path: str | os.PathLike[str],
        targets: Any = ALL,
        *,
        every: int | timedelta | None = None,
        keep: int | None = 2,
        keep_best: int = 0,
        trainable_only: bool = False,
    ) -> None:
        self._accelerator, self._targets, self._trainable_only = accelerator, targets, trainable_only
        self._run, self._policy = RunFolder(path), Policy(every, keep, keep_best)
        self._counter = StepCounter(accelerator)
        self._handlers, self._is_closed = ExitStack(), False
        # Learnt from the storage: the form of the saves, and the names of the damaged saves.
        self._form = ""
        self._damaged: set[str] = set()
        # Whether the run has resumed, or is proven to be new. Until then a save could take the place of a better one.
        self._may_save = False
        self._is_checked = False
        self._polls: Polls | None = None
        self._snapshot: Any = None
        self._saving: BackgroundSave | None = None
        # The metric of the present weights.
        self._metric: SupportsFloat | None = None
        self._metric_step = 0
        # The last save or resume, and what has happened since.
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._unsaved_batches = 0
        self._is_postponed = False

    @property
    def global_step(self) -> int:
        """The optimizer steps so far, those before a resume included. A step that the loss scaler skips is not counted."""
        return self._counter.step

    def __enter__(self) -> Checkpointer:
        self._require_open()
        self._handlers.enter_context(signals.catching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._release()

    def resume(self) -> LoadResult | None:
        """
        Loads the newest save. A damaged save is logged as an error and marked, and the one before is loaded.

        Returns:
            [`~utils.LoadResult`] or `None`: `None` if nothing has been saved.

        Raises:
            [`~utils.DamagedCheckpointError`]: If there are saves, and all are damaged.
            `OSError`: If the storage fails.
            `ValueError`: If the save does not fit the job.
        """
        call = self._meet("resume")
        self._wait_for_save(call)
        self._may_save, result = False, None
        survey = self._survey(call)
        for candidate in survey.candidates:
            try:
                result = self._load(call, candidate)
                break
            except DamagedCheckpointError as error:
                if not candidate.name:
                    raise
                self._pass_over(call, candidate.name, str(error))
        else:
            on_main(call, self._run.require_nothing_saved)
        self._check_state()
        self._may_save = True
        return result

    def step(self, metric: SupportsFloat | None = None) -> None:
        """
        Call this after each batch. It saves if a save is due, or if a signal has come.

        Args:
            metric (`float` or `torch.Tensor`, *optional*):
                How good the present weights are, where lower is better. It is read only if they are saved, and the main
                process's value counts.
        """
        self._require_open()
        self._require_own_path()
        if self._polls is None:
            self._polls = Polls(self._accelerator, self._meet("step"))
        has_stepped = self._counter.end_batch()
        self._unsaved_batches += 1
        self._note_metric(metric)
        if has_stepped and not self._is_checked:
            # An optimizer makes its state in its first step, so only now is there all of it to check.
            self._check_state()
            self._is_checked = True
        elif self._unsaved_batches == _SUSPICIOUS_BATCHES and self.global_step == self._saved_step:
            warnings.warn(
                f"No prepared optimizer has stepped in {_SUSPICIOUS_BATCHES} batches, so no save becomes due. Does the "
                "script step the optimizer that `prepare` returned?"
            )

        # Every branch from here on goes by what all processes know, so that all save at the same batch.
        flags = self._polls.ask_ahead(self._flags())
        is_due = (
            flags.time_is_up or self._is_postponed or self._policy.steps_are_up(self.global_step, self._saved_step)
        )
        if not (flags.signal or (has_stepped and is_due)):
            return
        flags = self._polls.ask(self._flags())
        if flags.is_on_last_batch and not (flags.signal or self._is_postponed):
            # A run that resumed from here would begin with an empty loop, and the code after it would have no loss.
            self._is_postponed = True
            return
        if flags.is_writing:
            self._wait_for_save(self._meet("step"))
        self._start_save()
        if flags.signal:
            self.close()

    def save(self, metric: SupportsFloat | None = None) -> None:
        """
        Takes a snapshot now, and writes it in the background.

        Args:
            metric (`float` or `torch.Tensor`, *optional*):
                As for [`~Checkpointer.step`].
        """
        call = self._meet("save")
        self._require_own_path()
        self._note_metric(metric)
        self._wait_for_save(call)
        has_signal = call.comm.maximum([signals.received])[0]
        self._start_save()
        if has_signal:
            self.close()

    def close(self) -> None:
        """
        Saves what is unsaved, waits until the save is complete, and puts the earlier signal handlers back. The end of `with`
        calls this. After an exception it saves nothing, and only waits for the write that is under way.

        Raises:
            `OSError`: If a write has failed on any process.
            `SystemExit`: If a signal has come.
        """
        if self._is_closed:
            return
        try:
            call = self._meet("close")
            if self._polls:
                self._polls.drain()
            self._wait_for_save(call)
            if self._unsaved_batches or self.global_step != self._saved_step:
                self._require_own_path()
                self._note_metric(None)
                self._start_save()
                self._wait_for_save(call)
            signal = max(on_all(call, lambda: signals.received))
            if self._polls:
                self._polls.close()
        finally:
            self._release()
        if signal:
            raise SystemExit(128 + signal)

    def _release(self) -> None:
        """Makes no collective call, since after an exception the other processes may be anywhere, or dead."""
        self._is_closed, self._snapshot = True, None
        with self._handlers:
            if self._saving:
                self._saving.stop_waiting.set()
                self._saving.thread.join()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This `Checkpointer` is closed.")

    def _meet(self, method: str) -> Call:
        self._require_open()
        facts = f"with {self._policy}, {self._unsaved_batches} calls of `step` after the last save"
        return meet(self._accelerator, method, facts)

    def _flags(self) -> Flags:
        return Flags(
            signals.received,
            self._accelerator.is_main_process and self._policy.time_is_up(time.monotonic() - self._saved_at),
            is_on_last_batch(),
            self._saving is not None and not self._saving.has_succeeded,
        )

    # Finding and loading saves.

    def _survey(self, call: Call) -> Survey:
        """What the main process finds in the folder. The first time, this also tests whether all processes share it."""
        run = self._run
        if not self._form:
            note = f".is-shared-{call.id}"
            on_main(call, lambda: run.leave_note(note))
            try:
                self._form = "sharded" if all(on_all(call, lambda: run.has_note(note))) else "full"
            finally:
                if self._accelerator.is_main_process:
                    run.remove_note(note)
        survey, *others = [on_main(call, run.survey)] if self._form == "sharded" else on_all(call, run.survey)
        # Where each machine has a disk of its own, a restart may have made another machine the main one.
        if ahead := [rank for rank, other in enumerate(others, 1) if other.newest_step > survey.newest_step]:
            raise RuntimeError(
                f"The newest save in {run} is seen only by {name_processes(ahead)}. The processes do not share that "
                "folder, so the main process has to read it. Copy the save to the main process's machine."
            )
        self._damaged = survey.damaged
        return survey

    def _require_own_path(self) -> None:
        if self._may_save:
            return
        call = self._meet("step")
        if self._survey(call).candidates:
            raise FileExistsError(
                f"{self._run} has saves that this job has not resumed from. Call `resume` before training, or to start "
                "afresh, use another path."
            )
        on_main(call, self._run.require_nothing_saved)
        self._check_state()
        self._may_save = True

    def _load(self, call: Call, candidate: Candidate) -> LoadResult:
        accelerator, path, began = self._accelerator, self._run.path(candidate.name), time.monotonic()
        state = None

        def read() -> None:
            nonlocal state
            if self._form == "sharded" or accelerator.is_main_process:
                state = read_state_dict(path)

        on_all(call, read)
        result = accelerator.load_from_state_dict(state, self._targets, trainable_only=self._trainable_only)
        step = candidate.step
        if step is None:
            step = max(call.exchange(self._counter.steps_in_optimizers))
            if not step:
                warnings.warn(f"The save in {path} does not tell its step, so `global_step` counts from 0.")
        self._counter.start_at(step)
        self._note_saved()
        self._metric = candidate.metric
        size = on_main(call, lambda: size_of(save) if (save := self._run.newest(candidate.name)) else 0)
        if accelerator.is_main_process:
            seconds = time.monotonic() - began
            logger.info("Resumed step %d from %s: %s in %.1f seconds.", step, path, convert_bytes(size), seconds)
        return result

    def _pass_over(self, call: Call, name: str, reason: str) -> None:
        if self._accelerator.is_main_process:
            logger.error("%s is damaged, so the run goes back to the save before it. %s", self._run.path(name), reason)
        on_main(call, lambda: self._run.mark_damaged(name, reason))
        self._damaged.add(name)

    # Saving.

    def _check_state(self) -> None:
        check_state(self._accelerator, self._targets, self._form, self._trainable_only, self._snapshot is not None)

    def _note_metric(self, metric: SupportsFloat | None) -> None:
        """A metric holds until the next optimizer step, or if its save has been postponed, until that save."""
        step = self.global_step
        if metric is not None:
            if not isinstance(metric, SupportsFloat) or any(size != 1 for size in getattr(metric, "shape", ())):
                raise TypeError(f"`metric` must be one number, not {metric!r}.")
            self._metric = metric.detach() if isinstance(metric, torch.Tensor) else metric
        elif step != self._metric_step and not self._is_postponed:
            self._metric = None
        self._metric_step = step

    def _note_saved(self) -> None:
        self._saved_step = self._metric_step = self.global_step
        self._saved_at, self._unsaved_batches, self._is_postponed = time.monotonic(), 0, False

    def _start_save(self) -> None:
        """The previous save must be complete, since this overwrites its snapshot."""
        accelerator, step = self._accelerator, self.global_step
        if not self._is_checked:
            self._check_state()
            self._is_checked = True
        if self._polls:
            # Their answers about the clock are from before this save.
            self._polls.drain()
        self._metric = metric = None if self._metric is None else float(self._metric)
        name = folder_name(step, self._damaged)
        saving = BackgroundSave(self._run, name, step, metric, self._policy, accelerator.is_main_process)
        self._snapshot = accelerator.get_state_dict(
            self._targets, form=self._form, trainable_only=self._trainable_only, out=self._snapshot
        )
        self._note_saved()
        saving.start(self._snapshot)
        self._saving = saving

    def _wait_for_save(self, call: Call) -> None:
        """If the write has failed on any process, this raises on all."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        try:
            on_all(call, saving.written.result)
        except BaseException:
            # A script that goes on after this error still has something to save.
            self._unsaved_batches += 1
            raise
        finally:
            saving.stop_waiting.set()
        on_all(call, saving.thread.join)
