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
"""State with one entry for each process: `{"num_processes": 2, "process_0": ..., "process_1": ...}`."""

from __future__ import annotations

from typing import Any

from ..errors import StateMismatchError
from ..format.layout import at, process_key
from .base import Section, Target
from .context import GetContext, LoadContext


class PerProcessTarget(Target):
    def entry(self, ctx: GetContext) -> Any:
        """This process's state, described."""
        raise NotImplementedError

    def describe(self, ctx: GetContext) -> dict[str, Any]:
        ctx.scattered.append(self.path)
        return {"num_processes": ctx.size, process_key(ctx.rank): self.entry(ctx)}

    def saved_count(self, section: Section) -> int:
        count = self.own_dict(section, "num_processes")["num_processes"]
        if type(count) is not int or count < 1:
            raise StateMismatchError(at((*self.path, "num_processes"), "should be a positive integer."))
        return count

    def saved_entry(self, section: Section, rank: int) -> Any:
        if process_key(rank) not in section.state:
            raise StateMismatchError(at((*self.path, process_key(rank)), "is missing, so the state is damaged."))
        return section.state[process_key(rank)]

    def refuse_count(self, reason: str, ctx: LoadContext) -> None:
        """For state that cannot be shared out anew: an error, unless `strict=False` asks to go on without it."""
        if ctx.report.strict:
            ctx.report.mismatch(self.path, f"{reason} Pass `strict=False` to go on without it.")
        else:
            ctx.report.skipped(self.path)
