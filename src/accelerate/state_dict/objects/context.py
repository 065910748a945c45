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
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from ..engines import engine_class
from ..format.layout import Path, at
from ..format.tree import copy_to_cpu, find, from_numpy, is_dense, rebuild
from ..geometry.boxes import Shape
from ..geometry.composite import Composite
from ..geometry.shard import CPU, SavedTensor, Shard
from ..transport.call import Call
from ..transport.deliver import ReadItem
from .names import ModelIndex
from .opaque import place_within
from .report import Report, wrong_slice


if TYPE_CHECKING:
    from ...accelerator import Accelerator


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
            return self.engine.tensors.incoming_shard(tensor) if incoming else self.engine.tensors.shard(tensor)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(at((*path, *keys), str(error))) from None

    def composite(self, tensor: torch.Tensor, path: Path) -> Composite[Shard]:
        try:
            return self.engine.tensors.composite(tensor)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(at(path, str(error))) from None

    def piece(self, tensor: torch.Tensor, path: Path, *keys: Any) -> Any:
        """What stands for a live tensor in a described state. For an ordinary tensor that is its shard."""
        return self.shard(tensor, path, *keys)


class GetContext(Context):
    def __init__(self, *args: Any, dtype: torch.dtype | None) -> None:
        super().__init__(*args)
        self.dtype = dtype
        # Additions to the header of the result.
        self.header: dict[str, Any] = {}
        # The dicts whose keys differ between processes, such as `{"process_0": ...}`. The full form has their union.
        self.scattered: list[Path] = []

    def describe(self, state: Any, path: Path, plain: bool) -> Any:
        """`state` with a shard for each tensor and a copy of all else. `plain` also converts NumPy values."""
        seen: dict[int, tuple[Any, Any]] = {}

        def leaf(value: Any, where: Path) -> Any:
            value = from_numpy(value) if plain else value
            return self.describe_tensor(value, where, seen) if is_dense(value) else copy_to_cpu(value, where)

        return rebuild(state, leaf, path)

    def describe_tensor(self, tensor: torch.Tensor, path: Path, seen: dict[int, tuple[Any, Any]]) -> Any:
        """`seen` keeps ties, and holds each tensor so that its `id` is not used again."""
        if id(tensor) not in seen:
            seen[id(tensor)] = self.piece(tensor, path), tensor
        return seen[id(tensor)][0]


class Placing(NamedTuple):
    """The arguments of one `LoadContext.place`, and the tensors that it has made."""

    reads: list[ReadItem]
    device: torch.device
    owner: Any
    made: dict[tuple[int, Any], Any]


class LoadContext(Context):
    # If a state may have tuples that each stand for one tensor: what tells them from other tuples.
    stands_for_tensor: Callable[[Any], bool] | None = None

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
        # The tensors of which `fetch` may need other processes' pieces, under names that all processes give them.
        self.offered: dict[Any, Shard] = {}

    def fetch(self, reads: Sequence[ReadItem]) -> None:
        """Carry out `reads` at once, from inside any step and on any of the processes."""
        raise NotImplementedError

    def skip(self, path: Path, why: str) -> None:
        """Go on without the state at `path`, and tell the user so."""
        self.report.skipped(path)
        self.warnings.append(at(path, why))

    def shape_of(self, saved: Any) -> Shape | None:
        """That of a saved value, if it stands for a tensor."""
        return saved.shape if type(saved) is SavedTensor else None

    def counterparts(self, obj: Any, saved: Any) -> Any:
        """What `place` goes by for the `saved` state of an object of the user's."""
        return obj.state_dict()

    def check_counterparts(self, saved: Any, live: Any, path: Path) -> None:
        """Check what `place` needs. An ordinary tensor may have grown or shrunk: its owner is the judge of that."""

        def leaf(value: Any, where: Path) -> None:
            self.check_counterpart(value, find(live, where[len(path) :]), where)

        rebuild(saved, leaf, path, stop=self.stands_for_tensor)

    def check_counterpart(self, saved: Any, live: Any, path: Path) -> None:
        if isinstance(saved, SavedTensor) and is_dense(live):
            if not self.engine.tensors.has_parts(live):
                self.shard(live, path)
            if self.engine.tensors.is_distributed(live):
                self.report.fits(saved, live.shape, live.dtype, path)

    def place(
        self, saved: Any, live: Any, reads: list[ReadItem], device: torch.device | None = None, owner: Any = None
    ) -> Any:
        """
        `saved` with new tensors where their counterparts in `live` are, or else on `device`, to be filled by way of
        `reads`. `owner` is the object that they are for.
        """
        placing = Placing(reads, device or self.device, owner, {})

        def leaf(value: Any, where: Path) -> Any:
            return self.place_value(value, find(live, where), where, placing)

        return rebuild(saved, leaf, stop=self.stands_for_tensor)

    def place_value(self, saved: Any, live: Any, path: Path, placing: Placing) -> Any:
        if not isinstance(saved, (SavedTensor, torch.Tensor)):
            return place_within(saved, live, placing.device)
        is_tensor, is_array = isinstance(live, torch.Tensor), isinstance(live, np.ndarray)
        home = live.device if is_tensor else CPU if is_array else placing.device
        if isinstance(saved, torch.Tensor):
            return saved.to(home)
        distributed = is_tensor and self.engine.tensors.needs_same_sharding(live, saved.shape)
        key, made = (id(saved), id(live) if distributed else home), placing.made
        if key not in made:
            made[key] = (
                self.engine.tensors.empty_like(live, saved.dtype)
                if distributed
                else self.new(saved, live, home, placing.owner)
            )
            placing.reads.append((saved, self.engine.tensors.shard(made[key])))
        return made[key].numpy() if is_array else made[key]

    def new(self, saved: SavedTensor, live: Any, device: torch.device, owner: Any) -> torch.Tensor:
        """A tensor for `saved`, whose counterpart `live` is absent or is not sharded."""
        if not (self.from_main or saved.is_complete):
            # Before allocating, since nothing but the file vouches for this shape.
            raise wrong_slice(saved, ())
        return torch.empty(saved.shape, dtype=saved.dtype, device=device)
