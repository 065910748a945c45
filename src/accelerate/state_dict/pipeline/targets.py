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
"""Works out what was passed to a call: one target, a dict of targets, or everything that the `Accelerator` knows of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from .. import engines
from ..api import ALL, RNGState
from ..format.layout import HEADER, MAX_DEPTH, Path, at, show
from ..format.tree import from_numpy
from ..objects.base import Target
from ..objects.custom import PLAIN_VALUES, CustomTarget, PerProcessCustomTarget, StepTarget, ValueTarget, is_plain
from ..objects.dataloader import DataLoaderTarget
from ..objects.model import ModelTarget
from ..objects.optimizer import OptimizerTarget
from ..objects.rng import GeneratorTarget, RNGTarget
from ..objects.scaler import ScalerTarget
from ..objects.scheduler import SchedulerTarget
from ..transport.call import Call
from .stages import CallFacts, join_calls


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# The targets, nested as their state will be.
Node: TypeAlias = "Target | dict[Any, Node] | list[Node] | None"

# The first that takes an object is its kind.
_KINDS: list[type[Target]] = [
    DataLoaderTarget,
    ModelTarget,
    OptimizerTarget,
    SchedulerTarget,
    ScalerTarget,
    RNGTarget,
    GeneratorTarget,
    PerProcessCustomTarget,
    CustomTarget,
]


def open_call(
    accelerator: Accelerator, method: str, options: Mapping[str, object], obj: Any, check_arguments: Callable[[], None]
) -> tuple[Call, Targets]:
    """Start a call on every process, and make sure that it is the same call. A bad argument raises on all."""
    call = Call(engines.runtime_for(accelerator), method)
    options_in_words = ", ".join(f"{name}={value!r}" for name, value in options.items())
    with call.opening() as step:
        check_arguments()
        targets = Targets(obj, accelerator)
        step.compare = f"{targets.in_words()}, {options_in_words}"

    # Calls that differ are a mistake, unless pipeline stages are each passing their own model.
    if step.differs:
        everyone = call.exchange(lambda: targets.facts(method, options_in_words))
        with call.step():
            targets.add_absent(*join_calls(everyone))
    return call, targets


def kind_of(obj: Any) -> type[Target] | None:
    return next((kind for kind in _KINDS if kind.takes(obj)), None)


class AbsentTarget(Target):
    """Stands for a target that only other processes have, such as their pipeline stage, so that all take its steps."""

    def __init__(self, kind: type[Target], path: Path) -> None:
        super().__init__(None, path)
        self.kind, self.load_order, self.needs_refresh = kind.kind, kind.load_order, kind.needs_refresh


class Targets:
    """The objects of one call, each wrapped in the `Target` of its kind."""

    def __init__(self, obj: Any, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.is_everything = obj is ALL
        self.tree = _everything(accelerator) if self.is_everything else _resolve(obj, ())
        # The targets that this process passed.
        self.own = list(targets_in(self.tree))
        self.models = [target.obj for target in self.own if isinstance(target, ModelTarget)]
        # Those of all processes, in one order. Here and in `tree`, an `AbsentTarget` stands for what only others passed.
        self.all = self.own
        # The paths of the targets that some processes have and others do not.
        self.on_some_ranks: list[Path] = []

    def in_words(self) -> str:
        words = ", ".join(self._words().values())
        return words if isinstance(self.tree, Target) else f"{{{words}}}"

    def _words(self) -> dict[Path, str]:
        accelerator = self.accelerator
        # Two models of one class are told apart by the order in which they were prepared.
        lists = (accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._dataloaders)
        numbers = {id(obj): f" {number}" for objects in lists for number, obj in enumerate(objects)}
        return {target.path: at(target.path, target.kind + numbers.get(id(target.obj), "")) for target in self.own}

    def facts(self, method: str, options: str) -> CallFacts:
        models = [*self.accelerator._models, *self.models]
        engine = engines.engine_class(self.accelerator, models)(self.accelerator, models)
        # Loading a replica or a shard on only some of its processes would go wrong in silence.
        may_differ = isinstance(self.tree, dict) and all(map(engine.is_unmanaged, models))
        kinds = {target.path: type(target) for target in self.own}
        return CallFacts(method, options, self.in_words(), may_differ, kinds, self._words())

    def add_absent(self, kinds: Mapping[Path, type[Target]], on_some_ranks: list[Path]) -> None:
        """`kinds` are the targets of all processes together."""
        own = {target.path: target for target in self.own}
        self.all = [own.get(path) or AbsentTarget(kind, path) for path, kind in kinds.items()]
        self.on_some_ranks = on_some_ranks
        for target in self.all:
            if target.path not in own:
                self.tree = _with_target(self.tree, target.path, target)

    def values(self, loaded: Mapping[Path, Any]) -> dict[Any, Any]:
        """The plain values, where they stand among the targets. One that was not `loaded` is as it was passed."""
        return (_values(self.tree, (), loaded) or {}) if isinstance(self.tree, dict) else {}


def targets_in(node: Node) -> Iterator[Target]:
    if isinstance(node, Target):
        yield node
    elif node is not None:
        for child in node.values() if isinstance(node, dict) else node:
            yield from targets_in(child)


def has_only_values(node: Node) -> bool:
    return isinstance(node, dict) and all(isinstance(target, ValueTarget) for target in targets_in(node))


def _everything(accelerator: Accelerator) -> Node:
    prepared = {
        "models": accelerator._models,
        "optimizers": engines.engine_class(accelerator).prepared_optimizers(accelerator),
        "schedulers": accelerator._schedulers,
        "dataloaders": accelerator._dataloaders,
        "custom": accelerator._custom_objects,
    }
    return {
        **{key: [_resolve(obj, (key, i)) for i, obj in enumerate(objects)] for key, objects in prepared.items()},
        "scaler": ScalerTarget(accelerator.scaler, ("scaler",)),
        "rng": RNGTarget(RNGState(), ("rng",)),
        "step": StepTarget(accelerator, ("step",)),
    }


def _resolve(obj: Any, path: Path) -> Node:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"{show(path[:6])}/...: the targets are nested more than {MAX_DEPTH} deep, or in a cycle.")
    if kind := kind_of(obj):
        return kind(obj, path)
    if isinstance(obj, Mapping):
        if HEADER in obj:
            raise ValueError(at(path, f"The key {HEADER!r} is reserved. Is this a state, where targets should be?"))
        return {key: _resolve(value, (*path, key)) for key, value in obj.items()}
    if path and isinstance(obj, (list, tuple)):
        # A list of plain values is one value, since a history grows. A list of `None` only passes over targets.
        if is_plain(obj) and not (obj and all(item is None for item in obj)):
            return ValueTarget(obj, path)
        return [_resolve(value, (*path, i)) for i, value in enumerate(obj)]
    if path and obj is None:
        return None
    if path and isinstance(from_numpy(obj), PLAIN_VALUES):
        return ValueTarget(obj, path)
    found = f"The class `{obj.__name__}`" if isinstance(obj, type) else f"A `{type(obj).__name__}`"
    kinds = ", ".join(kind.passed_as for kind in _KINDS if kind.passed_as)
    advice = f"Pass {kinds}, or a dict of these. A dict may also hold bools, numbers, strings and `None`."
    raise TypeError(at(path, f"{found} is not a target. {advice}"))


def _with_target(node: Node, path: Path, target: Target) -> Node:
    """A copy of the nested dicts `node`, with `target` at `path`."""
    if not path:
        return target
    children = node if isinstance(node, dict) else {}
    return {**children, path[0]: _with_target(children.get(path[0]), path[1:], target)}


def _values(node: Node, path: Path, loaded: Mapping[Path, Any]) -> Any:
    if isinstance(node, dict):
        keys = [*node, *(where[-1] for where in loaded if where[:-1] == path)]
        values = {key: _values(node.get(key), (*path, key), loaded) for key in keys}
        found = {key: value for key, value in values.items() if value is not None}
        # A dict that has only other kinds of target is left out.
        return found if found or not node else None
    if isinstance(node, list):
        items = [_values(child, (*path, i), loaded) for i, child in enumerate(node)]
        return items if any(item is not None for item in items) else None
    return loaded.get(path, node.obj if isinstance(node, ValueTarget) else None)
