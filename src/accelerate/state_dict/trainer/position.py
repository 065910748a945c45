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
Makes sure that `Trainer` goes on in the data where the saved run stopped.

`Trainer` works out its place from the count of optimizer steps, with this job's batch size, sampler and dataset. If any of
them has changed, it repeats or omits data in silence. Skipping another number of batches would not make up for another
global batch size, since the length of the run and the learning rate's schedule are counted in steps too.

Each function takes the saved `TrainerState`, whose `epoch` counts whole epochs and then the part of the batches taken.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

from ..errors import StateMismatchError
from .arguments import Batching


_OR_IGNORE = "To go on without the saved place in the data, pass `ignore_data_skip=True`."


def check_place_in_dataset(state: Any, steps_per_epoch: int, then: Batching | None, now: Batching) -> None:
    """For a dataset with a length. There the saved epoch shows another global batch, however the model was split."""
    if not _is_at(state.epoch, state.global_step, steps_per_epoch):
        raise StateMismatchError(
            f"The saved run was at epoch {state.epoch:.6g} after {state.global_step} optimizer steps, and `Trainer` would "
            f"go on at epoch {state.global_step / steps_per_epoch:.6g}. Use the dataset and the global batch size of the "
            f"saved run. {_compared(then, now)} {_OR_IGNORE}"
        )
    if then is not None and then.order != now.order and state.global_step % steps_per_epoch:
        raise StateMismatchError(
            f"The saved run began this epoch under {then.order}, and this one would finish it under {now.order}. That "
            f"would repeat some samples and omit others. Keep those settings, or resume from the end of an epoch. {_OR_IGNORE}"
        )


def place_in_stream(state: Any, then: Batching | None, now: Batching) -> tuple[int, int]:
    """
    For a dataset without a length: the finished passes over it, and the batches to skip in the next. `Trainer` would take
    all steps so far for those of the first pass.
    """
    if then is None:
        warnings.warn(
            "The checkpoint does not record its global batch size, and the dataset has no length to infer that from. "
            "`Trainer` goes on at the right place in the data only if the size is the same as in the saved run."
        )
    elif then.global_batch != now.global_batch:
        raise StateMismatchError(
            f"The saved run took {then.global_batch} samples for each optimizer step, and this one takes "
            f"{now.global_batch}, so `Trainer` would go on at the wrong place in the data. Use the saved size. "
            f"{_compared(then, now)} {_OR_IGNORE}"
        )
    # The part of such an epoch is measured against `max_steps`. A pass's last step may have had fewer batches.
    passes = max(math.ceil(state.epoch) - 1, 0)
    steps = math.ceil(round((state.epoch - passes) * state.max_steps, 4))
    return passes, steps * now.accumulation


def _compared(then: Batching | None, now: Batching) -> str:
    def factors(batching: Batching) -> str:
        return f"{batching.batch_size} x {batching.accumulation} x {batching.replicas}"

    saved = "" if then is None else f", and were {factors(then)}"
    return f"The batch size, `gradient_accumulation_steps` and the number of processes are {factors(now)}{saved}."


def _is_at(epoch: float, step: int, steps_per_epoch: int) -> bool:
    """Whether a run with `steps_per_epoch` would have recorded `epoch`, a fraction of its batches, after `step` steps."""
    whole, steps = divmod(step, steps_per_epoch)
    if steps == 0:
        return epoch == whole
    # An epoch's last step may have fewer batches than the others, so each of those is a slightly larger part of the epoch.
    fraction = epoch - whole + 2 * math.ulp(epoch)
    return steps / steps_per_epoch <= fraction < steps / (steps_per_epoch - 1)
