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
Decides which process writes each tensor of a sharded state that several processes hold, as all do under DDP.

`write_state_dict` makes no collective call, so the get decides, and notes the result in each process's header. Where the
processes' copies differ, as buffers may, a state has the first process's. So the others take a share of the writing only
for weights and optimizer state, and only if a sample shows that training has kept those equal.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..format.layout import HEADER, Path, process_key
from ..format.sharded import WRITERS
from ..geometry.boxes import Box
from ..objects.base import Target
from ..objects.context import Described, GetContext


_SAMPLED_ELEMENTS = 16


class Content(NamedTuple):
    """One tensor of a sharded dict. Its rows are the same `box` of several tensors, and `paths` says of which."""

    tensor: torch.Tensor
    paths: list[Path]
    box: Box
    is_trained: bool


def trained_values(target: Target, described: Described, ctx: GetContext) -> list[object]:
    """The weights or the optimizer state in the description of `target`."""
    if described.not_reshardable or target.kind not in ("model", "optimizer"):
        return []
    if target.kind == "model":
        parameters = ctx.index(target.obj).parameters
        return [value for name, value in described.state.items() if name in parameters]
    entries = described.state.get("state", {}).values()
    return [value for slots in entries if isinstance(slots, Mapping) for value in slots.values()]


def fingerprints(contents: Sequence[Content]) -> np.ndarray:
    """A row for each tensor: a digest of what it holds, and a digest of that together with a sample of its values."""
    digests = []
    for position, (tensor, paths, box, is_trained) in enumerate(contents):
        digest = hashlib.blake2b(repr((position, paths, box, tensor.dtype, is_trained)).encode(), digest_size=8)
        digests.append(digest.digest())
        if is_trained:
            sample = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS + 1]
            digest.update(
                torch.empty(len(sample), dtype=tensor.dtype, device="cpu").copy_(sample).view(torch.uint8).numpy().data
            )
        digests.append(digest.digest())
    return np.frombuffer(b"".join(digests), np.int64).reshape(-1, 2)


def note_writers(
    state: dict[str, Any], contents: Sequence[Content], everyone: Sequence[np.ndarray], rank: int
) -> None:
    """`everyone` has the `fingerprints` of each process. All that hold a tensor come to the same writer for it."""
    identities, sampled = np.concatenate(everyone).T
    are_equal = len(np.unique(identities)) == len(np.unique(sampled))
    table = np.zeros((len(everyone), max(map(len, everyone))), np.int64)
    for row, theirs in zip(table, everyone):
        row[: len(theirs)] = theirs[:, 0]

    writers = []
    # For each group of processes that share tensors, the bytes that each has been given to write.
    loads: dict[bytes, np.ndarray] = {}
    for column, content in zip(table.T, contents):
        holders = np.flatnonzero(column == column[rank])
        load = loads.setdefault(holders.tobytes(), np.zeros(len(holders)))
        chosen = load.argmin() if are_equal and content.is_trained else 0
        load[chosen] += content.tensor.nbytes
        writers.append(int(holders[chosen]))
    state[process_key(rank)][HEADER][WRITERS] = tuple(writers)
