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
What every engine has to say. `Engine` itself answers for one process, where each tensor is whole and lies in its module,
so another engine overrides only what differs:

    traits              Fixed facts about the engine's library.
    runtime             How the device moves data, if torch's process groups cannot.
    tensors             For a tensor that knows its own placement, such as a DTensor: this process's part of it.
    partitioned         For parameters whose values lie elsewhere, such as in a flat partition or in master weights:
                        this process's part of each.
    exposed             How to make a model's own `state_dict` and hooks run without gathering anything.
    optimizer           Which tensors an optimizer steps on this process, and which parameters lie in each.
    gradients           Where the gradients of those parameters lie in the middle of an accumulation.
    before_load,
    after_model_load    How to drop or refresh the copies of the weights that would hide a load.

An engine raises `NotImplementedError`, with the cause and the alternative, for whatever it cannot describe. It must never
pass off a slice as a whole tensor. If only the slice's place in the whole is unknown, it raises `NotReshardableError`:
each process then saves its own piece, which loads only on the same layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..geometry.boxes import Shape, cached
from ..geometry.shard import Shard
from ..torch_adapter import WRAPPED, Swap, children, own_parameters
from ..transport.runtime import Runtime
from .gradients import Gradients
from .offload import Offloaded
from .optimizer import LocalOptimizer, stepped_parameters
from .tensors import PlainTensors
from .zero_redundancy import RedundancyFreeOptimizer, is_zero_redundancy


if TYPE_CHECKING:
    from ...accelerator import Accelerator
    from ...optimizer import AcceleratedOptimizer


@dataclass(frozen=True)
class Traits:
    """Facts about an engine that do not depend on the model."""

    # The classes that hold the real model as `.module`, and so put "module." before its names.
    wrappers: tuple[type[nn.Module], ...] = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    # Whether `prepare` throws away what an optimizer held before, so that a load has to come after it.
    discards_optimizer_state: bool = False
    # Whether the engine scales fp16 losses itself, in place of `accelerator.scaler`.
    scales_loss: bool = False


class Partitioned(NamedTuple):
    """A parameter whose true values are not in the tensor that its module holds."""

    # What the module shows while its state is read: a meta parameter of the true shape, or a whole working copy.
    stand_in: torch.Tensor
    # Each `(module, attribute)` that has this parameter. Tied weights have several.
    holders: Sequence[tuple[nn.Module, str]]
    # This process's part of the true values, which are the master weights if there are any.
    shard: Shard
    # If `shard` is more precise than the model: the same part of the weights that the model computes with.
    rounded: Shard | None = None


class Engine:
    """
    Says where the data of this job's models and optimizers lives, and moves none of it. Each call makes a new engine, so
    what an engine caches cannot go stale between calls.

    Only `after_model_load` may communicate. Any other method can fail on one process while the others go on, and a
    collective in it would then hang.
    """

    runtime: type[Runtime] = Runtime

    def __init__(self, accelerator: Accelerator, models: Sequence[nn.Module]) -> None:
        self.accelerator = accelerator
        # The prepared models, then the others in the call.
        self.models = models

    @cached_property
    def traits(self) -> Traits:
        return Traits()

    @cached_property
    def tensors(self) -> PlainTensors:
        return PlainTensors()

    # Where the weights are.

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Each module of `models`, once."""
        return modules_of(self.models)

    @cached_property
    def partitioned(self) -> dict[int, Partitioned]:
        """The partitioned parameters of all of `models`, by the `id` of the stand-in."""
        return {}

    @cached_property
    def offloaded(self) -> Offloaded:
        """The weights that Accelerate's big-model hooks keep outside their modules."""
        return Offloaded(self.modules)

    @contextmanager
    def exposed(self, model: nn.Module) -> Iterator[None]:
        """
        While this is open, `model` holds its sharded parameters or their stand-ins. Its own `state_dict`, its
        `load_state_dict` and the user's hooks then see the true names and shapes, and nothing is gathered.
        """
        with swapped(self._stand_in_swaps), swapped(self.offloaded.swaps):
            yield

    @cached_property
    def _stand_in_swaps(self) -> list[Swap]:
        entries = self.partitioned.values()
        return [(own_parameters(module), name, e.stand_in) for e in entries for module, name in e.holders]

    def exported_weights(self, model: nn.Module, bare: Callable[[str], str]) -> dict[str, Shard]:
        """
        What `save_model` writes: the weights with the names and dtypes that the library's own gather would give them.
        Names that share a shard are tied. `bare` takes the wrappers' prefixes out of a key of the model.
        """
        return {bare(key): self.tensors.shard(value) for key, value in self._exposed_tensors(model).items()}

    def _exposed_tensors(self, model: nn.Module) -> dict[str, torch.Tensor]:
        with self.exposed(model):
            state = model.state_dict(keep_vars=True)
        if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
            raise TypeError(f"{others[0]!r} is not a tensor.")
        return state

    # How a model is spread over the processes.

    def unwrapped(self, model: nn.Module) -> nn.Module:
        """The user's own module, inside whatever wraps the whole of it."""
        names = ("module",) if isinstance(model, self.traits.wrappers) else WRAPPED
        inner = next((children(model)[name] for name in names if name in children(model)), None)
        return model if inner is None else self.unwrapped(inner)

    def is_unmanaged(self, model: nn.Module) -> bool:
        """Whether nothing spreads `model` over processes or keeps its copies equal, as with a torch pipeline stage."""
        if self.partitioned or any(map(self.tensors.is_distributed, model.parameters())):
            return False
        return not any(isinstance(module, self.traits.wrappers) for module in modules_of([model]))

    def is_model_parallel(self, model: nn.Module) -> bool:
        """Whether the engine has given other layers, experts or slices of `model` to other processes."""
        return False

    def steps_copies(self, model: nn.Module) -> bool:
        """
        Whether the processes of a model-parallel job each step their own copy of some weights, as pipeline stages do
        with a tied layer. Such copies can drift apart.
        """
        return False

    # Around a get and a load.

    def before_get(self) -> None:
        """Raise if no state that this job could take would load again."""

    def before_load(self) -> None:
        """Drop gathered copies of the parameters, which the next forward would use in place of the loaded shards."""

    def after_model_load(self, model: nn.Module) -> None:
        """Refresh what is derived from the shards of `model`. Runs on every process, also after a hook has failed."""

    def keeps_masters(self, model: nn.Module) -> bool:
        """
        Whether an optimizer's load has restored the master weights of `model`, with no step taken since. A load of the
        rounded weights must then not overwrite the masters.
        """
        return False

    # Optimizers and schedulers.

    @classmethod
    def prepared_optimizers(cls, accelerator: Accelerator) -> list[AcceleratedOptimizer]:
        return accelerator._optimizers

    def optimizer(self, optimizer: torch.optim.Optimizer) -> LocalOptimizer:
        """What `optimizer` steps on this process. Pass the optimizer inside an `AcceleratedOptimizer`."""
        kind = RedundancyFreeOptimizer if is_zero_redundancy(optimizer) else LocalOptimizer
        return kind(optimizer, stepped_parameters(optimizer))

    def gradients(self, optimizer: LocalOptimizer) -> Gradients:
        """Pass what `optimizer` has returned."""
        return Gradients(optimizer, self.tensors)

    def own_loader(self, obj: object) -> Callable[[Any], object] | None:
        """If `obj` is the engine's, and its `load_state_dict` cannot take its own `state_dict()`: a function that can."""
        return None

    def steps_scheduler(self, scheduler: object) -> bool:
        """Whether the engine steps this prepared scheduler once a step. Accelerate steps it once for each process."""
        return False


def modules_of(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Each module once, in the order of `nn.Module.modules`, which is slower since it builds a name for each."""
    found: dict[nn.Module, None] = {}
    waiting = list(models)[::-1]
    while waiting:
        module = waiting.pop()
        if module is not None and module not in found:
            found[module] = None
            waiting += reversed(children(module).values())
    return list(found)


def parameters_of(models: Iterable[nn.Module]) -> dict[int, nn.Parameter]:
    """Each parameter once, by its `id`."""
    return {id(p): p for module in modules_of(models) for p in own_parameters(module).values() if p is not None}


def stand_in(shape: Shape, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    """A parameter with no data, for a module to show in place of a parameter whose values are partitioned."""
    return nn.Parameter(_meta_tensor(shape, dtype), requires_grad)


@cached
def _meta_tensor(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


_ABSENT = object()


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    """For each `(table, key, value)`, set `table[key] = value` for the length of the block."""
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
