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
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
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


def is_fsdp1_slice(parameter: torch.Tensor) -> bool:
    """With `use_orig_params`, FSDP1 leaves this process's slice in the original parameter, and marks it."""
    return "_fsdp_flattened" in parameter.__dict__
