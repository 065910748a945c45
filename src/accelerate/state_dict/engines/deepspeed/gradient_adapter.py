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
Where DeepSpeed accumulates gradients, as of 0.20.3. Like `adapter.py`, check this file against a new release.

Each of its wrappers has a place of its own, which is called an accumulator here. Every accumulator is empty after a step,
so whatever one holds belongs to the next step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.utils import groups

from ..flat import Member
from . import adapter
from .adapter import Outer, ZeroParameter


OLDEST_RELEASE = "0.20.3"


class Accumulator(ABC):
    """Has a gradient for each of `members`. The tensor for a member is contiguous, and has its range at its `offset`."""

    # Whether the gradients have been averaged over the processes. If not, each process has its own, whole.
    is_reduced = True

    def __init__(self, outer: Outer, group: int, members: Sequence[Member]) -> None:
        self.outer, self.group, self.members = outer, group, members

    @abstractmethod
    def find(self, member: Member) -> torch.Tensor | None:
        """The tensor that has the gradient of `member`, if it has one."""

    @abstractmethod
    def allocate(self, member: Member) -> torch.Tensor:
        """A tensor like the one of `find`, for a load to fill. It may be live memory, which stays as it is for now."""

    @abstractmethod
    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        """Drop every gradient, and take the `filled` tensors instead. They are by the `id` of the parameter."""


class _OnParameters(Accumulator):
    """Stages 0 and 1 leave the gradients on the parameters until the step."""

    is_reduced = False

    @property
    def _attribute(self) -> str:
        # Stage 1 has a second attribute, for gradients that accumulate in another dtype than their parameter's.
        return "grad_accum" if getattr(self.outer, "use_grad_accum_attribute", False) else "grad"

    def find(self, member: Member) -> torch.Tensor | None:
        gradient = getattr(member.parameter, self._attribute, None)
        return None if gradient is None else gradient.to_dense().contiguous()

    def allocate(self, member: Member) -> torch.Tensor:
        live, parameter = self.find(member), member.parameter
        dtype = parameter.dtype if self._attribute == "grad" else self.outer.gradient_accumulation_dtype
        return parameter.new_empty(parameter.shape, dtype=dtype) if live is None else live

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        if isinstance(self.outer, adapter.Stage12):
            # After a step, the next forward would empty `grad_accum`.
            self.outer._epilogue_ran_this_backward = False
        for member in self.members:
            setattr(member.parameter, self._attribute, filled.get(id(member.parameter)))


class _InFloat32(Accumulator):
    """`BF16_Optimizer` adds each gradient to a flat fp32 buffer, which is zero where a parameter has none."""

    is_reduced = False

    def __init__(self, outer: Outer, group: int, members: Sequence[Member]) -> None:
        super().__init__(outer, group, members)
        self._positions = {id(parameter): i for i, parameter in enumerate(outer.bf16_groups[group])}

    def find(self, member: Member) -> torch.Tensor | None:
        exists = self.outer.fp32_groups_has_gradients[self.group][self._positions[id(member.parameter)]]
        return self.allocate(member) if exists else None

    def allocate(self, member: Member) -> torch.Tensor:
        return self.outer.fp32_groups_gradients[self.group][self._positions[id(member.parameter)]]

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        for member in self.members:
            if id(member.parameter) not in filled and (stale := self.find(member)) is not None:
                stale.zero_()
        self.outer.fp32_groups_has_gradients[self.group] = [key in filled for key in self._positions]


class _Listed(Accumulator):
    """Stage 2 lists a whole gradient for each parameter that reaches into the partition, valid within the partition."""

    def __init__(self, outer: Outer, group: int, members: Sequence[Member]) -> None:
        # Muon needs whole matrices, so its gradients are valid as a whole.
        members = adapter.whole_momentum(outer, group) or members
        super().__init__(outer, group, [member._replace(offset=member.start) for member in members])
        listed = outer.params_in_partition[group]
        self._live = dict(zip(map(id, listed), outer.all_grad_tensors.get(group) or ()))

    def find(self, member: Member) -> torch.Tensor | None:
        return self._live[id(member.parameter)].contiguous() if id(member.parameter) in self._live else None

    def allocate(self, member: Member) -> torch.Tensor:
        shape = member.shape if member.stop > member.start else (0,)
        return member.parameter.new_zeros(shape, dtype=self.outer.gradient_accumulation_dtype)

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        outer, gradients = self.outer, None
        if filled:
            dtype, listed = outer.gradient_accumulation_dtype, outer.params_in_partition[self.group]
            gradients = [filled[id(p)] if id(p) in filled else torch.zeros_like(p, dtype=dtype) for p in listed]
        outer.all_grad_tensors[self.group] = gradients


class _Compact(Accumulator):
    """With fp32 gradients for 16-bit weights, stage 2 has one buffer that is laid out like the partition."""

    _new = None

    def find(self, member: Member) -> torch.Tensor | None:
        return getattr(self.outer.averaged_gradients.get(self.group), "flat_partition", None)

    def allocate(self, member: Member) -> torch.Tensor:
        if self._new is None:
            self._new = self.outer._build_compact_grad_partition_buffer(self.group)
        return self._new.flat_partition

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        self.outer.averaged_gradients[self.group] = self._new
        if self.outer.cpu_offload:
            _mark_offloaded(self.outer, self.members, filled, self.outer._offload_accumulated_param_ids)


class _Offloaded(Accumulator):
    """With an offloaded optimizer, stage 2 accumulates on the host, and notes which parameters have a gradient there."""

    def __init__(self, outer: Outer, group: int, members: Sequence[Member]) -> None:
        super().__init__(outer, group, [member._replace(offset=0) for member in members])
        outer._wait_for_offload_copies()

    def find(self, member: Member) -> torch.Tensor | None:
        exists = self.outer.get_param_id(member.parameter) in self.outer._offload_accumulated_param_ids
        return self.allocate(member) if exists else None

    def allocate(self, member: Member) -> torch.Tensor:
        if member.stop == member.start:
            return member.parameter.new_empty(0, device="cpu")
        return self.outer._get_cpu_offload_accumulator_slice(member.parameter)

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        for member in self.members:
            # With 16-bit masters this is the memory that the step reads.
            if id(member.parameter) not in filled and (stale := self.find(member)) is not None:
                stale.zero_()
        for marked in (self.outer._offload_accumulated_param_ids, self.outer._offload_unpublished_param_ids):
            _mark_offloaded(self.outer, self.members, filled, marked)


def _mark_offloaded(outer: Outer, members: Sequence[Member], filled: Mapping[int, object], marked: set[int]) -> None:
    """Make `marked` have those of `members` that were filled on this process, and none of the others."""
    for member in members:
        marked.discard(outer.get_param_id(member.parameter))
        if id(member.parameter) in filled and member.stop > member.start:
            marked.add(outer.get_param_id(member.parameter))


class _Pieces(Accumulator):
    """Stage 3 has a piece for each parameter, and notes which pieces it has written since the last step."""

    def __init__(self, outer: Outer, group: int, members: Sequence[Member]) -> None:
        super().__init__(outer, group, [member._replace(offset=0) for member in members])
        self._written: set[int] = outer._offload_boundary_param_ids

    def find(self, member: Member) -> torch.Tensor | None:
        return self.allocate(member) if _number(member.parameter) in self._written else None

    def allocate(self, member: Member) -> torch.Tensor:
        return self.outer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[_number(member.parameter)]

    def commit(self, filled: Mapping[int, torch.Tensor]) -> None:
        for member in self.members:
            self._written.discard(_number(member.parameter))
            if id(member.parameter) in filled and member.stop > member.start:
                # The padding may still have the infinities of a step that overflowed.
                filled[id(member.parameter)][member.stop - member.start :] = 0
                self._written.add(_number(member.parameter))


def _number(parameter: ZeroParameter) -> int:
    return parameter.ds_id


def accumulators(outer: Outer, partitions: Sequence[adapter.Partition]) -> Iterator[Accumulator]:
    """Between them they have each parameter that `outer` trains."""
    if not partitions:
        stepped = [p for group in adapter.inner_optimizer(outer).param_groups for p in group["params"]]
        yield _OnParameters(outer, 0, list(map(_whole, stepped)))
    for group, _, weights, members in partitions:
        kind: type[Accumulator]
        if isinstance(outer, adapter.Stage3):
            kind = _Pieces
        elif isinstance(outer, adapter.Stage12) and outer.partition_gradients:
            is_compact = outer._use_compact_grad_partition_buffer(group)
            kind = _Compact if is_compact else _Offloaded if outer.cpu_offload else _Listed
        else:
            kind = _InFloat32 if isinstance(outer, BF16_Optimizer) else _OnParameters
            members = [_whole(weights)] if members is None else [_whole(member.parameter) for member in members]
        yield kind(outer, group, members or ())


def _whole(parameter: torch.Tensor) -> Member:
    return Member(parameter, tuple(parameter.shape), 0, parameter.numel(), 0)


def weight(engine: DeepSpeedEngine, parameter: ZeroParameter) -> float:
    """What DeepSpeed's reduction of this parameter's gradient gives, as a multiple of the mean of those who have it."""
    # It adds up the pieces of a sequence. And it divides by all data-parallel processes, of which only some have an expert.
    experts = groups._get_expert_parallel_world_size(parameter.group_name) if adapter.is_expert(parameter) else 1
    return engine.sequence_parallel_size / experts


def live_loss_scale(engine: DeepSpeedEngine) -> float:
    """The scale of DeepSpeed's own loss scaler, dynamic or not."""
    return engine._get_optimizer_loss_scale() or 1.0
