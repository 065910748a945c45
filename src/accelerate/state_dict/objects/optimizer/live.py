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
The live optimizer as this process holds it, with a name for each of its parameters.

The engine says which tensors the optimizer steps, and which parameters lie in each. The names come from the models that
own those parameters. Every get and load of an optimizer begins here.
"""

from __future__ import annotations

from itertools import islice

import torch

from ....optimizer import AcceleratedOptimizer
from ...engines.nesting import WRAPPER
from ...errors import NotReshardableError
from ...format.layout import Path, at
from ...format.tree import rebuild
from ..context import Context
from ..names import name_parameters


# The key of the master weights in an optimizer's state.
MASTERS = "master_weights"
# The key of those entries of `optimizer.state` that belong to no parameter.
SHARED = "shared_state"
# The updates of these optimizers mix the elements of a tensor, so on a flat partition their state belongs to no parameter.
_WHOLE_TENSOR_OPTIMIZERS = ("Adafactor", "LBFGS", "Muon")


class LiveOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, path: Path, ctx: Context) -> None:
        self.path = path
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        indexes = [ctx.index(model) for model in ctx.engine.models]
        self.local = local = ctx.engine.optimizer(inner)
        if replacements := ctx.replacements:
            # The same load is about to give some parameters memory or another shape, which their slots have to match.
            local.units = [unit._replace(like=replacements.get(id(unit.like), unit.like)) for unit in local.units]
        # The name of the optimizer's class.
        self.name = type(local.optimizer).__name__
        if hasattr(local.optimizer, "consolidate_state_dict"):
            raise NotImplementedError(
                at(self.path, f"`{self.name}` spreads its state over the processes. Save it with its own methods.")
            )
        held = [[unit.tensor] if unit.members is None else [m.parameter for m in unit.members] for unit in local.units]
        # `known` has every parameter of the models that the optimizer steps, under each name that the parameter has.
        names, self.known = name_parameters([parameter for parameters in held for parameter in parameters], indexes)
        remaining = iter(names)
        # For each unit, the names of the parameters in it.
        self.names = [list(islice(remaining, len(parameters))) for parameters in held]
        # What `prepare` has returned for this optimizer, if it has been prepared. Users may also pass the original.
        self.prepared = optimizer if isinstance(optimizer, AcceleratedOptimizer) else self._find_prepared(inner, ctx)
        self.state = local.read()
        # For each parameter group, the names of the parameters in it.
        self.groups: list[list[str]] = [[] for _ in self.state.groups]
        for unit, unit_names in zip(local.units, self.names):
            self.groups[unit.group] += unit_names
        if not local.ordered:
            place = {name: position for position, name in enumerate(self.known)}
            self.groups = [sorted(group, key=place.__getitem__) for group in self.groups]

    def _find_prepared(self, original: torch.optim.Optimizer, ctx: Context) -> AcceleratedOptimizer | None:
        stepping = self.local.optimizer
        for prepared in ctx.engine.prepared_optimizers(ctx.accelerator):
            if prepared.optimizer in (original, stepping) or prepared.param_groups is stepping.param_groups:
                return prepared
        return None

    def require_reshardable(self, ctx: Context) -> None:
        """Raise `NotReshardableError` if the state cannot be mapped back to whole parameters, whatever its slots hold."""
        ctx.engine.tensors.check_reshardable(self.known[name] for names in self.names for name in names)
        is_flat = any(unit.members is not None for unit in self.local.units)
        if is_flat and (self.name in _WHOLE_TENSOR_OPTIMIZERS or self._has_unnamed_tensors()):
            raise self.not_reshardable("its state")

    def _has_unnamed_tensors(self) -> bool:
        """Whether a wrapper keeps tensors outside the slots, where nothing tells which parameter they belong to."""
        dimensions: list[int] = []
        if self.state.nesting:
            rebuild(self.state.other[WRAPPER], lambda value, _: dimensions.append(getattr(value, "ndim", 0)))
        return self.state.nesting is None or any(dimensions)

    def not_reshardable(self, what: str) -> NotReshardableError:
        return NotReshardableError(
            at(
                self.path,
                f"`{self.name}` keeps {what} for one process's partition and not for each element of a parameter, so "
                "it cannot be put together by name",
            )
        )


def is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and (torch.nn.parameter.is_lazy(parameter) or parameter.numel() > 0)
