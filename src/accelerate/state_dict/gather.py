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
"""Turns what each process described into the full form: whole tensors on the hub, or on everyone."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from .boxes import Boxes, whole
from .context import GetContext
from .layout import Path, at
from .plan import Uncovered, choose_senders
from .shard import Shard, host_tensor
from .tree import find, is_reusable, rebuild


# A distinct tensor's first path, its description, and its place in the result.
Entry = tuple[Path, Shard, Shard]


class Result:
    """A described state with new host tensors in place of its shards."""

    def __init__(self, described: Any, out: Any) -> None:
        self._out = out
        self._taken: set[int] = set()
        self.tensors: dict[int, Entry] = {}
        self.state = rebuild(described, self._allocate)

    def _allocate(self, shard: Any, path: Path) -> Any:
        if type(shard) is not Shard:
            return shard
        entry = self.tensors.get(id(shard))
        if entry is None:
            tensor = self._spare(shard, path) if self._out else None
            if tensor is None:
                tensor = host_tensor(shard.shape, shard.dtype)
            whole_ = Shard(shard.shape, shard.dtype, whole(shard.shape), (tensor,))
            entry = self.tensors[id(shard)] = (path, shard, whole_)
        return entry[2].views[0]

    def _spare(self, shard: Shard, path: Path) -> torch.Tensor | None:
        tensor = find(self._out, path)
        if not is_reusable(tensor, shard.shape, shard.dtype):
            return None
        # It may have been tied when it was taken, or be a live tensor from `get_state_dict(model)`.
        address = tensor.data_ptr()
        if address in self._taken or (
            shard.is_whole and shard.views[0].is_cpu and shard.views[0].data_ptr() == address
        ):
            return None
        self._taken.add(address)
        return tensor


def gather(described: Any, ctx: GetContext, all_processes: bool, out: Any) -> Any:
    call, comm = ctx.call, ctx.call.comm
    is_hub, shares = comm.rank == 0, all_processes and comm.size > 1
    _join_scattered(described, ctx)

    # The hub asks for the tensors that it does not hold whole.
    with call.step():
        mover = ctx.engine.mover(comm)
        asking = b""
        if is_hub:
            result = Result(described, out)
            own: list[Entry] = []
            split: list[Entry] = []
            for entry in result.tensors.values():
                (own if entry[1].is_whole else split).append(entry)
            questions = [(path, shard.shape, shard.dtype) for path, shard, _ in split]
            asking = pickle.dumps((questions, described if shares else None))
        else:
            # Done now, while the hub is busy.
            by_path = _shards_by_path(described)
    asking = comm.broadcast(asking)
    with call.step():
        if is_hub:
            shards = [shard for _, shard, _ in split]
        else:
            questions, outline = pickle.loads(asking)
            shards = [
                shard if (shard := by_path.get(path)) and shard.shape == shape else Shard(shape, dtype)
                for path, shape, dtype in questions
            ]
            result = Result(outline if shares else {}, out)
    offers = comm.gather(pickle.dumps([shard.boxes for shard in shards]))

    with call.step():
        orders: Sequence[Sequence[Boxes]] = ()
        if is_hub:
            try:
                orders = choose_senders([shard.shape for shard in shards], [pickle.loads(offer) for offer in offers])
            except Uncovered as error:
                raise RuntimeError(
                    at(
                        split[error.position][0],
                        "the processes' parts of this tensor do not add up to the whole. Each process must pass the "
                        "same object, sharded over the same processes.",
                    )
                ) from None
    order = pickle.loads(comm.scatter([pickle.dumps(order) for order in orders]))

    with call.step():
        streams: list[Any] = []
        copies: Any = ()
        if is_hub:
            streams = [mover.receive(_parts(split, orders[rank]), rank) for rank in range(1, comm.size)]
            copies = itertools.chain(
                (((whole_, shard), shard.boxes, shard.dtype) for _, shard, whole_ in own),
                (((whole_, shard), boxes, shard.dtype) for (_, shard, whole_), boxes in zip(split, order)),
            )
        else:
            streams = [mover.send(zip(shards, order, (dtype for _, _, dtype in questions)), 0)]
        mover.run(streams, copies)
    if shares:
        with call.step():
            entries = list(result.tensors.values())
            mover.run([mover.broadcast(_parts(entries, [whole(shard.shape) for _, shard, _ in entries]))])
    return result.state


def _parts(entries: Sequence[Entry], boxes: Sequence[Boxes]) -> Any:
    return ((whole_, held, whole_.dtype) for (_, _, whole_), held in zip(entries, boxes))


def _join_scattered(described: Any, ctx: GetContext) -> None:
    """Give the hub the keys that only other processes have, with their tensors as shards that hold nothing."""
    call, comm = ctx.call, ctx.call.comm
    if comm.size == 1 or not comm.maximum([bool(ctx.scattered)])[0]:
        return
    with call.step():
        blob = pickle.dumps({path: find(described, path) for path in ctx.scattered if comm.rank})
    blobs = comm.gather(blob)
    with call.step():
        for blob in blobs[1:]:
            for path, entries in pickle.loads(blob).items():
                ours = find(described, path)
                for key, value in entries.items():
                    ours.setdefault(key, value)


def _shards_by_path(described: Any) -> dict[Path, Shard]:
    found: dict[Path, Shard] = {}
    rebuild(described, lambda value, path: found.setdefault(path, value) if type(value) is Shard else None)
    return found
