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
"""What the targets of one call share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import nn

from ..engines import engine_class
from ..errors import UndescribedError
from ..format import subclass
from ..format.layout import Path, at
from ..format.tree import copy_to_cpu, find, from_numpy, is_dense, rebuild
from ..geometry.shard import CPU, Placement, SavedTensor, Shard
from ..transport.call import Call
from .held import held_by
from .names import ModelIndex
from .opaque import place_within
from .report import Report, wrong_slice


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# A saved tensor, and the live shard that is to get its part of it.
ReadItem = tuple[Any, Shard]

_NO_MESH = (
    "Tensors that were saved as DTensors were loaded whole, since they have no live counterpart and no one mesh of this "
    "job has the axes of theirs. To have them sharded, let their object make its tensors before the load."
)


class Context:
    def __init__(
        self, accelerator: Accelerator, call: Call, models: Sequence[nn.Module], trainable_only: bool
    ) -> None:
        self.accelerator = accelerator
        self.call, self.runtime = call, call.runtime
        self.rank, self.size = call.comm.rank, call.comm.size
        # The models in this call.
        self.models = models
        known = list({id(model): model for model in [*cast(Any, accelerator)._models, *models]}.values())
        self.engine = engine_class(accelerator, known)(accelerator, known)
        # As one graph. Otherwise reading each tensor would compile and run a graph of its own.
        self.runtime.run_pending()
        self.trainable_only = trainable_only
        # Given at the very end, so that a filter that turns them into errors cannot interrupt the call.
        self.warnings: list[str] = []
        self._indexes: dict[int, ModelIndex] = {}

    def index(self, model: nn.Module) -> ModelIndex:
        if id(model) not in self._indexes:
            self._indexes[id(model)] = ModelIndex(model, self.engine)
        return self._indexes[id(model)]

    def shard(self, tensor: torch.Tensor, path: Path, *keys: Any, incoming: bool = False) -> Shard:
        try:
            return self.engine.incoming_shard(tensor) if incoming else self.engine.shard(tensor)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(at((*path, *keys), str(error))) from None

    def has_parts(self, value: Any) -> bool:
        """Whether this process's part of `value` is a tensor subclass that holds other tensors."""
        local = value if type(value) is torch.Tensor else self.engine.local(value)
        return type(local) is not torch.Tensor and subclass.is_subclass(local)

    def record(self, tensor: torch.Tensor, path: Path) -> tuple[Any, ...] | None:
        """What stands for a tensor that `has_parts`, as a shard does for any other."""
        try:
            return self.engine.record(tensor) if self.has_parts(tensor) else None
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(at(path, str(error))) from None


class GetContext(Context):
    def __init__(self, *args: Any, dtype: torch.dtype | None) -> None:
        super().__init__(*args)
        self.dtype = dtype
        # Additions to the header of the result.
        self.header: dict[str, Any] = {}
        # The dicts whose keys differ between processes, such as `{"process_0": ...}`. The full form has their union.
        self.scattered: list[Path] = []
        # How each DTensor that `describe` has met is sharded.
        self.placements: dict[Path, Placement] = {}
        # Whether the state has records, and those of the current target's that join the pieces of several processes.
        self.has_subclasses = False
        self.joined: dict[Path, Any] = {}

    def record(self, tensor: torch.Tensor, path: Path) -> tuple[Any, ...] | None:
        if record := super().record(tensor, path):
            self.has_subclasses = True
            if self.engine.is_distributed(tensor):
                self.joined[path] = record
        return record

    def describe(self, state: Any, path: Path, plain: bool) -> Any:
        """`state` with a shard for each tensor and a copy of all else. `plain` also converts NumPy values."""
        shards: dict[int, tuple[Any, Any]] = {}

        def leaf(value: Any, where: Path) -> Any:
            value = from_numpy(value) if plain else value
            if not is_dense(value):
                return copy_to_cpu(value, where)
            if id(value) not in shards:
                shards[id(value)] = self.record(value, where) or self.shard(value, where), value
            if type(shards[id(value)][0]) is Shard and (placement := self.engine.placement(value)):
                self.placements[where] = placement
            return shards[id(value)][0]

        return rebuild(state, leaf, path)


class LoadContext(Context):
    def __init__(self, *args: Any, strict: bool, device: torch.device, from_main: bool) -> None:
        super().__init__(*args)
        self.report = Report(strict)
        # Where tensors with no live counterpart go.
        self.device = device
        # Whether the main process reads for all, so that its state must be complete.
        self.from_main = from_main
        # The saved bools, numbers and strings.
        self.values: dict[Path, Any] = {}
        # For the `id` of each parameter that the load will materialize or resize: a tensor like the one it becomes.
        self.future: dict[int, torch.Tensor] = {}
        # Carries out reads at once, from inside any step and on any of the processes. The pipeline sets it.
        self.fetch: Callable[[Sequence[ReadItem]], None]
        # The tensors of which `fetch` may need other processes' pieces, under names that all processes give them.
        self.offered: dict[Any, Shard] = {}

    def skip(self, path: Path, why: str) -> None:
        """Go on without the state at `path`, and tell the user so."""
        self.report.skipped(path)
        self.warnings.append(at(path, why))

    def check_counterparts(self, saved: Any, live: Any, path: Path) -> None:
        """Check what `place` needs. An ordinary tensor may have grown or shrunk: its owner is the judge of that."""

        def leaf(value: Any, where: Path) -> None:
            counterpart = find(live, where[len(path) :])
            if subclass.is_record(value):
                if self.engine.is_distributed(counterpart) and value[2] != counterpart.shape:
                    self.report.mismatch(where, f"has shape {value[2]} in the state, and {counterpart.shape} here.")
            elif isinstance(value, SavedTensor) and is_dense(counterpart):
                if not self.has_parts(counterpart):
                    self.shard(counterpart, where)
                if self.engine.is_distributed(counterpart):
                    self.report.fits(value, counterpart.shape, counterpart.dtype, where)

        rebuild(saved, leaf, path, stop=subclass.is_record)

    def place_record(self, saved: Any, like: Any, device: torch.device, path: Path, reads: list[ReadItem]) -> Any:
        """A new tensor for the record `saved`, sharded like the tensor `like` if there is one."""
        for _, part in subclass.leaves(saved):
            if not (self.from_main or part.is_complete or self.engine.is_distributed(like) or self.has_parts(like)):
                raise wrong_slice(part, path)
        try:
            if self.is_alike(saved, like):
                new = self.engine.empty_subclass(like, device)
            else:
                new = self.engine.empty_record(saved, like, device)
        except ValueError as error:
            raise type(error)(at(path, str(error))) from None
        reads += subclass.pair_parts(saved, self.record(new, path))
        return new

    def is_alike(self, saved: Any, live: Any) -> bool:
        """Whether the parts of the record `saved` can be copied into those of `live`."""
        with suppress(UndescribedError):
            return self.has_parts(live) and not live.is_meta and not subclass.difference(saved, self.record(live, ()))
        return False

    def place(
        self, saved: Any, live: Any, reads: list[ReadItem], device: torch.device | None = None, owner: Any = None
    ) -> Any:
        """
        `saved` with new tensors where their counterparts in `live` are, to be filled by way of `reads`. One that has
        none is sharded as it was, on a mesh of the job's or of its `owner`'s.
        """
        placed: dict[tuple[int, Any], Any] = {}
        sharder = cache(lambda: self.engine.sharder(held_by(owner)))

        def make(value: SavedTensor, counterpart: Any, home: torch.device) -> torch.Tensor:
            # A plain counterpart of this shape says that it is whole in this job. Any other only holds the place.
            if value.placement and getattr(counterpart, "shape", None) != value.shape and (empty := sharder()):
                if (tensor := empty(value)) is not None:
                    return tensor.to(home)
                if _NO_MESH not in self.warnings:
                    self.warnings.append(_NO_MESH)
            if not (self.from_main or value.is_complete):
                # Before allocating, since nothing but the file vouches for this shape.
                raise wrong_slice(value, ())
            return torch.empty(value.shape, dtype=value.dtype, device=home)

        def leaf(value: Any, where: Path) -> Any:
            counterpart = find(live, where)
            if subclass.is_record(value):
                home = counterpart.device if isinstance(counterpart, torch.Tensor) else device or self.device
                return self.place_record(value, counterpart, home, where, reads)
            if not isinstance(value, (SavedTensor, torch.Tensor)):
                return place_within(value, counterpart, device or self.device)
            is_tensor, is_array = isinstance(counterpart, torch.Tensor), isinstance(counterpart, np.ndarray)
            home = counterpart.device if is_tensor else CPU if is_array else device or self.device
            if isinstance(value, torch.Tensor):
                return value.to(home)
            distributed = is_tensor and self.engine.needs_same_sharding(counterpart, value.shape)
            key = (id(value), id(counterpart) if distributed else home)
            if key not in placed:
                new = (
                    self.engine.empty_like(counterpart, value.dtype) if distributed else make(value, counterpart, home)
                )
                placed[key] = new
                reads.append((value, self.engine.shard(new)))
            return placed[key].numpy() if is_array else placed[key]

        return rebuild(saved, leaf, stop=subclass.is_record)
