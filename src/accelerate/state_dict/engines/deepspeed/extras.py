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
What a DeepSpeed engine needs to resume beside its weights and slots. It is stored in the optimizer's header:

    "deepspeed": {
        "global_steps": int, "global_samples": int, "skipped_steps": int, "micro_steps": int,
        "overflow": bool,
        "loss_scaler": {"cur_scale": float, "cur_iter": int, "last_overflow_iter": int, "cur_hysteresis": int},
        "grad_scaler": GradScaler.state_dict(),
        "lr_scheduler": {"class": str, "state": dict},
        "random_ltd": RandomLTDScheduler.state_dict(),
    }

The last four are there if the engine has, respectively, a dynamic fp16 loss scale, fp16 `torch_autocast`, a scheduler from
its config that `prepare` did not return, and random layerwise token dropping. Settings such as `loss_scale_window` always
come from the live config.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import deepspeed

from ...errors import StateMismatchError
from ...format.layout import LOSS_SCALER
from ...format.tree import find
from ...format.values import misfits
from . import adapter, gradient_adapter


KEY = "deepspeed"
_OPTIONAL = ("loss_scaler", "grad_scaler", "random_ltd")

# For each engine whose masters were loaded from `master_weights`, its step count at the time. Until its next step, a
# load of the rounded weights must not overwrite those masters.
_masters_loaded_at: WeakKeyDictionary[deepspeed.DeepSpeedEngine, int] = WeakKeyDictionary()


def has_loaded_masters(engine: deepspeed.DeepSpeedEngine) -> bool:
    return _masters_loaded_at.get(engine) == engine.global_steps


class Extras:
    """Gets, checks and loads the "deepspeed" entry of an optimizer's header, for one engine."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine, prepared_schedulers: Sequence[object]) -> None:
        self.engine, self.outer = engine, engine.optimizer
        self.loss_scaler, self.grad_scaler = adapter.loss_scaler(self.outer), adapter.grad_scaler(engine)
        self.token_schedule = adapter.token_schedule(engine)
        # A prepared scheduler is a target of its own. One from the config that `prepare` did not return is stored here.
        scheduler = self.engine.lr_scheduler
        self.scheduler = None if any(scheduler is other for other in prepared_schedulers) else scheduler

    def get(self) -> dict[str, Any]:
        extras: dict[str, Any] = {name: int(getattr(self.engine, name)) for name in adapter.COUNTERS}
        extras["overflow"] = adapter.overflow(self.outer)
        if self.loss_scaler is not None:
            # Earlier releases have no hysteresis at stage 0.
            extras["loss_scaler"] = {k: kind(getattr(self.loss_scaler, k, 1)) for k, kind in LOSS_SCALER.items()}
        if self.grad_scaler is not None and self.grad_scaler.is_enabled():
            extras["grad_scaler"] = self.grad_scaler.state_dict()
        if self.token_schedule is not None:
            extras["random_ltd"] = self.token_schedule.state_dict()
        if self.scheduler is not None:
            state = copy.deepcopy(self.scheduler.state_dict())
            extras["lr_scheduler"] = {"class": type(self.scheduler).__name__, "state": state}
        return {KEY: extras}

    def loss_scale(self, header: Mapping[str, Any]) -> float:
        """What the engine multiplies the loss by, once `header` has been loaded."""
        if self.grad_scaler is not None and self.grad_scaler.is_enabled():
            return find(header, (KEY, "grad_scaler", "scale")) or self.grad_scaler.get_scale()
        saved = None if self.loss_scaler is None else find(header, (KEY, "loss_scaler", "cur_scale"))
        return saved or gradient_adapter.live_loss_scale(self.engine)

    def check(self, header: Mapping[str, Any]) -> None:
        if KEY not in header:
            return
        saved, live, scheduler = header[KEY], self.get()[KEY], self.engine.lr_scheduler
        # The optional fields are checked only if both sides have them, since the state may be from another precision or config.
        fields = [
            *adapter.COUNTERS,
            "overflow",
            *(key for key in _OPTIONAL if isinstance(saved, Mapping) and key in saved),
        ]
        problems = list(misfits(saved, {key: live[key] for key in fields if key in live}, (KEY,), builtin=True))
        if scheduler is not None and not problems and "lr_scheduler" in saved:
            was, now = find(saved, ("lr_scheduler", "class")), type(scheduler).__name__
            if was != now:
                raise StateMismatchError(
                    f"The DeepSpeed config had the scheduler `{was}` when this was saved, and now has `{now}`."
                )
            path, builtin = (KEY, "lr_scheduler", "state"), type(scheduler).__module__.startswith("deepspeed.")
            problems += misfits(find(header, path) or {}, scheduler.state_dict(), path, builtin)
        if problems:
            raise StateMismatchError(f"A value in the header is damaged. {' '.join(problems)}")

    def load(self, header: Mapping[str, Any], masters_loaded: bool) -> None:
        saved = header.get(KEY, {})
        if saved:
            for name in adapter.COUNTERS:
                setattr(self.engine, name, saved[name])
        adapter.set_overflow(self.outer, saved.get("overflow", False))
        if self.loss_scaler is not None and "loss_scaler" in saved:
            for name in LOSS_SCALER:
                setattr(self.loss_scaler, name, saved["loss_scaler"][name])
        if self.grad_scaler is not None and "grad_scaler" in saved:
            self.grad_scaler.load_state_dict(dict(saved["grad_scaler"]))
        if self.token_schedule is not None and "random_ltd" in saved:
            self.token_schedule.load_state_dict(saved["random_ltd"])
        if self.engine.lr_scheduler is not None and "lr_scheduler" in saved:
            self.engine.lr_scheduler.load_state_dict(copy.deepcopy(saved["lr_scheduler"]["state"]))
        elif self.scheduler is not None:
            warnings.warn(
                f"The state has no position for the `{type(self.scheduler).__name__}` of the DeepSpeed config, which "
                "goes on from where it is. To load one, prepare an `accelerate.utils.DummyScheduler` and pass it."
            )
        if masters_loaded:
            _masters_loaded_at[self.engine] = self.engine.global_steps
        else:
            _masters_loaded_at.pop(self.engine, None)
