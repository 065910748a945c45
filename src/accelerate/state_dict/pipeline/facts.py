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
What each process tells the others, so that `agree.py` and `stages.py` can compare them.

Facts are small: names, checksums and samples, and never a tensor. Nothing here communicates.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..format.layout import HEADER, Path, show
from ..format.sample import plain_part, sample
from ..format.subclass import layout
from ..format.tree import find
from ..format.values import as_number
from ..objects.base import Target
from ..objects.context import Described, GetContext, LoadContext
from ..objects.custom import StepTarget, ValueTarget
from ..objects.model import ModelTarget
from ..objects.optimizer import MASTERS, OptimizerTarget
from ..objects.report import Report
from ..objects.scaler import ScalerTarget
from ..objects.scheduler import SchedulerTarget
from ..transport.call import checksum
from .agree import Given, Replica, SavedFacts, TargetFacts
from .saved import SavedState, is_empty
from .stages import ReportFacts, group_of
from .targets import Targets


def described_facts(
    parts: Mapping[Target, Described], replicas: Mapping[Target, dict[Path, Replica]], ctx: GetContext, thorough: bool
) -> dict[Path, TargetFacts]:
    """
    The facts about each target of a get. Every get takes the quick ones, which only have to show that something
    differs. The `thorough` ones also say what does, and cost a sample of every parameter that no engine keeps equal.
    """
    engine = ctx.engine
    # A lazy device would compile a graph for each sample.
    may_drift = any(map(engine.is_unmanaged, engine.models)) and not ctx.runtime.is_lazy
    is_model_parallel = any(map(engine.is_model_parallel, engine.models))
    everything = {}
    for target, part in parts.items():
        path, state = target.path, part.state
        facts = everything[path] = TargetFacts(target.kind, part.not_reshardable)
        if part.not_reshardable:
            continue
        facts.quantization, facts.replicas = _quantization(path, ctx), replicas[target]
        # The dicts and lists that are keyed by parameter name, and the values that no engine keeps equal.
        by_name: list[Path] = []
        unsynchronized: dict[Path, Any] = {}

        if isinstance(target, ModelTarget):
            by_name = [()]
            facts.steps_copies = thorough and engine.steps_copies(target.obj)
            if may_drift and engine.is_unmanaged(target.obj):
                parameters = ctx.index(target.obj).parameters
                unsynchronized = {(name,): value for name, value in state.items() if name in parameters}
        elif isinstance(target, OptimizerTarget):
            groups = state["param_groups"]
            by_name = [("state",), *(("param_groups", i, "params") for i in range(len(groups)))]
            if MASTERS in state:
                by_name.append((MASTERS,))
            if is_model_parallel:
                facts.groups = list(map(group_of, groups))
            if may_drift:
                unsynchronized = {("state", name): slots for name, slots in state["state"].items()}
                unsynchronized[("param_groups",)] = [{**group, "params": None} for group in groups]

        # Where the engine has already said that the keys differ, as FSDP1 does for slots, that is no news.
        by_name = [keys for keys in by_name if (*path, *keys) not in part.per_process_keys]
        facts.names = {(*path, *keys): checksum(repr(list(find(state, keys)))) for keys in by_name}
        if thorough:
            facts.unsynchronized = {(*path, *keys): _fingerprint(value) for keys, value in unsynchronized.items()}
        elif unsynchronized:
            facts.unsynchronized = {path: _fingerprint(unsynchronized)}
    return everything


def _fingerprint(value: Any) -> int:
    return checksum(sample(value) + plain_part(value))


def _quantization(path: Path, ctx: GetContext) -> int:
    """What the pieces of each sharded tensor subclass under `path` must have in common, to be pieces of one tensor."""
    found = {where: each for where, each in ctx.distributed_composites.items() if where[: len(path)] == path}
    settings = [(where, c.kind, c.shape, c.stride, c.dtype, c.context, layout(c)) for where, c in found.items()]
    # The sample is of the parts that each process has whole, such as a table of codes. Only one copy of those is stored.
    return checksum(repr(settings) + sample(found))


def given(state: Any) -> Given:
    if state is None:
        return Given.NONE
    return Given.EMPTY if is_empty(state) else Given.STATE


def saved_facts(saved: SavedState, targets: Targets, ctx: LoadContext, thorough: bool) -> SavedFacts:
    """
    The facts about the state that this process has read for itself. Tensors that still lie in the files of a sharded
    save are vouched for by its id. Only the `thorough` facts sample them too, for when a process has already read some.
    """
    states = saved.shared_sections(targets)

    def of_kind(*kinds: type[Target]) -> list[Any]:
        return [state for target, state in states.items() if isinstance(target, kinds)]

    # The checks have not run yet, so the state may be damaged in any way.
    groups = [group for state in of_kind(OptimizerTarget) for group in _items(find(state, ("param_groups",)))]
    options = [{**group, "params": None, "param_names": None} for group in groups if isinstance(group, Mapping)]
    values = repr(_numbers_and_strings([options, of_kind(SchedulerTarget, ScalerTarget, StepTarget)]))
    entries = checksum(repr([[target.path for target in states], saved.empty_targets]))
    if saved.save_ids:
        # The id of a sharded save proves more than a sample could. Only plain values may have been edited since.
        return SavedFacts(entries, tuple(saved.save_ids), checksum(values))
    weights = of_kind(ModelTarget, OptimizerTarget)
    values += sample(weights, skip_files=bool(saved.folder_ids) and not thorough) + repr(
        _numbers_and_strings(of_kind(ValueTarget))
    )
    return SavedFacts(
        entries,
        save_ids=(),
        folder_ids=tuple(sorted(saved.folder_ids)),
        values=checksum(values),
        steps=checksum(repr(list(map(_latest_step, of_kind(OptimizerTarget))))),
        learning_rates=checksum(repr([as_number(find(group, ("lr",))) for group in groups])),
        parameters=checksum(repr([find(group, ("params",)) for group in groups])),
        has_unmanaged_model=any(map(ctx.engine.is_unmanaged, ctx.engine.models)),
    )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else ()


def _numbers_and_strings(state: Any) -> Any:
    """Any other object might print its address, which no two processes share."""
    if isinstance(state, Mapping):
        return [_numbers_and_strings(value) for key, value in state.items() if key != HEADER]
    if isinstance(state, (list, tuple)):
        return list(map(_numbers_and_strings, state))
    return state if isinstance(state, str) else as_number(state)


def _latest_step(optimizer_state: Any) -> float:
    slots = find(optimizer_state, ("state",))
    steps = [as_number(find(entry, ("step",))) for entry in slots.values()] if isinstance(slots, Mapping) else []
    return max((float(step) for step in steps if step is not None), default=0.0)


def verdict_of_checks(planned: Iterable[Target], report: Report) -> str:
    """The outcome of a load's checks, which is the same on every process unless they hold different parameters."""
    return repr([report.result.missing_keys, report.result.unexpected_keys, [target.path for target in planned]])


def report_facts(planned: Iterable[Target], report: Report) -> ReportFacts:
    result = report.result
    saved_names = {show((*path, name)) for path, names in report.names.items() for name in names}
    return ReportFacts(
        planned=[target.path for target in planned],
        has_problems=bool(report.problems),
        missing=dict.fromkeys(result.missing_keys),
        unexpected=dict.fromkeys(result.unexpected_keys),
        used=saved_names - set(result.unexpected_keys),
        keyed_by_name=tuple(show((*path, "")) for path in report.names),
        matched=report.matched,
    )
