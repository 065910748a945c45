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
"""Brings saved tensors to the shards that want them, from this process's own state or from the hub's."""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from .boxes import covers
from .call import Call
from .context import Want
from .layout import Path
from .plan import wanted_by_all
from .shard import Saved
from .transfer import Mover, Part
from .validate import wrong_slice


def check_own_pieces(wants: Sequence[Want], path: Path) -> None:
    """A process that reads for itself may have been given only pieces."""
    for saved, shard in wants:
        if not (saved.is_whole or saved.boxes == shard.boxes or all(covers(saved.boxes, box) for box in shard.boxes)):
            raise wrong_slice(saved, path)


def request(wants: Sequence[Want]) -> bytes:
    """What this process asks the hub for, in columns, which stay small when the hub holds everyone's."""
    indexes = array("q", [saved.index for saved, _ in wants])
    return pickle.dumps(([shard.boxes for _, shard in wants], indexes, [shard.dtype for _, shard in wants]))


def deliver(wants: Sequence[Want], tensors: Sequence[Saved], from_hub: bool, call: Call, mover: Mover) -> None:
    """`tensors` are those of the state that this process was given."""
    comm = call.comm
    copies = (((shard, saved), shard.boxes, shard.dtype) for saved, shard in wants)
    if not from_hub:
        mover.run(copies=copies)
        return

    requests = [pickle.loads(blob) for blob in comm.gather(request(wants))]
    # What everyone wants, as under DDP, leaves the hub once.
    common = pickle.loads(comm.broadcast(pickle.dumps(wanted_by_all(requests) if requests else None)))
    shared = set(common)

    def parts(columns: Any, positions: Sequence[int] | None = None) -> Iterator[Part]:
        boxes, indexes, dtypes = columns
        positions = [i for i in range(len(boxes)) if i not in shared] if positions is None else positions
        for i in positions:
            yield (wants[i][1] if comm.rank else tensors[indexes[i]]), boxes[i], dtypes[i]

    if comm.rank == 0:
        sends = [mover.send(parts(requests[rank]), rank) for rank in range(1, comm.size)]
        mover.run([mover.broadcast(parts(requests[0], common)), *sends], copies)
    else:
        own = ([shard.boxes for _, shard in wants], None, [shard.dtype for _, shard in wants])
        mover.run([mover.broadcast(parts(own, common)), mover.receive(parts(own), 0)])
