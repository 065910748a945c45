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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from ..errors import StateMismatchError, name_processes
from ..geometry.boxes import Box, Boxes, Shape, cached, covers, index_of, unique_parts, whole
from ..geometry.extents import Extent, Piece, Rows
from ..geometry.shard import Shard
from . import subclass
from .layout import HEADER, Path, at, new_header, process_key, read_header
from .tree import ATOMS, can_hold, find, is_dense, is_sequence, join, mapping_like, require_shallow, sequence_like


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

# Makes what stands for a tensor from its shape, its dtype, its boxes and their views.
NewTensor = Callable[[Shape, torch.dtype, Boxes, Sequence[Any]], Any]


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


def unpack(
    state: Any, path: Path, own: tuple[int, int] | None, new_tensor: NewTensor = Shard
) -> tuple[Any, dict[str, Any]]:
    """
    Read one sharded dict, a list of them, or several merged into one dict. Returns the state in the full form's layout,
    with what `new_tensor` makes for each tensor, and the header of the save. `own` is this process's index and the
    number of processes, if each process reads for itself.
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

    in_order = [_Part(by_rank[rank], path) for rank in sorted(by_rank)]
    trees = [part.tree for part in in_order]
    merged = _Joiner(in_order, path, is_own, new_tensor).join(trees[0], trees, path)
    # What the user stored beside it, such as an epoch.
    added = {key: value for key, value in dicts[0].items() if not parts_of({key: value})}
    if added and isinstance(merged, Mapping):
        merged = {**merged, **added}
    return merged, headers[0]


def _damaged(path: Path, why: str) -> StateMismatchError:
    return StateMismatchError(at(path, f"The sharded dict is damaged: {why}."))


@dataclass(eq=False)
class _Group:
    """The tensors of one process that are alike. Each is the same row of all `stacks`, which has one for each box."""

    shape: Shape
    dtype: torch.dtype
    boxes: Boxes
    stacks: Sequence[Piece]
    rows: float


class _Part:
    """One process's dict. Any of it may be damaged."""

    def __init__(self, part: Mapping[str, Any], path: Path) -> None:
        tensors, tree = part.get("tensors"), part.get("tree")
        if not (isinstance(tensors, (list, tuple)) and isinstance(tree, (list, tuple)) and len(tree) == 2):
            raise _damaged(path, "it needs `tensors` and `tree`")
        if not (isinstance(tree[1], (list, tuple)) and all(isinstance(where, (list, tuple)) for where in tree[1])):
            raise _damaged(path, "its `tree` should end in a list of paths")
        self.tensors, self.tree = tensors, tree[0]
        self.per_process_keys = [tuple(where) for where in tree[1]]
        # The references of a group differ only in their row, so the rest is checked once.
        self._groups: dict[tuple[Any, ...], _Group] = {}

    def locate(self, reference: Any) -> tuple[_Group | None, int]:
        """The group and the row that `reference` points to. There is no group if this process lacks the entry."""
        if not is_reference(reference):
            return None, 0
        has_row = len(reference) == 6
        key, row = (reference[1:5], has_row), reference[5] if has_row else 0
        group = self._groups.get(key) or self._groups.setdefault(key, self._checked_group(reference))
        if type(row) is not int or not 0 <= row < group.rows:
            raise ValueError
        return group, row

    def _checked_group(self, reference: tuple[Any, ...]) -> _Group:
        _, shape, dtype, boxes, first, *row = reference
        shape, boxes = _geometry(shape, boxes)
        stacks = self.tensors[first : first + len(boxes)]
        if first < 0 or not all(_has_data(stack, _DTYPES[dtype]) for stack in stacks):
            raise ValueError
        stacks = stacks if row else [piece[None] for piece in stacks]
        if [stack.shape[1:] for stack in stacks] != [size for _, size in boxes]:
            raise ValueError
        return _Group(shape, _DTYPES[dtype], boxes, stacks, min(map(len, stacks), default=math.inf))


class _Layout(NamedTuple):
    """Where the boxes lie of all the tensors that are in the same group on every process."""

    shape: Shape
    dtype: torch.dtype
    boxes: Boxes
    # For each box: its stack, and which of the joined dicts has that.
    stacks: list[Piece]
    holders: list[int]


class _Joiner:
    """
    Walks the trees of all processes side by side, and joins the boxes that they have of each tensor. Any other value is
    the first process's. A model has many tensors but few groups, so boxes are joined and checked a group at a time.
    """

    def __init__(self, parts: list[_Part], path: Path, is_own: bool, new_tensor: NewTensor) -> None:
        self.parts, self.is_own, self.new_tensor = parts, is_own, new_tensor
        self.per_process_keys = [(*path, *where) for where in parts[0].per_process_keys]
        self._layouts: dict[tuple[_Group | None, ...], _Layout] = {}
        # By the `id` of the layout and each process's row, so that tied names get one tensor.
        self._tensors: dict[tuple[int, tuple[int, ...]], Any] = {}

    def join(self, value: Any, by_process: Sequence[Any], path: Path) -> Any:
        """`by_process` is what each process has at `path`, or `None`. `value` is that of the first that has any."""
        if type(value) in ATOMS:
            return value
        if is_reference(value):
            return self._tensor(by_process, path)
        require_shallow(path)
        if isinstance(value, Mapping):
            mappings = [each if isinstance(each, Mapping) else {} for each in by_process]
            entries = self._union(dict(value), mappings) if path in self.per_process_keys else value
            columns = zip(*[map(mapping.get, entries) for mapping in mappings])
            items = {key: self.join(item, each, (*path, key)) for (key, item), each in zip(entries.items(), columns)}
            return mapping_like(value, items)
        if is_sequence(value):
            sequences = [each if is_sequence(each) else () for each in by_process]
            if type(value) is list and path in self.per_process_keys:
                return self._union(list(value), sequences)
            rows = enumerate(zip(value, zip_longest(*sequences)))
            joined = sequence_like(value, [self.join(item, each, (*path, i)) for i, (item, each) in rows])
            return subclass.from_stored(joined) if subclass.is_stored(value) else joined
        return value

    @staticmethod
    def _union(ours: Any, by_process: Sequence[Any]) -> Any:
        for theirs in by_process:
            join(ours, theirs)
        return ours

    def _tensor(self, references: Sequence[Any], path: Path) -> Any:
        try:
            groups, rows = zip(*map(_Part.locate, self.parts, references))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
            raise _damaged(path, "this tensor's data is missing, or has another shape or type") from None
        layout = self._layouts.get(groups) or self._layouts.setdefault(groups, self._layout(groups, path))
        # References to no data have no position of their own, and ties among them do not matter.
        tensor = self._tensors.get((id(layout), rows)) if layout.boxes else None
        if tensor is None:
            pieces = Rows(layout.stacks, tuple(map(rows.__getitem__, layout.holders)))
            tensor = self.new_tensor(layout.shape, layout.dtype, layout.boxes, pieces)
            self._tensors[id(layout), rows] = tensor
        return tensor

    def _layout(self, groups: tuple[_Group | None, ...], path: Path) -> _Layout:
        first = next(filter(None, groups))
        # Where several processes saved the same box, the first one's copy is kept.
        held: dict[Box, tuple[int, Piece]] = {}
        for position, group in enumerate(groups):
            if group and group.shape == first.shape:
                for box, stack in zip(group.boxes, group.stacks):
                    held.setdefault(box, (position, stack))
        everything = whole(first.shape)[0]
        if not (self.is_own or covers(tuple(held), everything)):
            # Replicas may also be cut at different places.
            held = {
                part: (position, stack[index_of(_in_stack(part, stack), _in_stack(box, stack))])
                for (box, (position, stack)), parts in zip(held.items(), unique_parts(tuple(held)))
                for part in parts
            }
            if not covers(tuple(held), everything):
                raise _damaged(path, "the processes' pieces of this tensor do not add up to the whole")
        stacks, holders = [stack for _, stack in held.values()], [position for position, _ in held.values()]
        return _Layout(first.shape, first.dtype, tuple(held), stacks, holders)


def _in_stack(box: Box, stack: Piece) -> Box:
    """`box` of every row of `stack`."""
    return (0, *box[0]), (len(stack), *box[1])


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
