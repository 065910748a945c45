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
FSDP1, which keeps each wrapped module's parameters in one flat tensor and gives each process a range of it.

The modules hold nothing that tells a parameter's shape or place, so every parameter is `Partitioned`, and gets a stand-in.
The job may have DTensors and FSDP2 models too, which are described as they are under `DTensorEngine`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ....utils import DistributedType
from ...geometry.ranges import FlatTensor
from ...geometry.shard import Shard
from ..base import Engine, Partitioned, Traits, swapped
from ..dtensor.tensors import DTensors, refuse_fsdp1_slices
from ..optimizer import LocalOptimizer, SteppedTensor
from . import adapter
from .gradients import FSDP1Gradients


class FSDP1Engine(Engine):
    @cached_property
    def traits(self) -> Traits:
        return Traits(discards_optimizer_state=self.accelerator.distributed_type == DistributedType.FSDP)

    @cached_property
    def tensors(self) -> DTensors:
        return DTensors(self)

    @cached_property
    def _wrappers(self) -> list[FSDP]:
        wrappers = list(dict.fromkeys(module for model in self.models for module in FSDP.fsdp_modules(model)))
        for wrapper in wrappers:
            adapter.initialize(wrapper)
        return wrappers

    @cached_property
    def _flats(self) -> list[adapter.FlatParameter]:
        return list(filter(None, map(adapter.flat_parameter, self._wrappers)))

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        entries = []
        for flat in self._flats:
            local = FlatTensor(flat.local)
            for member, holders in zip(flat.members, flat.holders):
                entries.append(Partitioned(member.parameter, holders, member.shard(local)))
        return {id(entry.stand_in): entry for entry in entries}

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        swaps = [swap for wrapper in self._wrappers for swap in adapter.swaps_against_gathering(wrapper)]
        # Without `use_orig_params` a module has a view of the flat parameter as an attribute, which hides a stand-in.
        for entry in self.partitioned.values():
            swaps += [(vars(module), name, entry.stand_in) for module, name in entry.holders if name in vars(module)]
        self.tensors.reshard()
        with swapped(swaps), super().exposed(model):
            yield

    def exported_weights(self, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
        # FSDP1's own gather keeps the prefixes of other wrappers, and undoes mixed precision's cast of the buffers.
        dtypes = {id(b): dtype for wrapper in self._wrappers for b, dtype in adapter.original_buffer_dtypes(wrapper)}
        shards = {}
        for key, value in self._exposed_tensors(model).items():
            shard = self.partitioned[id(value)].shard if id(value) in self.partitioned else self.tensors.shard(value)
            shards[key] = shard.astype(dtypes.get(id(value), shard.dtype))
        return shards

    def before_load(self) -> None:
        if any(map(adapter.is_summoned, self._wrappers)):
            raise RuntimeError(
                "The end of `summon_full_params` would write its copy of the weights over the load. Load outside it."
            )
        self.tensors.drop_gathered_copies()
        # After a forward with no backward some modules stay gathered, and the next forward would use that copy.
        for flat in self._flats:
            flat.drop_gathered_copy()

    def after_model_load(self, model: nn.Module) -> None:
        # Before the first step, parameters can still view the memory that they had before `prepare` upcast the shard
        # or offloading pinned it. The first forward would use that memory, or copy it over the shard.
        modules = set(model.modules())
        for flat in self._flats:
            if any(module in modules for holders in flat.holders for module, _ in holders):
                flat.point_parameters_at_shard()

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        # The tensors that FSDP1 gives an optimizer to step, by `id`: each one's `like`, `members` and `idle`.
        managed = {}
        for flat in self._flats:
            managed[id(flat.tensor)] = (flat.local, flat.members, False)
            # With `use_orig_params`, the optimizer steps each parameter's slice, and passes over the empty ones. A
            # slice is then a flat partition with one member.
            for parameter, member in zip(flat.originals, flat.members):
                count = member.stop - member.start
                like = flat.local[member.offset : member.offset + count]
                if count and not flat.is_sharded:
                    # Under `NO_SHARD` the parameter keeps its shape, and so do its slots.
                    like = member.shard(FlatTensor(flat.local)).views[0]
                managed[id(parameter)] = (like, [member._replace(offset=0)], not count)

        units = [
            SteppedTensor(tensor, position, *managed.get(id(tensor), (tensor, None, False)))
            for position, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
        ]
        refuse_fsdp1_slices(unit.tensor for unit in units if unit.members is None)
        local = LocalOptimizer(optimizer, units)
        local.has_per_process_keys = any(flat.originals for flat in self._flats)
        # Without `use_orig_params`, the groups list flat parameters, in which the user's order is lost.
        local.ordered = local.has_per_process_keys or all(unit.members is None for unit in units)
        return local

    def gradients(self, optimizer: LocalOptimizer) -> FSDP1Gradients:
        return FSDP1Gradients(optimizer, self.tensors, self.modules, self._flats)
