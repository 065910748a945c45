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
Keeps each process's own copy of what is usually the same on all, wherever it is not.

The layout has one place for a custom object, a buffer, a scheduler or a plain value. But a replay buffer, the statistics
of a batch norm or a running loss differ between processes, and nothing marks them. So a get compares their checksums.
The layout keeps the main process's value, and the header gets everyone's:

    header["per_process"] = {"process_0": ((path, value), ...), "process_1": ...}

A load on as many processes puts each one's values back in their places, before any target sees the state.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..engines.nesting import WRAPPER
from ..errors import StateMismatchError
from ..format.fingerprint import Fingerprint
from ..format.layout import HEADER, Path, at, process_key
from ..format.tree import find, is_composite, rebuild
from ..geometry.shard import Shard
from ..objects.base import Section, Target
from ..objects.context import Context, Described
from ..objects.custom import CustomTarget, ValueTarget
from ..objects.model import ModelTarget
from ..objects.optimizer import OptimizerTarget
from ..objects.scheduler import SchedulerTarget
from ..torch_adapter import EXTRA_STATE
from ..transport.result import shards_of
from .agree import Replica


PER_PROCESS = "per_process"

# For each path at which the processes differed: the value of each rank that had one, starting with the lowest rank.
OwnValues = dict[Path, dict[int, Any]]


def replicas_of(target: Target, described: Described, ctx: Context) -> dict[Path, Replica]:
    """A checksum for each part of the target's state that no engine shards or keeps equal."""

    def without_dtensors(value: Any, path: Path) -> Any:
        # One process may hold all of a small DTensor, so its shard alone does not show that it is sharded.
        is_dtensor = path in described.placements or path in ctx.distributed_composites
        return Shard(value.shape, value.dtype) if is_dtensor else value

    def checksums(value: Any, path: Path) -> dict[Path, Replica]:
        return _checksums(rebuild(value, without_dtensors, path, stop=is_composite), path, ctx.rank)

    state = described.state
    if isinstance(target, (CustomTarget, SchedulerTarget, ValueTarget)):
        return checksums(state, target.path)
    keys: list[str] = []
    if isinstance(target, OptimizerTarget) and WRAPPER in state:
        keys = [WRAPPER]
    elif isinstance(target, ModelTarget) and target.path:
        # The state of a model that is passed alone is its weights, as other libraries take them, and has no header.
        is_distributed = ctx.engine.tensors.is_distributed
        buffers = {name for name, buffer in ctx.index(target.obj).buffers.items() if not is_distributed(buffer)}
        keys = [name for name in state if name in buffers or name.endswith(EXTRA_STATE)]
    return {path: each for key in keys for path, each in checksums(state[key], (*target.path, key)).items()}


def _checksums(value: Any, path: Path, rank: int) -> dict[Path, Replica]:
    """Parts are compared one by one, so that a timestamp beside a large average does not store that average many times."""
    shards = [shard for shard, _ in shards_of(value)]
    is_sharded = not all(shard.is_whole for shard in shards)
    # A list is one value, since a history may be of any length. Only tensors that have to be gathered split it up.
    if (isinstance(value, dict) and shards) or (isinstance(value, list) and is_sharded):
        children = value if isinstance(value, dict) else dict(enumerate(value))
        found = {path: Replica(Fingerprint(sorted(map(repr, children))).of_everything, is_sharded)}
        for key, child in children.items():
            found.update(_checksums(child, (*path, key), rank))
        return found
    fingerprint = Fingerprint(value)
    # What cannot be compared to the end counts as different on each process, since that loses nothing.
    return {path: Replica(fingerprint.of_everything if fingerprint.is_complete else -1 - rank, is_sharded)}


def add_own_values(described: Described, paths: Iterable[Path], ctx: Context) -> None:
    """Add this process's values at `paths` to the header. They are the layout's own shards, so none is stored twice."""
    if not isinstance(described.state, Mapping):
        raise TypeError(
            "This object's state differs between the processes, and is not a dict, so it has no place for their values. "
            "Pass the object in a dict of targets."
        )
    own = tuple((path, find(described.state, path)) for path in paths)
    header = {"num_processes": ctx.size, **described.state.get(HEADER, {}), PER_PROCESS: {process_key(ctx.rank): own}}
    described.state = {**described.state, HEADER: header}
    described.per_process_keys.append((HEADER, PER_PROCESS))


def take_own_values(state: Mapping[Any, Any], path: Path) -> tuple[dict[Any, Any], OwnValues]:
    """
    Undoes `add_own_values`, for the saved `state` at `path`. An entry that the user has edited since is left out of the
    values, so that the edit goes for every process.
    """
    header, found = dict(state[HEADER]), OwnValues()
    try:
        by_process = header.pop(PER_PROCESS)
        for rank in range(header["num_processes"]):
            for keys, value in by_process.get(process_key(rank), ()):
                found.setdefault(tuple(keys), {})[rank] = value
    except (TypeError, ValueError, LookupError, AttributeError):
        raise StateMismatchError(at((*path, HEADER, PER_PROCESS), "is damaged.")) from None
    # A custom object that was passed alone got a header only for these values, and that header has no version.
    rest = {**state, HEADER: header} if "version" in header else {k: v for k, v in state.items() if k != HEADER}

    def is_unedited(keys: Path, first: Any) -> bool:
        value = find(rest, keys)
        if value is first:
            return True
        now, then = Fingerprint(value), Fingerprint(first)
        return now.of_everything == then.of_everything or not (now.is_complete or then.is_complete)

    return rest, {(*path, *keys): ranks for keys, ranks in found.items() if is_unedited(keys, ranks[min(ranks)])}


def differences(target: Target, own_values: OwnValues, ctx: Context) -> dict[Path, bool]:
    """
    For a load on another number of processes, where the main process's values have to do for all: the places at which
    `target` differed, and whether its tensors did. Buffers are left out, since DDP gives all the main process's too.
    """
    if isinstance(target, (ModelTarget, ValueTarget)):
        return {}
    buffers = [item for model in ctx.engine.models for item in ctx.index(model).buffers.items()]

    def is_copy_of_buffer(path: Path, value: Any) -> bool:
        # An average of the model keeps its copy of a buffer under that buffer's name.
        key, shape = f".{path[-1]}" if path else "", getattr(value, "shape", None)
        return any(key.endswith(f".{name}") and shape == buffer.shape for name, buffer in buffers)

    return {
        path: len({tuple(Fingerprint(value).of_tensors) for value in ranks.values()}) > 1
        for path, ranks in own_values.items()
        if path[: len(target.path)] == target.path and not is_copy_of_buffer(path, ranks[min(ranks)])
    }


def section_of(path: Path, sections: Mapping[Path, Section]) -> Path | None:
    """The path of the section that the value at `path` is in, if that is being loaded."""
    return next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in sections), None)


def apply_own_values(sections: dict[Path, Section], own_values: OwnValues, rank: int) -> None:
    """Put this process's values into `sections`, in place of the main process's."""
    for path, ranks in own_values.items():
        owner = section_of(path, sections)
        if owner is None or rank not in ranks:
            continue
        if path == owner:
            sections[owner] = sections[owner]._replace(state=ranks[rank])
        else:
            find(sections[owner].state, path[len(owner) : -1])[path[-1]] = ranks[rank]
