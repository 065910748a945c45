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
"""What this process has of some state, as it is: each tensor is its local piece, with a note of how it was kept."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...format import subclass
from ...format.layout import HEADER, Path, at
from ...format.tree import find, is_dense, rebuild
from ...geometry.shard import CPU, Shard, whole_shard
from ...transport.deliver import ReadItem
from ..base import LoadPlan
from ..context import GetContext, LoadContext
from ..held import held_by


# A piece is `(PIECE, whether it was on the host, the engine's note of its sharding, its shard or record)`.
PIECE = f"{HEADER}.piece"


def is_piece(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and type(value[0]) is str and value[0] == PIECE


def describe_pieces(state: Any, path: Path, ctx: GetContext) -> Any:
    engine, pieces = ctx.engine, {}

    def leaf(value: Any, where: Path) -> Any:
        if not is_dense(value):
            return ctx.describe(value, where, plain=True)
        if id(value) not in pieces:
            local = engine.tensors.local(value)
            data = ctx.piece(local, where)
            pieces[id(value)] = (PIECE, local.is_cpu, engine.tensors.sharding_spec(value), data), value
        return pieces[id(value)][0]

    return rebuild(state, leaf, path)


def place_pieces(saved: Any, near: Iterable[Any], path: Path, reads: list[ReadItem], ctx: LoadContext) -> Any:
    """Undoes `describe_pieces`, with new tensors that `reads` will fill. Their meshes are among those of `near`."""
    wrap, placed = ctx.engine.tensors.from_sharding_spec(near), {}

    def leaf(value: Any, where: Path) -> Any:
        if not is_piece(value):
            return ctx.place(value, None, reads)
        _, on_host, note, data = value
        key = tuple(map(id, subclass.leaves(data).values()))
        if key not in placed:
            local = ctx.place(data, None, reads, CPU if on_host else ctx.accelerator.device)
            placed[key] = local if note is None else wrap(local, note)
        if placed[key] is None:
            raise ValueError(at(where, "is bound to the partitioning that saved it, and this job has no such mesh."))
        return placed[key]

    return rebuild(saved, leaf, path, stop=is_piece)


class PiecesPlan(LoadPlan):
    """Hands an object what `describe_pieces` made of its `state_dict`."""

    def __init__(self, obj: Any, saved: Any, path: Path, ctx: LoadContext) -> None:
        self.obj, self.state, self.path = obj, saved, path
        live = obj.state_dict()

        def check(value: Any, where: Path) -> None:
            counterpart = find(live, where)
            if is_piece(value) and is_dense(counterpart) and value[2] != ctx.engine.tensors.sharding_spec(counterpart):
                ctx.report.mismatch(
                    (*path, *where), "is bound to the partitioning that saved it, and has another here."
                )

        rebuild(saved, check, stop=is_piece)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.state = place_pieces(self.state, held_by(self.obj), self.path, reads, ctx)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        self.obj.load_state_dict(self.state)


def own_blocks(shard: Shard) -> list[Shard]:
    """Each of this process's boxes of `shard`, as a tensor of its own. There is always one, which may be empty."""
    return [whole_shard(view) for view in list(shard.views) or [torch.empty(0, dtype=shard.dtype)]]


def first_difference(saved: list[str], live: list[str]) -> str | None:
    """Of two accounts of a partitioning."""
    for was, now in zip([*saved, "nothing more"], [*live, "nothing more"]):
        if was != now:
            return f"this job's is another. The state has {was}, and this process has {now}."
    return None
