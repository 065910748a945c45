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
"""A `GradScaler`'s own state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..format.layout import HEADER
from ..geometry.shard import SavedTensor
from .base import CallPlan, LoadPlan, Section, Target
from .context import Described, GetContext, LoadContext


# In the header of a state whose engine scaled the loss itself, and so had no `GradScaler`.
ENGINE_SCALES_LOSS = "engine_scales_loss"


class ScalerTarget(Target):
    """Its object is `None` where the state of everything has a place for a scaler, and the job has none."""

    kind = "scaler"
    types = torch.amp.GradScaler
    passed_as = "a `GradScaler`"
    load_order = 2

    def describe(self, ctx: GetContext) -> Described:
        return ctx.describe(None if self.obj is None else self.obj.state_dict(), self.path, convert_numpy=True)

    def check_absent(self, header: dict[str, Any], ctx: LoadContext) -> None:
        if self.obj is None:
            return
        if header.get(ENGINE_SCALES_LOSS):
            ctx.skip(self.path, "The state is from DeepSpeed, which has its own loss scaler. This one starts afresh.")
        else:
            ctx.report.missing(self.path)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        if section.state is None:
            self.check_absent(section.header, ctx)
            return None
        if self.obj is None:
            ctx.skip(self.path, "The saved scaler was skipped, since this job has no `GradScaler`.")
            return None
        live = self.obj.state_dict()
        if not isinstance(section.state, Mapping):
            raise self.wrong_section(section)
        saved = {k: v.number if isinstance(v, SavedTensor) else v for k, v in section.state.items() if k != HEADER}
        if saved and live and not saved.keys() & live.keys():
            raise self.wrong_section(section)
        for key in {**live, **saved}:
            if key not in saved:
                ctx.report.missing((*self.path, key))
            elif key not in live:
                ctx.report.unexpected((*self.path, key))
        ctx.report.compare(section.state, live, self.path, builtin=True)
        return CallPlan(lambda: self.obj.load_state_dict({key: saved.get(key, value) for key, value in live.items()}))
