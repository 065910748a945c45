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
"""Stacks and concatenates tensors without copying them, so that a process reads only its own part of the result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from ...format.stored import StoredTensor, in_memory, whole_piece
from ...geometry.boxes import Shape, with_item
from ...geometry.extents import FileViews, Piece


class Pieces:
    """`torch.stack` and `torch.cat` take these in place of tensors, and only note where each piece ends up."""

    def __init__(self, shape: Shape, pieces: list[tuple[Shape, Piece]]) -> None:
        # Each piece comes with its offset.
        self.shape, self.pieces = shape, pieces

    @classmethod
    def of(cls, tensor: Any) -> Pieces:
        unread = whole_piece(tensor)
        return cls(tuple(tensor.shape), [((0,) * len(tensor.shape), in_memory(tensor) if unread is None else unread)])

    def stored(self) -> StoredTensor:
        views = [view for _, view in self.pieces]
        boxes = tuple((offset, tuple(view.shape)) for offset, view in self.pieces)
        return StoredTensor(
            self.shape, reduce(torch.promote_types, (view.dtype for view in views)), boxes, FileViews(views)
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return {torch.stack: _stack, torch.cat: _cat}[func](*args, **(kwargs or {}))


def _stack(items: Sequence[Pieces], dim: int = 0) -> Pieces:
    dim %= len(items[0].shape) + 1

    def unsqueezed(item: Pieces) -> Pieces:
        pieces = [
            ((*offset[:dim], 0, *offset[dim:]), view[(slice(None),) * dim + (None,)]) for offset, view in item.pieces
        ]
        return Pieces((*item.shape[:dim], 1, *item.shape[dim:]), pieces)

    return _cat(list(map(unsqueezed, items)), dim)


def _cat(items: Sequence[Pieces], dim: int = 0) -> Pieces:
    dim %= len(items[0].shape)
    if len({with_item(item.shape, dim, 0) for item in items}) > 1:
        raise ValueError(f"Tensors of the shapes {sorted({item.shape for item in items})} cannot be joined.")
    pieces, start = [], 0
    for item in items:
        pieces += [(with_item(offset, dim, start + offset[dim]), view) for offset, view in item.pieces]
        start += item.shape[dim]
    return Pieces(with_item(items[0].shape, dim, start), pieces)
