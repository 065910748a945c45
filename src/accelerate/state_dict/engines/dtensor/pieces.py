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

Only the class knows how its parts follow its rows: a scale may belong to a row, to a block or to the whole. So the class is
asked to join and to cut tensors on the meta device, and the shapes of the results tell where this process's parts lie.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch

from ...errors import NotReshardableError
from ...format import subclass
from ...format.layout import Path
from ...format.subclass import META, UNSUPPORTED
from ...format.tree import rebuild
from ...geometry.boxes import Box, Boxes, Index, Shape
from ...geometry.composite import Composite
from ...geometry.shard import Shard, whole_shard
from ..tensors import Part
from . import adapter


def joined(own: Composite[torch.Tensor], shape: Shape, boxes: Boxes, indexes: tuple[Index, ...]) -> Composite[Shard]:
    """The whole tensor of `shape`, with this process's shard of each part. `own` is the local tensor, with `boxes`."""
    # A subclass that only wraps one plain tensor is sharded as that tensor is.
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


def _join(own: Composite[torch.Tensor], shape: Shape, box: Box) -> tuple[Composite[torch.Tensor], dict[Path, Shape]]:
    """
    The whole tensor on the meta device, and where each part of `own` lies in that part of the whole.

    It repeats `own` along each sharded dimension until it has the whole `shape`. An axis of a part that grows with it is
    split as that dimension is. Raises `ValueError` if a part grows in any other way than in proportion.
    """
    tensor, sizes = subclass.empty(own, META), subclass.layout(own)
    offsets = {path: [0] * len(size) for path, (size, _) in sizes.items()}
    spread: set[tuple[Path, int]] = set()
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
    # A class that can be sharded supports either an all-gather or `cat`, and may dequantize in the other. The all-gather
    # comes first, since that is what `DTensor.full_tensor` uses.
    with suppress(*UNSUPPORTED):
        if dim == 0 and type(gathered := adapter.gathered_on_meta(tensor, count)) is type(tensor):
            return gathered
    return torch.cat([tensor] * count, dim)


def cut(whole: Composite[Part], boxes: Boxes) -> Composite[torch.Tensor]:
    """The piece of `whole` that has `boxes`, on the meta device."""
    tensor = subclass.empty(whole, META)
    try:
        (box,) = boxes
        offset, size = box
        for dim, (start, count) in enumerate(zip(offset, size)):
            tensor = tensor if count == tensor.shape[dim] else tensor.narrow(dim, start, count)
        piece = subclass.take_apart(tensor)
        # The parts are read from where a join puts them, so it has to undo the cut.
        if size != whole.shape:
            rejoined, _ = _join(piece, whole.shape, box)
            if subclass.layout(rejoined) != subclass.layout(whole):
                raise ValueError("Joining the piece gives other parts.")
    except UNSUPPORTED as error:
        raise ValueError(
            f"is a `{whole.name}` that cannot be cut exactly into this job's shards, and nothing is "
            "dequantized. Load it under DDP, or on a number of processes whose shards end where its blocks do."
        ) from error
    return piece
