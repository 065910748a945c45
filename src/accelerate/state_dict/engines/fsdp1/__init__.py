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
"""FSDP1, which keeps each wrapped unit's parameters in one flat tensor and gives each process a range of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _state_dict_utils as fsdp_hooks
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.utils import _replace_by_prefix

from ...geometry.ranges import FlatTensor
from ..base import Partitioned, modules_of, stand_in, swapped
from ..dtensor import DTensorEngine
from ..optimizer import LocalOptimizer, Member, Unit


_INNER = "_fsdp_wrapped_module."


class FSDP1Engine(DTensorEngine):
    shows_slices = True

    @staticmethod
    def wraps_any(models: Sequence[nn.Module]) -> bool:
        return any(isinstance(module, FSDP) for module in modules_of(models))

    @cached_property
    def _units(self) -> list[FSDP]:
        units = list(dict.fromkeys(unit for model in self.models for unit in FSDP.fsdp_modules(model)))
        for unit in units:
            # The part of FSDP's state-dict pre-hook that waits for the device and initializes lazily, root first.
            # The rest of that hook would gather the parameters.
            fsdp_hooks._common_pre_state_dict_hook(unit, unit)
        return units

    @cached_property
    def _members(self) -> dict[Any, list[Member]]:
        """The parameters in each flat parameter, by its handle."""
        return {unit._handle: list(_members_of(unit._handle.flat_param)) for unit in self._units if unit._handle}

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        entries = []
        for handle, members in self._members.items():
            flat, local = handle.flat_param, FlatTensor(handle.flat_param._local_shard)
            holders = {(info.module, info.param_name): [] for info in flat._param_infos}  # type: ignore[var-annotated]
            for info in flat._shared_param_infos:
                holders[info.prim_module, info.prim_param_name].append((info.module, info.param_name))
            for member, (first, others) in zip(members, holders.items()):
                entries.append(Partitioned(member.parameter, [first, *others], member.shard(local)))  # type: ignore[arg-type]
        return {id(entry.stand_in): entry for entry in entries}

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        """Also stands in for FSDP's own hooks, which gather every unit, with ones that only keep its names."""
        swaps: list[tuple[Any, Any, Any]] = []
        for unit in self._units:
            tables = (
                unit._state_dict_pre_hooks,
                unit._state_dict_hooks,
                unit._load_state_dict_pre_hooks,
                unit._load_state_dict_post_hooks,
            )
            for table, ours in zip(tables, (_do_nothing, _drop_inner_name, _add_inner_name, _do_nothing)):
                swaps += [(table, key, ours) for key, hook in table.items() if _is_fsdps(hook)]
            if "_flat_param" in unit.module._parameters:
                swaps.append((unit.module._parameters, "_flat_param", None))
        with swapped(swaps), super().exposed(model):
            yield

    def before_load(self) -> None:
        if any(unit.training_state == TrainingState.SUMMON_FULL_PARAMS for unit in self._units):
            raise RuntimeError(
                "The end of `summon_full_params` would write its copy of the weights over the load. Load outside it."
            )
        super().before_load()
        # After a forward with no backward some units stay gathered, and the next forward would use that copy.
        for handle in self._members:
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()
            handle._prefetched = False

    def after_model_load(self, model: nn.Module) -> None:
        # Before the first step, parameters can still view the memory that they had before `prepare` upcast the shard
        # or offloading pinned it. The first forward would use that memory, or copy it over the shard.
        modules = set(model.modules())
        for handle in self._members:
            flat = handle.flat_param
            if any(info.module in modules for info in (*flat._param_infos, *flat._shared_param_infos)):
                handle._use_sharded_flat_param()

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        known: dict[int, tuple[torch.Tensor, list[Member], bool]] = {}
        for handle, members in self._members.items():
            flat = handle.flat_param
            known[id(flat)] = (flat._local_shard, members, False)
            # With `use_orig_params`, the optimizer steps each parameter's slice, and passes over the empty ones.
            for parameter, member in zip(flat._params or (), members):
                count = member.stop - member.start
                like = flat._local_shard[member.offset : member.offset + count]
                if not handle.uses_sharded_strategy:
                    like = member.shard(FlatTensor(flat._local_shard)).views[0] if count else like
                known[id(parameter)] = (like, [member._replace(offset=0)], not count)

        units = []
        for position, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                like, members, idle = known.get(id(tensor), (tensor, None, False))  # type: ignore[assignment]
                units.append(Unit(tensor, position, like, members, idle))
        self._refuse_slices(unit.tensor for unit in units if unit.members is None)
        layout = LocalOptimizer(optimizer, units)
        layout.scattered = any(handle._use_orig_params for handle in self._members)
        layout.ordered = layout.scattered or all(unit.members is None for unit in units)
        return layout


def _members_of(flat: Any) -> Iterator[Member]:
    if any(extension is not None for extension in flat._param_extensions):
        raise NotImplementedError("FSDP1 over tensor-parallel parameters is not supported. Use FSDP2 for that.")
    originals = flat._params or [flat] * len(flat._shapes)
    layouts = zip(originals, flat._shapes, flat._strides, flat._contiguities, flat._shard_param_infos)
    for original, shape, strides, contiguous, info in layouts:
        parameter = stand_in(shape, flat.dtype, original.requires_grad)
        # FSDP flattens a parameter such as a `channels_last` one as it lies in memory.
        order = None if contiguous else tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
        if info.in_shard:
            start, stop, offset = info.intra_param_start_idx, info.intra_param_end_idx + 1, info.offset_in_shard
        else:
            start = stop = offset = 0
        yield Member(parameter, tuple(shape), start, stop, offset, order)


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == fsdp_hooks.__name__


def _do_nothing(*args: Any) -> None:
    pass


def _drop_inner_name(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
    _replace_by_prefix(state, prefix + _INNER, prefix)


def _add_inner_name(state: dict[str, Any], prefix: str, *args: Any) -> None:
    _replace_by_prefix(state, prefix, prefix + _INNER)
