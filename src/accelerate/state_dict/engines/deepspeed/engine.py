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
"""Finds the DeepSpeed engines of a call, and asks their wrappers where the state lives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import deepspeed
import torch
from torch import nn

from ....utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from ...errors import NotReshardableError
from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard, whole_shard
from ...geometry.slices import Slice
from ...torch_adapter import own_parameters
from ..base import Engine, Partitioned, is_its_memory, stand_in, swapped
from ..optimizer import LocalOptimizer
from . import adapter, support
from .extras import Extras, has_loaded_masters
from .optimizer import DeepSpeedOptimizer
from .parallel import Parts, slice_of
from .wrapper import Wrapper


if TYPE_CHECKING:
    from ....accelerator import Accelerator


class _Parameters(NamedTuple):
    """What is known of each parameter, by its `id`."""

    # Those whose true values are not in the parameter itself. This one table is by the `id` of the stand-in.
    partitioned: dict[int, Partitioned]
    # The real parameters behind `partitioned`.
    managed: list[nn.Parameter]
    # What is shown in place of a ZeRO-3 parameter or an AutoTP slice. Any other parameter is shown as it is.
    stand_ins: dict[int, nn.Parameter]
    # Where each of AutoTP's slices lies in the whole weight.
    slices: dict[int, Slice]
    # The experts and AutoTP's parameters whose place in the unsplit model is known, and those that are bound.
    placed: set[int]
    # Why its place in the whole is not known, and which slice this process has. By the `id` of what is shown.
    bound: dict[int, tuple[str, str | None]]
    # The wrapper that has its master.
    owners: dict[int, Wrapper]
    # Why it cannot be described. That is only an error if a call comes to it.
    problems: dict[int, str]


class DeepSpeedEngine(Engine):
    """A job can have several `deepspeed.DeepSpeedEngine`s, each with a stage of its own, and models with none."""

    wrappers = (*Engine.wrappers, deepspeed.DeepSpeedEngine)
    discards_optimizer_state = True
    scales_loss = True

    @classmethod
    def prepared_optimizers(cls, accelerator: Accelerator) -> list[Any]:
        return [prepared for prepared in accelerator._optimizers if not adapter.is_placeholder(prepared.optimizer)]

    @cached_property
    def _engines(self) -> list[Any]:
        return [module for module in self._modules if isinstance(module, deepspeed.DeepSpeedEngine)]

    @cached_property
    def _described(self) -> list[Wrapper]:
        return [Wrapper(engine) for engine in self._engines if support.engine_problem(engine) is None]

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._modules)

    @cached_property
    def parameters(self) -> _Parameters:
        found = _Parameters({}, [], {}, {}, set(self._parts.experts), {}, {}, {})
        parameters: dict[int, nn.Parameter] = {}
        holders = defaultdict(list)
        for module in self._modules:
            for name, parameter in own_parameters(module).items():
                if parameter is not None:
                    parameters[id(parameter)] = parameter
                    holders[id(parameter)].append((module, name))

        # For each parameter of an engine: why all of that engine's are bound, if they are, and its note.
        in_engines: dict[int, tuple[str | None, str | None]] = {}
        for engine in self._engines:
            keys = list(map(id, engine.parameters()))
            if problem := support.engine_problem(engine):
                found.problems.update(dict.fromkeys(keys, f"cannot be described. {problem}"))
            else:
                in_engines.update(dict.fromkeys(keys, (support.why_bound(engine), adapter.slice_note(engine))))
        masters = {}
        for wrapper in self._described:
            for master in wrapper.masters():
                key = id(master.parameter)
                if found.owners.setdefault(key, wrapper) is not wrapper:
                    found.problems[key] = (
                        "has master weights in two DeepSpeed engines, and which is current is not known. Call "
                        "`accelerator.free_memory()` before preparing a model again."
                    )
                masters[key] = master
                parameters[key] = master.parameter

        for key, parameter in parameters.items():
            modules = [module for module, _ in holders[key]]
            sliced, (why, note) = slice_of(parameter, modules), in_engines.get(key, (None, None))
            if not (sliced or why):
                why = support.why_parameter_bound(parameter, modules)
            if sliced or why:
                found.placed.add(key)
            problem = found.problems.get(key) or support.parameter_problem(parameter, key in found.placed)
            if not problem and key not in masters and adapter.is_in_use(parameter) and key not in in_engines:
                problem = f"belongs to {support.NOT_THIS_ACCELERATOR}"
            if problem:
                found.problems[key] = problem
                continue
            # The bytes of a subclass, such as a quantized weight, are not its values. `shard` refuses it.
            if adapter.is_partitioned(parameter) and not (type(parameter) is nn.Parameter or is_its_memory(parameter)):
                continue
            if sliced and not sliced.is_whole:
                found.slices[key] = sliced
            if adapter.is_partitioned(parameter) or key in found.slices:
                shape = sliced.shape if sliced else adapter.shape_of(parameter)
                found.stand_ins[key] = stand_in(shape, parameter.dtype, parameter.requires_grad)
            shown = found.stand_ins.get(key, parameter)
            if why:
                found.bound[id(shown)] = why, note
            if shown is parameter and key not in masters:
                continue
            shard, rounded = masters[key][1:] if key in masters else (own_weights(parameter), None)
            if sliced := found.slices.get(key):
                shard, rounded = sliced.place(shard), rounded and sliced.place(rounded)
            found.partitioned[id(shown)] = Partitioned(shown, holders[key], shard, rounded)
            found.managed.append(parameter)
        return found

    def check_placed(self, parameters: Iterable[torch.Tensor]) -> None:
        bound = self.parameters.bound
        for key in map(id, parameters) if bound else ():
            if key in bound:
                raise NotReshardableError(bound[key][0])

    def sharding_spec(self, tensor: torch.Tensor) -> str | None:
        return self.parameters.bound.get(id(tensor), (None, None))[1]

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        return self.parameters.partitioned

    @property
    def shows_slices(self) -> bool:  # type: ignore[override]
        return bool(self.parameters.stand_ins or self.parameters.bound or self._parts.containers)

    def is_model_parallel(self, model: nn.Module) -> bool:
        return any(module in self._parts.containers or adapter.is_split_layer(module) for module in model.modules())

    def steps_copies(self, model: nn.Module) -> bool:
        return any(adapter.has_tied_layers(module) or adapter.is_split_layer(module) for module in model.modules())

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        if model in self._parts.inside:
            raise NotImplementedError(
                f"This `{type(model).__name__}` lies inside a pipeline stage or is one of the experts, so other "
                "processes have other weights under its names. Pass the whole model."
            )
        with super().exposed(model), swapped(self._parts.swaps):
            yield

    def shard(self, tensor: torch.Tensor) -> Shard:
        found = self.parameters
        if problem := found.problems.get(id(tensor)) or support.parameter_problem(tensor, id(tensor) in found.placed):
            raise NotImplementedError(problem)
        shard = super().shard(tensor)
        # A module's `state_dict` gives views of its parameters, which only their storage gives away.
        if adapter.is_partitioned(tensor) or (
            tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._managed_storages
        ):
            raise NotImplementedError(
                "is a weight that DeepSpeed manages, or a view of one. Its true values are in ZeRO-3 partitions or "
                "master weights, so a load into it would be undone. Pass the module that holds it as a target of its "
                "own, with a `state_dict` that gives the parameter itself."
            )
        return shard

    def own_shard(self, tensor: torch.Tensor) -> Shard:
        if problem := self.parameters.problems.get(id(tensor)):
            raise NotImplementedError(problem)
        return super().own_shard(tensor)

    def incoming_shard(self, tensor: torch.Tensor) -> Shard:
        # Weights that DeepSpeed manages may be read, so one model's own `state_dict` can be loaded into another. That of
        # a ZeRO-3 model has empty tensors, which the check of the shapes refuses.
        return super().own_shard(tensor)

    @cached_property
    def _managed_storages(self) -> dict[int, torch.UntypedStorage]:
        storages = (parameter.untyped_storage() for parameter in self.parameters.managed)
        return {id(storage): storage for storage in storages}

    def _owners(self, model: nn.Module) -> Iterator[Wrapper]:
        """The wrappers that have masters for `model`, in an order that all processes share."""
        owners = {self.parameters.owners.get(id(parameter)) for parameter in model.parameters()}
        return (wrapper for wrapper in self._described if wrapper in owners)

    def after_model_load(self, model: nn.Module) -> None:
        for wrapper in self._owners(model):
            wrapper.refresh_weights()
        loaded = {
            id(p): p for p in model.parameters() if adapter.is_partitioned(p) and id(p) in self.parameters.stand_ins
        }
        if loaded:
            engines = (wrapper.engine for wrapper in self._described)
            outers = [engine.optimizer for engine in engines if any(id(p) in loaded for p in engine.parameters())]
            adapter.regather(loaded.values(), outers)

    def keeps_masters(self, model: nn.Module) -> bool:
        return any(has_loaded_masters(wrapper.engine) for wrapper in self._owners(model))

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        if adapter.is_placeholder(optimizer):
            raise TypeError(
                "This is not an optimizer: DeepSpeed makes it for a model that is prepared without one. Leave it out."
            )
        engine = next((engine for engine in self._engines if adapter.drives(engine, optimizer)), None)
        if engine is None:
            return self._unprepared(optimizer)
        if problem := support.engine_problem(engine):
            raise NotImplementedError(problem)
        wrapper = next(wrapper for wrapper in self._described if wrapper.engine is engine)
        if problem := support.optimizer_problem(wrapper):
            raise NotImplementedError(problem)
        found = self.parameters
        for parameter in wrapper.parameters() if found.problems else ():
            if problem := found.problems.get(id(parameter)):
                raise NotImplementedError(f"A parameter of this optimizer {problem}")
        schedulers = [prepared.scheduler for prepared in self.accelerator._schedulers]
        return DeepSpeedOptimizer(wrapper, found.stand_ins, found.slices, Extras(engine, schedulers))

    def _unprepared(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        if support.looks_taken_over(optimizer):
            raise NotImplementedError(f"This optimizer has only a flat partition of {support.NOT_THIS_ACCELERATOR}")
        local = super().optimizer(optimizer)
        if any(adapter.is_partitioned(unit.tensor) or adapter.is_tensor_parallel(unit.tensor) for unit in local.units):
            raise NotImplementedError(
                "This optimizer has ZeRO-3 parameters or AutoTP's slices, and is not the optimizer of their engine. Prepare "
                "it together with its model: `model, optimizer = accelerator.prepare(model, optimizer)`."
            )
        return local

    def own_loader(self, obj: Any) -> Callable[[Any], object] | None:
        outer = obj.optimizer if isinstance(obj, DeepSpeedOptimizerWrapper) else obj
        return adapter.partition_loader(outer, self.accelerator.num_processes)

    def steps_scheduler(self, scheduler: object) -> bool:
        return isinstance(scheduler, DeepSpeedSchedulerWrapper) or any(
            scheduler is engine.lr_scheduler for engine in self._engines
        )


def own_weights(parameter: torch.Tensor) -> Shard:
    """This process's part of the weights that the model computes with, before AutoTP's slicing is accounted for."""
    if not adapter.is_partitioned(parameter):
        return whole_shard(parameter.detach())
    member, flat = adapter.own_piece(parameter)
    return member.shard(FlatTensor(flat))
