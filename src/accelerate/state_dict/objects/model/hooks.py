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
Runs a model's own `load_state_dict`, so that its load hooks and overrides take effect.

torch's method expects the whole state and whole parameters, and a sharded job has room for neither. So only the modules
that have hooks get real tensors, which `make_inputs` allocates beforehand. Every other entry has already been written in
place. It is passed as a placeholder, a meta tensor whose `copy_` is skipped, so that torch still finds every key.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ... import torch_adapter
from ...engines.base import swapped
from ...format.layout import Path
from ...format.tree import is_composite, rebuild
from ...geometry.boxes import covers
from ...geometry.composite import Composite
from ...geometry.shard import CPU, SavedTensor, whole_shard
from ...torch_adapter import load_post_hooks, load_pre_hooks, own_buffers, own_parameters
from ...transport.deliver import ReadItem
from ..context import LoadContext
from ..place import place
from .guard import Guard, write_own_boxes
from .live import LiveModel, if_accepted, overrides
from .weights import Saved


# What torch attaches to a `state_dict`: for each module, the version of its class.
Versions = Mapping[str, Mapping[str, Any]] | None


class Hooks:
    """Which modules of a model run code of their own in a load. Each is given by the prefix of its names."""

    def __init__(self, live: LiveModel) -> None:
        # For each piece of code: the prefix of its module, and the Python module that the code comes from.
        pre, post = [], []
        for prefix, module in live.index.modules:
            for code in filter(None, (*load_pre_hooks(module).values(), torch_adapter.own_load_method(module))):
                pre.append((prefix, origin_of(code)))
            for code in load_post_hooks(module).values():
                post.append((prefix, origin_of(code)))
        # If torch is set to swap tensors in place of copying them, even its own method needs real tensors.
        if overrides(live.module, "load_state_dict") or torch.__future__.get_swap_module_params_on_conversion():
            pre.append(("", ""))
        # Pre-hooks and overrides see the saved entries and the tensors under their prefix. Post-hooks see only the
        # tensors. The hooks of torch's distributed wrappers only keep the wrapper's books, and need neither.
        self.pre = tuple(prefix for prefix, origin in pre if not origin.startswith("torch.distributed."))
        self.post = tuple(prefix for prefix, origin in post if not origin.startswith("torch.distributed."))
        # The code of torch's own layers only upgrades old or unfit states, so it need not run for a state that fits.
        self.must_run = any(not o.startswith(("torch.distributed.", "torch.nn.modules.")) for _, o in pre + post)


@dataclass
class Inputs:
    """The real tensors for a run of `load_state_dict`. With none, it runs on placeholders alone."""

    # By bare name, the entries that are passed as they are here. Each other tensor of the state gets a placeholder.
    entries: dict[str, Any] = field(default_factory=dict)
    # By the `id` of the model's tensor, what its modules hold in its place. For a partitioned parameter that is the
    # whole tensor.
    substitutes: dict[int, torch.Tensor] = field(default_factory=dict)
    # What fills these tensors. See `LoadPlan.gathers`.
    reads: list[ReadItem] = field(default_factory=list)
    reads_from_other_ranks: list[ReadItem] = field(default_factory=list)
    # The ids of the model's tensors that are written in place before the run, and of those among them whose ties hooks
    # may come between. See `Guard`.
    written_early: Collection[int] = ()
    tied: Collection[int] = ()


@dataclass
class Outcome:
    """What one run of `load_state_dict` came to."""

    versions: Versions
    # By bare name. `missing` is `None` if the run never got to the end of torch's own method.
    missing: list[str] | None = None
    unexpected: list[str] = field(default_factory=list)
    # What a dry run has raised. The exception itself would keep the state alive, through the frames of its traceback.
    error: str | None = None
    # Whether a hook used or kept a tensor that had no values. Nothing else here can be trusted then.
    lacked_values: bool = False
    # By the `id` of each of the model's tensors that had a saved entry copied into it: that entry.
    copies: dict[int, Saved] = field(default_factory=dict)
    # Those of `copies` that were skipped, because the entry was a placeholder.
    skipped: dict[int, Saved] = field(default_factory=dict)
    # By the `id` of each tensor that was given another shape: a tensor like it, with no memory of its own.
    reshaped: dict[int, torch.Tensor] = field(default_factory=dict)


def tensors_under(live: LiveModel, prefixes: tuple[str, ...]) -> dict[int, torch.Tensor]:
    """By `id`, the parameters, buffers and tensor attributes of the modules that are at or below `prefixes`."""
    with live.engine.exposed(live.module):
        return {id(tensor): tensor for name, _, _, tensor in _holders(live) if name.startswith(prefixes)}


def make_inputs(
    live: LiveModel, entries: Mapping[str, Any], gathered_ids: Collection[int], ctx: LoadContext
) -> Inputs:
    """Allocate a tensor for each saved one in `entries`, and a whole one for each partitioned parameter in `gathered_ids`."""
    inputs, partitioned = Inputs(), ctx.engine.partitioned
    reads: list[ReadItem] = []
    # A tied weight is one tensor in the state, as it is in torch's own.
    made: dict[int, torch.Tensor] = {}

    def allocate(saved: Any, path: Path) -> Any:
        name = path[0]
        like = live.with_memory(live.entries[name]) if len(path) == 1 and name in live.weights else None
        if is_composite(saved):
            return place(saved, like, reads, ctx)
        if isinstance(saved, SavedTensor) and id(saved) not in made:
            # The hooks get it as the tensor of that name is: on its device, and sharded if that is a DTensor.
            if like is None or id(like) in partitioned:
                made[id(saved)] = torch.empty(saved.shape, dtype=saved.dtype, device=CPU)
            elif like.shape == saved.shape:
                made[id(saved)] = ctx.engine.tensors.empty_like(like, saved.dtype)
            else:
                made[id(saved)] = torch.empty(saved.shape, dtype=saved.dtype, device=like.device)
            reads.append((saved, ctx.engine.tensors.shard(made[id(saved)])))
        return made.get(id(saved), saved)

    inputs.entries = rebuild(dict(entries), allocate, stop=is_composite)
    for saved, to in reads:
        is_at_hand = ctx.from_main or all(covers(saved.boxes, box) for box in to.boxes)
        (inputs.reads if is_at_hand else inputs.reads_from_other_ranks).append((saved, to))
    for key in gathered_ids:
        if entry := partitioned.get(key):
            whole = torch.empty(entry.shard.shape, dtype=entry.shard.dtype, device=CPU)
            inputs.substitutes[key] = nn.Parameter(whole, entry.stand_in.requires_grad)
            inputs.reads_from_other_ranks.append((entry.shard, whole_shard(whole)))
    return inputs


def load_with_hooks(live: LiveModel, state: Mapping[str, Any], versions: Versions, inputs: Inputs) -> Outcome:
    """Run the hooks for real, and write what they leave in each whole parameter back into this process's partition."""
    outcome, guard = Outcome(versions), Guard(live, live.engine.partitioned)
    held_as = {key: id(substitute) for key, substitute in inputs.substitutes.items()}
    guard.written_early = {held_as.get(key, key) for key in inputs.written_early}
    guard.tied = dict.fromkeys(held_as.get(key, key) for key in inputs.tied)
    with live.engine.exposed(live.module):
        results = run(live, state, inputs, guard, outcome)
    for key, whole in results.items():
        destination = live.engine.partitioned[key].shard
        saved, weight = outcome.copies.get(key), live.weight_of.get(key)
        # Weights that are still exactly as saved must spare restored masters, as they do when no hook runs.
        if weight and isinstance(saved, SavedTensor) and saved.dtype != whole.dtype:
            if torch.equal(rounded := whole.to(saved.dtype), whole):
                [(_, destination)], whole = weight.reads(saved), rounded
        write_own_boxes(destination, whole)
    return outcome


def run(
    live: LiveModel, state: Mapping[str, Any], inputs: Inputs, guard: Guard, outcome: Outcome
) -> dict[int, torch.Tensor]:
    """Call `load_state_dict`, and fill in `outcome`. Returns the whole tensor that each gathered parameter ended as."""
    substitutes, partitioned = inputs.substitutes, live.engine.partitioned
    holders = [holder for holder in _holders(live) if id(holder[-1]) in substitutes or id(holder[-1]) in partitioned]
    guard.off_limits -= set(map(id, substitutes.values()))
    with swapped([(table, attribute, substitutes.get(id(old), old)) for _, table, attribute, old in holders]):
        _call(live, state, inputs, guard, outcome)
        ended = [(name, old, table[key] if key in table else None) for name, table, key, old in holders]
    originals = {id(new): key for key, new in substitutes.items()}
    outcome.copies = {originals.get(id(to), id(to)): saved for to, saved, _ in guard.copies}
    outcome.skipped = {originals.get(id(to), id(to)): saved for to, saved, is_skipped in guard.copies if is_skipped}

    results = {}
    for name, old, new in ended:
        key = id(old)
        if key not in substitutes:
            if new is not old:
                guard.refuse(f"replaces {name!r}")
        elif key not in partitioned:
            if new is substitutes[key] and _shape(new) != _shape(old):
                outcome.reshaped[key] = torch.empty((), dtype=new.dtype, device=new.device).expand(new.shape)
        elif new is None or _shape(new) != partitioned[key].shard.shape:
            raise RuntimeError(f"It changes the shape of {name!r}, which the engine has partitioned.")
        elif key not in results or new is not substitutes[key]:
            results[key] = new
    return results


def _call(live: LiveModel, state: Mapping[str, Any], inputs: Inputs, guard: Guard, outcome: Outcome) -> None:
    model, placeholders = live.module, []

    def placeholder(value: Any, path: Path) -> Any:
        if not isinstance(value, (SavedTensor, Composite, torch.Tensor)):
            return value
        placeholders.append(torch.empty(value.shape, dtype=value.dtype, device="meta"))
        return placeholders[-1]

    def note_keys(_: object, keys: Any) -> None:
        outcome.missing, outcome.unexpected = (list(map(live.index.bare, each)) for each in keys)

    given = {}
    for name, saved in state.items():
        value = inputs.entries[name] if name in inputs.entries else rebuild(saved, placeholder, stop=is_composite)
        given[live.keys.get(name) or live.index.own(name)] = value
        if isinstance(saved, (SavedTensor, Composite, torch.Tensor)):
            guard.sources[id(value)] = saved
    guard.off_limits.update(map(id, placeholders))
    # An override need not return the missing and the unexpected keys, so a last post-hook notes them too.
    with model.register_load_state_dict_post_hook(note_keys), guard.watching():
        options = if_accepted(model.load_state_dict, strict=False)
        result = model.load_state_dict(torch_adapter.with_module_versions(given, outcome.versions), **options)
    if hasattr(result, "missing_keys"):
        note_keys(model, (result.missing_keys, result.unexpected_keys))
    # A placeholder that outlives our references has been stored by a hook, which will want its values later.
    kept = list(map(weakref.ref, placeholders))
    value = given = placeholders = None  # type: ignore[assignment]
    if any(reference() is not None for reference in kept):
        guard.refuse("keeps a tensor whose values it was not given")


def _holders(live: LiveModel) -> list[tuple[str, dict[str, Any], str, torch.Tensor]]:
    """Each place where a module holds a tensor: the bare name, the module's table, the key in it, and the tensor."""
    return [
        (prefix + attribute, table, attribute, value)
        for prefix, module in live.index.modules
        for table in (own_parameters(module), own_buffers(module), vars(module))
        for attribute, value in table.items()
        if isinstance(value, torch.Tensor)
    ]


def _shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def origin_of(code: object) -> str:
    return getattr(code, "__module__", None) or ""
