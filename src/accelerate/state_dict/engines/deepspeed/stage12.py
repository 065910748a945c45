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
"""ZeRO-1, ZeRO-2 and `BF16_Optimizer`: each group is one flat buffer, whose masters are split between processes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .wrapper import CHUNK_BYTES, Flat, Wrapper, back_to_back, members_between


class Stage12(Wrapper):
    """`DeepSpeedZeroOptimizer`."""

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.outer.optimizer

    @property
    def loss_scaler(self) -> Any:
        return self.outer.loss_scaler if self.outer.loss_scaler.dynamic else None

    @property
    def _masters(self) -> Sequence[torch.Tensor]:
        return self.outer.single_partition_of_fp32_groups

    @property
    def _partitions(self) -> Sequence[Sequence[torch.Tensor]]:
        """For each group, every process's partition of its weights."""
        return self.outer.parallel_partitioned_bit16_groups

    def _places(self, group: int) -> tuple[Sequence[nn.Parameter], Sequence[int]]:
        """The parameters of `group` in the user's order, and their offsets in its flat buffer."""
        # `round_robin_gradients` shuffles the buffer, which the parameters' own `_hp_mapping` does not reflect.
        stored = self.outer.round_robin_bit16_groups[group]
        # Releases without this list never pad between parameters.
        padded = getattr(self.outer, "round_robin_bit16_offsets", None)
        offsets = dict(zip(map(id, stored), padded[group] if padded else back_to_back(stored)))
        parameters = self.outer.bit16_groups[group]
        return parameters, [offsets[id(parameter)] for parameter in parameters]

    @cached_property
    def flats(self) -> Sequence[Flat]:
        flats = []
        for i, (master, partitions) in enumerate(zip(self._masters, self._partitions)):
            rank, size = dist.get_rank(self.outer.real_dp_process_group[i]), master.numel()
            members = members_between(*self._places(i), rank * size, (rank + 1) * size)
            flats.append(Flat(i, master, partitions[rank], members))
        return flats

    def refresh_weights(self) -> None:
        super().refresh_weights()
        # gloo's all-gather, which `update_lp_params` uses, makes a second copy of a group. A broadcast works in place.
        for partitions, processes in zip(self._partitions, self.outer.real_dp_process_group):
            for owner, partition in enumerate(partitions if len(partitions) > 1 else ()):
                for chunk in partition.detach().split(CHUNK_BYTES // partition.itemsize):
                    dist.broadcast(chunk, group=processes, group_src=owner)
        self._relink_parameters()

    def _relink_parameters(self) -> None:
        # Assigning to a parameter's `data` cuts it off from the flat buffer until the end of the next step.
        for group in range(len(self._partitions)):
            self.outer._update_model_bit16_weights(group)

    def after_optimizer_load(self) -> None:
        # `safe_get_full_optimizer_state` reads through views of the slots, which DeepSpeed takes once.
        self.outer._hp_optimizer_states_linked = False
        if any(self.inner.state.values()):
            self.outer._lazy_init_hp_params_optimizer_state()


class BF16(Stage12):
    """`BF16_Optimizer`: ZeRO-1 in bf16 with fp32 gradients. A bf16 model with no optimizer gets an empty one."""

    @property
    def loss_scaler(self) -> Any:
        return None

    @property
    def _masters(self) -> Sequence[torch.Tensor]:
        return self.outer.fp32_groups_flat_partition

    @property
    def _partitions(self) -> Sequence[Sequence[torch.Tensor]]:
        return self.outer.bf16_partitioned_groups

    def _places(self, group: int) -> tuple[Sequence[nn.Parameter], Sequence[int]]:
        parameters = self.outer.bf16_groups[group]
        return parameters, back_to_back(parameters)

    def _relink_parameters(self) -> None:
        for parameters, flat in zip(self.outer.bf16_groups, self.outer.bf16_groups_flat):
            self.outer._update_storage_to_flattened_tensor(parameters, flat)
