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
"""FSDP1, which keeps each wrapped module's parameters in one flat tensor and gives each process a range of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ...geometry.ranges import FlatTensor
from ..base import Partitioned, swapped
from ..dtensor import DTensorEngine
from ..flat import Member
from ..optimizer import LocalOptimizer, SteppedTensor
from . import adapter


class FSDP1Engine(DTensorEngine):
    shows_slices = True

    @cached_property
    def fsdp_modules(self) -> list[FSDP]:
        wrappers = list(dict.fromkeys(module for model in self.models for module in FSDP.fsdp_modules(model)))
        for wrapper in wrappers:
            adapter.initialize(wrapper)
        return wrappers

    @cached_property
    def _flats(self) -> list[adapter.FlatParameter]:
        return list(filter(None, map(adapter.flat_parameter, self.fsdp_modules)))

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
        swaps = [swap for wrapper in self.fsdp_modules for swap in adapter.swaps_against_gathering(wrapper)]
        # Without `use_orig_params` a module has a view of the flat parameter as an attribute, which hides a stand-in.
        for entry in self.partitioned.values():
            swaps += [(vars(module), name, entry.stand_in) for module, name in entry.holders if name in vars(module)]
        with swapped(swaps), super().exposed(model):
            yield

    def before_load(self) -> None:
        if any(map(adapter.is_summoned, self.fsdp_modules)):
            raise RuntimeError(
                "The end of `summon_full_params` would write its copy of the weights over the load. Load outside it."
            )
        super().before_load()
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
        known: dict[int, tuple[torch.Tensor, list[Member] | None, bool]] = {}
        for flat in self._flats:
            known[id(flat.tensor)] = (flat.local, flat.members, False)
            # With `use_orig_params`, the optimizer steps each parameter's slice, and passes over the empty ones.
            for parameter, member in zip(flat.originals, flat.members):
                count = member.stop - member.start
                like = flat.local[member.offset : member.offset + count]
                if count and not flat.is_sharded:
                    like = member.shard(FlatTensor(flat.local)).views[0]
                known[id(parameter)] = (like, [member._replace(offset=0)], not count)

        units = [
            SteppedTensor(tensor, position, *known.get(id(tensor), (tensor, None, False)))
            for position, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
        ]
        self._refuse_slices(unit.tensor for unit in units if unit.members is None)
        local = LocalOptimizer(optimizer, units)
        local.keys_differ = any(flat.originals for flat in self._flats)
        local.ordered = local.keys_differ or all(unit.members is None for unit in units)
        return local
