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
Gives a training job that another tool has saved the header of `get_state_dict()`.

A load uses the header to adapt schedulers and the loss scale to the new job. Other tools do not record these facts, so
they are inferred from the state.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..format.layout import HEADER, new_header, show
from ..format.placements import header_of, with_header
from ..format.stored import FROM_TRAINING, LIBRARY, OPTIONAL
from ..format.tree import find
from ..objects.scaler import ENGINE_SCALES_LOSS
from ..objects.scheduler import TICKS


def training_state(
    entries: dict[str, Any], processes: int, optional: Iterable[str], from_deepspeed: bool, own_schedulers: int
) -> dict[str, Any]:
    """`entries` with their header. The first `own_schedulers` schedulers were stepped by DeepSpeed."""
    steps = steps_in(find(entries, ("optimizers", 0)))
    ticks = {
        show(("schedulers", i)): 1 if i < own_schedulers else _ticks(state, steps, processes)
        for i, state in enumerate(entries["schedulers"])
    }
    if isinstance(entries["models"], list):
        entries = {**entries, "models": list(map(_from_training, entries["models"]))}
    header = {**new_header(processes), OPTIONAL: tuple(optional), TICKS: ticks}
    return {**entries, HEADER: {**header, ENGINE_SCALES_LOSS: True} if from_deepspeed else header}


def _from_training(weights: Any) -> Any:
    return with_header(weights, {FROM_TRAINING: True}) if find(header_of(weights), (LIBRARY,)) else weights


def steps_in(optimizer: Any) -> int | None:
    """How many steps a saved optimizer has taken, if it counts them."""
    steps = [find(slots, ("step",)) for slots in (find(optimizer, ("state",)) or {}).values()]
    return max((int(step) for step in steps if step is not None), default=None)


def _ticks(scheduler: Any, steps: int | None, processes: int) -> int:
    """
    How often `scheduler` was stepped for each optimizer step, which no file records. By default Accelerate steps a
    scheduler once for each process. That is assumed here, unless the scheduler's position rules it out.
    """
    position = find(scheduler, ("last_epoch",))
    if type(position) is not int or position == steps or position % processes:
        return 1
    # The folder of one node shows only that node's processes.
    return position // steps if steps and position and position % (steps * processes) == 0 else processes
