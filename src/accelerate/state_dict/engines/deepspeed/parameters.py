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
Finds out, for each parameter of a DeepSpeed job, where its true values are.

A parameter's own data is often not the answer. Under ZeRO-3 it is empty, with mixed precision it is a rounded copy of the
master weights, and under AutoTP it is a slice. These combine, and one job may have several DeepSpeed engines, each with a
stage of its own, beside models with none. `Parameters` goes through them all once for each call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import deepspeed
import torch
from torch import nn

from ...errors import NotReshardableError
from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard, whole_shard
from ...geometry.slices import Slice
from ...torch_adapter import own_parameters
from ..base import Partitioned, parameters_of, stand_in
from ..tensors import PlainTensors, is_just_its_data
from . import adapter, support
from .parallel import slice_of
from .wrapper import Master, Wrapper


class Parameters:
    """What is known of the parameters of `modules`. Each table is by the `id` of the real parameter, unless it says so."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        engines: Iterable[deepspeed.DeepSpeedEngine],
        wrappers: Iterable[Wrapper],
        experts: set[int],
    ) -> None:
        # The parameters whose true values are not in the parameter itself, by the `id` of what the model shows.
        self.partitioned: dict[int, Partitioned] = {}
        # The real parameters behind `partitioned`.
        self.managed: list[torch.Tensor] = []
        # What the model shows in place of a ZeRO-3 parameter or an AutoTP slice. It shows any other parameter as it is.
        self.stand_ins: dict[int, nn.Parameter] = {}
        # Where each of AutoTP's slices lies in the whole weight.
        self.slices: dict[int, Slice] = {}
        # The experts and slices that are accounted for: their place in the unsplit model is known, or they are not
        # reshardable. Any other expert or slice is refused.
        self.placed = set(experts)
        # Why a parameter's place in the whole is not known, by the `id` of what the model shows.
        self.not_reshardable: dict[int, str] = {}
        # For those same parameters: which slice of the model this process has.
        self.sharding_specs: dict[int, str | None] = {}
        # The wrapper that has a parameter's master weights.
        self.owners: dict[int, Wrapper] = {}
        # Why a parameter cannot be described. That is only an error if the call comes to that parameter.
        self.problems: dict[int, str] = {}

        parameters: dict[int, torch.Tensor] = {}
        holders = defaultdict(list)
        for module in modules:
            for name, parameter in own_parameters(module).items():
                if parameter is not None:
                    parameters[id(parameter)] = parameter
                    holders[id(parameter)].append((module, name))
        in_engines, masters = self._survey_engines(engines), self._survey_masters(wrappers)
        # An optimizer may have a parameter that is in no module any more.
        parameters.update((key, master.parameter) for key, master in masters.items())
        for key, parameter in parameters.items():
            self._add(parameter, holders[key], in_engines.get(key), masters.get(key))

    def _survey_engines(self, engines: Iterable[deepspeed.DeepSpeedEngine]) -> dict[int, _EngineFacts]:
        found = {}
        for engine in engines:
            keys = parameters_of([engine])
            if problem := support.engine_problem(engine):
                self.problems.update(dict.fromkeys(keys, f"cannot be described. {problem}"))
            else:
                facts = _EngineFacts(support.why_not_reshardable(engine), adapter.sharding_spec(engine))
                found.update(dict.fromkeys(keys, facts))
        return found

    def _survey_masters(self, wrappers: Iterable[Wrapper]) -> dict[int, Master]:
        found = {}
        for wrapper in wrappers:
            for master in wrapper.masters():
                key = id(master.parameter)
                found[key] = master
                if self.owners.setdefault(key, wrapper) is not wrapper:
                    self.problems[key] = (
                        "has master weights in two DeepSpeed engines, and which is current is not known. Call "
                        "`accelerator.free_memory()` before preparing a model again."
                    )
        return found

    def _add(
        self,
        parameter: torch.Tensor,
        holders: Sequence[tuple[nn.Module, str]],
        engine: _EngineFacts | None,
        master: Master | None,
    ) -> None:
        key, modules = id(parameter), [module for module, _ in holders]

        # 1. Is it a piece of a larger weight, and is the place of that piece known?
        sliced, why_not = slice_of(parameter, modules), engine.why_not_reshardable if engine else None
        if not (sliced or why_not):
            why_not = support.why_parameter_not_reshardable(parameter, modules)
        if sliced or why_not:
            self.placed.add(key)

        # 2. Can it be described at all?
        problem = self.problems.get(key) or support.parameter_problem(parameter, key in self.placed)
        if not (problem or master or engine) and adapter.is_in_use(parameter):
            problem = f"belongs to {support.NOT_THIS_ACCELERATOR}"
        if problem:
            self.problems[key] = problem
            return
        is_zero3 = adapter.is_partitioned(parameter)
        if is_zero3 and not (type(parameter) is nn.Parameter or is_just_its_data(parameter)):
            # The bytes of a subclass, such as a quantized weight, are not its values. `shard` refuses it.
            return

        # 3. Does the model need a stand-in to show the true shape?
        if sliced and sliced.is_whole:
            sliced = None
        shown = parameter
        if sliced:
            self.slices[key] = sliced
        if sliced or is_zero3:
            shape = sliced.shape if sliced else adapter.shape_of(parameter)
            shown = self.stand_ins[key] = stand_in(shape, parameter.dtype, parameter.requires_grad)
        if why_not:
            self.not_reshardable[id(shown)] = why_not
            self.sharding_specs[id(shown)] = engine.sharding_spec if engine else None

        # 4. Where are its true values, if not in the parameter?
        if master or shown is not parameter:
            shard, rounded = (master.shard, master.rounded) if master else (own_weights(parameter), None)
            if sliced:
                shard, rounded = sliced.place(shard), rounded and sliced.place(rounded)
            self.partitioned[id(shown)] = Partitioned(shown, holders, shard, rounded)
            self.managed.append(parameter)


class _EngineFacts(NamedTuple):
    """What holds for all the parameters of one DeepSpeed engine."""

    why_not_reshardable: str | None
    sharding_spec: str | None


class DeepSpeedTensors(PlainTensors):
    """All of DeepSpeed's tensors look plain. This refuses the ones whose own data is not their true value."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def shard(self, tensor: torch.Tensor) -> Shard:
        found = self._parameters
        if problem := found.problems.get(id(tensor)) or support.parameter_problem(tensor, id(tensor) in found.placed):
            raise NotImplementedError(problem)
        shard = super().own_shard(tensor)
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
        if problem := self._parameters.problems.get(id(tensor)):
            raise NotImplementedError(problem)
        return super().own_shard(tensor)

    def incoming_shard(self, tensor: torch.Tensor) -> Shard:
        # Weights that DeepSpeed manages may be read, so one model's own `state_dict` can be loaded into another. The
        # `state_dict` of a ZeRO-3 model has empty tensors, which the check of the shapes refuses.
        return super().own_shard(tensor)

    @cached_property
    def _managed_storages(self) -> dict[int, torch.UntypedStorage]:
        storages = (parameter.untyped_storage() for parameter in self._parameters.managed)
        return {id(storage): storage for storage in storages}

    def check_reshardable(self, parameters: Iterable[torch.Tensor]) -> None:
        reasons = self._parameters.not_reshardable
        if not reasons:
            return
        for key in map(id, parameters):
            if key in reasons:
                raise NotReshardableError(reasons[key])

    def sharding_spec(self, tensor: torch.Tensor) -> str | None:
        return self._parameters.sharding_specs.get(id(tensor))


def own_weights(parameter: torch.Tensor) -> Shard:
    """This process's part of the weights that the model computes with, before AutoTP's slicing is accounted for."""
    if not adapter.is_partitioned(parameter):
        return whole_shard(parameter.detach())
    member, flat = adapter.own_piece(parameter)
    return member.shard(FlatTensor(flat))
