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
Takes an optimizer's state as torch's `flatten_optimizer_state_dict` leaves it, which torchtitan and transformers use:

    {"state.head.weight.exp_avg": ..., "param_groups.head.weight.lr": ...}

Such a state has each option once for every parameter, and no longer says which parameters were in one group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ...geometry.shard import SavedTensor


_STATE, _GROUPS = "state.", "param_groups."


def is_flattened(state: Any) -> bool:
    if not (isinstance(state, Mapping) and state):
        return False
    return all(type(key) is str and key.startswith((_STATE, _GROUPS)) for key in state)


def unflattened(flat: Mapping[str, Any], live_groups: Sequence[Sequence[str]]) -> dict[str, Any]:
    """`flat` in the usual layout. Its parameters are grouped like the names in `live_groups`, where their options agree."""
    options: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        if key.startswith(_GROUPS):
            name, _, option = key.removeprefix(_GROUPS).rpartition(".")
            options[name][option] = value

    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith(_STATE):
            # Both a parameter's name and the path of a nested slot have dots.
            parts = key.removeprefix(_STATE).split(".")
            length = next((i for i in range(1, len(parts)) if ".".join(parts[:i]) in options), len(parts) - 1)
            slots = state.setdefault(".".join(parts[:length]), {})
            for part in parts[length:-1]:
                slots = slots.setdefault(part, {})
            slots[parts[-1]] = value

    position = {name: i for i, names in enumerate(live_groups) for name in names}
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for name, own in options.items():
        plain = {option: value.number if isinstance(value, SavedTensor) else value for option, value in own.items()}
        group = position.get(name, len(live_groups)), repr(sorted(plain.items()))
        groups.setdefault(group, {**own, "params": []})["params"].append(name)
    return {"state": state, "param_groups": [groups[key] for key in sorted(groups)]}
