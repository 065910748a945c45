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
The private names of transformers' `Trainer`, as of transformers 5.27.1. It has no public way to change how it loads.

When `Trainer` resumes, it calls these methods, in this order:

    _load_from_checkpoint            the weights, before `prepare`, unless it runs on FSDP or DeepSpeed
    _init_training_state             its counters, and from those how many epochs and batches to skip
    _prepare_for_training            `prepare`, and then:
        _load_from_checkpoint            on FSDP. On DeepSpeed, a function loads the weights and the optimizer.
        _load_optimizer_and_scheduler
        _load_scaler
    _load_rng_state                  once it has skipped the batches
    _load_best_model                 after training
"""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

import transformers
from torch import nn
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from . import load
from .arguments import batching_of, saved_batching
from .position import check_place_in_dataset, place_in_stream


class ResumingTrainer(Trainer):
    """`Trainer` with our loads. `replace_loads` makes it a base of each class that has the mixin."""

    resume_weights_only: bool
    # The step at which the current call of `train` has resumed, if it has.
    _resumed_at: int | None = None
    # The checkpoint between the load of its weights and that of its optimizer. Opening DeepSpeed's files takes long.
    _opened: load.Checkpoint | None = None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        target: Any = self.model if model is None else model
        self._opened = load.open_checkpoint(self, resume_from_checkpoint)
        load.load_weights(self.accelerator, target, self._opened)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        position = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._resumed_at = None if resume_from_checkpoint is None else self.state.global_step
        # `Trainer` would write the saved run's batch size into every later checkpoint.
        self.state.train_batch_size = self._train_batch_size
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return position

        with load.on_every_process(self.accelerator):
            # `self.state` has this run's `max_steps` by now.
            saved: Any = TrainerState.load_from_json(os.path.join(resume_from_checkpoint, TRAINER_STATE_NAME))
            then = saved_batching(resume_from_checkpoint, saved.train_batch_size)
            now = batching_of(self.args, self._train_batch_size)
            # `Trainer` plans for this many epochs if the dataset has no length.
            if num_train_epochs == sys.maxsize:
                position = place_in_stream(saved, then, now)
            else:
                check_place_in_dataset(saved, num_update_steps_per_epoch, then, now)
        return position

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint is None or not self.is_deepspeed_enabled:
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        # DeepSpeed's load is not a method that could be overridden, so `Trainer` is told that there is nothing to load.
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        ResumingTrainer._load_from_checkpoint(self, resume_from_checkpoint, self.model_wrapped)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._load_scaler(resume_from_checkpoint)
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        opened, self._opened = self._opened, None
        if checkpoint is not None:
            # A subclass may have loaded the weights in a way of its own, or from another folder.
            if opened is None or opened.folder != checkpoint:
                opened = load.open_checkpoint(self, checkpoint)
            load.load_optimizer(self, opened)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The scaler has been loaded with the optimizer."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or load.has_generators_for(self.accelerator, checkpoint):
            super()._load_rng_state(checkpoint)
        else:
            load.seed_afresh(self.state.global_step)

    def _load_best_model(self) -> None:
        # Only a folder from before the resume can be another engine's. Its name tells its step, where
        # `best_global_step` may be that of a later evaluation which had no save.
        best = str(self.state.best_model_checkpoint)
        if self._resumed_at is not None and int(best.rpartition("-")[2]) <= self._resumed_at:
            load.load_weights(self.accelerator, self.model_wrapped, load.open_checkpoint(self, best))
        else:
            super()._load_best_model()


def replace_loads(cls: type) -> None:
    """
    Put `ResumingTrainer` directly before `Trainer` in the order in which `cls` looks up its methods.

    A subclass of `Trainer` that has state of its own, such as TRL's `GRPOTrainer`, overrides a load and calls `super()`.
    If the mixin had our loads itself, they would hide that override. This way the override runs, and its `super()` is ours.
    """
    if issubclass(cls, ResumingTrainer):
        _require_no_hidden_loads(cls)
    elif issubclass(cls, Trainer):
        _require_known_methods()
        bases = list(cls.__bases__)
        last = max(position for position, base in enumerate(bases) if issubclass(base, Trainer))
        bases.insert(last if bases[last] is Trainer else last + 1, ResumingTrainer)
        cls.__bases__ = tuple(bases)


def _require_no_hidden_loads(cls: type) -> None:
    """Where one base of `cls` has the mixin already, a base that is listed after it comes after our loads too."""
    order = cls.__mro__
    for base in order[order.index(ResumingTrainer) + 1 : order.index(Trainer)]:
        for name in vars(base).keys() & vars(ResumingTrainer).keys():
            if name.startswith("_load"):
                raise TypeError(
                    f"`{base.__name__}.{name}` would never run. Among the bases of `{cls.__name__}`, list "
                    f"`{base.__name__}` before the class that has `TrainerResumeMixin`."
                )


def _require_known_methods() -> None:
    """An override that `Trainer` no longer calls would leave the load to `Trainer`, in silence."""
    for name, ours in vars(ResumingTrainer).items():
        if inspect.isfunction(ours) and not name.startswith("__"):
            theirs, parameters = getattr(Trainer, name, None), list(inspect.signature(ours).parameters)
            if theirs is None or list(inspect.signature(theirs).parameters) != parameters:
                raise ImportError(
                    f"`TrainerResumeMixin` does not support transformers {transformers.__version__}, whose `Trainer` "
                    f"has no `{name}({', '.join(parameters)})`. It is known to work with transformers 5.27.1."
                )
