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
"""Saves and loads a target whose state cannot be mapped back to whole tensors. Each process keeps its own, as it is."""

from __future__ import annotations

from ..format.bound import bind, refusal
from ..format.layout import process_key
from .base import LoadPlan, Section, Target
from .context import Described, GetContext, LoadContext


class NonReshardableTarget(Target):
    """Wraps the `inner` target, and calls its `describe_local` and `check_local`. `reason` is for the user."""

    def __init__(self, inner: Target, reason: str) -> None:
        super().__init__(inner.obj, inner.path)
        self.inner, self.reason = inner, reason

    def describe(self, ctx: GetContext) -> Described:
        if not self.inner.local_keys:
            raise NotImplementedError(self.reason)
        state = bind(self.inner.describe_local(ctx), self.reason, ctx.rank, ctx.size)
        return Described(state, per_process_keys=[self.path], not_reshardable=self.reason)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        count, own = section.state.get("num_processes"), section.state.get(process_key(ctx.rank))
        if count != ctx.size:
            raise refusal(self.reason, self.path, f"needs {count} processes, where there are {ctx.size}.")
        if not (own and isinstance(own, dict) and own.keys() == self.inner.local_keys):
            raise self.inner.wrong_section(section)
        return self.inner.check_local(own, self.reason, ctx)
