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
"""Counts optimizer steps. It reads only Python integers, so it never waits for a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...utils import DistributedType


if TYPE_CHECKING:
    from ...accelerator import Accelerator


class StepCounter:
    """
    Between two batches, the run has advanced as far as the prepared optimizer that has stepped most often. So the two
    optimizers of a GAN make one step. A step that the loss scaler has skipped does not count, as for a scheduler.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.start_at(0)

    def start_at(self, step: int) -> None:
        self._step, self._seen = step, self._counts()

    @property
    def step(self) -> int:
        return self._step + max([0, *(count - self._seen.get(key, 0) for key, count in self._counts().items())])

    def end_batch(self) -> bool:
        """Returns whether the run has advanced since the last batch."""
        accelerator, before = self._accelerator, self._step
        if accelerator._optimizers and not accelerator.has_lomo_optimizer:
            self.start_at(self.step)
        elif accelerator.sync_gradients:
            # The optimizer is out of sight, or steps inside the backward pass. So each accumulation counts as a step.
            self.start_at(before + 1)
        return self._step > before

    def steps_in_optimizers(self) -> int:
        """For a save that has no step of ours: the count that optimizers such as Adam keep for each parameter."""
        if self._accelerator.distributed_type == DistributedType.DEEPSPEED and any(self._counts().values()):
            return max(self._counts().values())
        states = [getattr(optimizer, "state", {}) for optimizer in self._accelerator._optimizers]
        slots = [slot for state in states for slot in state.values() if isinstance(slot, dict)]
        return max((int(slot.get("step", 0)) for slot in slots), default=0)

    def _counts(self) -> dict[int, int]:
        accelerator = self._accelerator
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            # DeepSpeed's engine steps the optimizer itself.
            engines = [model for model in accelerator._models if hasattr(model, "skipped_steps")]
            return {id(engine): engine.global_steps - engine.skipped_steps for engine in engines}
        return {id(optimizer): optimizer._steps_taken for optimizer in accelerator._optimizers}
