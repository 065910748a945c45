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
Fits the parameter groups of a saved optimizer and scheduler to those that `Trainer` builds on this engine.

A load needs the same groups on both sides, and the same script does not get them. `Trainer` makes a group with weight decay
and a group without. DeepSpeed drops a group that is empty, as the second is under LoRA, and the `optimizer` of its config
has one group for everything. Here each parameter keeps the options that it was trained with, whatever its group is now.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import StateMismatchError
from ..objects.names import without_wrappers


# The lists in which the schedulers of `Trainer` have an item for each group.
_PER_GROUP = ("base_lrs", "lr_lambdas", "min_lrs", "max_lrs", "_last_lr", "_init_lrs")


def fit_groups(
    optimizer: Mapping[str, Any], scheduler: Mapping[str, Any], live: Sequence[list[str]], decayed: Collection[str]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """
    `live` has the names in each of the job's groups, and `decayed` those to which `Trainer` gives weight decay. States
    that do not fit for another reason come back as they are, and the load says what is wrong with them.
    """
    saved = optimizer["param_groups"]
    keys = [key for group in saved for key in group["params"]]
    names = _names_of(saved, live, decayed)
    if len(saved) == len(live) or sorted(names) != sorted(name for group in live for name in group):
        return optimizer, scheduler

    name_of = dict(zip(keys, names))
    group_of = {name_of[key]: position for position, group in enumerate(saved) for key in group["params"]}
    sources = [_source_of(group, group_of, saved) for group in live]
    optimizer = {
        **optimizer,
        "state": {name_of.get(key, key): slots for key, slots in optimizer["state"].items()},
        # An empty group keeps its own options, which apply to nothing.
        "param_groups": [{**saved[source], "params": group} for source, group in zip(sources, live) if group],
    }
    scheduler = {
        key: [value[source] for source in sources] if key in _PER_GROUP else value for key, value in scheduler.items()
    }
    return optimizer, scheduler


def _names_of(saved: Sequence[Mapping[str, Any]], live: Sequence[list[str]], decayed: Collection[str]) -> list[str]:
    """The names of the parameters in the `saved` groups, in their order. There are none if they cannot be told."""
    keys = [key for group in saved for key in group["params"]]
    if all(type(key) is str for key in keys):
        return list(map(without_wrappers, keys))

    # `optimizer.pt` only numbers its parameters. They were in this job's groups, or else in the two of `Trainer`.
    names = [name for group in live for name in group]
    by_decay = [[name for name in names if name in decayed], [name for name in names if name not in decayed]]
    for groups in (live, by_decay):
        if [len(group) for group in groups if group] == [len(group["params"]) for group in saved if group["params"]]:
            return [name for group in groups for name in group]
    return []


def _source_of(names: list[str], group_of: Mapping[str, int], saved: Sequence[Mapping[str, Any]]) -> int:
    """The position of the saved group whose options go to the live group of `names`. For an empty group, any will do."""
    first, *others = sorted({group_of[name] for name in names}) or [0]
    for other in others:
        for option, value in saved[first].items():
            if option not in ("params", "param_names") and saved[other].get(option) != value:
                raise StateMismatchError(
                    f"The saved run had `{option}={value}` for some parameters and `{saved[other].get(option)}` for "
                    "others, and this optimizer has them in one group. If the DeepSpeed config has an `optimizer`, "
                    "remove that entry, so that `Trainer` builds the groups."
                )
    return first
