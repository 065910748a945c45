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
torch_xla. Each process holds whole tensors, which SPMD may split between that process's devices.

XLA has no process group, so this engine also names a runtime of its own, in `transport/xla/`. The wrappers of torch_xla
that keep flat slices are refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch_xla.runtime as xr
from torch import nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.spmd import ShardingType, XLAShardedTensor
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

from ..geometry.boxes import Shape
from ..geometry.shard import Shard
from ..transport.xla import XLARuntime, adapter
from .base import Engine
from .optimizer import LocalOptimizer
from .tensors import PlainTensors


if TYPE_CHECKING:
    from ...accelerator import Accelerator

_FSDP = (
    "torch_xla's `XlaFullyShardedDataParallel` keeps flat slices of the parameters, which cannot be described as whole "
    "tensors. Save each process's own `state_dict()`, or shard with `SpmdFullyShardedDataParallel`."
)


class XLATensors(PlainTensors):
    """A tensor that SPMD splits between devices is still whole to its process, but has to keep its tiling in a load."""

    def shard(self, tensor: torch.Tensor) -> Shard:
        tensor = _unwrapped(tensor)
        if adapter.is_fsdp_parameter(tensor):
            raise NotImplementedError(_FSDP)
        shard = super().shard(tensor)
        if adapter.sharding_type(tensor) == ShardingType.MANUAL:
            raise NotImplementedError(
                "is sharded manually, so it shows one device's slice. Call `disable_manual_sharding` on it first."
            )
        return shard

    def needs_same_sharding(self, tensor: torch.Tensor, shape: Shape) -> bool:
        return tensor.shape == shape and adapter.is_tiled(_unwrapped(tensor))

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        tensor = _unwrapped(tensor)
        new = torch.empty(tensor.shape, dtype=dtype, device=device or tensor.device)
        if adapter.is_tiled(tensor):
            adapter.tile_like(new, tensor)
        return new


class XLAEngine(Engine):
    runtime = XLARuntime

    def __init__(self, accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
        super().__init__(accelerator, models)
        if xr.is_spmd() and xr.process_count() > 1:
            raise NotImplementedError(
                "SPMD on several hosts is not supported: each host holds only some of a tensor, and Accelerate counts "
                "them all as one process. Use `torch_xla.experimental.distributed_checkpoint`."
            )

    @cached_property
    def tensors(self) -> XLATensors:
        return XLATensors()

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        for module in model.modules():
            if isinstance(module, XlaFullyShardedDataParallel) or any(
                map(adapter.is_fsdp_parameter, vars(module).values())
            ):
                raise NotImplementedError(_FSDP)
        yield

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            raise NotImplementedError(
                "torch_xla's `ZeroRedundancyOptimizer` keeps each process's slice of the state and of the weights, "
                "which cannot be described as whole tensors. Save each process's own `optimizer.state_dict()`."
            )
        local = super().optimizer(optimizer)
        if any(adapter.is_fsdp_parameter(unit.tensor) for unit in local.units):
            raise NotImplementedError(_FSDP)
        return local


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The XLA tensor inside the wrapper that `mark_sharding` returns."""
    return tensor.global_tensor if isinstance(tensor, XLAShardedTensor) else tensor
