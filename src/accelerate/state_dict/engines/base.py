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
"""One process and DDP, where every tensor is whole. The other engines override what differs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..format import subclass
from ..format.tree import ATOMS, is_subclass
from ..geometry.boxes import Shape, cached
from ..geometry.composite import Composite
from ..geometry.shard import Placement, SavedTensor, Shard, whole_shard
from ..torch_adapter import WRAPPED, children, own_parameters, swap_data
from ..transport.runtime import Runtime
from .bitsandbytes import is_packed
from .offload import Offloaded
from .optimizer import LocalOptimizer, SteppedTensor
from .zero_redundancy import RedundancyFreeOptimizer


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# The first that takes an optimizer reads and writes it.
_OPTIMIZERS: list[type[LocalOptimizer]] = [
    RedundancyFreeOptimizer,
    LocalOptimizer,
]


class Partitioned(NamedTuple):
    """A parameter whose true values are not in the tensor that its module holds."""

    # What the module shows while its state is read: a meta parameter of the true shape, or a whole working copy.
    stand_in: nn.Parameter
    # Each `(module, attribute)` that has this parameter. Tied weights have several.
    holders: Sequence[tuple[nn.Module, str]]
    # The true values, which are the master weights if there are any.
    shard: Shard
    # Where `shard` is more precise than the model: the weights that the model computes with, for the same boxes.
    rounded: Shard | None = None


class Engine:
    """
    Says where the data of this job's models and optimizers lives, and moves none of it. One is made for each call.

    Only `after_model_load` may communicate: any other method can fail on one process while the others go on.
    """

    # How its device moves data.
    runtime: type[Runtime] = Runtime
    # Modules that hold the real model as `.module`.
    wrappers: tuple[type, ...] = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    # Whether `prepare` throws away what an optimizer held before.
    discards_optimizer_state = False
    # Whether user code that reads a parameter sees this process's slice as an ordinary tensor.
    shows_slices = False
    # Whether the engine scales fp16 losses itself, in place of `accelerator.scaler`.
    scales_loss = False

    def __init__(self, accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
        self.accelerator = accelerator
        # The prepared models, then the others in the call.
        self.models = models
        self.tensors = self.traits = self

    @classmethod
    def prepared_optimizers(cls, accelerator: Accelerator) -> list[Any]:
        return accelerator._optimizers

    def unwrapped(self, model: nn.Module) -> nn.Module:
        """The user's own module, inside whatever wraps the whole of it."""
        names = ("module",) if isinstance(model, self.wrappers) else WRAPPED
        inner = next((children(model)[name] for name in names if name in children(model)), None)
        return model if inner is None else self.unwrapped(inner)

    def is_unmanaged(self, model: nn.Module) -> bool:
        """Whether no engine spreads `model` over processes or keeps its copies equal, as with a pipeline stage."""
        if self.partitioned or isinstance(model, self.wrappers) or any(map(self.is_distributed, model.parameters())):
            return False
        return not any(isinstance(module, self.wrappers) for module in model.modules())

    def is_model_parallel(self, model: nn.Module) -> bool:
        """Whether the engine has given other layers, experts or slices of `model` to other processes."""
        return False

    def steps_copies(self, model: nn.Module) -> bool:
        """Whether processes each step their own copy of some weights, beside other weights that differ between them."""
        return False

    def shard(self, tensor: torch.Tensor) -> Shard:
        """This process's part of `tensor`."""
        return self.own_shard(tensor)

    def own_shard(self, tensor: torch.Tensor) -> Shard:
        """The memory of a tensor that is not distributed, whatever it is a part of."""
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            if not is_its_memory(tensor):
                advice = " If it is frozen, leave it out with `trainable_only=True`."
                lack = "" if hasattr(tensor, "__tensor_flatten__") else " without `__tensor_flatten__`"
                raise TypeError(
                    f"is a `{type(tensor).__name__}`, a tensor subclass whose data cannot be described{lack}."
                    + advice * isinstance(tensor, nn.Parameter)
                )
            tensor = tensor.detach().as_subclass(torch.Tensor)
        if tensor.is_meta:
            raise ValueError("is on the meta device, and has no data yet. Load or initialize it first.")
        return whole_shard(tensor)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose memory holds this process's part of `tensor`."""
        return tensor

    def check_placed(self, parameters: Iterable[torch.Tensor]) -> None:
        """Raise `NotReshardableError` if some of these are pieces whose places in the whole model are not known."""

    def sharding_spec(self, tensor: torch.Tensor) -> Any:
        """Plain values that say which piece of a distributed tensor this process has."""
        return None

    def from_sharding_spec(self, near: Iterable[Any]) -> Callable[[torch.Tensor, Any], torch.Tensor | None]:
        """What makes a distributed tensor from its piece and its note, or gives `None` if no mesh is like its own."""
        return lambda local, note: None

    def incoming_shard(self, tensor: torch.Tensor) -> Shard:
        """Like `shard`, for a tensor of the state that is being loaded, which is only read."""
        return self.shard(tensor)

    def is_distributed(self, tensor: Any) -> bool:
        """Whether `tensor` is one, and itself knows that it spans processes."""
        return False

    def needs_same_sharding(self, tensor: torch.Tensor, shape: Shape) -> bool:
        """Whether a saved tensor of `shape` that takes the place of `tensor` must be made by `empty_like`."""
        return self.is_distributed(tensor)

    def empty_like(self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        """A new plain tensor with the shape and partitioning of `tensor`, and by default on its device."""
        if is_subclass(tensor):
            return torch.empty(tensor.shape, dtype=dtype, device=device or tensor.device)
        return torch.empty_like(tensor, dtype=dtype, device=device)

    def has_parts(self, value: Any) -> bool:
        """Whether this process's part of `value` is a tensor subclass that holds other tensors."""
        local = value if type(value) is torch.Tensor else self.local(value)
        return type(local) is not torch.Tensor and is_subclass(local)

    def composite(self, tensor: torch.Tensor) -> Composite[Shard]:
        """Like `shard`, for a tensor that `has_parts`."""
        return subclass.take_apart(self.local(tensor)).map(self.shard)

    def empty_subclass_like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """Like `empty_like`, for a tensor that `has_parts`. The new tensor is of the same class."""
        parts = subclass.take_apart(self.local(tensor))
        return subclass.put_together(parts.map(lambda part: self.empty_like(part, part.dtype, device)))

    def empty_subclass(self, saved: Composite[Any], like: Any, device: torch.device) -> torch.Tensor:
        """A new tensor of the `saved` subclass, which is sharded as `like` is if that is a distributed tensor."""
        return subclass.empty(saved, device)

    def materialize(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        """Give the meta `tensor` the memory of `new`, from `empty_like`. Optimizers and ties go by its identity."""
        swap_data(tensor, new.detach().requires_grad_(tensor.requires_grad))
        if is_subclass(tensor):
            vars(tensor).update(vars(new))

    def placement(self, tensor: torch.Tensor) -> Placement | None:
        """How `tensor` is sharded, if it is distributed."""
        return None

    def sharder(self, held: Iterable[Any]) -> Callable[[SavedTensor], torch.Tensor | None] | None:
        """
        What makes a new tensor that is sharded as a saved one was, or gives `None` if no mesh fits. The meshes are the
        job's and those among `held`. Returns `None` if there are none.
        """
        return None

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        """The partitioned parameters of all of `models`, by the `id` of the stand-in."""
        return {}

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        """While this is open, `model` holds its sharded parameters or their stand-ins, so its own methods see them."""
        with swapped(self._stand_in_swaps), swapped(self.offloaded.swaps):
            yield

    @cached_property
    def offloaded(self) -> Offloaded:
        return Offloaded(self._modules)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return modules_of(self.models)

    @cached_property
    def _stand_in_swaps(self) -> list[tuple[dict[str, Any], str, nn.Parameter]]:
        entries = self.partitioned.values()
        return [(own_parameters(module), name, e.stand_in) for e in entries for module, name in e.holders]

    def before_load(self) -> None:
        """Drop gathered copies of the parameters, which would hide a load."""

    def after_model_load(self, model: nn.Module) -> None:
        """Refresh what is derived from the shards of `model`. Runs on every process, also after a hook has failed."""

    def keeps_masters(self, model: nn.Module) -> bool:
        """Whether the master weights of `model` came from `master_weights`, with no step taken since."""
        return False

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        """What `optimizer` steps on this process. It is the one that an `AcceleratedOptimizer` wraps."""
        units = [SteppedTensor(p, i, p) for i, group in enumerate(optimizer.param_groups) for p in group["params"]]
        return next(kind for kind in _OPTIMIZERS if kind.takes(optimizer))(optimizer, units)

    def own_loader(self, obj: Any) -> Callable[[Any], object] | None:
        """What loads this process's `obj.state_dict()`, if that is the engine's and `load_state_dict` does not."""
        return None

    def steps_scheduler(self, scheduler: object) -> bool:
        """Whether the engine itself steps this prepared scheduler, once for each optimizer step."""
        return False


def is_its_memory(tensor: torch.Tensor) -> bool:
    """Whether a subclass is a parameter that `state_dict` gives as a plain tensor, with nothing lost."""
    if not isinstance(tensor, nn.Parameter) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return any(test(tensor) for test in _NOTHING_LOST)


def _has_plain_attributes(tensor: torch.Tensor) -> bool:
    return all(type(value) in ATOMS for value in vars(tensor).values())


# Each tells of some parameters that their attributes are no state, or are saved in another way.
_NOTHING_LOST: list[Callable[[torch.Tensor], bool]] = [
    is_packed,
    _has_plain_attributes,
]


def modules_of(models: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(module for model in models for module in model.modules()))


def stand_in(shape: Shape, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    """A parameter with no data, for a module to show in place of one whose values are partitioned."""
    return nn.Parameter(_meta_tensor(shape, dtype), requires_grad)


@cached
def _meta_tensor(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


_ABSENT = object()


@contextmanager
def swapped(swaps: Sequence[tuple[dict[Any, Any], Any, Any]]) -> Iterator[None]:
    """Set each `(table, key, value)` for the length of the block."""
    before = [dict.get(table, key, _ABSENT) for table, key, _ in swaps]
    try:
        for table, key, value in swaps:
            table[key] = value
        yield
    finally:
        for (table, key, _), value in zip(reversed(swaps), reversed(before)):
            if value is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = value
