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
"""The private names of DTensor and FSDP2 that this engine uses, as of torch 2.13."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from ...geometry.boxes import Shape


# A DTensor's `mesh`, `placements` and `shape`. The public properties go through DTensor's dispatch, which is slow.
spec_of: Callable[[DTensor], DTensorSpec] = attrgetter("_spec")


def split_of(placement: Any, ndim: int) -> tuple[int, int] | None:
    """The dimension that `placement` splits and its stride factor, or `None` if it is not a kind that splits."""
    if type(placement) not in (Shard, _StridedShard):
        return None
    return placement.dim % ndim, int(getattr(placement, "split_factor", 1))


def placement_for(split: tuple[int, int] | str | None) -> Placement:
    """Undoes `split_of`. A string names a reduction that is still to be done."""
    if split is None:
        return Replicate()
    if isinstance(split, str):
        return Partial(split)
    dim, factor = split
    return Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """What `to_local` gives, without its autograd function."""
    local = tensor._local_tensor
    return local.wait() if type(local) is AsyncCollectiveTensor else local


def set_local_tensor(tensor: DTensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def with_spec(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    return DTensor(local, spec, requires_grad=False)


def with_local(tensor: DTensor, local: torch.Tensor) -> DTensor:
    """A DTensor that is sharded like `tensor`. `DTensor.from_local` would move `local` to the mesh's device."""
    meta = TensorMeta(tensor.shape, tensor.stride(), local.dtype)
    return with_spec(local, dataclasses.replace(spec_of(tensor), tensor_meta=meta))


def from_piece(
    local: torch.Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: Shape, stride: Shape
) -> DTensor:
    """A DTensor of `shape` over `local`. Nothing is checked, and nothing communicates."""
    return with_spec(local, DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), stride, local.dtype)))


def gathered_on_meta(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """What `count` processes would gather from the meta `tensor`. Nothing communicates."""
    return torch.ops._c10d_functional.all_gather_into_tensor(tensor, count, "")


def split_order(spec: DTensorSpec) -> tuple[Any, ...]:
    """For each split dimension, its `mesh_dims` in the order in which they were applied. Older releases do not say."""
    return getattr(spec, "shard_order", None) or ()


def _parameter_groups(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """FSDP2's record of each set of parameters that it gathers and reduces together. Several modules may share one."""
    for module in modules:
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            # Older releases have at most one for a module.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from filter(None, groups)


def drop_prefetches(modules: Iterable[nn.Module]) -> None:
    """Discard the all-gathers that FSDP2 has started for modules that did not run, as the end of a backward pass does."""
    for group in _parameter_groups(modules):
        if (pending := group._all_gather_result) is not None:
            if pending.all_gather_event is not None:
                group.device_handle.current_stream().wait_event(pending.all_gather_event)
            if isinstance(pending.all_gather_work, torch.distributed.Work):
                pending.all_gather_work.wait()
            group._all_gather_result = None


class FSDPParameter(NamedTuple):
    """FSDP2's records of one parameter and of its group."""

    record: Any
    group: Any

    def unsharded_gradient(self) -> torch.Tensor | None:
        """What this process has accumulated under `no_sync`."""
        if self.group._partial_reduce_output is not None:
            raise NotImplementedError(
                "After `set_requires_all_reduce(False)`, FSDP2 holds gradients that are only half reduced, and those "
                "cannot be saved. Take the state after an optimizer step, or accumulate with `accelerator.accumulate`."
            )
        # The gradient moves to this attribute if it is to be reduced in another dtype.
        if self.record.unsharded_accumulated_grad is not None:
            return self.record.unsharded_accumulated_grad
        return self.record._unsharded_param.grad if hasattr(self.record, "_unsharded_param") else None

    def drop_unsharded_gradient(self) -> None:
        self.group._partial_reduce_output = None
        if hasattr(self.record, "_unsharded_param"):
            self.record._unsharded_param.grad = None
        # In torch 2.16 this attribute is a read-only name for the gradient above.
        if self.record.unsharded_accumulated_grad is not None:
            self.record.unsharded_accumulated_grad = None

    def weight(self) -> float:
        """FSDP2 divides the processes' sum by their number, unless `set_gradient_divide_factor` has set another."""
        factor, info = getattr(self.group, "gradient_divide_factor", None), self.group.mesh_info
        return info.shard_mesh_size * getattr(info, "replicate_mesh_size", 1) / factor if factor else 1.0


def fsdp_parameters(modules: Iterable[nn.Module]) -> Iterator[tuple[int, FSDPParameter]]:
    """Each parameter that FSDP2 manages, after the `id` of the sharded parameter that an optimizer steps."""
    for group in _parameter_groups(modules):
        for record in group.fsdp_params:
            yield id(record.sharded_param), FSDPParameter(record, group)


def is_fsdp1_slice(parameter: torch.Tensor) -> bool:
    """With `use_orig_params`, FSDP1 leaves this process's slice in the original parameter, and marks it."""
    return "_fsdp_flattened" in parameter.__dict__
