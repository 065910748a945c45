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
"""Matching an optimizer's saved parameter groups with its live ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import StateMismatchError
from ...format.layout import Path, at
from ..names import LOOSE, match_names
from ..report import Report


def rename_saved(
    groups: Sequence[Mapping[str, Any]],
    with_state: Mapping[Any, Any],
    live: Sequence[Sequence[str]],
    known: Mapping[str, torch.Tensor],
    drops_frozen: bool,
    path: Path,
) -> dict[Any, Any]:
    """The live name of each parameter that the saved `groups` list, by name or by position."""
    saved = [group["params"] for group in groups]
    keys = list(dict.fromkeys([*(key for group in saved for key in group), *with_state]))
    unnamed = [type(key) is int or (type(key) is str and key.startswith(LOOSE) and key not in known) for key in keys]
    listed = sum(map(len, saved))
    if not listed or not all(unnamed[:listed]):
        return _by_name(keys, live, known, path)

    # torch keeps the names of parameters that it was given with their names.
    labels = [label for group in groups for label in group.get("param_names") or ()]
    if len(labels) == listed and all(type(label) is str for label in labels) and len(set(labels)) == listed:
        by_label = _by_name(labels, live, known, path)
        if all(name in known for name in by_label.values()):
            return dict(zip(keys, by_label.values()))

    saved, live = [group for group in saved if group], [group for group in live if group]
    names: dict[Any, str] = {}
    for keys_here, names_here in zip(saved, live):
        if drops_frozen and len(keys_here) > len(names_here):
            # Frozen parameters have no state.
            keys_here = [key for key in keys_here if key in with_state]
        if len(keys_here) != len(names_here) or len(saved) != len(live):
            break
        names.update(zip(keys_here, names_here))
    else:
        if live:
            return names
    raise StateMismatchError(
        at(
            path,
            f"The state numbers its parameters, in groups of {[len(group) for group in saved]}, and this optimizer has "
            f"groups of {[len(group) for group in live]}, so there is no telling which is which. Build the optimizer "
            "as it was built then, or take the state again with `accelerator.get_state_dict`, which names them.",
        )
    )


def _by_name(
    keys: Sequence[Any], live: Sequence[Sequence[str]], known: Mapping[str, torch.Tensor], path: Path
) -> dict[Any, Any]:
    # The optimizer lists a tied weight under one of its names.
    chosen = {id(known[name]): name for group in live for name in group}
    return {
        key: chosen.get(id(known[name]), name) if name in known else name
        for key, name in match_names(keys, known, path).items()
    }


def pair_groups(
    saved: Sequence[Sequence[Any]], live: Sequence[Sequence[str]], path: Path, report: Report
) -> dict[int, int]:
    """For each live group that has one, the position of the saved group with its parameters."""
    group_of = {name: position for position, group in enumerate(saved) for name in group}
    pairs: dict[int, int] = {}
    last = -1
    for position, group in enumerate(live):
        found = {group_of[name]: name for name in group if name in group_of}
        # Schedulers go by position, so groups may not merge, split or change places.
        if len(found) > 1 or (found and min(found) <= last):
            origins = ", ".join(f"{name!r} in group {origin}" for origin, name in found.items())
            report.mismatch(
                (*path, "param_groups", position),
                f"the parameters were grouped differently: the state has {origins}. Build the same groups, in the "
                "same order.",
            )
        elif found:
            pairs[position] = last = min(found)
    if len(saved) == len(live):
        pairs.update({i: i for i, group in enumerate(live) if not group and not saved[i]})
    return pairs


def merge_option(live: Any, saved: Any, claimed: set[int]) -> Any:
    """A saved option in the live one's kind. A tensor keeps its identity, since a compiled step may have captured it."""
    if isinstance(live, (tuple, list)) and isinstance(saved, (tuple, list)) and len(live) == len(saved):
        return type(saved)(merge_option(a, b, claimed) for a, b in zip(live, saved))
    if isinstance(live, torch.Tensor) and live.numel() == 1 and _is_number(saved):
        value = torch.as_tensor(saved, dtype=live.dtype, device=live.device).reshape(live.shape)
        # Groups may share one tensor now, and have been saved with different values.
        if id(live) in claimed and not torch.equal(live, value):
            return value
        claimed.add(id(live))
        return live.copy_(value)
    if isinstance(live, (int, float)) and isinstance(saved, torch.Tensor) and saved.numel() == 1:
        return saved.item()
    return saved


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float))
