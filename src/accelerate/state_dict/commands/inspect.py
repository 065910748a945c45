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
"""`accelerate checkpoint inspect`: what a checkpoint holds, from its headers alone."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import DamagedCheckpointError
from ..files.storage import locate
from ..format.layout import HEADER, Path, show
from ..format.stored import TENSOR_TYPES
from ..format.tree import find
from .contents import (
    NOT_RESHARDABLE,
    OPTIMIZER,
    OTHER,
    PER_PROCESS,
    UNREADABLE,
    Entry,
    children,
    dtype_name,
    entries_of,
    identity,
    size_of,
    tensors_in,
)
from .saves import OWN, find_saves, open_checkpoint, opened_folder
from .terminal import SUCCESS, abridged, in_units, print_table, say, warn


_VALUES_SHOWN = 40


def run(args: argparse.Namespace) -> int:
    root = locate(args.path)
    saves = find_saves(root)
    listing = [{"folder": save.folder.name, "status": save.status, "files": len(save.files)} for save in saves]
    try:
        kind, state = open_checkpoint(args.path, args.trust_pickles)
    except DamagedCheckpointError:
        # This is when a user most needs to know which other saves there are.
        if len(saves) > 1 and not args.json:
            _print_saves(listing)
        raise
    entries = entries_of(state)
    report = {
        "path": str(opened_folder(root, saves) if kind == OWN else root),
        "kind": kind,
        "num_processes": _as_json(find(state, (HEADER, "num_processes"))),
        **_totals(state),
        "saves": listing,
        "targets": [
            {"key": show(entry.path), "kind": entry.kind, **_totals(entry.state)}
            for entry in entries
            if entry.kind != OTHER or any(tensors_in(entry.state))
        ],
        "values": {show(path): _as_json(value) for entry in entries for path, value in _plain_values(entry)},
    }
    if args.tensors:
        report["tensors"] = list(_tensor_list(state))
    if args.json:
        # JSON has escapes of its own for all but printable ASCII.
        print(json.dumps(report, indent=2), flush=True)
    else:
        _print_report(report)
    for entry in entries:
        if entry.kind == UNREADABLE:
            warn(f"{show(entry.path)}: {entry.state.reason}")
    return SUCCESS


def _totals(state: Any) -> dict[str, Any]:
    """A tied weight counts once."""
    tensors = {identity(tensor): tensor for _, tensor in tensors_in(state)}.values()
    return {
        "num_tensors": len(tensors),
        "num_elements": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sum(map(size_of, tensors)),
        "dtypes": sorted({dtype_name(tensor.dtype) for tensor in tensors}),
    }


def _tensor_list(state: Any) -> Iterator[dict[str, Any]]:
    first_keys: dict[Any, str] = {}
    for path, tensor in tensors_in(state):
        key = show(path)
        first = first_keys.setdefault(identity(tensor), key)
        yield {
            "key": key,
            "shape": list(tensor.shape),
            "dtype": dtype_name(tensor.dtype),
            "bytes": size_of(tensor),
            "tied_to": None if first == key else first,
        }


def _plain_values(entry: Entry) -> Iterator[tuple[Path, Any]]:
    """The values that tell one save from another. The insides of generators and dataloaders are not among them."""
    if entry.kind == OPTIMIZER:
        for i, group in (children(entry.state["param_groups"]) or {}).items():
            for option in ("lr", "weight_decay"):
                yield from _leaves(find(group, (option,)), (*entry.path, "param_groups", i, option))
    elif entry.kind not in (PER_PROCESS, NOT_RESHARDABLE, UNREADABLE):
        yield from _leaves(entry.state, entry.path)


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Mapping):
        for key, child in node.items():
            if key != HEADER:
                yield from _leaves(child, (*path, key))
    elif not (node is None or children(node) == {} or any(tensors_in(node))):
        yield path, node


def _as_json(value: Any) -> Any:
    """`value` in strict JSON, with a `repr` for what that lacks, such as infinity."""
    if value is None or isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, TENSOR_TYPES) or (items := children(value)) is None:
        return repr(value)
    return list(map(_as_json, items.values()))


def _print_saves(saves: list[dict[str, Any]]) -> None:
    print_table(("Save", "Status", "Files"), [(save["folder"], save["status"], str(save["files"])) for save in saves])


def _print_report(report: Mapping[str, Any]) -> None:
    say(f"Checkpoint: {report['path']}")
    say(f"Kind:       {report['kind']}")
    if report["num_processes"]:
        say(f"Processes:  {report['num_processes']}")
    say(f"Size:       {in_units(report['bytes'])}")
    say()
    _print_saves(report["saves"])
    print_table(
        ("Key", "Kind", "Tensors", "Elements", "Size", "Dtypes"),
        [
            (
                target["key"] or "(all)",
                target["kind"],
                f"{target['num_tensors']:,}",
                f"{target['num_elements']:,}",
                in_units(target["bytes"]),
                ", ".join(target["dtypes"]),
            )
            for target in report["targets"]
        ],
    )
    # The user's own values, such as the step, are nearest to the root and come first.
    values = sorted(report["values"].items(), key=lambda item: item[0].count("/"))
    print_table(("Key", "Value"), [(key, abridged(str(value), 80)) for key, value in values], _VALUES_SHOWN)
    print_table(
        ("Tensor", "Shape", "Dtype", "Size"),
        [
            (
                tensor["key"],
                str(tensor["shape"]),
                tensor["dtype"],
                f"tied to {tensor['tied_to']}" if tensor["tied_to"] else in_units(tensor["bytes"]),
            )
            for tensor in report.get("tensors", ())
        ],
    )
