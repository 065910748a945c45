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
"""A prepared dataloader as a target."""

from __future__ import annotations

from typing import Any

from ..context import GetContext, LoadContext
from ..errors import Misfit, OtherProcessCount
from ..layout import at
from .base import Section
from .dataloader import capture, plan_restore
from .per_process import PerProcessTarget


class DataLoaderTarget(PerProcessTarget):
    kind = "dataloader"
    turn = 3
    small = True
    needs_all_entries = True

    def entry(self, ctx: GetContext) -> Any:
        return ctx.describe(capture(self.obj), self.path, plain=True)

    def check(self, section: Section, ctx: LoadContext) -> bool:
        entries = [self.saved_entry(section, rank) for rank in range(self.saved_count(section))]
        try:
            self.restore = plan_restore(self.obj, entries, ctx.rank, ctx.size)
        except OtherProcessCount as error:
            self.refuse_count(str(error), ctx)
            return False
        except Misfit as error:
            raise Misfit(at(self.path, str(error))) from error
        return True

    def commit(self, ctx: LoadContext) -> None:
        self.restore()
