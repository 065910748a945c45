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
"""Where processes hold different parameters, as pipeline stages do, a load is strict over all of them together."""

from __future__ import annotations

import pickle

from ..format.layout import show
from ..objects.base import CallPlan, LoadPlan, Section, Target
from ..objects.report import Report
from ..stages import open_call_of_stages
from ..transport.call import Call
from .base import BaseLoad


class StagesLoad(BaseLoad):
    open_call = staticmethod(open_call_of_stages)

    def check_target(self, target: Target, section: Section | None) -> LoadPlan | None:
        plan = super().check_target(target, section)
        # A process that lacks a target cannot know whether the others have anything to write to it.
        return CallPlan(lambda: None) if plan is None and self.targets.one_sided else plan

    def may_differ(self) -> bool:
        return _join_reports(self.report, self.call) or bool(self.targets.one_sided)


def _join_reports(report: Report, call: Call) -> bool:
    """
    Give every process the same missing and unexpected keys. A key is unexpected only if no process uses it. Returns
    `False` if one process lacks a key that another has loaded, which would leave them with different values.
    """
    result = report.result
    lists = [
        pickle.loads(b) for b in call.comm.all_gather(pickle.dumps((result.missing_keys, result.unexpected_keys)))
    ]
    missing, unexpected = (list(dict.fromkeys(key for keys in column for key in keys)) for column in zip(*lists))

    used = {show((*path, name)) for path, names in report.names.items() for name in names} - set(
        result.unexpected_keys
    )
    by_name = tuple(show((*path, "")) for path in report.names)
    # A missing key may be a slot, whose parent is then the parameter.
    has_one = any(
        key in used or key.rpartition("/")[0] in used or not key.startswith(by_name)
        for key in set(missing) - set(result.missing_keys)
    )
    disagree, *are_used = call.comm.maximum([has_one, *(key in used for key in unexpected)])
    result.missing_keys = missing
    result.unexpected_keys = [key for key, is_used in zip(unexpected, are_used) if not is_used]
    return not disagree
