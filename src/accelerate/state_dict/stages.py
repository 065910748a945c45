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
"""A call in which pipeline stages each pass their own model, and whatever goes with it."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .engines import engine_class, runtime_for
from .errors import DifferentCallsError
from .format.layout import Path
from .objects.base import PerProcessTarget, Section, Target
from .objects.context import LoadContext
from .objects.model import ModelTarget
from .targets import Targets, open_call
from .transport.call import Call


if TYPE_CHECKING:
    from ..accelerator import Accelerator


class AbsentTarget(Target):
    """Stands for a target that only other processes have, such as their pipeline stage, and takes the same steps."""

    def __init__(self, kind: type[Target], path: Path) -> None:
        super().__init__(None, path)
        self.kind, self.load_order, self.needs_refresh = kind.kind, kind.load_order, kind.needs_refresh

    def check(self, section: Section, ctx: LoadContext) -> None:
        pass

    def check_absent(self, header: dict[str, Any], ctx: LoadContext) -> None:
        pass


def open_call_of_stages(
    accelerator: Accelerator, method: str, options: str, read_arguments: Callable[[Call], Targets]
) -> tuple[Call, Targets]:
    """Like `open_call`, but the targets may differ in that way. The result then has those of all processes."""
    first: list[tuple[Call, Targets]] = []

    def read_first(call: Call) -> Targets:
        first.append((call, read_arguments(call)))
        return first[0][1]

    try:
        return open_call(accelerator, method, options, read_first)
    except DifferentCallsError:
        call, targets = first[0]
        if not _join(targets, call, f"{method}({options})"):
            raise
    call = Call(runtime_for(accelerator), method)
    with call.opening():
        read_arguments(call)
    return call, targets


def _join(targets: Targets, call: Call, options: str) -> bool:
    """
    Runs on every process if their calls differ. If they differ only as those of stages do, add an `AbsentTarget` for
    what the others have and return `True`.
    """
    with call.step():
        models = [*targets.accelerator._models, *targets.models]
        engine = engine_class(targets.accelerator, models)(targets.accelerator, models)
        # Loading a replica or a shard on only some of its processes would go wrong in silence.
        may_differ = isinstance(targets.tree, dict) and all(map(engine.is_unmanaged, models))
        words = targets.words()
        own = pickle.dumps((may_differ, options, {t.path: (type(t), words[t.path]) for t in targets.all}))
    allowed, all_options, kinds = zip(*map(pickle.loads, call.comm.all_gather(own)))
    union = {path: kind for each in kinds for path, kind in each.items()}
    one_sided = {path: union[path][0] for path in union if not all(path in each for each in kinds)}
    if not (all(allowed) and len(set(all_options)) == 1 and ModelTarget in one_sided.values()):
        return False
    if any(each[path] != union[path] for each in kinds for path in each) or any(
        issubclass(kind, PerProcessTarget)
        or any(path[:i] in union or type(path[i]) is not str for i in range(len(path)))
        for path, kind in one_sided.items()
    ):
        return False

    by_path = {target.path: target for target in targets.all}
    for path, kind in one_sided.items():
        if path not in by_path:
            node = targets.tree
            for key in path[:-1]:
                node[key] = node.get(key) or {}
                node = node[key]
            node[path[-1]] = by_path[path] = AbsentTarget(kind, path)
    targets.all, targets.one_sided = [by_path[path] for path in union], list(one_sided)
    return True
