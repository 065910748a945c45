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
The stage of a get that adds pending gradients to the optimizers' states. It runs only in the middle of an accumulation.

Unlike all other state, a gradient may not exist anywhere yet: it is the mean of what several processes have accumulated by
themselves. That mean is formed here, in host memory, so the live gradients stay as they are. It then moves like any other
tensor. `engines/gradients.py` has the formula.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from ..engines.gradients import Gradient
from ..format.layout import Path, at
from ..format.non_reshardable import reason_of
from ..format.tree import find
from ..geometry.boxes import Boxes, Shape
from ..geometry.shard import CPU, Shard
from ..objects.context import Described, GetContext
from ..objects.optimizer.gradients import GRADIENTS
from ..transport.sums import Sum, add_up


class Holding(NamedTuple):
    """What one process has of one parameter's gradient."""

    shape: Shape
    dtype: torch.dtype
    # The boxes that it saves.
    saved: Boxes
    # The boxes of its unreduced term, or `None` if it has no such term, as when its batches did not use the parameter.
    local: Boxes | None
    # Whether the optimizer's state is not reshardable, and is saved as each process has it.
    as_it_is: bool


def add_gradients(described: Described, form: str, ctx: GetContext) -> None:
    # 1. For each optimizer: which parameters have a gradient on any process, and whether that gradient is sparse.
    found: dict[Path, dict[str, bool]] = {}
    for process in ctx.call.exchange(lambda: _sparsity(ctx)):
        for path, names in process.items():
            found.setdefault(path, {}).update(names)

    # 2. Learn who holds which boxes of those gradients.
    everyone = ctx.call.exchange(lambda: {path: _holdings(path, found[path], described, ctx) for path in found})

    # 3. Put a tensor for each gradient into the state, and fill it with the terms that need no other process.
    sums: list[Sum] = []
    with ctx.call.step():
        for path, names in found.items():
            sums += _store(path, names, [process[path] for process in everyone], described, form, ctx)

    # 4. Add the mean of the other terms.
    add_up(sums, ctx.call)
    # Pipeline stages have the gradients of different parameters.
    described.per_process_keys += [(*path, GRADIENTS) for path in found]


def _sparsity(ctx: GetContext) -> dict[Path, dict[str, bool]]:
    return {
        path: {name: gradient.is_sparse for name, gradient in pending.by_name.items()}
        for path, pending in ctx.gradients.items()
        if pending
    }


def _holdings(path: Path, names: Collection[str], described: Described, ctx: GetContext) -> dict[str, Holding]:
    """Nothing if only other pipeline stages have the optimizer at `path`."""
    holdings = {}
    if (pending := ctx.gradients.get(path)) is not None:
        as_it_is = reason_of(find(described.state, path)) is not None
        for name, saved in pending.destinations(names, ctx).items():
            local = pending.by_name.get(name, Gradient()).local
            holdings[name] = Holding(saved.shape, saved.dtype, saved.boxes, local.boxes if local else None, as_it_is)
    return holdings


def _store(
    path: Path,
    names: Mapping[str, bool],
    everyone: Sequence[Mapping[str, Holding]],
    described: Described,
    form: str,
    ctx: GetContext,
) -> list[Sum]:
    """Add the gradients to one optimizer's state. Returns the sums that they still lack, which every process joins."""
    pending = ctx.gradients.get(path)
    live, scale = ({}, 1.0) if pending is None else (pending.by_name, pending.scale(ctx))
    totals, sums = {}, []
    for name in names:
        by_rank = {rank: holdings[name] for rank, holdings in enumerate(everyone) if name in holdings}
        holdings, gradient = list(by_rank.values()), live.get(name, Gradient())
        total = _zeros(by_rank, ctx.rank, form)
        _add(total, gradient.reduced, 1 / scale)
        if _needs_sum(holdings, at(path, repr(name))):
            count = _count_sharers(holdings, gradient.local.boxes) if gradient.local else 1
            sums.append(Sum(total, gradient.local, gradient.weight / scale / count))
        else:
            _add(total, gradient.local, gradient.weight / scale)
        if ctx.rank in by_rank:
            totals[name] = total
    if pending is not None:
        pending.store(find(described.state, path), totals, [name for name in names if names[name]], ctx)
    return sums


def _needs_sum(holdings: Sequence[Holding], what: str) -> bool:
    """
    Whether a gradient has unreduced terms that the processes cannot simply save as they are. Under DDP several processes
    have a term for the same boxes, and under FSDP a term covers more than its process saves. On one process neither is so.
    """
    terms = [holding for holding in holdings if holding.local is not None]
    if all(holding.local == holding.saved for holding in terms):
        # State that is not reshardable returns to the same processes. One name may even stand for another slice on each.
        if not terms or terms[0].as_it_is or len({holding.saved for holding in holdings}) == len(holdings):
            return False
    if len({(holding.shape, holding.dtype) for holding in holdings}) > 1:
        raise ValueError(
            f"{what} has another shape or dtype on each process, so its pending gradients have no mean. Give pipeline "
            "stages the names that their layers have in the whole model."
        )
    return True


def _count_sharers(holdings: Sequence[Holding], boxes: Boxes) -> int:
    """
    How many processes share the mean of an unreduced term with these `boxes`, including those that have no term. Of 8
    processes with a tensor-parallel size of 2, that is 4 for a split weight, and 8 for one that each has whole.
    """
    terms = [holding.local for holding in holdings if holding.local is not None]
    # Tensor-parallel processes run the same batch, so if one lacks its slice's term, the others lack theirs.
    return terms.count(boxes) + (len(holdings) - len(terms)) // len(set(terms))


def _zeros(by_rank: Mapping[int, Holding], rank: int, form: str) -> Shard:
    """Room on the host for the boxes of a gradient that the process of this `rank` has to give to the state."""
    own = by_rank.get(rank) or next(iter(by_rank.values()))._replace(saved=())
    boxes = own.saved
    # The full form takes each box from only one process.
    if form == "full" and any(other < rank and holding.saved == boxes for other, holding in by_rank.items()):
        boxes = ()
    return Shard(own.shape, own.dtype, boxes, [torch.zeros(size, dtype=own.dtype, device=CPU) for _, size in boxes])


def _add(total: Shard, term: Shard | None, factor: float) -> None:
    """For a `term` that has all the boxes of `total`."""
    if term:
        for box, view in zip(total.boxes, total.views):
            view.add_(term.view(box).to(CPU), alpha=factor)
