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

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence

import torch

from ...geometry.boxes import Box
from ...geometry.shard import CPU, Shard
from ..comm import Comm
from ..mover import Copy, Mover, Part, Stream
from ..plan import Run, in_rounds
from .adapter import download, is_tiled, is_xla, materialize, upload
from .comm import Route, XLAComm


# The host holds this much of what is being read from the device, or one tensor if that is larger.
BATCH_BYTES = 64 << 20

_Piece = tuple[Shard, Box, torch.dtype]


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
        destinations = [(destination, box, dtype) for (destination, _), box, dtype in pairs]
        _prepare_writes(destinations)
        for piece, value in zip(destinations, _read([(source, box, dtype) for (_, source), box, dtype in pairs])):
            _write(piece, value)

    def _relay(self, comm: XLAComm, own: dict[tuple[int, int | None], list[_Piece]]) -> None:
        # The main process tells of every stream, since the processes that are at neither end must join in too.
        routes = [Route(*ends, sum(map(_nbytes, pieces))) for ends, pieces in own.items()]
        routes = pickle.loads(comm.broadcast(pickle.dumps(routes)))
        outgoing = [piece for route in routes if route.sender == comm.rank for piece in own[route[:2]]]
        incoming = [piece for route in routes if route.reaches(comm.rank) for piece in own[route[:2]]]
        comm.relay(routes, map(_as_bytes, _read(outgoing)), _receive(incoming))


def _pieces(parts: Iterable[Part]) -> list[_Piece]:
    return [(shard, box, dtype) for shard, boxes, dtype in parts for box in boxes]


def _nbytes(piece: _Piece) -> int:
    _, box, dtype = piece
    return math.prod(box[1]) * dtype.itemsize


def _as_bytes(value: torch.Tensor) -> torch.Tensor:
    flat = value.resolve_conj().resolve_neg().contiguous().view(-1)
    # A lone element may have any stride, which `view` refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _read(pieces: Sequence[_Piece]) -> Iterator[torch.Tensor]:
    """Each piece's values on the host, in its dtype."""
    materialize([view for shard, _, _ in pieces for view in shard.views if is_xla(view)])
    start, nbytes = 0, 0
    for stop, piece in enumerate(pieces, 1):
        nbytes += _nbytes(piece)
        if nbytes >= BATCH_BYTES or stop == len(pieces):
            batch = pieces[start:stop]
            for (_, _, dtype), value in zip(batch, download([shard.view(box) for shard, box, _ in batch])):
                yield value.to(CPU, dtype)
            start, nbytes = stop, 0


def _receive(pieces: Sequence[_Piece]) -> Iterator[torch.Tensor]:
    """Room for each piece's bytes. Asking for the next one writes the last."""
    _prepare_writes(pieces)
    for piece in pieces:
        value = torch.empty(piece[1][1], dtype=piece[2], device=CPU)
        yield _as_bytes(value)
        _write(piece, value)


def _prepare_writes(pieces: Sequence[_Piece]) -> None:
    # Only device data says where its tiles lie.
    materialize([view for shard, _, _ in pieces for view in shard.views if is_tiled(view)])


def _write(piece: _Piece, value: torch.Tensor) -> None:
    shard, box, _ = piece
    upload(shard.view(box), value)
