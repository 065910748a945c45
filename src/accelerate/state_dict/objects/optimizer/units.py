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
The slots of each tensor that an optimizer steps, which is called a unit.

Usually a unit is a parameter, and its slots are saved as they are. Under FSDP1 and ZeRO it is a flat partition: pieces of
several parameters laid end to end, with one set of slots for all of them. A get then cuts each slot up by parameter, and
a load puts it together again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.bitsandbytes import NESTED_SLOTS
from ...engines.flat import Member
from ...engines.optimizer import SteppedTensor
from ...format.subclass import pair_parts
from ...format.tree import ATOMS, can_hold, is_dense
from ...geometry.composite import Composite
from ...geometry.ranges import FlatTensor
from ...geometry.shard import SavedTensor, Shard, whole_shard
from ...transport.deliver import ReadItem
from ..context import GetContext, LoadContext
from ..place import can_copy_parts, place, place_subclass
from .live import LiveOptimizer
from .recipes import COUNTERS, PER_ELEMENT
from .slots import SavedSlots, Slots, number_in


@dataclass(slots=True)
class Unit(ABC):
    optimizer: LiveOptimizer
    stepped: SteppedTensor
    # The names of the parameters in the unit.
    names: list[str]
    # The live slots, which are empty before the unit's first step.
    slots: Slots

    @abstractmethod
    def describe(self, irregular: set[str], ctx: GetContext) -> list[Slots]:
        """
        The slots of each parameter in `names`, with a `Leaf` in place of each tensor. A slot is added to `irregular` if
        it lacks its parameter's shape although other optimizers' slots of that name have it. A load then accepts that.
        """

    @abstractmethod
    def check(self, saved: SavedSlots, ctx: LoadContext) -> None:
        """Report the saved slots that do not fit this unit."""

    @abstractmethod
    def allocate(self, saved: SavedSlots, reads: list[ReadItem], ctx: LoadContext) -> Slots:
        """
        The unit's slots after the load. The reads that will fill their tensors are added to `reads`. Live tensors are
        overwritten in place, so a load needs memory only for slots that do not exist yet.
        """


class ParameterUnit(Unit):
    """A parameter of the model, which may be a DTensor."""

    def describe(self, irregular: set[str], ctx: GetContext) -> list[Slots]:
        tensors, path = ctx.engine.tensors, (*self.optimizer.path, "state", self.names[0])
        shape, is_sharded = self.stepped.like.shape, tensors.is_distributed(self.stepped.tensor)
        described: Slots = {}
        for slot, value in self.slots.items():
            slot_is_sharded = tensors.is_distributed(value)
            if slot_is_sharded or is_dense(value):
                try:
                    described[slot] = leaf = ctx.leaf(value, path, slot)
                except (TypeError, ValueError, NotImplementedError) as error:
                    raise type(error)(f"The state of `{self.optimizer.name}` cannot be taken. {error}") from None
                # A DTensor is slow to tell its shape, and its shard knows it.
                own_shape = leaf.shape if type(leaf) is Shard else value.shape
                is_regular = own_shape == shape
                # Beside a sharded parameter, only a scalar or a tensor that is sharded too has a place in the whole.
                if is_sharded and own_shape and not (is_regular and slot_is_sharded):
                    raise self.optimizer.not_reshardable(repr(slot))
            elif type(value) in ATOMS:
                described[slot], is_regular = value, value is None
            elif is_sharded:
                raise self.optimizer.not_reshardable(repr(slot))
            else:
                described[slot], is_regular = ctx.describe(value, (*path, slot), convert_numpy=True).state, False
            if not is_regular and slot in PER_ELEMENT:
                irregular.add(slot)
        return [described]

    def check(self, saved: SavedSlots, ctx: LoadContext) -> None:
        saved.check(self.stepped, self.names[0], self.stepped.like.shape, self.slots)

    def allocate(self, saved: SavedSlots, reads: list[ReadItem], ctx: LoadContext) -> Slots:
        name, like = self.names[0], self.stepped.like
        shape = like.shape
        slots: Slots = {}
        for slot, value in saved.accepted[name].items():
            live = self.slots.get(slot)
            match value:
                case SavedTensor() if value.shape == shape and (shape or slot not in COUNTERS):
                    # torch's optimizers need their slots in the parameter's dtype. Any other gets the saved one back.
                    slots[slot] = self._per_element(value, live, saved.recipe is not None, reads, ctx)
                case Composite() if can_copy_parts(value, live, ctx):
                    slots[slot] = live
                    reads += pair_parts(value, ctx.leaf(slots[slot], saved.path, name, slot))
                case Composite():
                    slots[slot] = place_subclass(value, like, like.device, (*saved.path, name, slot), reads, ctx)
                case dict() if slot == NESTED_SLOTS and isinstance(live, dict):
                    slots[slot] = {key: self._in_place(each, live.get(key), reads, ctx) for key, each in value.items()}
                case _ if slot in COUNTERS and number_in(value) is not None:
                    slots[slot] = saved.counter(self.stepped, slot, value, live)
                case _:
                    slots[slot] = place(value, live, reads, ctx, like.device)
        return slots

    def _in_place(self, saved: Any, live: Any, reads: list[ReadItem], ctx: LoadContext) -> Any:
        """Like `place`, but overwrites a `live` tensor of the saved shape and dtype."""
        if type(saved) is SavedTensor and is_dense(live) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            reads.append((saved, ctx.engine.tensors.shard(live)))
            return live
        return place(saved, live, reads, ctx, self.stepped.like.device)

    def _per_element(
        self, saved: SavedTensor, live: Any, cast: bool, reads: list[ReadItem], ctx: LoadContext
    ) -> torch.Tensor:
        """The tensor that `saved` is read into: `live` if that can hold the values, and otherwise a new one."""
        tensors, like = ctx.engine.tensors, self.stepped.like
        # Plain values take the place of quantized ones, as in torch's own load.
        live = None if tensors.has_parts(live) else live
        # A DTensor is slow to tell its shape and dtype, and its shard knows them.
        shard = tensors.shard(live) if tensors.is_distributed(live) else None
        if shard is None or shard.shape != saved.shape or shard.dtype != saved.dtype:
            if not (isinstance(live, torch.Tensor) and live.shape == saved.shape and can_hold(live, saved.dtype)):
                live = tensors.empty_like(like, like.dtype if cast else saved.dtype)
            shard = tensors.shard(live)
        reads.append((saved, shard))
        return live


@dataclass(slots=True)
class FlatUnit(Unit):
    """A flat partition. Each per-element slot is laid out like the partition, and all parameters share the counters."""

    # Where each parameter in `names` lies.
    members: Sequence[Member]

    def describe(self, irregular: set[str], ctx: GetContext) -> list[Slots]:
        described: list[Slots] = [{} for _ in self.members]
        for slot, value in self.slots.items():
            if value is None or (slot == "step" and type(value) in (int, float)):
                column: list[Any] = [value] * len(self.members)
            elif type(value) is torch.Tensor and value.is_floating_point() and value.shape == self.stepped.like.shape:
                flat = FlatTensor(value.view(-1))
                column = [member.shard(flat) for member in self.members]
            elif slot in COUNTERS and isinstance(value, torch.Tensor):
                # Each parameter gets a shard of its own. With one shard they would share one tensor in the result, and
                # an optimizer that loaded it would count each step once for every parameter.
                counter = whole_shard(value.reshape(()))
                column = [counter.astype(counter.dtype) for _ in self.members]
            else:
                raise self.optimizer.not_reshardable(repr(slot))
            for entry, item in zip(described, column):
                entry[slot] = item
        return described

    def check(self, saved: SavedSlots, ctx: LoadContext) -> None:
        for name, member in zip(self.names, self.members):
            saved.check(self.stepped, name, member.shape, self.slots)

        # The partition has one step count, so the parameters in it must have been saved with the same.
        present = [name for name in self.names if saved.accepted.get(name)]
        if not present:
            return
        first = saved.accepted[present[0]]
        counters = {slot: number_in(value) for slot, value in first.items() if not _is_per_element(slot, value)}
        for name in present[1:]:
            slots = saved.accepted[name]
            if slots.keys() != first.keys() or any(number_in(slots[k]) != v for k, v in counters.items()):
                ctx.report.mismatch(
                    (*saved.path, name),
                    f"has other slots or counts than {present[0]!r} ({counters}), but this engine steps the two as one "
                    "flat tensor. Load it under DDP or FSDP2, which keep parameters apart, or make the counts equal.",
                )
                return
        if blank := [name for name in self.names if name in saved.accepted and not saved.accepted[name]]:
            ctx.warnings.append(
                f"{len(blank)} parameters, such as {blank[0]!r}, have no saved optimizer state, but this engine steps "
                "them in one flat tensor with others that have. Their slots start at zero, with the others' step count."
            )

    def allocate(self, saved: SavedSlots, reads: list[ReadItem], ctx: LoadContext) -> Slots:
        like, accepted = self.stepped.like, saved.accepted
        loaded = [(accepted[name], member) for name, member in zip(self.names, self.members) if name in accepted]
        # `check` has made sure that all parameters with any slots have the same ones.
        first = next((own for own, _ in loaded if own), {})
        slots: Slots = {}
        for slot, value in first.items():
            live = self.slots.get(slot)
            if not _is_per_element(slot, value):
                slots[slot] = value if number_in(value) is None else saved.counter(self.stepped, slot, value, live)
                continue
            reused = isinstance(live, torch.Tensor) and live.shape == like.shape
            # A new slot is zeroed, because the optimizer also steps the padding between the parameters.
            slots[slot] = live if reused else ctx.engine.tensors.empty_like(like, like.dtype).zero_()
            flat = FlatTensor(slots[slot].view(-1))
            for own, member in loaded:
                if own:
                    reads.append((own[slot], member.shard(flat)))
                elif reused:
                    saved.fills += [(view, 0) for view in member.shard(flat).views]
        # If nothing was saved for the parameters that are loaded, those that are not loaded still need their state.
        return slots if first or len(loaded) == len(self.names) else dict(self.slots)


def units_of(live: LiveOptimizer) -> list[Unit]:
    return [
        ParameterUnit(live, stepped, names, slots)
        if stepped.members is None
        else FlatUnit(live, stepped, names, slots, stepped.members)
        for stepped, names, slots in zip(live.local.units, live.names, live.state.slots)
    ]


def _is_per_element(slot: str, value: object) -> bool:
    return type(value) is SavedTensor and slot not in COUNTERS and (bool(value.shape) or slot in PER_ELEMENT)
