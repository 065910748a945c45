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
The sharded form: `{"process_<i>": {"_accelerate": header, "tensors": [...], "tree": (state, per_process_keys)}}`.

Each of `tensors` is a stack of pieces that are alike, because a tensor costs more to allocate, save and read than a few
kilobytes do. `state` has the full form's layout, with a reference into `tensors` for each tensor. It sits in a tuple
because `torch.distributed.checkpoint` stores a tuple as it is, but takes dicts apart and loses their integer keys and the
empty ones. `per_process_keys` lists the dicts whose keys differ between processes, and whose union the whole state has.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import StateMismatchError, name_processes
from ..geometry.boxes import Boxes, Shape, cached, covers, index_of, unique_parts, whole
from ..geometry.composite import Composite
from ..geometry.extents import Extent
from ..geometry.shard import Shard
from . import subclass
from .layout import HEADER, Path, at, new_header, process_key, read_header
from .tree import can_hold, find, is_dense, join, rebuild


# Of the header directly under `process_<i>`. The state inside has the full form's version.
SHARDED_VERSION = 2
# A reference is `(TENSOR, shape, dtype, boxes, position of the first box's stack in "tensors", row)`. In version 1 it
# has no row, and the tensors there are the pieces themselves.
TENSOR = f"{HEADER}.tensor"
# In that header: for each of "tensors", the process that writes it to a folder. Several may hold a replica of it.
WRITERS = "writers"
_DTYPE_NAMES = {dtype: str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_PROCESS_KEY = re.compile(r"process_\d+")


class _Rows(Sequence[torch.Tensor]):
    """Views that are made when they are used. Of all the processes' pieces, a load uses few."""

    __slots__ = ("pairs",)

    def __init__(self, pairs: list[tuple[torch.Tensor, int]]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, i: Any) -> Any:
        stack, row = self.pairs[i]
        return stack[row]


def new_reference(shard: Shard, first: int, row: int) -> tuple[object, ...]:
    """What the stored tree has for a shard whose boxes are in this `row` of the stacks from position `first` on."""
    return TENSOR, shard.shape, _DTYPE_NAMES[shard.dtype], shard.boxes, first, row


def new_dict(
    state: Any,
    tensors: list[torch.Tensor],
    per_process_keys: Sequence[Path],
    rank: int,
    size: int,
    header: dict[str, Any],
) -> dict[str, Any]:
    """One process's sharded dict. `header` has the `save_id`, which tells the dicts of one save from any others."""
    header = {**new_header(size), "version": SHARDED_VERSION, "process_index": rank, **header}
    return {process_key(rank): {HEADER: header, "tensors": tensors, "tree": (state, tuple(per_process_keys))}}


def tensors_of(sharded: Any, rank: int) -> Sequence[Any]:
    return find(sharded, (process_key(rank), "tensors")) or ()


def is_sharded(state: Any) -> bool:
    if isinstance(state, (list, tuple)):
        return any(isinstance(item, Mapping) and parts_of(item) for item in state)
    return isinstance(state, Mapping) and bool(parts_of(state))


def parts_of(state: Mapping[Any, Any]) -> dict[str, Any]:
    """The `process_<i>` entries of a sharded dict. The user may have stored other entries beside them."""
    return {
        key: value
        for key, value in state.items()
        if type(key) is str and _PROCESS_KEY.fullmatch(key) and _is_part(value)
    }


def _is_part(value: Any) -> bool:
    return find(value, (HEADER, "save_id")) is not None


def refuse_bare_part(state: Mapping[Any, Any], path: Path) -> None:
    if _is_part(state):
        raise StateMismatchError(
            at(path, "This is the inside of a sharded dict. Pass the whole dict, with its `process_<i>` key.")
        )


def unpack(state: Any, path: Path, own: tuple[int, int] | None) -> tuple[Any, dict[str, Any]]:
    """
    Read one sharded dict, a list of them, or several merged into one dict. Returns the state in the full form's layout,
    with a `Shard` for each tensor, and the header of the save. `own` is this process's index and the number of
    processes, if each process reads for itself.
    """
    dicts = [state] if isinstance(state, Mapping) else list(state)
    if not all(isinstance(item, Mapping) and parts_of(item) for item in dicts):
        raise StateMismatchError(
            at(path, "The list has items that are not sharded dicts. It needs one from each process.")
        )
    parts = [part for item in dicts for part in parts_of(item).values()]
    headers = [read_header(part, path, SHARDED_VERSION) for part in parts]
    if len({str(header["save_id"]) for header in headers}) > 1:
        raise StateMismatchError(
            at(path, "The sharded dicts are from different saves. Pass all of one save, and no others.")
        )
    count, ranks = headers[0].get("num_processes"), [header.get("process_index") for header in headers]
    if type(count) is not int or not all(type(rank) is int and 0 <= rank < count for rank in ranks):
        raise _damaged(path, "its header has no valid process index and count")
    by_rank: dict[Any, Any] = dict(zip(ranks, parts))
    is_own = own is not None and ranks == [own[0]] and count == own[1] > 1
    if len(by_rank) < count and not is_own:
        absent = [rank for rank in range(min(count, len(by_rank) + 1024)) if rank not in by_rank]
        raise StateMismatchError(
            at(
                path,
                f"The sharded state was saved by {count} processes, and lacks the dict of {name_processes(absent)}. "
                "Pass the list of all of them or, on as many processes as saved it, each process's own.",
            )
        )

    trees = [_decode(by_rank[rank], path) for rank in sorted(by_rank)]
    merged, per_process_keys = trees[0]
    joined: set[tuple[int, int]] = set()
    for tree, _ in trees[1:]:
        _merge(merged, tree, (), per_process_keys, joined)
    if not is_own:
        merged = rebuild(merged, _complete, path)
    # What the user stored beside it, such as an epoch.
    added = {key: value for key, value in dicts[0].items() if not parts_of({key: value})}
    if added and isinstance(merged, Mapping):
        merged = {**merged, **added}
    return merged, headers[0]


def _damaged(path: Path, why: str) -> StateMismatchError:
    return StateMismatchError(at(path, f"The sharded dict is damaged: {why}."))


def _decode(part: Mapping[str, Any], path: Path) -> tuple[Any, list[Path]]:
    """One process's state with a `Shard` for each reference, and its per-process keys. Any of it may be damaged."""
    tensors, tree = part.get("tensors"), part.get("tree")
    if not (isinstance(tensors, (list, tuple)) and isinstance(tree, (list, tuple)) and len(tree) == 2):
        raise _damaged(path, "it needs `tensors` and `tree`")
    if not (isinstance(tree[1], (list, tuple)) and all(isinstance(where, (list, tuple)) for where in tree[1])):
        raise _damaged(path, "its `tree` should end in a list of paths")
    shards: dict[tuple[Any, ...], Shard] = {}
    # The references into one stack differ only in their row, so each stack is checked once.
    checked: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def check(reference: tuple[Any, ...]) -> tuple[Any, ...]:
        _, shape, dtype, boxes, first, *row = reference
        shape, boxes = _geometry(shape, boxes)
        stacks = tensors[first : first + len(boxes)]
        if first < 0 or not all(_has_data(stack, _DTYPES[dtype]) for stack in stacks):
            raise ValueError
        stacks = stacks if row else [piece[None] for piece in stacks]
        if [stack.shape[1:] for stack in stacks] != [size for _, size in boxes]:
            raise ValueError
        return shape, boxes, stacks, min((len(stack) for stack in stacks), default=math.inf)

    def leaf(value: Any, where: Path) -> Any:
        if subclass.is_stored(value):
            return subclass.from_stored(value).map(lambda part: shard_for(part, where))
        return shard_for(value, where)

    def shard_for(value: Any, where: Path) -> Any:
        if not is_reference(value):
            return value
        try:
            shard = shards.get(value)
            # References to no data have no position of their own, and ties among them do not matter.
            if shard is None or not shard.boxes:
                key, row = (value[1:5], len(value)), value[5] if len(value) == 6 else 0
                shape, boxes, stacks, rows = checked.get(key) or checked.setdefault(key, check(value))
                if type(row) is not int or not 0 <= row < rows:
                    raise ValueError
                shard = shards[value] = Shard(shape, _DTYPES[value[2]], boxes, _Rows([(each, row) for each in stacks]))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
            raise _damaged(where, "this tensor's data is missing, or has another shape or type") from None
        return shard

    return rebuild(tree[0], leaf, path, stop=_stands_for_tensor), [tuple(where) for where in tree[1]]


@cached
def _geometry(shape: Any, boxes: Any) -> tuple[Shape, Boxes]:
    """A reference's shape and boxes as integers. Raises unless each box lies inside the shape."""
    exact = tuple(map(int, shape)), tuple((tuple(map(int, offset)), tuple(map(int, size))) for offset, size in boxes)
    spans = [span for box in exact[1] for span in zip(*box, exact[0], strict=True)]
    if exact != (shape, boxes) or min(shape, default=0) < 0 or not all(0 <= i <= n - size for i, size, n in spans):
        raise ValueError
    return exact


def _has_data(tensor: Any, dtype: torch.dtype) -> bool:
    if isinstance(tensor, Extent):
        return can_hold(tensor.layout, dtype)
    return is_dense(tensor) and can_hold(tensor, dtype) and not tensor.is_meta


def is_reference(value: Any) -> bool:
    return type(value) is tuple and len(value) in (5, 6) and type(value[0]) is str and value[0] == TENSOR


def _stands_for_tensor(value: Any) -> bool:
    return is_reference(value) or subclass.is_stored(value)


def _merge(ours: Any, theirs: Any, path: Path, per_process_keys: list[Path], joined: set[tuple[int, int]]) -> None:
    """Add another process's boxes to the first one's state. Where both have a whole value, the first one's stands."""
    if type(ours) is Shard:
        if type(theirs) is Shard and not ours.is_whole and theirs.shape == ours.shape:
            if (id(ours), id(theirs)) not in joined:
                joined.add((id(ours), id(theirs)))
                ours.boxes += theirs.boxes
                ours.views.pairs += theirs.views.pairs  # type: ignore[attr-defined]
    elif isinstance(ours, Composite) and isinstance(theirs, Composite):
        _merge(ours.parts, theirs.parts, path, per_process_keys, joined)
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in theirs.items():
            if key in ours:
                _merge(ours[key], value, (*path, key), per_process_keys, joined)
            elif path in per_process_keys:
                ours[key] = value
    elif isinstance(ours, list) and path in per_process_keys:
        join(ours, theirs)
    elif isinstance(ours, (list, tuple)) and isinstance(theirs, (list, tuple)):
        for position, (a, b) in enumerate(zip(ours, theirs)):
            _merge(a, b, (*path, position), per_process_keys, joined)


def _complete(shard: Any, path: Path) -> Any:
    """Drop the repeated boxes of a shard that has every process's, and make sure that the rest cover the tensor."""
    if type(shard) is Shard and not shard.is_complete:
        # Where several processes saved the same box, the first one's copy is kept.
        pairs = dict(zip(reversed(shard.boxes), reversed(shard.views.pairs)))  # type: ignore[attr-defined]
        if not covers(tuple(pairs), whole(shard.shape)[0]):
            # Replicas may also be cut at different places.
            pairs = {
                part: (stack[row][index_of(part, box)][None], 0)
                for (box, (stack, row)), parts in zip(pairs.items(), unique_parts(tuple(pairs)))
                for part in parts
            }
        shard.boxes, shard.views = tuple(pairs), _Rows(list(pairs.values()))
        if not shard.is_complete:
            raise _damaged(path, "the processes' pieces of this tensor do not add up to the whole")
    return shard
