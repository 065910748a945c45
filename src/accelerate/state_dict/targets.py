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
"""What was passed: a target, a dict of targets, or everything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import engines
from .api import ALL, RNGState
from .format.layout import HEADER, MAX_DEPTH, Path, at, show
from .format.tree import from_numpy
from .objects.base import Target
from .objects.custom import PLAIN_VALUES, CustomTarget, PerProcessCustomTarget, StepTarget, ValueTarget
from .objects.dataloader import DataLoaderTarget
from .objects.model import ModelTarget
from .objects.optimizer import OptimizerTarget
from .objects.rng import GeneratorTarget, RNGTarget
from .objects.scaler import ScalerTarget
from .objects.scheduler import SchedulerTarget
from .transport.call import Call


if TYPE_CHECKING:
    from ..accelerator import Accelerator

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


def kind_of(obj: Any) -> type[Target] | None:
    return next((kind for kind in _KINDS if kind.takes(obj)), None)


class Targets:
    """`tree` has the shape of the state: dicts and lists, with a `Target` or `None` at each end."""

    def __init__(self, obj: Any, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.is_everything = obj is ALL
        if self.is_everything:
            obj = {
                "models": accelerator._models,
                "optimizers": engines.engine_class(accelerator).prepared_optimizers(accelerator),
                "schedulers": accelerator._schedulers,
                "dataloaders": accelerator._dataloaders,
                "custom": accelerator._custom_objects,
                "scaler": ScalerTarget(accelerator.scaler, ("scaler",)),
                "rng": RNGState(),
                "step": StepTarget(accelerator, ("step",)),
            }
        self.tree = _resolve(obj, ())
        self.all = list(leaves(self.tree))
        self.models = [target.obj for target in self.all if target.kind == "model"]
        # The paths of the targets that some processes have and others do not.
        self.one_sided: list[Path] = []

    def words(self) -> dict[Path, str]:
        accelerator = self.accelerator
        # Two models of one class are told apart by the order in which they were prepared.
        lists = (accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._dataloaders)
        numbers = {id(obj): f" {number}" for objects in lists for number, obj in enumerate(objects)}
        return {target.path: at(target.path, target.kind + numbers.get(id(target.obj), "")) for target in self.all}

    def signature(self) -> str:
        """The targets in words, to compare between processes."""
        words = ", ".join(self.words().values())
        return words if isinstance(self.tree, Target) else f"{{{words}}}"

    def values(self, loaded: Mapping[Path, Any]) -> dict[Any, Any]:
        """The plain values, where they stand among the targets. One that was not `loaded` is as it was passed."""
        return (_values(self.tree, loaded) or {}) if isinstance(self.tree, dict) else {}


def open_call(
    accelerator: Accelerator, method: str, options: str, read_arguments: Callable[[Call], Targets]
) -> tuple[Call, Targets]:
    """Start a call on every process, and make sure that it is the same call."""
    call = Call(engines.runtime_for(accelerator), method)
    with call.opening():
        targets = read_arguments(call)
        call.signature = f"{targets.signature()}, {options}"
    return call, targets


def _resolve(obj: Any, path: Path) -> Any:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"{show(path[:6])}/...: the targets are nested more than {MAX_DEPTH} deep, or in a cycle.")
    if isinstance(obj, Target):
        return obj
    if kind := kind_of(obj):
        return kind(obj, path)
    if isinstance(obj, Mapping):
        if HEADER in obj:
            raise ValueError(at(path, f"The key {HEADER!r} is reserved. Is this a state, where targets should be?"))
        return {key: _resolve(value, (*path, key)) for key, value in obj.items()}
    if path and isinstance(obj, (list, tuple)):
        return [_resolve(value, (*path, i)) for i, value in enumerate(obj)]
    if path and obj is None:
        return None
    if path and isinstance(from_numpy(obj), PLAIN_VALUES):
        return ValueTarget(obj, path)
    found = f"The class `{obj.__name__}`" if isinstance(obj, type) else f"A `{type(obj).__name__}`"
    kinds = ", ".join(kind.passed_as for kind in _KINDS if kind.passed_as)
    advice = f"Pass {kinds}, or a dict of these. A dict may also hold bools, numbers, strings and `None`."
    raise TypeError(at(path, f"{found} is not a target. {advice}"))


def leaves(node: Any) -> Iterator[Target]:
    if isinstance(node, Target):
        yield node
    elif node is not None:
        for child in node.values() if isinstance(node, dict) else node:
            yield from leaves(child)


def _values(node: Any, loaded: Mapping[Path, Any]) -> Any:
    if isinstance(node, dict):
        return {key: value for key, child in node.items() if (value := _values(child, loaded)) is not None} or None
    if isinstance(node, list):
        values = [_values(child, loaded) for child in node]
        return values if any(value is not None for value in values) else None
    return loaded.get(node.path, node.obj) if isinstance(node, ValueTarget) else None
