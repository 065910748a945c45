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
Tensors that get their memory and their values only when something looks at them.

A model's load code expects the whole state, and whole parameters. Most of it only renames entries, or reads a few. So it
is given ordinary tensors whose storage is empty, and runs under a mode that sees each torch call first. The mode fills
the tensors that a call is about to use, and empties others to make room. `parameter.copy_(saved)` fills nothing: it is
noted, and each process later reads only its own boxes, as in any other load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...geometry.shard import SavedTensor, Shard, whole_shard
from ...torch_adapter import users_of, version_of
from ...transport.comm import BUCKET_BYTES
from ...transport.deliver import ReadItem
from ...transport.heap import trim_heap
from ...transport.plan import nbytes
from ..context import LoadContext
from ..fetch import fetch_now


# With more than this in memory, what can be fetched again is emptied.
_ROOM_BYTES = 4 * BUCKET_BYTES
# These can empty a storage and fill it again. Elsewhere every tensor is filled from the start.
_RESIZING_DEVICES = ("cpu", "cuda", "xpu")

_PROPERTIES = "shape ndim dtype device layout data grad requires_grad is_cpu is_cuda is_meta is_quantized is_sparse"
_METHODS = "size dim numel stride element_size is_floating_point is_complex is_contiguous detach __len__ __hash__"
# Calls that need no values. Any other is taken to need them.
_LOOKS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
# After these, memory can be used or changed with no torch call that the mode would see.
_ESCAPES = {"numpy", "data_ptr", "untyped_storage", "storage", "set_", "__array__", "__dlpack__", "__set__"}


# No `repr`, since printing a tensor whose storage is empty crashes the process.
@dataclass(eq=False, repr=False)
class _Entry:
    # Our own tensor on the storage, and the storage's size when it is filled.
    alias: torch.Tensor
    size: int
    # How many use the storage once only we do.
    idle: int
    source: Shard
    # For a parameter: where its values belong.
    home: Shard | None
    is_parameter: bool
    filled: bool = False
    changed: bool = False
    escaped: bool = False

    @property
    def is_untouched(self) -> bool:
        return not (self.changed or self.escaped)


class OnDemand(TorchFunctionMode):
    def __init__(self, ctx: LoadContext, buffers: set[int], fit: Callable[[SavedTensor, Shard], Shard]) -> None:
        """`buffers` has the ids of the model's. `fit` gives the destination for a saved tensor that goes to a home."""
        super().__init__()
        self.ctx, self.engine, self.buffers, self.fit = ctx, ctx.engine, buffers, fit
        # Both by the `id` of the storage. `noted` has the copies into the model's own tensors that are yet to be done.
        self.entries: dict[int, _Entry] = {}
        self.noted: dict[int, tuple[torch.Tensor, ReadItem]] = {}
        self.filled: dict[_Entry, None] = {}
        # Every `(destination, saved)` that was copied as it is.
        self.copies: list[tuple[torch.Tensor, SavedTensor]] = []
        # What `start` fills.
        self.eager: list[ReadItem] = []

    def make(self, empty: torch.Tensor, source: Shard, is_parameter: bool = False, home: Shard | None = None) -> Any:
        """A tensor like the new tensor `empty` that has the values of `source`. `finish` sends changes to `home`."""
        local = self.engine.tensors.local(empty)
        if local.device.type not in _RESIZING_DEVICES:
            self.eager.append((source, self.engine.tensors.shard(empty)))
            return empty
        storage = local.untyped_storage()
        self.entries[id(storage)] = _Entry(empty, storage.nbytes(), users_of(storage), source, home, is_parameter)
        storage.resize_(0)
        return empty.detach()

    def start(self) -> None:
        if self.eager:
            fetch_now(self.eager, self.ctx)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _LOOKS:
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.copy_ and len(args) > 1 and self.copy(*args[:2]):
            return args[0]
        tensors = [(tensor, self._key(tensor)) for tensor in _tensors_in([args, kwargs])]
        if any(key in self.noted for _, key in tensors):
            self._do_noted()
        self._fill([self.entries[key] for _, key in tensors if key in self.entries])
        used = [(self.entries[key], tensor, version_of(tensor)) for tensor, key in tensors if key in self.entries]
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for entry, tensor, version in used:
                entry.changed |= version_of(tensor) != version
                entry.escaped |= getattr(func, "__name__", "") in _ESCAPES

    def _key(self, tensor: Any) -> int | None:
        local = self.engine.tensors.local(tensor)
        if type(local) in (torch.Tensor, nn.Parameter) and local.layout is torch.strided:
            return id(local.untyped_storage()) if local.device.type in _RESIZING_DEVICES else None
        return None

    def _entry(self, tensor: torch.Tensor) -> _Entry | None:
        """The entry that `tensor` is the whole of, as opposed to a slice, a transpose or another view."""
        entry = self.entries.get(self._key(tensor))  # type: ignore[arg-type]
        return entry if entry and not entry.escaped and _view_of(entry.alias) == _view_of(tensor) else None

    def copy(self, destination: torch.Tensor, source: Any) -> bool:
        """Stand in for `destination.copy_(source)`, if that can be done with less memory. Returns whether it did."""
        key = self._key(destination)
        if key is None or not isinstance(source, torch.Tensor) or destination.shape != source.shape:
            return False
        to, origin = self._entry(destination), self._entry(source)
        is_models = key not in self.entries and (
            isinstance(destination, nn.Parameter) or id(destination) in self.buffers
        )
        if not (is_models or (to and to.is_parameter)):
            return False
        if origin and origin.is_untouched and isinstance(origin.source, SavedTensor) and not origin.is_parameter:
            self.copies.append((destination, origin.source))
            if to:
                to.source, to.changed = origin.source, False
                self._empty([to])
            elif destination.is_inference():
                return False
            else:
                if key in self.noted and self.noted[key][0] is not destination:
                    self._do_noted()
                self.noted[key] = destination, (origin.source, self.engine.tensors.shard(destination))
            return True
        if self.engine.tensors.is_distributed(source) or not (to or self.engine.tensors.is_distributed(destination)):
            return False
        # A whole tensor that the load code made. This process keeps its own boxes of it.
        self._do_noted()
        self._fill([entry for entry in [self.entries.get(self._key(source))] if entry])  # type: ignore[arg-type]
        if to and to.filled:
            to.changed = True
            _write(self.engine.tensors.shard(destination), source)
        elif to and to.home:
            to.source = to.home
            _write(to.home, source)
        elif not to:
            _write(self.engine.tensors.shard(destination), source)
        return True

    def adopt(self, home: Shard, tensor: torch.Tensor) -> None:
        """`tensor` is what a module ends up with for the parameter of `home`. It may be another than it was shown."""
        entry = self.entries.get(self._key(tensor))  # type: ignore[arg-type]
        if entry is None or entry.home is not home:
            self._do_noted()
            self._fill([entry] if entry else [])
            for other in self.entries.values():
                other.home = None if other.home is home else other.home
            _write(home, tensor)

    def _do_noted(self) -> None:
        reads, self.noted = [read for _, read in self.noted.values()], {}
        if reads:
            fetch_now(reads, self.ctx)

    def _fill(self, needed: Sequence[_Entry]) -> None:
        batch = [entry for entry in dict.fromkeys(needed) if not entry.filled]
        if not batch:
            return
        # By whole sizes, so that all processes fetch at the same moments.
        if sum(map(_whole_bytes, self.filled)) > _ROOM_BYTES:
            self._empty([e for e in self.filled if e not in needed and (e.is_untouched or (e.home and not e.escaped))])
            trim_heap()
        # Code that reads one tensor mostly reads the next ones too, and each fetch takes several collectives.
        entries, room = list(self.entries.values()), BUCKET_BYTES
        for entry in entries[entries.index(batch[-1]) + 1 :]:
            if not entry.filled and entry not in needed and _kind(entry) == _kind(batch[-1]):
                if (room := room - _whole_bytes(entry)) < 0:
                    break
                batch.append(entry)
        self._fetch(batch)

    def _fetch(self, entries: Sequence[_Entry], more: Sequence[ReadItem] = ()) -> None:
        for entry in entries:
            self._storage(entry).resize_(entry.size)
            entry.filled = True
        self.filled.update(dict.fromkeys(entries))
        fetch_now([*((entry.source, self.engine.tensors.shard(entry.alias)) for entry in entries), *more], self.ctx)

    def _empty(self, entries: Sequence[_Entry]) -> None:
        for entry in (entry for entry in entries if entry.filled):
            self._send_home(entry)
            self._storage(entry).resize_(0)
            entry.filled = False
            del self.filled[entry]

    def _send_home(self, entry: _Entry) -> None:
        if entry.home and not entry.is_untouched:
            _write(entry.home, entry.alias)
            entry.source, entry.changed = entry.home, False

    def _storage(self, entry: _Entry) -> torch.UntypedStorage:
        return self.engine.tensors.local(entry.alias).untyped_storage()

    def finish(self, write: bool) -> None:
        """Do or drop the noted copies. Any tensor from `make` that is still in use is filled, and so becomes ordinary."""
        reads = [read for _, read in self.noted.values() if write]
        for entry in self.entries.values():
            self._send_home(entry)
            if entry.home and isinstance(entry.source, SavedTensor):
                reads.append((entry.source, self.fit(entry.source, entry.home)))
        kept = [e for e in self.entries.values() if not e.filled and users_of(self._storage(e)) > e.idle]
        self._fetch(kept, reads)


def _write(destination: Shard, whole: torch.Tensor) -> None:
    for box, view in zip(destination.boxes, destination.views):
        view.copy_(whole_shard(whole).view(box))


def _view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _whole_bytes(entry: _Entry) -> int:
    return nbytes(entry.source.shape, entry.source.dtype)


def _kind(entry: _Entry) -> tuple[bool, type]:
    return entry.is_parameter, type(entry.source)


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
