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
torch's optimizers give a `state_dict` with two entries, "state" and "param_groups". A wrapper around other optimizers may
put those deeper, beside state of its own:

    {"base": {"state": ..., "param_groups": ...}, "k": 5}

`unnest` brings the two entries to the top, where the slots can get their parameters' names, and `nest` puts them back:

    {"state": ..., "param_groups": ..., "wrapper": {"base": {}, "k": 5}}

All that these functions handle is the user's own data, of any type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..format.layout import Path
from ..format.tree import dicts_with, find


# The key under which `unnest` keeps everything but torch's two entries.
WRAPPER = "wrapper"
_ENTRIES = ("state", "param_groups")


def has_entries(value: Any) -> bool:
    return isinstance(find(value, ("state",)), Mapping) and isinstance(find(value, ("param_groups",)), (list, tuple))


def find_entries(packed: Any, count: int) -> Path | None:
    """The path of the one dict in `packed` that has torch's two entries for all `count` parameters, if there is one."""

    def lists_all(path: Path) -> bool:
        inner = find(packed, path)
        return has_entries(inner) and sum(len(find(g, ("params",)) or ()) for g in inner["param_groups"]) == count

    if lists_all(()):
        return ()
    found = list(filter(lists_all, dicts_with(packed, "param_groups")))
    return found[0] if len(found) == 1 else None


def unnest(packed: Any, path: Path | None, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`packed` in torch's shape. If no `path` leads to torch's entries, it has no slots, and these `groups`."""
    if path is None:
        return {"state": {}, "param_groups": groups, WRAPPER: packed}
    inner = dict(find(packed, path))
    if not path:
        return inner
    entries = {key: inner.pop(key) for key in _ENTRIES}
    return {**entries, WRAPPER: _replaced(packed, path, inner)}


def nest(packed: dict[str, Any], path: Path | None) -> Any:
    """Undoes `unnest`."""
    if path is None:
        return packed[WRAPPER]
    if not path:
        return packed
    return _replaced(packed[WRAPPER], path, {**find(packed[WRAPPER], path), **{key: packed[key] for key in _ENTRIES}})


def _replaced(tree: Any, path: Path, value: Any) -> Any:
    """A copy of `tree` with `value` at `path`. Only the containers on that path are copied."""
    if not path:
        return value
    item = _replaced(tree[path[0]], path[1:], value)
    if isinstance(tree, Mapping):
        return {**tree, path[0]: item}
    return getattr(tree, "_make", type(tree))([*tree[: path[0]], item, *tree[path[0] + 1 :]])
