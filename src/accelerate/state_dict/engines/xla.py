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
"""torch_xla. Each process holds whole tensors, which SPMD may split between that process's devices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch_xla.runtime as xr
from torch import nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.spmd import ShardingType, XLAShardedTensor
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

from ..geometry.boxes import Shape
from ..geometry.shard import CPU, Shard
from ..transport.comm import Comm
from ..transport.mover import Mover
from ..transport.xla import device as xla_device
from ..transport.xla.comm import XLAComm
from ..transport.xla.mover import XLAMover
from .base import Engine
from .optimizer import LocalOptimizer


if TYPE_CHECKING:
    from ...accelerator import Accelerator

_FSDP = (
    "torch_xla's `XlaFullyShardedDataParallel` keeps flat slices of the parameters, which cannot be described as whole "
    "tensors. Save each process's own `state_dict()`, or shard with `SpmdFullyShardedDataParallel`."
)


class XLAEngine(Engine):
    def __init__(self, accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
        super().__init__(accelerator, models)
        if xr.is_spmd() and xr.process_count() > 1:
            raise NotImplementedError(
                "SPMD on several hosts is not supported: each host holds only some of a tensor, and Accelerate counts "
                "them all as one process. Use `torch_xla.experimental.distributed_checkpoint`."
            )
        # As one graph, the one that the next sync would have run.
        xla_device.run_pending()

    @classmethod
    def comm(cls, accelerator: Accelerator) -> Comm:
        kind = XLAComm if accelerator.num_processes > 1 else Comm
        return kind(accelerator.device, accelerator.process_index, accelerator.num_processes)

    def mover(self, comm: Comm, sends: bool = True) -> Mover:
        return XLAMover(comm)

    def shard(self, tensor: torch.Tensor) -> Shard:
        tensor = _unwrapped(tensor)
        if _is_fsdp_parameter(tensor):
            raise NotImplementedError(_FSDP)
        shard = super().shard(tensor)
        if xla_device.sharding_type(tensor) == ShardingType.MANUAL:
            raise NotImplementedError(
                "is sharded manually, so it shows one device's slice. Call `disable_manual_sharding` on it first."
            )
        return shard

    def needs_same_sharding(self, tensor: torch.Tensor, shape: Shape) -> bool:
        return tensor.shape == shape and xla_device.is_tiled(_unwrapped(tensor))

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        tensor = _unwrapped(tensor)
        new = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
        if xla_device.is_tiled(tensor):
            xla_device.tile_like(new, tensor)
        return new

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        for module in model.modules():
            if isinstance(module, XlaFullyShardedDataParallel) or any(map(_is_fsdp_parameter, vars(module).values())):
                raise NotImplementedError(_FSDP)
        yield

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            raise NotImplementedError(
                "torch_xla's `ZeroRedundancyOptimizer` keeps each process's slice of the state and of the weights, "
                "which cannot be described as whole tensors. Save each process's own `optimizer.state_dict()`."
            )
        layout = super().optimizer(optimizer)
        if any(_is_fsdp_parameter(unit.tensor) for unit in layout.units):
            raise NotImplementedError(_FSDP)
        return layout

    def after_load(self) -> None:
        # Otherwise what hooks and custom objects copied would become part of the first step's graph.
        xla_device.run_pending()

    def device_rng_states(self) -> list[torch.Tensor]:
        seed, draws = xla_device.get_generator(self.accelerator.device)
        # In halves, because the seed is unsigned.
        return [torch.tensor([*divmod(seed, 1 << 32), draws], dtype=torch.int64, device=CPU)]

    def check_device_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        super().check_device_rng_states(states)
        for high, low, draws in (state.tolist() for state in states):
            if not (0 <= high < 1 << 32 and 0 <= low < 1 << 32 and 0 <= draws < xla_device.MAX_DRAWS):
                raise ValueError("the seed or position of XLA's generator is out of range")

    def set_device_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        for high, low, draws in (state.tolist() for state in states):
            xla_device.set_generator(self.accelerator.device, high << 32 | low, draws)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.global_tensor if isinstance(tensor, XLAShardedTensor) else tensor


def _is_fsdp_parameter(value: object) -> bool:
    """The wrapper marks its slices, and the emptied parameters that it leaves as attributes of the inner modules."""
    return isinstance(value, torch.Tensor) and (hasattr(value, "_is_sharded") or hasattr(value, "_has_full_param"))
