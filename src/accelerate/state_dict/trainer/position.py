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
Checks that `Trainer` will go on in the data where the saved run stopped.

`Trainer` does not save its place. It works that out from the count of optimizer steps, with this job's batch size and
dataset. If a step now takes more or fewer samples, it repeats or omits data in silence. Skipping another number of batches
would not put that right, since the length of the run and the learning rate's schedule are counted in steps too.
"""

from __future__ import annotations

import math
import sys
import warnings
from typing import Any

from ..errors import StateMismatchError
from .arguments import read_arguments


_OR_IGNORE = "To go on without the saved place in the data, pass `ignore_data_skip=True`."


def check_position(trainer: Any, folder: str, batch_size: int, steps_per_epoch: int) -> None:
    """`trainer.state` is the saved one by now. `batch_size` is what this job gives its dataloader."""
    state, arguments = trainer.state, read_arguments(folder)
    if arguments is not None:
        # `auto_find_batch_size` may have gone below the size in the arguments.
        saved_size = state.train_batch_size if arguments.auto_find_batch_size else _batch_size(arguments)
        then, now = _global_batch(arguments, saved_size), _global_batch(trainer.args, batch_size)
        if then != now:
            raise StateMismatchError(
                f"The saved run took {then} samples for each optimizer step, and this one takes {now}, so `Trainer` "
                "would go on at the wrong place in the data. Set `per_device_train_batch_size` and "
                f"`gradient_accumulation_steps` so that all processes together take {then}. {_OR_IGNORE}"
            )

    # `Trainer` plans for this many epochs if the dataset has no length.
    if state.num_train_epochs != sys.maxsize:
        if not _is_at(state.epoch, state.global_step, steps_per_epoch):
            raise StateMismatchError(
                f"The saved run was at epoch {state.epoch:.6g} after {state.global_step} optimizer steps, and `Trainer` "
                f"would go on at epoch {state.global_step / steps_per_epoch:.6g}. Use the dataset and the global batch "
                f"size of the saved run. {_OR_IGNORE}"
            )
    elif arguments is None:
        warnings.warn(
            f"{folder} does not record its global batch size, and the dataset has no length to infer that from. "
            "`Trainer` goes on at the right place in the data only if the size is the same as in the saved run."
        )


def _batch_size(arguments: Any) -> int:
    """One process with several GPUs gives each a part of its batch."""
    return arguments.per_device_train_batch_size * max(vars(arguments)["_n_gpu"], 1)


def _global_batch(arguments: Any, batch_size: int) -> int:
    """The samples in one optimizer step. `arguments` are `TrainingArguments`, or have their attributes."""
    # The processes that split a model or a sequence between them share one batch.
    parallelism = getattr(arguments, "parallelism_config", None)
    sharing = math.prod(getattr(parallelism, size, None) or 1 for size in ("tp_size", "cp_size", "sp_size"))
    batches = 1 if arguments.accelerator_config.split_batches else arguments.distributed_state.num_processes // sharing
    return batch_size * batches * arguments.gradient_accumulation_steps


def _is_at(epoch: float, step: int, steps_per_epoch: int) -> bool:
    """Whether a run with `steps_per_epoch` would have recorded `epoch`, a fraction of its batches, after `step` steps."""
    whole, steps = divmod(step, steps_per_epoch)
    if steps == 0:
        return epoch == whole
    # An epoch's last step may have fewer batches than the others, so each of those is a slightly larger part of the epoch.
    fraction = epoch - whole + 2 * math.ulp(epoch)
    return steps / steps_per_epoch <= fraction < steps / (steps_per_epoch - 1)
