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
"""What a get notes about the training job as a whole."""

from __future__ import annotations

from typing import Any

from ..format.layout import HEADER, at
from ..format.tree import dicts_with
from ..objects.context import GetContext
from ..objects.scaler import ENGINE_SCALES_LOSS
from ..torch_adapter import has_scheduler
from .base import BaseGet


class TrainingGet(BaseGet):
    def describe_targets(self) -> Any:
        state = super().describe_targets()
        if self.targets.is_everything:
            _warn_of_unsaved_schedulers(state, self)
        if self.engine.traits.scales_loss:
            self.header[ENGINE_SCALES_LOSS] = True
        return state


def _warn_of_unsaved_schedulers(described: dict[str, Any], ctx: GetContext) -> None:
    """`described` is the state of everything, which has only the schedulers that were prepared or registered."""
    accelerator = ctx.accelerator
    holders = zip(
        [*accelerator._schedulers, *accelerator._custom_objects], described["schedulers"] + described["custom"]
    )
    driven: list[Any] = []
    for holder, state in holders:
        if _has_schedule(state):
            inner = getattr(holder, "scheduler", holder)
            # An object that saves a scheduler may not tell which optimizer that drives.
            driven += getattr(getattr(inner, "optimizer", None), "param_groups", [None])[:1]
    for i, optimizer in enumerate(ctx.engine.prepared_optimizers(accelerator)):
        is_saved = any(group is None or any(group is own for own in optimizer.param_groups) for group in driven)
        # DeepSpeed's own scheduler is in the optimizer's header.
        if not is_saved and _is_scheduled(optimizer) and not _has_schedule(described["optimizers"][i].get(HEADER)):
            ctx.warnings.append(
                at(
                    ("optimizers", i),
                    "This optimizer has a scheduler that is neither prepared nor registered, so the state lacks it, "
                    "and a resumed run would start its schedule again. Pass the scheduler to "
                    "`accelerator.register_for_checkpointing`, or name the targets in a dict.",
                )
            )


def _has_schedule(state: Any) -> bool:
    return next(dicts_with(state, "last_epoch"), None) is not None


def _is_scheduled(optimizer: Any) -> bool:
    """The scheduler may have been built on any of the wrappers that `prepare` and DeepSpeed add."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return has_scheduler(optimizer) or (inner is not optimizer and inner is not None and _is_scheduled(inner))
