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
DeepSpeed: ZeRO at stages 0 to 3, with or without AutoTP, mixtures of experts and pipelines.

    parameters.py   where each parameter's true values are
    wrapper.py      the master weights, which lie in the wrapper that DeepSpeed puts around an optimizer
    optimizer.py    the slots of the optimizer inside that wrapper
    gradients.py    the gradients in the middle of an accumulation, which gradient_adapter.py finds
    extras.py       the step counters, the loss scale and a scheduler from the config
    parallel.py     the names and shapes of the unsplit model, for a model that DeepSpeed has split
    support.py      which setups are refused, and why
    adapter.py      all else that depends on DeepSpeed's insides, but for the parameters that ZeRO-3 keeps gathered,
                    which gather_adapter.py refreshes

In this folder, a variable named `engine` is a `deepspeed.DeepSpeedEngine`: the module that `prepare` returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
from torch import nn

from ....utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from ...geometry.shard import Shard, whole_shard
from ...torch_adapter import plain_entries
from ..base import Engine, Partitioned, Traits, modules_of, parameters_of, swapped
from ..gradients import Gradients
from ..optimizer import LocalOptimizer
from . import adapter, support
from .extras import Extras, has_loaded_masters
from .gather_adapter import regather
from .gradients import DeepSpeedGradients
from .optimizer import DeepSpeedOptimizer
from .parallel import SplitModules
from .parameters import DeepSpeedTensors, Parameters, own_weights
from .wrapper import Wrapper


if TYPE_CHECKING:
    from ....accelerator import Accelerator
    from ....optimizer import AcceleratedOptimizer


class DeepSpeedEngine(Engine):
    traits = Traits((*Traits.wrappers, deepspeed.DeepSpeedEngine), discards_optimizer_state=True, scales_loss=True)

    @cached_property
    def tensors(self) -> DeepSpeedTensors:
        return DeepSpeedTensors(self._parameters)

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        return self._parameters.partitioned

    @cached_property
    def _engines(self) -> list[deepspeed.DeepSpeedEngine]:
        return [module for module in self.modules if isinstance(module, deepspeed.DeepSpeedEngine)]

    @cached_property
    def _wrappers(self) -> list[Wrapper]:
        """One for each of `_engines` that is supported."""
        return [Wrapper(engine) for engine in self._engines if support.engine_problem(engine) is None]

    @cached_property
    def _split(self) -> SplitModules:
        return SplitModules(self.modules)

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.modules, self._engines, self._wrappers, self._split.experts)

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        if model in self._split.inside:
            raise NotImplementedError(
                f"This `{type(model).__name__}` lies inside a pipeline stage or is one of the experts, so other "
                "processes have other weights under its names. Pass the whole model."
            )
        with super().exposed(model), swapped(self._split.swaps):
            yield

    def exported_weights(self, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
        # DeepSpeed's own gather gives the weights that the model computes with, and not their masters.
        with self.exposed(model):
            self.tensors.check_reshardable(model.parameters())
        module, found = self.accelerator.unwrap_model(model), self._parameters
        hidden = [parameter for parameter in module.parameters() if id(parameter) in found.stand_ins]
        shards = {}
        for parameter in hidden:
            sliced, weights = found.slices.get(id(parameter)), own_weights(parameter)
            shards[id(found.stand_ins[id(parameter)])] = sliced.place(weights) if sliced else weights
        if any(map(adapter.is_partitioned, hidden)):
            # ZeRO-3's own gather walks the modules, and runs none of their hooks.
            with self.exposed(module):
                tensors = dict(plain_entries(module))
        else:
            tensors = self._exposed_tensors(module)

        def shard(tensor: torch.Tensor) -> Shard:
            if id(tensor) in shards:
                return shards[id(tensor)]
            return whole_shard(tensor) if id(tensor) in self.partitioned else self.tensors.shard(tensor)

        return {name: shard(tensor) for name, tensor in tensors.items()}

    def is_model_parallel(self, model: nn.Module) -> bool:
        return any(each in self._split.containers or adapter.is_split_layer(each) for each in modules_of([model]))

    def steps_copies(self, model: nn.Module) -> bool:
        return any(adapter.has_tied_layers(module) or adapter.is_split_layer(module) for module in model.modules())

    def _owners(self, model: nn.Module) -> Iterator[Wrapper]:
        """The wrappers that have masters for `model`, in an order that all processes share."""
        owners = set(map(self._parameters.owners.get, parameters_of([model])))
        return (wrapper for wrapper in self._wrappers if wrapper in owners)

    def before_get(self) -> None:
        if self._engines and (problem := support.process_count_problem(self.accelerator.num_processes)):
            raise RuntimeError(problem)

    def after_model_load(self, model: nn.Module) -> None:
        for wrapper in self._owners(model):
            wrapper.refresh_weights()
        # ZeRO-3 may also hold gathered copies of the partitions, from before the load.
        own, stand_ins = parameters_of([model]), self._parameters.stand_ins
        loaded = {key: p for key, p in own.items() if key in stand_ins and adapter.is_partitioned(p)}
        if loaded:
            engines = (wrapper.engine for wrapper in self._wrappers)
            outers = [engine.optimizer for engine in engines if any(id(p) in loaded for p in engine.parameters())]
            regather(loaded.values(), outers)

    def keeps_masters(self, model: nn.Module) -> bool:
        return any(has_loaded_masters(wrapper.engine) for wrapper in self._owners(model))

    @classmethod
    def prepared_optimizers(cls, accelerator: Accelerator) -> list[AcceleratedOptimizer]:
        return [prepared for prepared in accelerator._optimizers if not adapter.is_placeholder(prepared.optimizer)]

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
        wrapper = next(wrapper for wrapper in self._wrappers if wrapper.engine is engine)
        if problem := support.optimizer_problem(wrapper):
            raise NotImplementedError(problem)
        found = self._parameters
        if found.problems:
            for parameter in wrapper.parameters():
                if problem := found.problems.get(id(parameter)):
                    raise NotImplementedError(f"A parameter of this optimizer {problem}")
        schedulers = [prepared.scheduler for prepared in self.accelerator._schedulers]
        return DeepSpeedOptimizer(wrapper, found.stand_ins, found.slices, Extras(engine, schedulers))

    def _unprepared(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        """An optimizer that belongs to none of this call's DeepSpeed engines, and so must step ordinary parameters."""
        if support.looks_taken_over(optimizer):
            raise NotImplementedError(f"This optimizer has only a flat partition of {support.NOT_THIS_ACCELERATOR}")
        local = super().optimizer(optimizer)
        if any(adapter.is_partitioned(unit.tensor) or adapter.is_tensor_parallel(unit.tensor) for unit in local.units):
            raise NotImplementedError(
                "This optimizer has ZeRO-3 parameters or AutoTP's slices, and is not the optimizer of their engine. Prepare "
                "it together with its model: `model, optimizer = accelerator.prepare(model, optimizer)`."
            )
        return local

    def gradients(self, optimizer: LocalOptimizer) -> Gradients:
        if isinstance(optimizer, DeepSpeedOptimizer):
            return DeepSpeedGradients(optimizer, self.tensors)
        return super().gradients(optimizer)

    def own_loader(self, obj: object) -> Callable[[Any], object] | None:
        outer = obj.optimizer if isinstance(obj, DeepSpeedOptimizerWrapper) else obj
        return adapter.partition_loader(outer, self.accelerator.num_processes)

    def steps_scheduler(self, scheduler: object) -> bool:
        return isinstance(scheduler, DeepSpeedSchedulerWrapper) or any(
            scheduler is engine.lr_scheduler for engine in self._engines
        )
