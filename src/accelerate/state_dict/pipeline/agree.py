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
Decides what to do when the processes do not hold, or were not given, the same state.

Each function takes the facts of every process, in the order of their ranks, and nothing else. So all processes come to
the same decision or raise the same error, and a test needs no processes. `facts.py` collects the facts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..errors import StateMismatchError, name_processes
from ..format.layout import Path, at, show
from ..format.non_reshardable import with_advice
from .stages import ONE_STATE, Group, common_groups


_UNEQUAL_QUANTIZATION = (
    "The processes have quantized their pieces of a tensor differently, as when only some pieces fill whole blocks, so "
    "they cannot be joined exactly"
)
_MIXED = "differs between the processes in more than the shards of its DTensors, so its parts cannot be put together"
_COPIES_DRIFT = (
    "Its optimizer's state is bound, and such an optimizer moves apart the copies of a weight that pipeline stages or "
    "tensor-parallel processes share. Taken without the optimizer, the model has the first copy of each, and loads anywhere."
)


class Replica(NamedTuple):
    """A part of a state that is usually the same on every process. See `replicas.py`."""

    checksum: int
    # Whether it has tensors inside that are gathered from all processes, so that no process has a value of its own.
    has_sharded_tensors: bool


@dataclass
class TargetFacts:
    """What one process holds of one target in a get. Each `int` is a checksum."""

    kind: str
    # Why this process cannot map its state back to whole tensors, if it cannot.
    not_reshardable: str | None = None
    # The settings of its sharded tensor subclasses.
    quantization: int = 0
    # For a model: whether several processes each step their own copy of some weights, as with a tied pipeline layer.
    steps_copies: bool = False
    # The keys of each dict or list that is keyed by parameter name. Pipeline stages have different ones.
    names: dict[Path, int] = field(default_factory=dict)
    # A sample of each value that no engine keeps equal between the processes.
    unsynchronized: dict[Path, int] = field(default_factory=dict)
    # Its buffers, or all of a custom object.
    replicas: dict[Path, Replica] = field(default_factory=dict)
    # For an optimizer under model parallelism: its parameter groups, of which the engine may have dropped some.
    groups: list[Group] | None = None


@dataclass
class Verdict:
    """What the processes of a get have decided together."""

    # The targets that every process must save as it holds them, each with the reason.
    not_reshardable: dict[Path, str]
    # For an optimizer whose processes have different parameter groups: the groups that all are to list.
    groups: dict[Path, list[Group]] = field(default_factory=dict)
    # The dicts and lists whose keys may differ between processes. The state has their union.
    per_process_keys: list[Path] = field(default_factory=list)
    # Where the processes have different values in one place of the layout. Each keeps its own in the header.
    own_values: set[Path] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def reconcile_ranks(everyone: Sequence[Mapping[Path, TargetFacts]]) -> Verdict:
    """Find one layout for a get whose processes have described different things."""
    by_target: dict[Path, list[TargetFacts]] = {}
    for process in everyone:
        for path, facts in process.items():
            by_target.setdefault(path, []).append(facts)

    verdict = Verdict(find_non_reshardable_targets(by_target))
    for path, holders in by_target.items():
        is_everywhere = len(holders) == len(everyone)
        if not is_everywhere:
            verdict.per_process_keys += [path[:depth] for depth in range(len(path))]
        if path in verdict.not_reshardable:
            verdict.per_process_keys.append(path)
            continue
        verdict.per_process_keys += {keys: None for facts in holders for keys in facts.names}
        if is_everywhere and any(facts.groups for facts in holders):
            groups = verdict.groups[path] = common_groups([facts.groups or [] for facts in holders])
            verdict.per_process_keys += [(*path, "param_groups", i, "params") for i in range(len(groups))]
        verdict.own_values.update(_differing_replicas(holders))

    reshardable = [
        facts for path, holders in by_target.items() if path not in verdict.not_reshardable for facts in holders
    ]
    if clashes := _find_clashes(reshardable):
        more = f" and {len(clashes) - 1} more" if len(clashes) > 1 else ""
        verdict.warnings.append(
            f"The processes have different values for {show(clashes[0])!r}{more}, and a full state keeps only one of "
            "each. Give pipeline stages the names that their layers have in the whole model, or wrap each in `PerProcess`."
        )
    return verdict


def find_non_reshardable_targets(by_target: Mapping[Path, Sequence[TargetFacts]]) -> dict[Path, str]:
    """
    Some state cannot be mapped back to whole parameters, such as 8-bit Adam on a ZeRO partition. Each rank saves its own,
    and it loads only on the same layout. If that is so on one rank, all must save the target in that way.
    """
    reasons = {}
    for path, holders in by_target.items():
        if reason := next((facts.not_reshardable for facts in holders if facts.not_reshardable), None):
            reasons[path] = reason
        elif _differ(facts.quantization for facts in holders):
            reasons[path] = with_advice(at(path, _UNEQUAL_QUANTIZATION))
        elif mixed := [where for where, is_sharded in _differing_replicas(holders).items() if is_sharded]:
            reasons[path] = with_advice(at(mixed[0], _MIXED))
    # Such an optimizer's update depends on a whole partition, so it steps each copy of a shared weight differently.
    # Saving only one of the copies would then not resume exactly.
    if any(by_target[path][0].kind == "optimizer" for path in reasons):
        for path, holders in by_target.items():
            if any(facts.steps_copies for facts in holders):
                reasons.setdefault(path, at(path, _COPIES_DRIFT))
    return reasons


def _differing_replicas(holders: Sequence[TargetFacts]) -> dict[Path, bool]:
    """The outermost places at which the processes' values differ, and whether each has sharded tensors inside."""
    by_path: dict[Path, list[Replica]] = {}
    for facts in holders:
        for path, replica in facts.replicas.items():
            by_path.setdefault(path, []).append(replica)
    differing = {path: found for path, found in by_path.items() if _differ(each.checksum for each in found)}
    return {
        path: any(each.has_sharded_tensors for each in found)
        for path, found in differing.items()
        if not any(path[:depth] in differing for depth in range(len(path)))
    }


def _find_clashes(everything: Iterable[TargetFacts]) -> list[Path]:
    """The places at which two processes have different values, as when every pipeline stage numbers its layers from 0."""
    samples: dict[Path, set[int]] = {}
    for facts in everything:
        for path, sample in facts.unsynchronized.items():
            samples.setdefault(path, set()).add(sample)
    return [path for path, found in samples.items() if len(found) > 1]


class Given(Enum):
    """What a process passed to a load as the state."""

    STATE = auto()
    # A full get returns `{}` on all but the main process.
    EMPTY = auto()
    NONE = auto()


def main_is_source(everyone: Sequence[Given]) -> bool:
    """Whether the main process alone was given the state, and has to send it to the others."""
    lacking = [rank for rank, given in enumerate(everyone) if given is not Given.STATE]
    if lacking == list(range(1, len(everyone))):
        return bool(lacking)
    if 0 < len(lacking) < len(everyone):
        raise ValueError(
            f"No state was passed on {name_processes(lacking)}, but on others. Pass it on the main process alone, with "
            "`None` on all others, or pass it on every process."
        )
    if Given.NONE in everyone:
        raise TypeError("`state_dict` is `None` on the main process, which needs the state to load.")
    return False


@dataclass
class SavedFacts:
    """What one process has read for itself in a load. Each `int` is a checksum."""

    # Which targets the state has something for.
    entries: int
    # The sharded saves that it is from.
    save_ids: tuple[str, ...]
    # Its options and counters, and a sample of its tensors.
    values: int
    # The optimizers' step counts, their groups' learning rates, and their groups' parameters.
    steps: int = 0
    learning_rates: int = 0
    parameters: int = 0
    # Whether the job has a model that no engine shards or keeps equal between the processes.
    has_unmanaged_model: bool = False
    # The sharded saves in whose files some of its tensors still lie.
    folder_ids: tuple[str, ...] = ()


def require_same_save(everyone: Sequence[SavedFacts]) -> list[str]:
    """Raise if the processes' states cannot be from one save. Returns a warning if they only might not be."""
    if _differ(facts.entries for facts in everyone):
        raise StateMismatchError(
            f"The processes were given states with different entries, and nothing was loaded. {ONE_STATE}"
        )
    if _differ(facts.save_ids for facts in everyone) or _differ(f.folder_ids for f in everyone if f.folder_ids):
        raise StateMismatchError(
            "The processes were given sharded dicts from different saves, and nothing was loaded."
        )
    if _differ(facts.steps for facts in everyone):
        raise _different_optimizers("from different steps")
    # Pipeline stages, which have other parameters or no engine that keeps them equal, may each have their own rate.
    are_stages = any(facts.has_unmanaged_model for facts in everyone) or _differ(
        facts.parameters for facts in everyone
    )
    if _differ(facts.learning_rates for facts in everyone) and not are_stages:
        raise _different_optimizers("with different learning rates")
    if _differ(facts.values for facts in everyone):
        return [
            "The processes were given states with different values, and each has loaded its own. If they should "
            "agree, check that each read the same file, or pass the state on the main process alone."
        ]
    return []


def _different_optimizers(difference: str) -> StateMismatchError:
    return StateMismatchError(
        f"The processes were given optimizer states {difference}, and nothing was loaded. Check that each read the "
        f"same file. {ONE_STATE}"
    )


def _differ(values: Iterable[Hashable]) -> bool:
    return len(set(values)) > 1
