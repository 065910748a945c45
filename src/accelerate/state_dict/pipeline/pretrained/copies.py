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
Stops the weights of a base model from replacing a module that an adapter has trained.

PEFT starts each of its `modules_to_save` as a copy, so a base model's weights go to both the original and the copy. That is
right only while the two are equal. Under FSDP1 their pieces lie on different processes, so no process can compare them
alone. Each takes checksums of its pieces, and those add up to the same number however a tensor is cut.

Where the two are cut differently, even a new copy differs from its original if each process has built the model with a seed of
its own. There the load is refused only if the rest of the adapter is not new either, and otherwise it warns.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...format.layout import Path
from ...format.subclass import plain_values
from ...geometry.boxes import Box, split
from ...geometry.shard import CPU, Shard
from ...objects.base import Target
from ...objects.context import LoadContext
from ...torch_adapter import plain_entries


_ELEMENTS_AT_A_TIME = 1 << 20
# The weights that make a new adapter leave its model's outputs as they are, and the value of each of their elements.
_STARTING_VALUES = {"lora_B": 0, "lora_embedding_A": 0, "ia3_l": 1}


class _Pair(NamedTuple):
    """The checksum of each piece of a copy, and of each piece of its original."""

    copy: dict[Box, int]
    original: dict[Box, int]
    # Whether the process has another sign that the adapter has been trained or loaded.
    has_learned: bool


def check_copies(targets: Sequence[Target], copies: Mapping[Path, Mapping[str, str]], ctx: LoadContext) -> None:
    """A collective. `copies` has for the path of a model: the name of each copy, and that of its original."""
    everyone = ctx.call.exchange(
        lambda: {t.path: _own_pairs(t.obj, copies[t.path], t.path, ctx) for t in targets if t.path in copies}
    )
    joined: dict[tuple[Path, str], list[_Pair]] = {}
    for models in everyone:
        for path, own in models.items():
            for name, pair in own.items():
                joined.setdefault((path, name), []).append(pair)
    doubtful = []
    for (path, name), pairs in joined.items():
        # A piece of which several processes hold a replica counts once.
        copy = {box: checksum for pair in pairs for box, checksum in pair.copy.items()}
        original = {box: checksum for pair in pairs for box, checksum in pair.original.items()}
        if not (sum(copy.values()) - sum(original.values())) % 2**64:
            continue
        if any(pair.has_learned for pair in pairs) or all(p.copy.keys() == p.original.keys() for p in pairs):
            ctx.report.mismatch(
                path,
                f"The weights are a base model's, and would replace {name!r}, which has been trained or loaded. Load the "
                "base model first, and the adapter afterwards.",
            )
        else:
            doubtful.append(name)
    if doubtful:
        ctx.warnings.append(
            f"The base model's weights have replaced {doubtful[0]!r}, which differed from its original. That is harmless "
            "if the processes built the model with different seeds. If it had been trained, load the adapter again."
        )


def _own_pairs(model: nn.Module, copies: Mapping[str, str], path: Path, ctx: LoadContext) -> dict[str, _Pair]:
    index = ctx.index(model)
    with ctx.engine.exposed(model):
        live = {index.bare(key): tensor for key, tensor in plain_entries(model)}
    pairs, has_learned = {}, _has_learned(live, path, ctx)
    for name in copies.keys() & live.keys():
        copy, original = (_values(live[each], (*path, each), ctx) for each in (name, copies[name]))
        # A copy on the meta device has nothing to lose. A copy with values has been loaded if its original has none.
        if copy and original:
            # Mixed precision may have widened only the one that is trained.
            dtype = min(copy.dtype, original.dtype, key=lambda each: each.itemsize)
            pairs[name] = _Pair(_checksums(copy, dtype), _checksums(original, dtype), has_learned)
        elif copy:
            pairs[name] = _Pair(_checksums(copy, copy.dtype), {}, True)
    return dict(sorted(pairs.items()))


def _has_learned(live: Mapping[str, torch.Tensor], path: Path, ctx: LoadContext) -> bool:
    """Whether this process's part of an adapter has left the values that it starts with under any seed."""
    for name, tensor in live.items():
        for kind in _STARTING_VALUES.keys() & name.split("."):
            shard = _values(tensor, (*path, name), ctx)
            if shard and any(shard.view(box).ne(_STARTING_VALUES[kind]).any() for box in shard.boxes):
                return True
    return False


def _values(tensor: torch.Tensor, path: Path, ctx: LoadContext) -> Shard | None:
    """This process's part of the values that the model computes with, or `None` if `tensor` has no plain values."""
    if entry := ctx.engine.partitioned.get(id(tensor)):
        return entry.rounded or entry.shard
    if ctx.engine.tensors.local(tensor).is_meta:
        return None
    leaf = ctx.leaf(tensor, path)
    return leaf if isinstance(leaf, Shard) else plain_values(leaf)


def _checksums(shard: Shard, dtype: torch.dtype) -> dict[Box, int]:
    """Sums of integers, which unlike those of floats do not depend on their order. They overflow at 64 bits."""

    def checksum(box: Box) -> int:
        bits = shard.view(box).to(CPU, dtype).float().view(torch.int32).long()
        # In a sum of the bits themselves, a step up in one element would cancel a step down in another.
        return int((bits * bits).sum())

    return {box: sum(map(checksum, split(box, _ELEMENTS_AT_A_TIME))) for box in shard.boxes}
