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
What an engine knows about one tensor by itself: which part of it this process holds, and how to make another like it.

`PlainTensors` answers for tensors that are whole. An engine with another kind has a subclass, which passes the plain
tensors on to this class: `DTensors`, `DeepSpeedTensors` and `XLATensors`. Callers reach it as `engine.tensors`.

The message of an error about a tensor is the rest of a sentence, which the caller begins with the tensor's path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from ..format import subclass
from ..format.tree import ATOMS, is_subclass
from ..geometry.boxes import Shape
from ..geometry.composite import Composite
from ..geometry.shard import Placement, SavedTensor, Shard, whole_shard
from ..torch_adapter import swap_data
from .bitsandbytes import is_packed


Part = TypeVar("Part")


class PlainTensors:
    # Which part of a tensor this process holds.

    def is_distributed(self, tensor: object) -> bool:
        """Whether `tensor` spans processes and knows so itself, as a DTensor does. It may be any value of a state."""
        return False

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose memory holds this process's part of `tensor`."""
        return tensor

    def shard(self, tensor: torch.Tensor) -> Shard:
        """This process's part of `tensor`, with its place in the whole. A get reads through it, and a load writes."""
        return self.own_shard(tensor)

    def incoming_shard(self, tensor: torch.Tensor) -> Shard:
        """Like `shard`, for a tensor of the state that is being loaded. Such a tensor is only read."""
        return self.shard(tensor)

    def own_shard(self, tensor: torch.Tensor) -> Shard:
        """The memory of a local tensor as a whole of its own, even if it is a piece of something larger."""
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            if not is_just_its_data(tensor):
                raise _opaque_subclass(tensor)
            tensor = tensor.detach().as_subclass(torch.Tensor)
        if tensor.is_meta:
            raise ValueError("is on the meta device, and has no data yet. Load or initialize it first.")
        return whole_shard(tensor)

    # New tensors, for a load to fill.

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        """A new plain tensor with the shape and sharding of `tensor`, and by default on its device."""
        if is_subclass(tensor):
            return torch.empty(tensor.shape, dtype=dtype, device=device or tensor.device)
        return torch.empty_like(tensor, dtype=dtype, device=device)

    def needs_same_sharding(self, tensor: torch.Tensor, shape: Shape) -> bool:
        """Whether a saved tensor of `shape` that takes the place of `tensor` must be made by `empty_like`."""
        return self.is_distributed(tensor)

    def materialize(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        """
        Give the meta `tensor` the memory of `new`, which is from `empty_like`. The object has to stay the same, since
        optimizers and tied modules refer to it.
        """
        swap_data(tensor, new.detach().requires_grad_(tensor.requires_grad))
        if is_subclass(tensor):
            vars(tensor).update(vars(new))

    def placement(self, tensor: torch.Tensor) -> Placement | None:
        """How a distributed `tensor` is sharded. A get stores this, for a load that has no live tensor to follow."""
        return None

    def sharder(self, held: Iterable[object]) -> Callable[[SavedTensor], torch.Tensor | None] | None:
        """
        A function that makes a new tensor with a saved tensor's `placement`, or gives `None` if no mesh fits. It chooses
        among the job's meshes and those of the objects in `held`. If there are no meshes, there is no such function.
        """
        return None

    # Tensor subclasses that hold other tensors, such as a quantized weight with its codes and scales.

    def has_parts(self, value: Any) -> bool:
        """Whether this process's part of `value`, which may be any value of a state, is such a subclass."""
        local = value if type(value) is torch.Tensor else self.local(value)
        return type(local) is not torch.Tensor and is_subclass(local)

    def composite(self, tensor: torch.Tensor) -> Composite[Shard]:
        """Like `shard`, for a tensor that `has_parts`."""
        return subclass.take_apart(self.local(tensor)).map(self.shard)

    def empty_subclass_like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """Like `empty_like`, for a tensor that `has_parts`. The new tensor is of the same class."""
        parts = subclass.take_apart(self.local(tensor))
        return subclass.put_together(parts.map(lambda part: self.empty_like(part, part.dtype, device)))

    def empty_subclass(self, saved: Composite[Part], like: object, device: torch.device) -> torch.Tensor:
        """A new tensor of the `saved` subclass, which is sharded as `like` is if that is a distributed tensor."""
        return subclass.empty(saved, device)

    # State that is not reshardable: each process saves the piece that it has, and can load it only in the same place.

    def check_reshardable(self, parameters: Iterable[torch.Tensor]) -> None:
        """Raise `NotReshardableError` if some `parameters` are pieces whose places in the whole model are not known."""

    def sharding_spec(self, tensor: torch.Tensor) -> object:
        """Plain values that say which piece of `tensor` this process has. They are stored, and a load compares them."""
        return None

    def from_sharding_spec(self, near: Iterable[object]) -> Callable[[torch.Tensor, Any], torch.Tensor | None]:
        """
        A function that makes a distributed tensor from a local piece and its stored `sharding_spec`, or gives `None` if
        no mesh fits. It chooses among the job's meshes and those of the objects in `near`.
        """
        return lambda local, spec: None


def is_just_its_data(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a subclass of `nn.Parameter` that loses nothing if it is saved as a plain tensor."""
    if not isinstance(tensor, nn.Parameter) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    # The scales of a bitsandbytes weight are saved beside it, and attributes such as flags and numbers are no state.
    return is_packed(tensor) or all(type(value) in ATOMS for value in vars(tensor).values())


def _opaque_subclass(tensor: torch.Tensor) -> TypeError:
    lack = "" if hasattr(tensor, "__tensor_flatten__") else " without `__tensor_flatten__`"
    advice = " If it is frozen, leave it out with `trainable_only=True`." if isinstance(tensor, nn.Parameter) else ""
    return TypeError(
        f"is a `{type(tensor).__name__}`, a tensor subclass whose data cannot be described{lack}.{advice}"
    )
