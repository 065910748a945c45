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
"""The sharded form: each process copies its own pieces, and no tensor crosses processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..format.layout import HEADER, Path, new_header, process_key
from ..format.placements import as_header
from ..format.sharded import DTYPE_NAMES, SHARDED_VERSION, TENSOR
from ..format.subclass import to_stored
from ..format.tree import find, is_composite, is_reusable, rebuild
from ..geometry.boxes import Boxes, volume
from ..geometry.composite import Composite
from ..geometry.ranges import FlatViews
from ..geometry.shard import Shard, new_tensor
from ..transport.comm import BUCKET_BYTES
from ..transport.mover import Mover
from ..transport.stacks import fill_on_host
from .base import Options
from .placements import PlacementsGet


class ShardedGet(PlacementsGet):
    forms = (*PlacementsGet.forms, "sharded")

    @classmethod
    def check_options(cls, options: Options) -> None:
        super().check_options(options)
        if options.form == "sharded" and options.all_processes:
            raise ValueError(
                "`all_processes=True` gives everyone whole tensors, so it cannot go with `form='sharded'`."
            )

    def result(self) -> Any:
        if self.options.form != "sharded":
            return super().result()
        with self.call.step():
            header = {"save_id": self.call.id, **as_header(self.placements)}
            state, fill = pack(self.state, self.scattered, self.rank, self.size, header, self.options.out)
            fill(self.runtime.mover(sends=False))
        return state


class _Stack(NamedTuple):
    """Shards with the same boxes and dtype. They take one of "tensors" for each box, from position `first` on."""

    first: int
    room: int
    boxes: Boxes
    dtype: torch.dtype
    # For each shard in the stack, its views of those boxes.
    views: list[Sequence[torch.Tensor]]


def pack(
    state: Any, scattered: Sequence[Path], rank: int, size: int, header: dict[str, Any], out: Any
) -> tuple[dict[str, Any], Callable[[Mover], None]]:
    """This process's sharded dict for `state`, and the function that fills its tensors. `header` has the `save_id`."""
    stacks: list[_Stack] = []
    latest: dict[tuple[Any, ...], _Stack] = {}
    references: dict[Shard, tuple[Any, ...]] = {}

    def leaf(shard: Any, path: Path) -> Any:
        if type(shard) is Composite:
            return to_stored(shard.map(lambda part: leaf(part, path)))
        if type(shard) is not Shard:
            return shard
        reference = references.get(shard)
        if reference is None:
            boxes, dtype, views = shard.boxes, shard.dtype, shard.views
            # Selecting from several flat tensors at once would take a temporary.
            key = boxes, dtype, views.flat if type(views) is FlatViews and views.is_part else None
            stack = latest.get(key)
            if stack is None or len(stack.views) == stack.room:
                first = stacks[-1].first + len(stacks[-1].boxes) if stacks else 0
                room = BUCKET_BYTES // max(sum(map(volume, boxes)) * dtype.itemsize, 1)
                stack = latest[key] = _Stack(first, max(room, 1), boxes, dtype, [])
                stacks.append(stack)
            reference = (TENSOR, shard.shape, DTYPE_NAMES[dtype], boxes, stack.first, len(stack.views))
            references[shard] = reference
            stack.views.append(views)
        return reference

    tree = (rebuild(state, leaf, stop=is_composite), tuple(scattered))
    spares = iter(find(out, (process_key(rank), "tensors")) or ())
    tensors: list[torch.Tensor] = []
    for stack in stacks:
        for _, box_size in stack.boxes:
            shape = (len(stack.views), *box_size)
            spare: Any = next(spares, None)
            tensors.append(spare if is_reusable(spare, shape, stack.dtype) else new_tensor(shape, stack.dtype))
    header = {**new_header(size), "version": SHARDED_VERSION, "process_index": rank, **header}
    return {process_key(rank): {HEADER: header, "tensors": tensors, "tree": tree}}, partial(_fill, tensors, stacks)


def _fill(tensors: Sequence[torch.Tensor], stacks: Sequence[_Stack], mover: Mover) -> None:
    rows: list[torch.Tensor] = []
    sources: list[torch.Tensor] = []
    for stack in stacks:
        for i in range(len(stack.boxes)):
            if left := fill_on_host(tensors[stack.first + i], stack.views, i):
                rows += tensors[stack.first + i].unbind()
                sources += left
    mover.fill(rows, sources)
