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
"""An optimizer as this process holds it, with a name for each of its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....optimizer import AcceleratedOptimizer
from ...engines.optimizer import SteppedTensor
from ...errors import NotReshardableError
from ...format.layout import FORMAT_VERSION, HEADER, Path, at
from ...format.tree import ATOMS, is_dense
from ...geometry.shard import Shard
from ..context import Context, Described, GetContext
from ..names import name_parameters
from .slots import PER_ELEMENT


MASTERS = "master_weights"
# Entries of `optimizer.state` that belong to no parameter.
SHARED = "shared_state"


class LiveOptimizer:
    def __init__(self, optimizer: Any, path: Path, ctx: Context) -> None:
        self.path = path
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        indexes = [ctx.index(model) for model in ctx.engine.models]
        self.local = local = ctx.engine.optimizer(inner)
        if future := ctx.replacements:
            local.units = [unit._replace(like=future.get(id(unit.like), unit.like)) for unit in local.units]
        self.name = type(local.optimizer).__name__
        if hasattr(local.optimizer, "consolidate_state_dict"):
            raise NotImplementedError(
                at(self.path, f"`{self.name}` spreads its state over the processes. Save it with its own methods.")
            )
        parameters = [
            parameter
            for unit in local.units
            for parameter in ([unit.tensor] if unit.members is None else [m.parameter for m in unit.members])
        ]
        # Every parameter of the models that it steps, under each of its names.
        names, self.known = name_parameters(parameters, indexes)
        rest = iter(names)
        # The names of the parameters in each unit.
        self.names = [[next(rest) for _ in ((0,) if unit.members is None else unit.members)] for unit in local.units]
        self.is_prepared = inner is not optimizer or any(
            prepared.optimizer in (inner, local.optimizer) or prepared.param_groups is local.optimizer.param_groups
            for prepared in ctx.engine.prepared_optimizers(ctx.accelerator)
        )
        self.state = local.read()
        # The names of the parameters in each group.
        self.groups: list[list[str]] = [[] for _ in self.state.groups]
        for unit, unit_names in zip(local.units, self.names):
            self.groups[unit.group] += unit_names
        if not local.ordered:
            place = {name: position for position, name in enumerate(self.known)}
            self.groups = [sorted(group, key=place.__getitem__) for group in self.groups]
        self.refuse_undescribed(ctx)

    def refuse_undescribed(self, ctx: Context) -> None:
        ctx.engine.tensors.check_placed(self.known[name] for names in self.names for name in names)

    def unsplittable(self, what: str) -> NotReshardableError:
        return NotReshardableError(
            at(
                self.path,
                f"`{self.name}` keeps {what} for one process's partition and not for each element of a parameter, so "
                "it cannot be put together by name",
            )
        )

    def warn_of_accumulation(self, ctx: GetContext) -> None:
        if not ctx.accelerator.sync_gradients:
            ctx.warnings.append(
                "An optimizer's state was taken in the middle of gradient accumulation. Gradients are not saved, so a "
                "resumed run would lose those of this step. Take it where `accelerator.sync_gradients` is true."
            )

    def describe(self, ctx: GetContext) -> Described:
        state: dict[str, Any] = {}
        # Slots that in other optimizers have their parameter's shape, and do not here. A load must not insist on it.
        irregular: set[str] = set()
        for unit, names, slots in zip(self.local.units, self.names, self.state.slots):
            if slots and not unit.idle:
                state.update(zip(names, self.describe_slots(unit, names[0], slots, irregular, ctx)))

        rest = {**self.state.other, "param_groups": self.state.groups}
        if self.state.shared:
            rest[SHARED] = self.state.shared
        header = {**self.local.extras(), **({"irregular_slots": sorted(irregular)} if irregular else {})}
        if header:
            rest[HEADER] = {"version": FORMAT_VERSION, **header}
        result = ctx.describe(rest, self.path, convert_numpy=True)
        result.state = {"state": state, **result.state}
        if self.local.keys_differ:
            result.per_process_keys.append((*self.path, "state"))
        for group, names in zip(result.state["param_groups"], self.groups):
            group["params"] = names
        self.warn_of_accumulation(ctx)
        return result

    def describe_slots(
        self, unit: SteppedTensor, name: str, slots: Mapping[str, Any], irregular: set[str], ctx: GetContext
    ) -> list[dict[str, Any]]:
        """The slots of each parameter in `unit`, the first of which has this `name`."""
        described: dict[str, Any] = {}
        engine = ctx.engine
        shape, distributed = unit.like.shape, engine.tensors.is_distributed(unit.tensor)
        for slot, value in slots.items():
            spans = engine.tensors.is_distributed(value)
            if spans or is_dense(value):
                try:
                    described[slot] = piece = ctx.leaf(value, self.path, "state", name, slot)
                except (TypeError, ValueError, NotImplementedError) as error:
                    raise type(error)(f"The state of `{self.name}` cannot be taken. {error}") from None
                # A distributed tensor is slow to tell its shape.
                own_shape = piece.shape if type(piece) is Shard else value.shape
                regular = own_shape == shape
                if distributed and own_shape and not (regular and spans):
                    raise self.unsplittable(repr(slot))
            elif distributed and type(value) not in ATOMS:
                raise self.unsplittable(repr(slot))
            else:
                regular = value is None
                path = (*self.path, "state", name, slot)
                described[slot] = (
                    value if type(value) in ATOMS else ctx.describe(value, path, convert_numpy=True).state
                )
            if not regular and slot in PER_ELEMENT:
                irregular.add(slot)
        return [described]
