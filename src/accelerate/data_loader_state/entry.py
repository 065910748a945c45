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
"""One process's saved dataloader state. The fields of these records are the saved format."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch

from .rng import Snapshot
from .setup import Setup


# Saved checksums depend on these two, so they cannot change.
_CHECKED_ELEMENTS = 256
_CHECKED_DEPTH = 8


@dataclass(frozen=True)
class Opening:
    """How an epoch's iterator was created. Doing the same again gives the same order."""

    rng: Snapshot
    # The generator from which torch drew the workers' base seed. Persistent workers get theirs only once.
    seed_source: str | None
    # torch calls `iter(sampler)` twice when it starts workers.
    sampler_starts: int
    # A stateful dataloader's workers start before `prepare` has put the seedable sampler in place.
    before_seedable: bool
    # From `take_parts`, or `None` if that failed.
    parts: dict[str, Any] | None


@dataclass(frozen=True)
class Progress:
    """What it takes to go on from the middle of an epoch."""

    opening: Opening
    # The next batch had been read already. These are the generators just before that, and the batch's checksum.
    read_ahead_rng: Snapshot | None
    read_ahead_checksum: int | None
    # Whether `Entry.rng` belongs to this position. If not, the generators stay as the replay leaves them.
    rng_is_current: bool
    # The loop had been left, by `break` or an exception.
    left_early: bool


@dataclass(frozen=True)
class Entry:
    epoch: int
    batches_yielded: int
    # The state was taken on the last batch of `epoch - 1`.
    on_last_batch: bool
    setup: Setup
    # The generators and counters of the samplers and datasets, without the global ones.
    rng: Snapshot
    # The epoch in which persistent workers got their copy of the dataset.
    workers_epoch: int | None
    # A stateful dataloader creates its first iterator when it is prepared. Set until that iterator is used.
    early_opening: Opening | None
    # torchdata's state, where the dataset or the sampler contributes state of its own to it.
    torchdata: dict[Any, Any] | None
    # From `take_parts`, between two epochs.
    parts: dict[str, Any]
    progress: Progress | None


def to_dict(record: Any) -> Any:
    if isinstance(record, Snapshot):
        return record.to_dict()
    if is_dataclass(record):
        return {field.name: to_dict(getattr(record, field.name)) for field in fields(record)}
    return record


def from_dict(saved: Any, expected: Any = Entry, path: str = "entry") -> Any:
    """The inverse of `to_dict`. Raises `ValueError`, with the path of the first value that is missing or wrong."""
    if type(None) in get_args(expected):
        return None if saved is None else from_dict(saved, get_args(expected)[0], path)
    saved_type = dict if is_dataclass(expected) else get_origin(expected) or expected
    if not isinstance(saved, saved_type) or (expected is int and isinstance(saved, bool)):
        raise ValueError(f"`{path}` is of type {type(saved).__name__}, not {saved_type.__name__}")
    if isinstance(saved, int) and saved < 0:
        raise ValueError(f"`{path}` is negative")
    if expected is Snapshot:
        try:
            return Snapshot.from_dict(saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`{path}` does not hold generator states ({error!r})") from error
    if isinstance(expected, type) and is_dataclass(expected):
        hints = get_type_hints(expected)
        for name in hints:
            if name not in saved:
                raise ValueError(f"`{path}.{name}` is missing")
        return expected(**{name: from_dict(saved[name], hint, f"{path}.{name}") for name, hint in hints.items()})
    return saved


def checksum(batch: Any) -> int | None:
    """A checksum of evenly spaced elements of a batch, or `None` if it holds nothing that can be read."""
    crc = None
    for piece in _pieces(batch, 0):
        crc = zlib.crc32(piece, crc or 0)
    return crc


def _pieces(batch: Any, depth: int) -> Iterator[bytes]:
    """Tensors on a device, and unknown objects, do not count."""
    if depth > _CHECKED_DEPTH:
        return
    if isinstance(batch, (str, bytes)):
        yield batch.encode(errors="replace") if isinstance(batch, str) else batch
    elif type(batch) in (bool, int, float):
        yield repr(batch).encode()
    elif isinstance(batch, (np.ndarray, np.generic)) and not batch.dtype.hasobject:
        yield np.ravel(batch)[:: _stride(batch.size)].tobytes()
    elif type(batch) is torch.Tensor:
        if batch.is_cpu and batch.layout == torch.strided and not batch.is_nested and not batch.is_quantized:
            yield repr(batch.reshape(-1)[:: _stride(batch.numel())].tolist()).encode()
    elif isinstance(batch, Mapping):
        # The order of keys that come from a set differs from one run to the next.
        yield from _pieces([batch[key] for key in sorted(batch.keys(), key=str)], depth)
    elif is_dataclass(type(batch)):
        yield from _pieces([getattr(batch, field.name, None) for field in fields(batch)], depth)
    elif isinstance(batch, (list, tuple)):
        for item in batch[:: _stride(len(batch))]:
            yield from _pieces(item, depth + 1)


def _stride(length: int) -> int:
    # Odd, so that it does not keep landing on one column of a padded batch.
    return (length // _CHECKED_ELEMENTS) | 1
