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
"""Loading state that is bound to its partitioning."""

from __future__ import annotations

from ..errors import NotReshardableError
from ..format.bound import is_bound, with_advice
from ..objects.base import LoadPlan, Section, Target
from ..objects.bound import check_bound
from ..stages import AbsentTarget
from .base import BaseLoad


class BoundLoad(BaseLoad):
    def check_target(self, target: Target, section: Section | None) -> LoadPlan | None:
        try:
            if section is not None and is_bound(section.state) and not isinstance(target, AbsentTarget):
                return check_bound(target, section, self)
            return super().check_target(target, section)
        except NotReshardableError as error:
            raise NotReshardableError(with_advice(error)) from None
