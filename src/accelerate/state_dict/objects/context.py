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
"""What the targets of one call share: the engine, the options, and the place for warnings and problems."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from ..engines import engine_class
from ..format.layout import Path, at
from ..format.tree import copy_to_cpu, from_numpy, is_dense, rebuild
from ..geometry.composite import Composite, Leaf
from ..geometry.shard import Placement, Shard
from ..transport.call import Call
from .names import ModelIndex
from .report import Report


if TYPE_CHECKING:
    from ...accelerator import Accelerator
    from .optimizer.gradients import PendingGradients


@dataclass
class Described:
    """A state as one process holds it, before any data has moved."""

    # The layout of the result, with a `Leaf` in place of each tensor and a copy of everything else.
    state: Any
    # The dicts whose keys differ between processes, such as `{"process_0": ...}`. The full form has their union.
    per_process_keys: list[Path] = field(default_factory=list)
    # How its DTensors are sharded, for a load that has no live tensor to go by.
    placements: dict[Path, Placement] = field(default_factory=dict)
    # Additions to the header of the result. Each is a dict, which is merged with those of the other targets.
    header: dict[str, dict[str, Any]] = field(default_factory=dict)
    # If the state cannot be mapped back to whole tensors, and is kept as each process has it: the reason.
    not_reshardable: str | None = None
    # The values of `state` that training keeps equal between replicas: parameters and their optimizer state.
    trained: list[object] = field(default_factory=list)


@dataclass
class Context:
    """What both a get and a load have. One is made for each call, so nothing that it caches can go stale."""

    accelerator: Accelerator
    call: Call
    # The models in this call. The engine also knows those that were prepared and not passed.
    models: Sequence[nn.Module]
    trainable_only: bool

    def __post_init__(self) -> None:
        self.runtime, self.rank, self.size = self.call.runtime, self.call.comm.rank, self.call.comm.size
        known = list({id(model): model for model in [*cast(Any, self.accelerator)._models, *self.models]}.values())
        self.engine = engine_class(self.accelerator, known)(self.accelerator, known)
        # A lazy device runs what is pending as one graph. Otherwise reading each tensor would compile a graph of its own.
        self.runtime.run_pending()
        # These are given at the very end, so that a filter that turns warnings into errors cannot interrupt the call.
        self.warnings: list[str] = []
        # A load may give a parameter memory or another shape. For the `id` of each such parameter, this has a tensor like
        # the one that it will become, which is what the optimizer's slots have to match. It stays empty in a get.
        self.replacements: dict[int, torch.Tensor] = {}
        # The sharded tensor subclasses that have been described. A get checks that the processes' pieces match.
        self.distributed_composites: dict[Path, Composite[Shard]] = {}
        self._indexes: dict[int, ModelIndex] = {}

    def index(self, model: nn.Module) -> ModelIndex:
        if id(model) not in self._indexes:
            self._indexes[id(model)] = ModelIndex(model, self.engine)
        return self._indexes[id(model)]

    def leaf(self, tensor: torch.Tensor, path: Path, *keys: Any, incoming: bool = False) -> Leaf:
        """
        Where this process's part of `tensor` lives. An error names `(*path, *keys)`, which is joined only then, since
        this runs for every tensor. `incoming` says that the tensor is part of a state that is being loaded.
        """
        tensors = self.engine.tensors
        try:
            if not tensors.has_parts(tensor):
                return tensors.incoming_shard(tensor) if incoming else tensors.shard(tensor)
            composite = tensors.composite(tensor)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(at((*path, *keys), str(error))) from None
        if tensors.is_distributed(tensor):
            self.distributed_composites[(*path, *keys)] = composite
        return composite


@dataclass
class GetContext(Context):
    # What to cast a model's floating-point tensors to.
    dtype: torch.dtype | None
    # The gradients of each optimizer that has been described. They join its state only once they have been averaged.
    gradients: dict[Path, PendingGradients] = field(default_factory=dict)

    def describe(self, state: Any, path: Path, convert_numpy: bool = False) -> Described:
        """Describe any nested `state`, such as an object's own `state_dict`. `path` is where it lies in the result."""
        placements: dict[Path, Placement] = {}
        # A tensor that appears twice gets one leaf, and so stays tied. Holding it keeps its `id` from being used again.
        seen: dict[int, tuple[Leaf, torch.Tensor]] = {}

        def describe_value(value: Any, where: Path) -> Any:
            value = from_numpy(value) if convert_numpy else value
            if not is_dense(value):
                return copy_to_cpu(value, where)
            if id(value) not in seen:
                seen[id(value)] = self.leaf(value, where), value
            leaf, _ = seen[id(value)]
            if type(leaf) is Shard and (placement := self.engine.tensors.placement(value)):
                placements[where] = placement
            return leaf

        return Described(rebuild(state, describe_value, path), placements=placements)


@dataclass
class LoadContext(Context):
    report: Report
    # Where saved tensors go that have no live counterpart to take a device from.
    device: torch.device
    # Whether the main process reads for all. If not, each process has its own state, or only its own pieces of it.
    from_main: bool
    # The saved bools, numbers and strings, for `LoadResult.values`.
    values: dict[Path, Any] = field(default_factory=dict)

    def skip(self, path: Path, why: str) -> None:
        """Go on without the state at `path`, and tell the user so."""
        self.report.skipped(path)
        self.warnings.append(at(path, why))
