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


class _Stop(SystemExit):
    """Unlike other exceptions, this is raised on all processes at the same batch."""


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
            What to save, as for [`~Accelerator.get_state_dict`], but with no plain values. Defaults to everything that
            was prepared or registered, and the RNGs.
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
        self._may_save = self._is_new_run = False
        # Whether the state has been checked after an optimizer step, and how much had been prepared at the last check.
        self._is_checked, self._prepared = False, 0
        self._polls: Polls | None = None
        self._snapshot: Any = None
        self._saving: BackgroundSave | None = None
        # The last save or resume, and what has happened since.
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._unsaved_batches = 0
        self._is_postponed = False
        # The latest metric, by the step of the weights that it is for.
        self._metric: dict[int, SupportsFloat] = {}

    @property
    def global_step(self) -> int:
        """The optimizer steps so far, those before a resume included. A step that the loss scaler skips is not counted."""
        return self._counter.step

    def __enter__(self) -> Checkpointer:
        self._require_open()
        self._handlers.enter_context(signals.catching())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # With `_Stop` from another `Checkpointer`, this one has yet to save.
        if kind is None or kind is _Stop:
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
        self._wait_for_removals(call)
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
        self._may_save, self._is_new_run = True, result is None
        return result

    def step(self, metric: SupportsFloat | None = None) -> None:
        """
        Call this once after each batch. It saves if a save is due, or if a signal has come.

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
        if self._unsaved_batches == _SUSPICIOUS_BATCHES and self.global_step == self._saved_step:
            warnings.warn(
                f"No prepared optimizer has stepped in {_SUSPICIOUS_BATCHES} batches, so no save becomes due. Does the "
                "script step the optimizer that `prepare` returned?"
            )

        # All processes have the earlier answer. But their own counts may differ, as after an overflow on only one, so
        # without a signal they go further only if the latest poll shows that every one of them has stopped here.
        earlier = self._polls.earlier()
        stops = has_stepped and (not self._is_checked or self._is_due(self.global_step, earlier))
        self._polls.start(self._flags(stops, has_stepped))
        if not (stops or earlier.signal):
            return
        now = self._polls.latest()
        if earlier.signal or (now.signal and not now.goes_on):
            self._stop(now)
        elif not now.goes_on:
            self._check_after_first_step(now.step)
            if self._is_due(now.step, earlier):
                self._save_or_postpone(now)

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
        step, has_signal = call.comm.maximum([self.global_step, signals.received])
        self._wait_or_retry(call, step)
        self._start_save(step)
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
            step, is_ahead = call.comm.maximum([self.global_step, self.global_step != self._saved_step])
            self._wait_or_retry(call, step)
            if self._unsaved_batches or is_ahead:
                self._require_own_path()
                self._start_save(step)
                self._wait_for_save(call)
            self._wait_for_removals(call)
            signal = max(on_all(call, lambda: signals.received))
            if self._polls:
                self._polls.close()
        finally:
            self._release()
        if signal:
            raise _Stop(128 + signal)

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

    # Deciding, after a batch.

    def _is_due(self, step: int, earlier: Flags) -> bool:
        return bool(earlier.time_is_up) or self._is_postponed or self._policy.steps_are_up(step, self._saved_step)

    def _flags(self, stops: bool, has_stepped: bool) -> Flags:
        accelerator, step = self._accelerator, self.global_step
        accumulates = not has_stepped and any(optimizer._gradients_pending for optimizer in accelerator._optimizers)
        return Flags(
            signal=signals.received,
            time_is_up=accelerator.is_main_process and self._policy.time_is_up(time.monotonic() - self._saved_at),
            step=step,
            goes_on=not stops,
            is_on_last_batch=is_on_last_batch(),
            has_metric=step in self._metric,
            accumulates=accumulates,
            accumulates_by_hand=accumulates and accelerator.sync_gradients,
            is_writing=self._saving is not None and not self._saving.is_complete,
        )

    def _save_or_postpone(self, now: Flags) -> None:
        # A run that resumed from an epoch's last batch would begin with an empty loop. But only these very weights can
        # stand for a metric, and in an epoch of one optimizer step there is no better batch.
        if now.is_on_last_batch and not (self._is_postponed or (now.has_metric and self._policy.keep_best)):
            self._is_postponed = True
        else:
            self._save_after_batch(now)

    def _stop(self, now: Flags) -> None:
        """Save and exit. If this accumulation cannot be resumed, return, and the signal comes up again at the next batch."""
        if now.accumulates_by_hand:
            # The script's own count of batches is not in the state.
            return
        try:
            self._save_after_batch(now)
        except NotImplementedError:
            # Some engines cannot give their gradients so far.
            if now.accumulates:
                return
            raise
        self.close()

    def _save_after_batch(self, now: Flags) -> None:
        if now.is_writing:
            self._wait_or_retry(self._meet("step"), now.step)
        self._start_save(now.step)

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
        self._may_save = self._is_new_run = True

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
        self._note_saved(step, candidate.metric)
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
        check_state(self._accelerator, self._targets, self._form, self._trainable_only, self._snapshot)
        self._prepared = self._count_prepared()

    def _check_after_first_step(self, step: int) -> None:
        """An optimizer makes its state in its first step, so only then is there all of it to check."""
        if not self._is_checked and step > self._saved_step:
            self._check_state()
            self._is_checked = True

    def _count_prepared(self) -> int:
        return len(self._accelerator._models) + len(self._accelerator._optimizers)

    def _note_metric(self, metric: SupportsFloat | None) -> None:
        if metric is None:
            return
        if not isinstance(metric, SupportsFloat) or any(size != 1 for size in getattr(metric, "shape", ())):
            raise TypeError(f"`metric` must be one number, not {metric!r}.")
        # A copy, since a running loss is changed in place.
        self._metric = {self.global_step: metric.detach().clone() if isinstance(metric, torch.Tensor) else metric}

    def _note_saved(self, step: int, metric: float | None) -> None:
        self._counter.start_at(step)
        self._saved_step, self._saved_at = step, time.monotonic()
        self._unsaved_batches, self._is_postponed = 0, False
        self._metric = {} if metric is None else {step: metric}

    def _start_save(self, step: int) -> None:
        """`step` is the highest count of any process. The previous write must have ended, since this reuses its snapshot."""
        accelerator = self._accelerator
        if self._targets is ALL and self._count_prepared() < self._prepared:
            raise RuntimeError(
                "The accelerator has dropped models or optimizers, so this save would lack their state. Close the "
                "`Checkpointer` before `accelerator.free_memory()`."
            )
        self._check_after_first_step(step)
        given = self._metric.get(self.global_step)
        metric = None if given is None else float(given)
        name = folder_name(step, self._damaged)
        saving = BackgroundSave(self._run, name, step, metric, self._policy, accelerator.is_main_process)
        self._snapshot = accelerator.get_state_dict(
            self._targets, form=self._form, trainable_only=self._trainable_only, out=self._snapshot
        )
        if self._polls:
            # Their answers about the clock are from before this save.
            self._polls.drain()
        self._note_saved(step, metric)
        saving.start(self._snapshot, self._saving, self._is_new_run)
        self._saving, self._is_new_run = saving, False

    def _wait_for_save(self, call: Call) -> None:
        """If the last write has failed on any process, this raises on all."""
        if saving := self._saving:
            try:
                on_all(call, saving.written.result)
            finally:
                saving.stop_waiting.set()
            on_all(call, saving.require_complete)

    def _wait_or_retry(self, call: Call, step: int) -> None:
        """The error of a failed write will probably end the job. So before it is raised, try to save the work since."""
        try:
            self._wait_for_save(call)
        except OSError:
            self._start_save(step)
            self._wait_for_save(call)
            raise

    def _wait_for_removals(self, call: Call) -> None:
        if self._saving:
            on_all(call, self._saving.thread.join)
