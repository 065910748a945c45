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
Matches an optimizer's saved parameter groups with its live ones.

First each saved parameter gets its live name, since a state may know it by a number or behind a wrapper's prefix. Then
each live group is paired with the saved group that has its parameters, and takes that group's options, such as `lr`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import StateMismatchError
from ...format.layout import at
from ..context import LoadContext
from ..names import LOOSE, match_names
from .live import LiveOptimizer
from .recipes import is_builtin, recipe_for


# What a saved state calls a parameter. It should be a name or a number, but a damaged state may have any key.
Key = Any
# The entries of a parameter group. Users may add their own, of any type.
Options = dict[str, Any]

# These options choose an implementation for the hardware at hand, so a load leaves them as they are.
HARDWARE_OPTIONS = frozenset({"foreach", "fused", "capturable", "differentiable", "param_names"})
# What torch's schedulers add to a group.
_SCHEDULER_OPTIONS = frozenset({"initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"})
# DeepSpeed marks a group of experts with this option, and finds the group's processes by its `name`. A load keeps both.
_EXPERTS = "moe"
_EXPERT_OPTIONS = frozenset({_EXPERTS, "name"})


def rename_saved(groups: Sequence[Options], with_state: Mapping[Key, object], live: LiveOptimizer) -> dict[Key, Key]:
    """The live name of each parameter that the saved `groups` list, or that has slots in `with_state`."""
    saved, known = [group["params"] for group in groups], live.known
    keys = list(dict.fromkeys([*(key for group in saved for key in group), *with_state]))
    unnamed = [type(key) is int or (type(key) is str and key.startswith(LOOSE) and key not in known) for key in keys]
    listed = sum(map(len, saved))
    if not listed or not all(unnamed[:listed]):
        return _by_name(keys, live)

    # The state numbers its parameters. If the optimizer was built from `named_parameters()`, torch has kept the names.
    labels = [label for group in groups for label in group.get("param_names") or ()]
    if len(labels) == listed and all(type(label) is str for label in labels) and len(set(labels)) == listed:
        by_label = _by_name(labels, live)
        if all(name in known for name in by_label.values()):
            return dict(zip(keys, by_label.values()))

    # Otherwise only the positions are left to go by, as in torch's own load.
    saved, here = [group for group in saved if group], [group for group in live.groups if group]
    names: dict[Key, str] = {}
    for saved_keys, live_names in zip(saved, here):
        if live.local.drops_frozen and len(saved_keys) > len(live_names):
            # The engine has taken the frozen parameters out of the live group. They are the ones without state.
            saved_keys = [key for key in saved_keys if key in with_state]
        if len(saved_keys) != len(live_names) or len(saved) != len(here):
            break
        names.update(zip(saved_keys, live_names))
    else:
        if here:
            return names
    raise StateMismatchError(
        at(
            live.path,
            f"The state numbers its parameters, in groups of {[len(group) for group in saved]}, and this optimizer has "
            f"groups of {[len(group) for group in here]}, so there is no telling which is which. Build the optimizer "
            "as it was built then, or take the state again with `accelerator.get_state_dict`, which names them.",
        )
    )


def _by_name(keys: Sequence[Key], live: LiveOptimizer) -> dict[Key, Key]:
    # A tied weight has several names, and the state may use another than the one under which the optimizer lists it.
    chosen = {id(live.known[name]): name for group in live.groups for name in group}
    return {
        key: chosen.get(id(live.known[name]), name) if name in live.known else name
        for key, name in match_names(keys, live.known, live.path).items()
    }


def check_groups(
    live: LiveOptimizer, saved: Sequence[Options], listed: list[list[Key]], ctx: LoadContext
) -> tuple[dict[int, Options], dict[int, int]]:
    """
    For each live group that has a counterpart among the `saved` groups: the options that it takes, and the position of that
    counterpart. `listed` has the live names in each saved group.
    """
    group_of = {name: position for position, group in enumerate(listed) for name in group}
    pairs = _pair_with_experts(live, saved, group_of) or _pair_in_order(live, listed, group_of, ctx)
    recipe, options = recipe_for(live.local.optimizer), {}
    for i, position in pairs.items():
        group = live.state.groups[i]
        if recipe and recipe.option not in saved[position]:
            raise StateMismatchError(
                at(live.path, f"The state is another kind of optimizer's: `{live.name}` has `{recipe.option}`.")
            )
        has_experts = saved[position].get(_EXPERTS) or group.get(_EXPERTS)
        kept = {"params", *HARDWARE_OPTIONS, *(_EXPERT_OPTIONS if has_experts else ())}
        options[i] = {key: value for key, value in saved[position].items() if key not in kept}
        check_options(live, options[i], group, position, ctx)
    return options, pairs


def _pair_in_order(
    live: LiveOptimizer, listed: list[list[Key]], group_of: dict[Key, int], ctx: LoadContext
) -> dict[int, int]:
    """For each live group that has one, the position of the saved group with its parameters."""
    pairs: dict[int, int] = {}
    last = -1
    for position, group in enumerate(live.groups):
        found = {group_of[name]: name for name in group if name in group_of}
        # Schedulers go by position, so groups may not merge, split or change places.
        if len(found) > 1 or (found and min(found) <= last):
            origins = ", ".join(f"{name!r} in group {origin}" for origin, name in found.items())
            ctx.report.mismatch(
                (*live.path, "param_groups", position),
                f"the parameters were grouped differently: the state has {origins}. Build the same groups, in the "
                "same order.",
            )
        elif found:
            pairs[position] = last = min(found)
    if len(listed) == len(live.groups):
        pairs.update({i: i for i, group in enumerate(live.groups) if not group and not listed[i]})
    return pairs


def _pair_with_experts(live: LiveOptimizer, saved: Sequence[Options], group_of: dict[Key, int]) -> dict[int, int]:
    """
    Like `_pair_in_order`, for a mixture of experts. DeepSpeed moves experts into groups of their own, and how many there
    are depends on `ep_size`. So if either side has such groups, groups with equal options may merge and split. Returns no
    pairs if there are no experts, or if the options differ.
    """
    if not any(group.get(_EXPERTS) for group in (*saved, *live.state.groups)):
        return {}
    options = [{k: v for k, v in group.items() if k not in ("params", *_EXPERT_OPTIONS)} for group in saved]
    pairs = {}
    for position, group in enumerate(live.groups):
        if found := sorted({group_of[name] for name in group if name in group_of}):
            # With as many groups as before, a scheduler would apply its saved values by position.
            others = [*found, position] if len(saved) == len(live.groups) else found
            if any(options[other] != options[found[0]] for other in others):
                return {}
            pairs[position] = found[0]
    return pairs


def check_options(live: LiveOptimizer, saved: Options, group: Options, position: int, ctx: LoadContext) -> None:
    """Report the options of the saved group at `position` that cannot replace those of the live `group`."""
    path = (*live.path, "param_groups", position)
    builtin, defaults = is_builtin(live.local.optimizer), getattr(live.local.optimizer, "defaults", {})
    # Any other key is the user's, and may hold anything.
    known = {key: value for key, value in group.items() if key in defaults or key in _SCHEDULER_OPTIONS or key == "lr"}
    ctx.report.compare(saved, known, path, builtin)
    for key, value in known.items():
        # A flag may be absent: flags come with new releases, and differ between torch's and DeepSpeed's optimizers.
        is_required = key == "lr" or (builtin and key in defaults and not isinstance(value, (bool, type(None))))
        if is_required and key not in saved:
            ctx.report.missing((*path, key))


def merge_option(live: Any, saved: Any, claimed: set[int]) -> Any:
    """
    The `saved` option in the type of the `live` one. A live tensor is overwritten in place, since a compiled step may have
    captured it. `claimed` has the `id` of each tensor that this load has overwritten already.
    """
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


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float))
