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
A DTensor whose local tensor is a subclass, such as a quantized weight under FSDP2.

Only the class knows how its parts follow its rows: a scale may belong to a row, to a block or to the whole. So it is asked
to join and to cut tensors on the meta device, and the shapes of the results tell where this process's parts lie.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ...errors import NotReshardableError
from ...format import subclass
from ...format.layout import Path
from ...format.subclass import META, UNSUPPORTED
from ...format.tree import rebuild
from ...geometry.boxes import Box, Boxes, Shape
from ...geometry.composite import Composite
from ...geometry.shard import Shard, whole_shard
from . import adapter


def joined(own: Composite[torch.Tensor], shape: Shape, boxes: Boxes, indexes: Any) -> Composite[Shard]:
    """The whole tensor of `shape`, with this process's shard of each part. `own` is the local tensor, with `boxes`."""
    if (values := subclass.plain_values(own)) is not None:
        views = (values,) if len(boxes) == 1 else [values[index] for index in indexes]
        shards = own.map(lambda _: Shard(shape, values.dtype, boxes, views))
        return replace(shards, shape=shape, stride=torch.empty(shape, device=META).stride())
    if own.shape == shape:
        return own.map(whole_shard)
    try:
        (box,) = boxes
        whole, offsets = _join(own, shape, box)
    except UNSUPPORTED as error:
        raise NotReshardableError(
            f"is sharded into pieces of `{own.name.rpartition('.')[2]}` that cannot be joined exactly"
        ) from error
    held = own.leaves()

    def shard(part: torch.Tensor, path: Path) -> Shard:
        return Shard(tuple(part.shape), part.dtype, ((offsets[path], tuple(held[path].shape)),), (held[path],))

    return rebuild(whole, shard)


def _join(own: Any, shape: Shape, box: Box) -> tuple[Any, dict[Any, Shape]]:
    """The record of the whole on the meta device, and for each of its parts the offset of this process's."""
    tensor, sizes = subclass.empty(own, META), subclass.layout(own)
    offsets = {path: [0] * len(size) for path, (size, _) in sizes.items()}
    spread: set[Any] = set()
    for dim, (total, start, count) in enumerate(zip(shape, *box)):
        if count == total:
            continue
        tensor = _repeat(tensor, -(-total // count), dim)
        tensor = tensor.narrow(dim, 0, total) if total % count else tensor
        before, sizes = sizes, subclass.layout(subclass.take_apart(tensor))
        grown = [
            (path, axis, a, b)
            for path, (size, _) in before.items()
            for axis, (a, b) in enumerate(zip(size, sizes[path][0], strict=True))
            if a != b
        ]
        for path, axis, a, b in grown:
            if (path, axis) in spread or a * total != b * count or a * start % count:
                raise ValueError(f"The part {path} does not grow in step with dimension {dim}.")
            spread.add((path, axis))
            offsets[path][axis] = a * start // count
    whole = subclass.take_apart(tensor)
    dtypes = [{path: dtype for path, (_, dtype) in subclass.layout(each).items()} for each in (own, whole)]
    if whole.kind != own.kind or tensor.shape != shape or dtypes[0] != dtypes[1] or not spread:
        raise ValueError("Joining gives another kind of tensor.")
    return whole, {path: tuple(offset) for path, offset in offsets.items()}


def _repeat(tensor: torch.Tensor, count: int, dim: int) -> torch.Tensor:
    # A class that can be sharded keeps its parts in one of the two. `DTensor.full_tensor` would use the first.
    with suppress(*UNSUPPORTED):
        if dim == 0 and type(gathered := adapter.gathered_on_meta(tensor, count)) is type(tensor):
            return gathered
    return torch.cat([tensor] * count, dim)


def cut(record: Composite[Any], boxes: Boxes) -> Composite[torch.Tensor]:
    """The record, on the meta device, of the piece that has `boxes` of the tensor of `record`."""
    tensor = subclass.empty(record, META)
    try:
        (box,) = boxes
        for dim, (start, count) in enumerate(zip(*box)):
            tensor = tensor if count == tensor.shape[dim] else tensor.narrow(dim, start, count)
        piece = subclass.take_apart(tensor)
        # The parts are read from where a join puts them, so it has to undo the cut.
        if box[1] != record.shape and subclass.layout(_join(piece, record.shape, box)[0]) != subclass.layout(record):
            raise ValueError("Joining the piece gives other parts.")
    except UNSUPPORTED as error:
        raise ValueError(
            f"is a `{record.name}` that cannot be cut exactly into this job's shards, and nothing is "
            "dequantized. Load it under DDP, or on a number of processes whose shards end where its blocks do."
        ) from error
    return piece
