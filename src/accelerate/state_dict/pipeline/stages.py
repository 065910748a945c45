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
Makes one call out of those of pipeline stages, which each hold other layers of a model.

Stages may pass different targets, list different parameter groups, and each use only some keys of a state. As in
`agree.py`, each function here decides from the facts of every process, and so decides the same on all.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import StateMismatchError, by_process
from ..format.layout import Path
from ..format.sample import plain_part, sample
from ..objects.base import PerProcessTarget, Target
from ..objects.model import ModelTarget


ONE_STATE = "Pass the state on the main process alone, with `None` on all others, or the same state on every process."


@dataclass
class CallFacts:
    """The call that one process has made."""

    method: str
    # Its options and its targets, in words.
    options: str
    targets: str
    # Whether the targets are a dict, in a job whose models no engine shards or replicates. Only then can it be a stage's.
    may_differ: bool
    # The kind of each target, and the target in words.
    kinds: dict[Path, type[Target]]
    words: dict[Path, str]


def join_calls(everyone: Sequence[CallFacts]) -> tuple[dict[Path, type[Target]], list[Path]]:
    """
    For calls that differ: the targets of all processes together, and the paths of those that only some have. Raises
    unless the calls differ only as those of stages do, which each pass their own model and whatever goes with it.
    """
    kinds = {path: kind for call in everyone for path, kind in call.kinds.items()}
    words = {path: text for call in everyone for path, text in call.words.items()}
    on_some_ranks = [path for path in kinds if not all(path in call.kinds for call in everyone)]

    def can_be_absent(path: Path) -> bool:
        # A list has no way to leave out an item, and a per-process target needs an entry from every process.
        is_in_dicts = all(type(key) is str and path[:depth] not in kinds for depth, key in enumerate(path))
        return is_in_dicts and not issubclass(kinds[path], PerProcessTarget)

    are_stages = (
        all(call.may_differ and call.words.items() <= words.items() for call in everyone)
        and len({(call.method, call.options) for call in everyone}) == 1
        and any(kinds[path] is ModelTarget for path in on_some_ranks)
        and all(map(can_be_absent, on_some_ranks))
    )
    if not are_stages:
        raise ValueError(
            "The processes made different calls. Each must pass the same targets, in the same order, and the same "
            f"options.\n{by_process([f'{call.method}({call.targets}, {call.options})' for call in everyone])}"
        )
    return kinds, on_some_ranks


@dataclass(frozen=True)
class Group:
    """
    A parameter group, without its parameters. DeepSpeed drops a group that is empty on a stage, so the same position
    need not be the same group on two processes. Groups are told apart by their options instead.
    """

    options_in_words: str
    options: Mapping[str, Any] = field(compare=False, repr=False)


def group_of(param_group: Mapping[str, Any]) -> Group:
    options = {**param_group, "params": []}
    return Group(sample(options) + plain_part(options), options)


def common_groups(everyone: Sequence[Sequence[Group]]) -> list[Group]:
    """A short list that has the groups of each process in that process's order."""
    common: list[Group] = []
    for groups in sorted(everyone, key=len, reverse=True):
        position = 0
        for i, group in enumerate(groups):
            if group in common[position:]:
                position = common.index(group, position)
            else:
                # A new group goes before the next of this process's groups that is already listed.
                position = next((j for j in range(position, len(common)) if common[j] in groups[i:]), len(common))
                common.insert(position, group)
            position += 1
    return common


def align_groups(param_groups: Sequence[dict[str, Any]], common: Sequence[Group]) -> list[dict[str, Any]]:
    """This process's `param_groups`, with an empty group for each of `common` that only other processes have."""
    rest = list(param_groups)
    return [
        rest.pop(0) if rest and group_of(rest[0]) == group else {**group.options, "params": []} for group in common
    ]


@dataclass
class ReportFacts:
    """What the checks of a load have found on one process."""

    # The targets that it is about to write.
    planned: list[Path]
    # Whether it has found something that fails the load whatever `strict` is.
    has_problems: bool
    # These two are ordered sets of keys.
    missing: dict[str, None]
    unexpected: dict[str, None]
    # The keys of the state that it loads into its own parameters.
    used: set[str]
    # How the keys start that lie in a dict which is keyed by parameter name.
    keyed_by_name: tuple[str, ...]
    # The models of which it loads at least one tensor.
    matched: set[Path] = field(default_factory=set)

    def has(self, key: str) -> bool:
        """Whether this process loads a `key` that another process misses."""
        if key in self.missing:
            return False
        # The key may be a slot, whose parent is then the parameter. What is not keyed by name, every process has.
        return key in self.used or key.rpartition("/")[0] in self.used or not key.startswith(self.keyed_by_name)


def join_matches(everyone: Sequence[ReportFacts], on_some_ranks: Collection[Path]) -> set[Path]:
    """The models that get a tensor on some process. Those that only some processes pass are the stages of one model."""
    matched = set().union(*(report.matched for report in everyone))
    return matched if matched.isdisjoint(on_some_ranks) else matched.union(on_some_ranks)


def join_reports(
    everyone: Sequence[ReportFacts], strict: bool, has_absent_targets: bool
) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys of the whole job. A key is unexpected only if no process uses it."""
    missing = list(dict.fromkeys(key for report in everyone for key in report.missing))
    used = set().union(*(report.used for report in everyone))
    unexpected = list(dict.fromkeys(key for report in everyone for key in report.unexpected if key not in used))

    # If one process skipped what another loads, they would go on with different values.
    disagree = any(report.planned != everyone[0].planned for report in everyone) or (
        not has_absent_targets and any(report.has(key) for report in everyone for key in missing)
    )
    fails_anyway = any(report.has_problems for report in everyone) or (strict and bool(missing or unexpected))
    if disagree and not fails_anyway:
        raise StateMismatchError(
            f"The processes do not agree on what the state has, and nothing was loaded. {ONE_STATE}"
        )
    return missing, unexpected
