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
Describes tensor data that is still in a file.

A read from a checkpoint is not free of work, as a view of memory is: the bytes must be compared with their checksums, and
perhaps downloaded first. So a shard that lies in files holds extents, which say where its boxes are and can be sliced
without reading. Only the slice that is finally used gets read.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .boxes import Shape


class TensorFile(ABC):
    """A file that holds tensors."""

    has_checksums = False

    @abstractmethod
    def tensor(self, extent: Extent) -> torch.Tensor:
        """The values of `extent`, which have passed their checksums if the file has any."""

    @staticmethod
    @abstractmethod
    def prepare(extents: Sequence[Extent]) -> Iterable[None]:
        """
        Get ready for `extents`, which lie in files of this class, to be read in that order. If that takes long, the
        result yields now and then, and the work is done once the result has been exhausted.
        """


class Extent:
    """
    A tensor whose storage begins at byte `start` of `file`. `layout` has its shape, strides and dtype. That is a view of
    the unchecked bytes if the file is mapped into memory, and otherwise a meta tensor.
    """

    __slots__ = ("file", "layout", "start")

    def __init__(self, file: TensorFile, start: int, layout: torch.Tensor) -> None:
        self.file, self.start, self.layout = file, start, layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, index: Any) -> Extent:
        return Extent(self.file, self.start, self.layout[index])

    def byte_range(self) -> tuple[int, int]:
        """Where in the file its first element starts, and its last one ends."""
        layout = self.layout
        first = self.start + int(layout.storage_offset()) * layout.itemsize
        if layout.is_contiguous():
            return first, first + layout.nbytes
        last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride()))
        return first, first + (last + 1) * layout.itemsize


Piece = Extent | torch.Tensor


class Rows(Sequence[Any]):
    """
    The pieces of a tensor in the sharded form: piece `i` is row `rows[i]` of `stacks[i]`. Each is cut out only when it is
    used, since of all the processes' pieces a load uses few. Tensors that lie in the same stacks share that list.
    For several neighbours together, each of `rows` is a slice.
    """

    __slots__ = ("rows", "stacks")

    def __init__(self, stacks: Sequence[Piece], rows: tuple[Any, ...]) -> None:
        self.stacks, self.rows = stacks, rows

    def __len__(self) -> int:
        return len(self.stacks)

    def __getitem__(self, i: Any) -> Any:
        return self.stacks[i][self.rows[i]]


def read(piece: Piece) -> torch.Tensor:
    return piece.file.tensor(piece) if isinstance(piece, Extent) else piece


class FileViews(Sequence[torch.Tensor]):
    """The `views` of a shard whose `pieces` lie in files. Taking an item reads that whole piece."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, i: Any) -> Any:
        return read(self.pieces[i])
