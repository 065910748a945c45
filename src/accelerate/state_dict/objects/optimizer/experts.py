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
"""The parameter groups that DeepSpeed makes for a mixture of experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..context import LoadContext
from .plan import OptimizerPlan


# DeepSpeed marks a group of experts with this option, and finds the group's processes by its `name`. A load keeps both.
EXPERTS = "moe"
EXPERT_OPTIONS = frozenset({EXPERTS, "name"})


class ExpertGroups(OptimizerPlan):
    def pair_groups(self, names: list[list[Any]], saved: Sequence[Any], ctx: LoadContext) -> dict[int, int]:
        pairs = _pair_with_experts(names, self.live.groups, saved, self.live.state.groups)
        return pairs or super().pair_groups(names, saved, ctx)

    def options_of(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        kept = EXPERT_OPTIONS if saved.get(EXPERTS) or live.get(EXPERTS) else ()
        return {key: value for key, value in super().options_of(saved, live).items() if key not in kept}


def _pair_with_experts(
    saved: Sequence[Sequence[Any]],
    live: Sequence[Sequence[str]],
    saved_options: Sequence[Mapping[str, Any]],
    live_options: Sequence[Mapping[str, Any]],
) -> dict[int, int] | None:
    """
    DeepSpeed moves experts into groups of their own, and how many there are depends on `ep_size`. So if either side has
    such groups, those with equal options may merge and split. Returns `None` where that does not give a pairing.
    """
    if not any(group.get(EXPERTS) for group in (*saved_options, *live_options)):
        return None
    options = [{k: v for k, v in group.items() if k not in ("params", *EXPERT_OPTIONS)} for group in saved_options]
    group_of = {name: position for position, group in enumerate(saved) for name in group}
    pairs = {}
    for position, group in enumerate(live):
        if found := sorted({group_of[name] for name in group if name in group_of}):
            # With as many groups as before, a scheduler would apply its saved values by position.
            others = [*found, position] if len(saved) == len(live) else found
            if any(options[other] != options[found[0]] for other in others):
                return None
            pairs[position] = found[0]
    return pairs
