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

from ...data_loader_state.checkpoint import capture, is_dataloader, plan_restore
from ..errors import ProcessCountError, StateMismatchError
from ..format.arrays import restore_arrays, store_arrays
from ..format.layout import at
from .base import CallPlan, LoadPlan, PerProcessTarget, Section
from .context import GetContext, LoadContext


class DataLoaderTarget(PerProcessTarget):
    kind = "dataloader"
    passed_as = "a prepared dataloader"
    load_order = 3
    needs_values = True

    @classmethod
    def takes(cls, obj: object) -> bool:
        return is_dataloader(obj)

    def entry(self, ctx: GetContext) -> Any:
        return ctx.describe(store_arrays(capture(self.obj, ctx.warnings), self.path), self.path).state

    def per_process_dict(self, state: Any) -> Any:
        # The position in the epoch follows from the entries of all processes together.
        return state

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        entries = [self.saved_entry(section, rank) for rank in range(self.saved_count(section))]
        entries = restore_arrays(entries, self.path)
        try:
            return CallPlan(plan_restore(self.obj, entries, ctx.rank, ctx.size, ctx.warnings))
        except ProcessCountError as error:
            self.refuse_count(str(error), ctx)
            return None
        except StateMismatchError as error:
            raise StateMismatchError(at(self.path, str(error))) from error
