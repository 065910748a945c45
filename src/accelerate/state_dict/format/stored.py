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
What `read_state_dict` passes on to a load, beyond the public layout.

A checkpoint on disk may hold a tensor in pieces, which must not be joined before a process knows which part it needs.
And a reader knows things about the format that the load needs, such as which entries the format never has. The reader
notes those in the state's header.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..errors import StateMismatchError
from ..geometry.boxes import Boxes, Shape, index_of, split, whole
from ..geometry.extents import Extent, FileViews, Piece, read
from ..geometry.shard import CPU, Shard, prepare_reads
from ..torch_adapter import swap_data
from .tree import rebuild


# In a header: the entries that this kind of checkpoint may lack, such as the dataloaders in a folder from `save_state`.
# Under these entries, a load skips what only the state or only the job has, where it would otherwise raise.
OPTIONAL = "optional_keys"
# In the header of a model's weights: the library that may have renamed the weights when it saved them.
LIBRARY = "library"
TRANSFORMERS, PEFT = "transformers", "peft"
# In the header of a PEFT adapter: the options that scale its weights, such as `lora_alpha`.
SCALING = "scaling"
# Likewise the adapter's name, if its folder tells. Without a name, the weights are for the model's active adapter.
ADAPTER = "adapter"
# In the header of a model's weights: they are part of a training checkpoint, so loading them resumes a run.
FROM_TRAINING = "from_training"
# In a header: this is the folder of a node other than the first, and has the generators of only that node's processes.
LATER_NODE = "later_node"
# Bounds the buffer that a download needs beside the tensor that it fills.
_READ_ELEMENTS = 1 << 22


class UnreadableEntry:
    """
    Stands for an entry of another tool's checkpoint that cannot be read here, such as an object of a foreign class. The
    other entries stay usable. Any use of this one but `repr` raises `reason`, which names the file.
    """

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise StateMismatchError(self.reason)

    __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __hash__ = __reduce_ex__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        # Of this type, so that `hasattr` works.
        raise AttributeError(self.reason)

    def __repr__(self) -> str:
        return f"UnreadableEntry({self.reason!r})"


class StoredTensor(Shard):
    """A whole tensor whose boxes lie in files, and have not been read. Saving or copying it gives an ordinary tensor."""

    # `save_id` names the sharded save that it is from, by which processes can tell that they read the same save.
    __slots__ = ("save_id",)

    def __init__(
        self, shape: Shape, dtype: torch.dtype, boxes: Boxes, views: Sequence[torch.Tensor], save_id: str | None = None
    ) -> None:
        super().__init__(shape, dtype, boxes, views)
        self.save_id = save_id

    @classmethod
    def of(cls, extent: Extent) -> StoredTensor:
        boxes = whole(extent.shape)
        return cls(boxes[0][1], extent.dtype, boxes, FileViews((extent,)))

    def full_tensor(self) -> torch.Tensor:
        """Its values, in new memory."""
        full, outer = torch.empty(self.shape, dtype=self.dtype, device=CPU), whole(self.shape)[0]
        deque(prepare_reads([(self, self.boxes)]), maxlen=0)
        for held in self.boxes:
            for box in split(held, _READ_ELEMENTS):
                full[index_of(box, outer)].copy_(self.view(box))
        return full

    def simplified(self) -> torch.Tensor | StoredTensor:
        """A `torch.Tensor` in its place, if that costs no download and no copy, or if it is a single number."""
        count = math.prod(self.shape)
        if not count:
            return torch.empty(self.shape, dtype=self.dtype, device=CPU)
        piece = whole_piece(self)
        if not isinstance(piece, Extent):
            return self if piece is None else piece
        if count == 1:
            return read(piece)
        if piece.layout.is_meta:
            return self
        if not piece.file.has_checksums:
            return piece.layout
        tensor = piece.layout.as_subclass(MappedTensor)
        tensor.stored = self
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch's functions read it, so code that edits a state need not ask which of its tensors lie in pieces."""
        args, kwargs = rebuild((args, kwargs), lambda value, _: in_memory(value))
        return func(*args, **kwargs or {})

    def __reduce__(self) -> Any:
        return self.full_tensor().__reduce_ex__(2)

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={self.dtype}, pieces={len(self.boxes)})"


TENSOR_TYPES = (torch.Tensor, StoredTensor)
# What can be asked of a `MappedTensor` without reading its values.
_PROPERTIES = "shape dtype device layout ndim itemsize nbytes requires_grad is_cpu is_meta is_quantized".split()
_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
}


class MappedTensor(torch.Tensor):
    """
    A tensor in a mapped file, whose checksums have not been compared yet. Checking every tensor when a checkpoint is
    opened would make each process read all of it. So a load takes `stored`, and checks only the part that it needs. Any
    other use of the values checks the whole tensor, and turns this object into an ordinary `torch.Tensor`.
    """

    stored: StoredTensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            # The layout of the piece is an ordinary tensor on the same memory.
            return func(args[0].stored.views.pieces[0].layout, *args[1:], **kwargs or {})
        rebuild((args, kwargs), lambda value, _: value.check() if type(value) is cls else None)
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Constructors such as `torch.tensor`, and TorchScript, pass by `__torch_function__` and arrive here."""
        args, kwargs = rebuild((args, kwargs), lambda value, _: value.stored.views[0] if type(value) is cls else value)
        return func(*args, **kwargs or {})

    def check(self) -> torch.Tensor:
        # Taking a view from a file is what compares the checksums.
        swap_data(self, self.stored.views[0].detach())
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(self).clear()
        return self


def in_memory(value: Any) -> Any:
    """`value`, or an ordinary and checked tensor if it is one that `read_state_dict` has left in its file."""
    if isinstance(value, StoredTensor):
        return value.full_tensor()
    return value.check() if type(value) is MappedTensor else value


def whole_piece(value: object) -> Piece | None:
    """If `value` is a tensor that lies in one piece in a file: that piece, still unread."""
    stored = value.stored if type(value) is MappedTensor else value
    if not (isinstance(stored, StoredTensor) and stored.is_whole and type(stored.views) is FileViews):
        return None
    piece = stored.views.pieces[0]
    return piece if piece.dtype == stored.dtype else None


class LazyViews(Sequence[Any]):
    """Views that `make` gives when they are used. Of all the pieces in a checkpoint, one process needs few."""

    __slots__ = ("length", "make")

    def __init__(self, length: int, make: Callable[[int], Piece]) -> None:
        self.length, self.make = length, make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: Any) -> Any:
        return self.make(range(self.length)[i])
