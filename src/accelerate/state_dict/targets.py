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

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..data_loader_state.checkpoint import is_dataloader
from ..scheduler import AcceleratedScheduler
from .api import ALL, PerProcess, RNGState, has_state
from .engines import engine_class
from .errors import DifferentCallsError
from .format.layout import HEADER, MAX_DEPTH, Path, at, show
from .format.tree import from_numpy
from .objects.base import AbsentTarget, PerProcessTarget, Target
from .objects.custom import PLAIN_VALUES, CustomTarget, PerProcessCustomTarget, StepTarget, ValueTarget
from .objects.dataloader import DataLoaderTarget
from .objects.model import ModelTarget
from .objects.optimizer import OptimizerTarget
from .objects.rng import GeneratorTarget, RNGTarget
from .objects.scaler import ScalerTarget
from .objects.scheduler import SchedulerTarget
from .transport import runtime_for
from .transport.call import Call


if TYPE_CHECKING:
    from ..accelerator import Accelerator

_KINDS: list[tuple[Any, type[Target]]] = [
    (nn.Module, ModelTarget),
    (torch.optim.Optimizer, OptimizerTarget),
    ((AcceleratedScheduler, torch.optim.lr_scheduler.LRScheduler), SchedulerTarget),
    (torch.amp.GradScaler, ScalerTarget),
    (RNGState, RNGTarget),
    (torch.Generator, GeneratorTarget),
    (PerProcess, PerProcessCustomTarget),
]


def kind_of(obj: Any) -> type[Target] | None:
    if is_dataloader(obj):
        return DataLoaderTarget
    for types, kind in _KINDS:
        if isinstance(obj, types):
            return kind
    # DeepSpeed's wrappers are not torch optimizers. As custom objects they would give one process's partition.
    if any(cls.__module__ == "deepspeed.runtime.base_optimizer" for cls in type(obj).__mro__):
        return OptimizerTarget
    return CustomTarget if has_state(obj) and not isinstance(obj, type) else None


class Targets:
    """`tree` has the shape of the state: dicts and lists, with a `Target` or `None` at each end."""

    def __init__(self, obj: Any, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.is_everything = obj is ALL
        if self.is_everything:
            obj = {
                "models": accelerator._models,
                "optimizers": engine_class(accelerator).prepared_optimizers(accelerator),
                "schedulers": accelerator._schedulers,
                "dataloaders": accelerator._dataloaders,
                "custom": accelerator._custom_objects,
                "scaler": ScalerTarget(accelerator.scaler, ("scaler",)),
                "rng": RNGState(),
                "step": StepTarget(accelerator, ("step",)),
            }
        self.tree = _resolve(obj, ())
        self.all = list(leaves(self.tree))
        self.models = [target.obj for target in self.all if isinstance(target, ModelTarget)]
        # The paths of the targets that some processes have and others do not.
        self.one_sided: list[Path] = []

    def _words(self) -> dict[Path, str]:
        accelerator = self.accelerator
        # Two models of one class are told apart by the order in which they were prepared.
        lists = (accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._dataloaders)
        numbers = {id(obj): f" {number}" for objects in lists for number, obj in enumerate(objects)}
        return {target.path: at(target.path, target.kind + numbers.get(id(target.obj), "")) for target in self.all}

    def signature(self) -> str:
        """The targets in words, to compare between processes."""
        words = ", ".join(self._words().values())
        return words if isinstance(self.tree, Target) else f"{{{words}}}"

    def join(self, call: Call, options: str) -> bool:
        """
        Runs on every process if their calls differ. Pipeline stages may: each passes its own model, and whatever goes
        with it. If that is the only difference, add an `AbsentTarget` for what the others have and return `True`.
        """
        with call.step():
            models = [*self.accelerator._models, *self.models]
            engine = engine_class(self.accelerator, models)(self.accelerator, models)
            # Loading a replica or a shard on only some of its processes would go wrong in silence.
            may_differ = isinstance(self.tree, dict) and all(map(engine.is_bare, models))
            words = self._words()
            own = pickle.dumps((may_differ, options, {t.path: (type(t), words[t.path]) for t in self.all}))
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

        by_path = {target.path: target for target in self.all}
        for path, kind in one_sided.items():
            if path not in by_path:
                node = self.tree
                for key in path[:-1]:
                    node[key] = node.get(key) or {}
                    node = node[key]
                node[path[-1]] = by_path[path] = AbsentTarget(kind, path)
        self.all, self.one_sided = [by_path[path] for path in union], list(one_sided)
        return True

    def values(self, loaded: Mapping[Path, Any]) -> dict[Any, Any]:
        """The plain values, where they stand among the targets. One that was not `loaded` is as it was passed."""
        return (_values(self.tree, loaded) or {}) if isinstance(self.tree, dict) else {}


def open_call(
    accelerator: Accelerator, method: str, options: str, read_arguments: Callable[[Call], Targets]
) -> tuple[Call, Targets]:
    """Start a call on every process, and make sure that it is the same call."""
    call = Call(runtime_for(accelerator), method)
    try:
        with call.opening():
            targets = read_arguments(call)
            call.signature = f"{targets.signature()}, {options}"
    except DifferentCallsError:
        if not targets.join(call, f"{method}({options})"):
            raise
        call = Call(runtime_for(accelerator), method)
        with call.opening():
            read_arguments(call)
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
    raise TypeError(
        at(
            path,
            f"{found} is not a target. Pass a model, optimizer, scheduler, prepared dataloader, `GradScaler`, "
            "`torch.Generator`, `RNGState()`, an object with `state_dict` and `load_state_dict`, or a dict of these. "
            "A dict may also hold bools, numbers, strings and `None`.",
        )
    )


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
