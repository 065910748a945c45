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
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
# The checksum of each piece of a copy, and of each piece of its original.
_Pair = tuple[dict[Box, int], dict[Box, int]]


def check_copies(targets: Sequence[Target], copies: Mapping[Path, Mapping[str, str]], ctx: LoadContext) -> None:
    """A collective. `copies` has for the path of a model: the name of each copy, and that of its original."""
    everyone = ctx.call.exchange(
        lambda: {t.path: _own_pairs(t.obj, copies[t.path], t.path, ctx) for t in targets if t.path in copies}
    )
    joined: dict[tuple[Path, str], _Pair] = {}
    for models in everyone:
        for path, pairs in models.items():
            for name, pair in pairs.items():
                # A piece of which several processes hold a replica counts once.
                for pieces, own in zip(joined.setdefault((path, name), ({}, {})), pair):
                    pieces.update(own)
    for (path, name), (copy, original) in joined.items():
        if (sum(copy.values()) - sum(original.values())) % 2**64:
            ctx.report.mismatch(
                path,
                f"The weights are a base model's, and would replace {name!r}, which has been trained or loaded. Load the "
                "base model first, and the adapter afterwards.",
            )


def _own_pairs(model: nn.Module, copies: Mapping[str, str], path: Path, ctx: LoadContext) -> dict[str, _Pair]:
    index = ctx.index(model)
    with ctx.engine.exposed(model):
        live = {index.bare(key): tensor for key, tensor in plain_entries(model)}
    pairs = {}
    for name in copies.keys() & live.keys():
        copy, original = (_values(live[each], (*path, each), ctx) for each in (name, copies[name]))
        # A copy on the meta device has nothing to lose. Where only the original is there, the copy has been loaded.
        if copy:
            # Mixed precision may have widened only the one that is trained.
            dtype = min(copy.dtype, (original or copy).dtype, key=lambda each: each.itemsize)
            pairs[name] = _checksums(copy, dtype), _checksums(original, dtype) if original else {}
    return dict(sorted(pairs.items()))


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
