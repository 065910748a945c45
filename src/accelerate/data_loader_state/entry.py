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
"""One process's saved dataloader state. The fields of these records are the stored format.

A field with a default may be absent, since earlier releases did not write it.
"""

import json
import operator
import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, get_args, get_origin

import numpy as np
import torch

from .structure import attributes, is_a


@dataclass(frozen=True)
class Snapshot:
    """Generators, each as its kind and its state, and counters at one moment, by path."""

    generators: dict[str, tuple[str, Any]]
    counters: dict[str, int]


@dataclass(frozen=True)
class Setup:
    """What a position has to be read against."""

    indexed: bool
    dataset_length: int | None
    samplers: list[str]
    # The size of the sampler's or the dataset's batches, and how many of those one step of all processes uses.
    batch_size: int | None
    batches_per_step: int
    # This process reads part `shard` of `num_shards`. Tensor- and context-parallel processes read the same part.
    shard: int
    num_shards: int
    dispatched: bool
    num_workers: int
    prefetch_factor: int | None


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
    left_early: bool


@dataclass(frozen=True, kw_only=True)
class Entry:
    epoch: int
    batches_yielded: int
    # The state was taken on the last batch of `epoch - 1`.
    on_last_batch: bool
    # Passes that ran to their end inside the loop. Each has advanced `iteration`.
    inner_passes: int = 0
    # The loop stops on the last batch without asking for more, as `zip` does, so `iteration` never advances.
    repeats_epoch: bool = False
    setup: Setup
    # Without the global generators.
    rng: Snapshot
    # Of the attributes of the samplers or the stream that are not saved.
    checksums: dict[str, int] | None = None
    # When and how persistent workers got their copy of the dataset, and how many passes they served before this one.
    workers_epoch: int | None
    workers_opening: Opening | None = None
    workers_passes: int = 0
    # A stateful dataloader creates its first iterator when it is prepared. Set until that iterator is used.
    early_opening: Opening | None
    # torchdata's state, where the dataset or the sampler contributes state of its own to it.
    torchdata: dict[Any, Any] | None
    # From `take_parts`. In the middle of an epoch, only the samplers'.
    parts: dict[str, Any]
    progress: Progress | None


def to_dict(record: Any) -> Any:
    if not is_dataclass(record):
        return record
    saved = {field.name: to_dict(getattr(record, field.name)) for field in fields(record)}
    if isinstance(record, Snapshot):
        # NumPy's states hold 128-bit integers and unsigned arrays, which JSON text carries safely.
        saved["generators"] = {
            path: {"kind": kind, "state": state if kind == "torch" else json.dumps(state, default=np.ndarray.tolist)}
            for path, (kind, state) in record.generators.items()
        }
    return saved


def from_dict(saved: Any, expected: Any = Entry, path: str = "entry") -> Any:
    """The inverse of `to_dict`. Raises `ValueError`, with the path of the first value that is missing or wrong."""
    if type(None) in get_args(expected):
        return None if saved is None else from_dict(saved, get_args(expected)[0], path)
    saved_type = dict if is_dataclass(expected) else get_origin(expected) or expected
    if not isinstance(saved, saved_type) or (expected is int and isinstance(saved, bool)):
        raise ValueError(f"`{path}` is of type {type(saved).__name__}, not {saved_type.__name__}")
    if type(saved) is int and saved < 0:
        raise ValueError(f"`{path}` is negative")
    if expected is Snapshot:
        try:
            generators = {key: (value["kind"], _parse_state(**value)) for key, value in saved["generators"].items()}
            return Snapshot(generators, {str(key): operator.index(value) for key, value in saved["counters"].items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`{path}` does not hold generator states ({error!r})") from error
    if not (isinstance(expected, type) and is_dataclass(expected)):
        return saved
    if missing := [field.name for field in fields(expected) if field.name not in saved and field.default is MISSING]:
        raise ValueError(f"`{path}.{missing[0]}` is missing")
    return expected(
        **{f.name: from_dict(saved[f.name], f.type, f"{path}.{f.name}") for f in fields(expected) if f.name in saved}
    )


def _parse_state(kind: str, state: Any) -> Any:
    if kind == "torch":
        # A view at an offset of a larger buffer is misread by `Generator.set_state`.
        return state.cpu().clone()
    state = json.loads(state)
    return (state[0], tuple(state[1]), state[2]) if kind == "python" else state


def checksum(value: Any) -> int | None:
    """A checksum of evenly spaced elements, or `None`. It copies no tensor, and runs no method of the user's."""
    with suppress(Exception):
        return zlib.crc32(pieces) if (pieces := b"".join(_pieces(value, depth=8))) else None
    return None


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    # Stored checksums depend on the depth and the stride. An odd stride does not keep landing on one padded column.
    if depth < 0:
        return
    if type(value) in (str, bytes, bool, int, float):
        yield value if type(value) is bytes else str(value).encode(errors="replace")
    elif (type(value) is np.ndarray or is_a(value, np.generic)) and not value.dtype.hasobject:
        yield value.flat[:: (value.size // 256) | 1].tobytes()
    elif type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        spaced = torch.arange(0, value.numel(), (value.numel() // 256) | 1, device="cpu")
        yield repr(torch.atleast_1d(value)[torch.unravel_index(spaced, value.shape or (1,))].tolist()).encode()
    elif is_a(value, UserDict):
        yield from _pieces(attributes(value).get("data"), depth)
    elif is_a(value, dict):
        # The order of keys that come from a set differs from one run to the next.
        yield from _pieces([item for _, item in sorted(dict.items(value), key=lambda pair: str(pair[0]))], depth)
    elif is_dataclass(type(value)):
        yield from _pieces([attributes(value).get(field.name) for field in fields(value)], depth)
    elif is_a(value, list, tuple):
        items = list((list if is_a(value, list) else tuple).__iter__(value))
        for item in items[:: (len(items) // 256) | 1]:
            yield from _pieces(item, depth - 1)
