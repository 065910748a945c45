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
What to do when the processes do not hold the same state. Pipeline stages have other parameters, and the state is their
union. Where processes have other values under one name, only one can be kept, and the user is told.
"""

from __future__ import annotations

import pickle
from typing import Any

from ..engines.nesting import WRAPPER
from ..format.layout import Path, at, show
from ..format.sample import sample
from ..format.tree import find, rebuild
from ..geometry.shard import Shard
from ..objects.base import Target
from ..objects.custom import CustomTarget
from ..objects.model import ModelTarget
from ..objects.optimizer import OptimizerTarget
from ..objects.optimizer.live import MASTERS
from ..objects.scheduler import SchedulerTarget
from ..stages import AbsentTarget, open_call_of_stages
from ..transport.result import shards_of
from .base import BaseGet
from .groups import align_groups


class StagesGet(BaseGet):
    open_call = staticmethod(open_call_of_stages)

    def describe_node(self, node: Any) -> Any:
        if isinstance(node, dict):
            node = {key: child for key, child in node.items() if not isinstance(child, AbsentTarget)}
        return super().describe_node(node)

    def compared(self) -> list[Target]:
        return self.targets.all

    def summary(self) -> str:
        return Holdings(self).summary

    def settle(self, differs: bool) -> None:
        """Takes the place of the refusal in `BaseGet`."""
        if differs:
            with self.call.step():
                holdings = Holdings(self)
            holdings.compare()


class Holdings:
    """What this process has of the state, in a form that can be compared with the others'."""

    def __init__(self, ctx: StagesGet) -> None:
        self.ctx, targets, described = ctx, ctx.targets, ctx.state
        # The dicts and lists in which stages have different names.
        self.named: list[Path] = [path[:i] for path in targets.one_sided for i in range(len(path))]
        # What no engine keeps equal between the processes.
        self.values: dict[Path, Any] = {}
        self.custom: dict[Target, str] = {}
        unsynchronized = any(map(ctx.engine.is_unmanaged, ctx.engine.models)) and not ctx.runtime.is_lazy
        is_split = any(map(ctx.engine.is_model_parallel, ctx.engine.models))
        # The parameter groups of each optimizer for which the engine may have left other groups on each process.
        self.groups: dict[Path, list[Any]] = {}
        for target in ctx.compared():
            path, state = target.path, find(described, target.path)
            if type(target) is CustomTarget and path not in targets.one_sided:
                # An average of parameters that the engine shows as flat slices is a slice too, and nothing marks it.
                self.custom[target] = repr(_keys(state)) + (sample(state) if ctx.engine.shows_slices else "")
            elif isinstance(target, SchedulerTarget) and is_split:
                # Stages may have their own learning rates, and a scheduler keeps a copy of those.
                self.values[path] = [state]
            elif isinstance(target, ModelTarget):
                self.named.append(path)
                if unsynchronized and ctx.engine.is_unmanaged(target.obj):
                    names = ctx.index(target.obj).parameters
                    self.values.update({(*path, name): value for name, value in state.items() if name in names})
            elif isinstance(target, OptimizerTarget) and isinstance(groups := find(state, ("param_groups",)), list):
                self.named += [(*path, "state"), *((*path, "param_groups", i, "params") for i in range(len(groups)))]
                if MASTERS in state:
                    self.named.append((*path, MASTERS))
                if is_split and path not in targets.one_sided:
                    self.groups[path] = groups
                if shards_of(state.get(WRAPPER)) and path not in targets.one_sided:
                    # A wrapper's own tensors have no names to be joined by.
                    values = sample(state[WRAPPER]) if unsynchronized else ""
                    self.custom[target] = repr([group["params"] for group in groups]) + values
                if unsynchronized:
                    self.values.update({(*path, "state", name): slots for name, slots in state["state"].items()})
                    self.values[(*path, "param_groups")] = [{**group, "params": None} for group in groups]
        self.named = [path for path in self.named if path not in ctx.scattered]
        options = [_plain(value) for value in self.values.values() if isinstance(value, list)]
        keys = [list(find(described, path)) for path in self.named]
        self.summary = repr([keys, options, list(self.custom.values())]) + sample(self.values)

    def compare(self) -> None:
        """Runs on every process, if their summaries differ."""
        ctx, call = self.ctx, self.ctx.call
        for path, groups in self.groups.items():
            align_groups(groups, call)
            self.named += [(*path, "param_groups", i, "params") for i in range(len(groups))]
        with call.step():
            own = pickle.dumps((self.named, {path: sample(v) + _plain(v) for path, v in self.values.items()}))
        named: dict[Path, None] = {}
        first: dict[Path, str] = {}
        clashes: dict[Path, None] = {}
        for paths, values in map(pickle.loads, call.comm.gather(own)):
            named.update(dict.fromkeys(paths))
            clashes.update({path: None for path, value in values.items() if first.setdefault(path, value) != value})
        named, clashes = pickle.loads(call.comm.broadcast(pickle.dumps((named, clashes))))

        ctx.scattered += named
        if clashes:
            ctx.warnings.append(
                f"The processes have different values for {show(next(iter(clashes)))!r}"
                f"{f' and {len(clashes) - 1} more' * (len(clashes) > 1)}, and a full state keeps only one of each. Give "
                "pipeline stages the names that their layers have in the whole model, or wrap each in `PerProcess`."
            )
        for target, summary in self.custom.items():
            if call.differs(summary):
                ctx.warnings.append(
                    at(
                        target.path,
                        f"This `{type(target.obj).__name__}` holds other tensors on each process, as a pipeline stage "
                        "or a copy of FSDP1 or ZeRO-3 parameters does, and a full state keeps only the main process's. "
                        "Wrap it in `PerProcess`.",
                    )
                )


def _keys(state: Any) -> list[Path]:
    """Where `state` has tensors. Lists are left out, since a history may be of any length."""
    paths: list[Path] = []
    rebuild(state, lambda value, path: paths.append(path) if isinstance(value, Shard) else None)
    return [path for path in paths if all(type(key) is str for key in path)]


def _plain(value: Any) -> str:
    return repr(rebuild(value, lambda *_: None))
