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
Saves and loads state that cannot be mapped back to whole tensors. Each process keeps its own local pieces as they are.

Each piece is stored as if it were a whole tensor, beside a description of how it was sharded. A load makes the same
distributed tensor again from the two, which only works on the same mesh.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..format import subclass
from ..format.layout import Path, at, process_key
from ..format.non_reshardable import LocalTensor, per_process_state, refusal
from ..format.tree import find, is_dense, rebuild
from ..geometry.shard import CPU, Shard, whole_shard
from ..transport.deliver import ReadItem
from .base import LoadPlan, Section, Target
from .context import Described, GetContext, LoadContext
from .counterparts import held_by
from .place import place


class NonReshardableTarget(Target):
    """Wraps the `inner` target, and calls its `describe_local` and `check_local`. `reason` is for the user."""

    def __init__(self, inner: Target, reason: str) -> None:
        super().__init__(inner.obj, inner.path)
        self.inner, self.reason = inner, reason

    def describe(self, ctx: GetContext) -> Described:
        if not self.inner.local_keys:
            raise NotImplementedError(self.reason)
        state = per_process_state(self.inner.describe_local(ctx), self.reason, ctx.rank, ctx.size)
        return Described(state, per_process_keys=[self.path], not_reshardable=self.reason)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        count, own = section.state.get("num_processes"), section.state.get(process_key(ctx.rank))
        if count != ctx.size:
            raise refusal(self.reason, self.path, f"needs {count} processes, where there are {ctx.size}.")
        if not (own and isinstance(own, dict) and own.keys() - self.inner.optional_keys == self.inner.local_keys):
            raise self.inner.wrong_section(section)
        return self.inner.check_local(own, self.reason, ctx)


def describe_local_tensors(state: Any, path: Path, ctx: GetContext) -> Any:
    """`state` with a stored `LocalTensor` in place of each tensor."""
    tensors = ctx.engine.tensors
    # A tensor that appears twice is stored once. Holding it keeps its `id` from being used again.
    seen: dict[int, tuple[LocalTensor, torch.Tensor]] = {}

    def describe(value: Any, where: Path) -> Any:
        if not is_dense(value):
            return ctx.describe(value, where, convert_numpy=True).state
        if id(value) not in seen:
            local = tensors.local(value)
            seen[id(value)] = LocalTensor(local.is_cpu, tensors.sharding_spec(value), ctx.leaf(local, where)), value
        piece, _ = seen[id(value)]
        return piece.to_stored()

    return rebuild(state, describe, path)


def place_local_tensors(
    saved: Any, near: Iterable[object], path: Path, reads: list[ReadItem], ctx: LoadContext
) -> Any:
    """Undoes `describe_local_tensors`, with new tensors that `reads` will fill. Their meshes are among those of `near`."""
    distribute = ctx.engine.tensors.from_sharding_spec(near)
    made: dict[tuple[int, ...], torch.Tensor | None] = {}

    def restore(value: Any, where: Path) -> Any:
        if not LocalTensor.is_stored(value):
            return place(value, None, reads, ctx)
        piece = LocalTensor.from_stored(value)
        key = tuple(map(id, subclass.leaves(piece.data).values()))
        if key not in made:
            local = place(piece.data, None, reads, ctx, CPU if piece.on_host else ctx.accelerator.device)
            made[key] = local if piece.sharding_spec is None else distribute(local, piece.sharding_spec)
        if made[key] is None:
            raise ValueError(at(where, "is bound to the partitioning that saved it, and this job has no such mesh."))
        return made[key]

    return rebuild(saved, restore, path, stop=LocalTensor.is_stored)


class LocalStatePlan(LoadPlan):
    """Hands an object what `describe_local_tensors` made of its `state_dict`."""

    def __init__(self, obj: Any, saved: Any, path: Path, ctx: LoadContext) -> None:
        """Reports each saved piece whose live counterpart is sharded in another way."""
        self.obj, self.state, self.path = obj, saved, path
        live = obj.state_dict()

        def check(value: Any, where: Path) -> None:
            counterpart = find(live, where)
            if LocalTensor.is_stored(value) and is_dense(counterpart):
                if LocalTensor.from_stored(value).sharding_spec != ctx.engine.tensors.sharding_spec(counterpart):
                    why = "is bound to the partitioning that saved it, and has another here."
                    ctx.report.mismatch((*path, *where), why)

        rebuild(saved, check, stop=LocalTensor.is_stored)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.state = place_local_tensors(self.state, held_by(self.obj), self.path, reads, ctx)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        self.obj.load_state_dict(self.state)


def own_blocks(shard: Shard) -> list[Shard]:
    """Each of this process's boxes of `shard`, as a tensor of its own. There is always one, which may be empty."""
    return [whole_shard(view) for view in list(shard.views) or [torch.empty(0, dtype=shard.dtype)]]
