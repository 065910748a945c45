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
"""Moves tensors on XLA, where each process holds them whole: through the host, a bounded batch at a time."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...geometry.boxes import Box, volume
from ...geometry.shard import CPU, Shard
from ..comm import Comm
from ..mover import Copy, Mover, Part, Stream, as_bytes
from ..plan import Run, in_rounds
from .adapter import download, is_tiled, is_xla, materialize, upload
from .comm import Route, XLAComm


# The host holds this much of what is being read from the device, or one tensor if that is larger.
BATCH_BYTES = 64 << 20


class _Piece(NamedTuple):
    """One box of a shard, and the dtype that it travels as."""

    shard: Shard
    box: Box
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.dtype.itemsize

    def view(self) -> torch.Tensor:
        return self.shard.view(self.box)


class XLAMover(Mover):
    def __init__(self, comm: Comm) -> None:
        super().__init__(comm, CPU, sends=False)

    def rounds(self, groups: Iterable[tuple[list[int], int]]) -> list[list[Run]]:
        # Each stack would compile a graph.
        return in_rounds(groups, small_bytes=0, room=0)

    def run(self, streams: Iterable[Stream] = (), copies: Iterable[Copy] = (), brief: bool = False) -> None:
        if streams and isinstance(self.comm, XLAComm):
            self._relay(self.comm, {(stream.sender, stream.receiver): _pieces(stream.parts) for stream in streams})
        pairs = [(pair, box, dtype) for pair, boxes, dtype in copies for box in boxes]
        destinations = [_Piece(destination, box, dtype) for (destination, _), box, dtype in pairs]
        _prepare_writes(destinations)
        sources = [_Piece(source, box, dtype) for (_, source), box, dtype in pairs]
        for piece, value in zip(destinations, _read(sources)):
            upload(piece.view(), value)

    def _relay(self, comm: XLAComm, own: dict[tuple[int, int | None], list[_Piece]]) -> None:
        # The main process tells of every stream, since the processes that are at neither end must join in too.
        routes = [Route(*ends, sum(piece.nbytes for piece in pieces)) for ends, pieces in own.items()]
        routes = pickle.loads(comm.broadcast(pickle.dumps(routes)))
        outgoing = [piece for r in routes if r.sender == comm.rank for piece in own[r.sender, r.receiver]]
        incoming = [piece for r in routes if r.reaches(comm.rank) for piece in own[r.sender, r.receiver]]
        comm.relay(routes, map(_as_bytes, _read(outgoing)), _receive(incoming))


def _pieces(parts: Iterable[Part]) -> list[_Piece]:
    return [_Piece(shard, box, dtype) for shard, boxes, dtype in parts for box in boxes]


def _as_bytes(value: torch.Tensor) -> torch.Tensor:
    return as_bytes(value.resolve_conj().resolve_neg().contiguous().view(-1))


def _read(pieces: Sequence[_Piece]) -> Iterator[torch.Tensor]:
    """Each piece's values on the host, in its dtype."""
    materialize([view for piece in pieces for view in piece.shard.views if is_xla(view)])
    start, nbytes = 0, 0
    for stop, piece in enumerate(pieces, 1):
        nbytes += piece.nbytes
        if nbytes >= BATCH_BYTES or stop == len(pieces):
            batch = pieces[start:stop]
            for each, value in zip(batch, download([each.view() for each in batch])):
                yield value.to(CPU, each.dtype)
            start, nbytes = stop, 0


def _receive(pieces: Sequence[_Piece]) -> Iterator[torch.Tensor]:
    """Room for each piece's bytes. Asking for the next room uploads the piece before it."""
    _prepare_writes(pieces)
    for piece in pieces:
        _, size = piece.box
        value = torch.empty(size, dtype=piece.dtype, device=CPU)
        yield _as_bytes(value)
        upload(piece.view(), value)


def _prepare_writes(pieces: Sequence[_Piece]) -> None:
    # A lazy tensor does not say where its tiles lie until it has been computed.
    materialize([view for piece in pieces for view in piece.shard.views if is_tiled(view)])
