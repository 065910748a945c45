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
Loads a `Trainer`'s folder into its objects.

`Trainer` asks for the weights and for the optimizer at different times, and a subclass may use the weights in between. So
each has a load of its own. Every process calls the functions here.
"""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ...data_loader_state.generators import derive_seed
from ...utils.random import set_seed
from ..engines import runtime_for
from ..errors import StateMismatchError
from ..files import read_state_dict
from ..files.pickles import pickle_policy
from ..files.storage import locate
from ..files.trainer import GENERATORS, generator_files, read_trainer
from ..files.training import steps_in
from ..format.layout import HEADER
from ..format.placements import with_header
from ..format.tree import find
from ..objects.context import Context
from ..objects.names import without_wrappers
from ..objects.optimizer.live import LiveOptimizer
from ..pipeline.pretrained import HAS_BASE, is_pretrained
from ..transport.call import Call
from .groups import fit_groups


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# What DeepSpeed's schedulers call their position. torch's call it `last_epoch`.
_DEEPSPEED_POSITION = "last_batch_iteration"


@contextmanager
def on_every_process(accelerator: Accelerator) -> Iterator[Call]:
    """Raise on every process if the block raises on any, as it does where only some machines lack a file."""
    call = Call(runtime_for(accelerator), "Trainer.train").meet()
    with call.step():
        yield call
    call.comm.leave()


class Checkpoint(NamedTuple):
    folder: str
    # What `read_state_dict` gives, whose tensors are still in their files.
    state: Any


def open_checkpoint(trainer: Any, folder: str) -> Checkpoint:
    with on_every_process(trainer.accelerator), pickle_policy(trainer.resume_weights_only):
        # Each process loads its own generators later. If each opened those of all, that would take long on many processes.
        state = read_trainer(locate(folder), with_generators=False)
        if state is None:
            state = read_state_dict(folder, weights_only=trainer.resume_weights_only)
    return Checkpoint(folder, state)


def load_weights(accelerator: Accelerator, model: nn.Module, checkpoint: Checkpoint) -> None:
    folder, state = checkpoint
    # A folder without an optimizer reads as bare weights.
    weights = state["models"][0] if HEADER in state else state
    # `Trainer` saves no base model under an adapter, since the script has loaded that before it built the trainer.
    parts = [
        with_header(part, {HAS_BASE: True}) if is_pretrained(part) else part
        for part in (weights, *state.get("adapters", {}).values())
    ]
    if len(parts) == 1:
        accelerator.load_from_state_dict(parts[0], model)
        return

    # Each adapter's file lacks the weights of the others, so a weight is missing only if all files lack it.
    results = [accelerator.load_from_state_dict(adapter, model, strict=False) for adapter in parts]
    missing = set.intersection(*(set(result.missing_keys) for result in results))
    if unmatched := sorted(missing.union(*(result.unexpected_keys for result in results))):
        raise StateMismatchError(
            f"The adapters in {folder} are not the model's: only one side has {reprlib.repr(unmatched)}."
        )


def load_optimizer(trainer: Any, checkpoint: Checkpoint) -> None:
    """Load the optimizer, the scheduler and the scaler of a `trainer` that has prepared them."""
    accelerator, model, scheduler = trainer.accelerator, trainer.model_wrapped, trainer.lr_scheduler
    folder, state = checkpoint
    with on_every_process(accelerator) as call:
        _require_optimizer(state, folder)
        _require_same_owner(state["schedulers"][0], scheduler.state_dict())
        groups = LiveOptimizer(trainer.optimizer, (), Context(accelerator, call, [model], False)).groups
        decayed = set(map(without_wrappers, trainer.get_decay_parameter_names(trainer.model)))
        optimizer_state, scheduler_state = fit_groups(state["optimizers"][0], state["schedulers"][0], groups, decayed)

    saved = {"optimizer": optimizer_state, "scheduler": scheduler_state, "scaler": state["scaler"]}
    targets = {"optimizer": trainer.optimizer, "scheduler": scheduler}
    # A run that comes from DeepSpeed or from another precision has no saved scaler, and starts with a fresh one.
    if state["scaler"] is not None:
        targets["scaler"] = accelerator.scaler
    accelerator.load_from_state_dict(saved, targets)
    if trainer.is_deepspeed_enabled and find(optimizer_state, (HEADER, "deepspeed")) is None:
        # DeepSpeed names its folders by its own count of steps, which another engine's checkpoint does not have.
        steps = trainer.state.global_step
        model.global_steps, model.global_samples = steps, steps * model.train_batch_size()
        model.skipped_steps = steps - (steps_in(optimizer_state) or steps)


def _require_optimizer(state: Any, folder: str) -> None:
    """`Trainer` would go on at the saved step with a fresh optimizer, and at the start of the learning rate's schedule."""
    for key, what in (("optimizers", "optimizer that can be loaded"), ("schedulers", "scheduler")):
        if find(state, (key, 0)) is None:
            raise StateMismatchError(
                f"{folder} has no {what}, as when it was saved with `save_only_model=True`, so it cannot continue its "
                "run. To start a new run from its weights, load those into the model, and call `train` without "
                "`resume_from_checkpoint`."
            )


def _require_same_owner(saved: Any, live: Any) -> None:
    """The `scheduler` of a DeepSpeed config replaces that of the `TrainingArguments`, and has another curve."""
    if _DEEPSPEED_POSITION in saved and _DEEPSPEED_POSITION not in live:
        raise StateMismatchError(
            "The saved run followed the `scheduler` of its DeepSpeed config, and this one would follow another schedule. "
            "Keep that entry in the config. On another engine, override `create_scheduler` to build the same class "
            "from `deepspeed.runtime.lr_schedules`."
        )
    if _DEEPSPEED_POSITION in live and _DEEPSPEED_POSITION not in saved:
        raise StateMismatchError(
            "The saved run followed the schedule of its `TrainingArguments`, and the `scheduler` of this DeepSpeed "
            "config would replace that. Remove the entry from the config."
        )


def has_generators_for(accelerator: Accelerator, folder: str) -> bool:
    """Whether each process finds its own generators in `folder`, and no other process has saved any."""
    expected = generator_files(accelerator.num_processes)
    # A machine that has saved to its own disk has only the files of its own processes.
    names = {path.name for path in locate(folder).glob(GENERATORS)}
    fits = expected[accelerator.process_index] in names and names.issubset(expected)
    return bool(accelerator.gather(torch.tensor([int(fits)], device=accelerator.device)).all())


def seed_afresh(step: int) -> None:
    """
    Left as `Trainer` has seeded them, the generators would repeat the dropout masks with which the saved run began. The
    new seed follows from the present state, so processes that were seeded alike stay alike, and others stay different.
    """
    set_seed(derive_seed(step, torch.get_rng_state()) % 2**32)
    warnings.warn("The checkpoint has no RNG state for this number of processes, so random draws are seeded afresh.")
