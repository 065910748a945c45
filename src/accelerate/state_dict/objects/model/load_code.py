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
"""Runs a model's own `load_state_dict`, with its hooks and overrides: for real, or as a rehearsal that is undone."""

from __future__ import annotations

import copy
import traceback
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ... import torch_adapter
from ...errors import ProcessLostError
from ...format.layout import Path
from ...format.tree import is_composite, is_dense, rebuild
from ...geometry.shard import CPU, SavedTensor
from ...torch_adapter import load_post_hooks, load_pre_hooks, own_buffers, own_parameters
from ..context import LoadContext
from .live import LiveModel, if_accepted, origin_of
from .on_demand import OnDemand


@dataclass
class Outcome:
    # By bare name. `None` if an override never got as far as torch's own method, and does not say.
    missing: list[str] | None = None
    unexpected: list[str] = field(default_factory=list)
    error: Exception | None = None
    # For the `id` of each of the model's tensors that got a saved one as it is: that one.
    copies: dict[int, SavedTensor] = field(default_factory=dict)
    # For the `id` of each that was given another shape: a tensor like it, with no memory of its own.
    reshaped: dict[int, torch.Tensor] = field(default_factory=dict)


def run_load_code(
    live: LiveModel, state: Mapping[str, Any], versions: Any, ctx: LoadContext, rehearsal: bool
) -> Outcome:
    """A rehearsal runs on copies of the model's tensors, and puts its modules back as they were."""
    tensors, outcome = OnDemand(ctx, live.own_tensors, live.destination), Outcome()
    with ExitStack() as stack:
        stack.callback(tensors.finish, write=not rehearsal)
        stack.enter_context(ctx.engine.exposed(live.module))
        if rehearsal:
            stack.enter_context(_undone(live, ctx))
        stack.enter_context(_substitutes(live, tensors, outcome, rehearsal))
        try:
            keys = _call(live, _incoming(live, state, tensors), versions, tensors)
        except ProcessLostError:
            raise
        except Exception as error:
            keys, outcome.error = None, error
            # Its frames hold the whole state, which would count as still in use and be filled.
            traceback.clear_frames(error.__traceback__)
    if keys is not None:
        outcome.missing, outcome.unexpected = (list(map(live.index.bare, each)) for each in keys)
    return outcome


def _call(live: LiveModel, state: dict[str, Any], versions: Any, tensors: OnDemand) -> Any:
    """Returns the missing and the unexpected keys, which an override need not pass on."""
    model, seen = live.module, [None]
    tensors.start()
    with model.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys)), tensors:
        result = model.load_state_dict(
            torch_adapter.with_module_versions(state, versions), **if_accepted(model.load_state_dict, strict=False)
        )
    return (result.missing_keys, result.unexpected_keys) if hasattr(result, "missing_keys") else seen[-1]


def _incoming(live: LiveModel, state: Mapping[str, Any], tensors: OnDemand) -> dict[str, Any]:
    """`state` under the model's own keys, with each tensor placed like the one that has its name."""
    ctx, made = tensors.ctx, {}

    def leaf(saved: Any, path: Path) -> Any:
        if not isinstance(saved, SavedTensor):
            return live.incoming(saved, path, tensors.eager, ctx)
        if id(saved) not in made:
            like: Any = live.entries.get(path[0]) if len(path) == 1 and path[0] in live.shards else None
            if id(like) in live.materialized:
                like = live.materialized[id(like)][1]
            if like is None or id(like) in ctx.engine.partitioned:
                empty = torch.empty(saved.shape, dtype=saved.dtype, device=CPU)
            elif like.shape == saved.shape:
                empty = ctx.engine.tensors.empty_like(like, saved.dtype)
            else:
                empty = torch.empty(saved.shape, dtype=saved.dtype, device=like.device)
            ctx.offered["saved", live.path, path] = saved
            made[id(saved)] = tensors.make(empty, saved)
        return made[id(saved)]

    return {
        live.keys.get(name) or live.index.own(name): rebuild(value, leaf, (name,), is_composite)
        for name, value in state.items()
    }


@contextmanager
def _substitutes(live: LiveModel, tensors: OnDemand, outcome: Outcome, rehearsal: bool) -> Iterator[None]:
    """Modules show a whole tensor for each partitioned parameter. In a rehearsal they show a copy of every tensor."""
    partitioned = tensors.engine.partitioned
    places = [
        (prefix + name, table, name, value)
        for prefix, module in live.index.modules
        for table in (own_parameters(module), own_buffers(module), vars(module))
        for name, value in table.items()
        if id(value) in partitioned or (rehearsal and isinstance(value, torch.Tensor))
    ]
    shown: dict[int, torch.Tensor] = {}
    for path, _, _, value in places:
        if id(value) not in shown:
            shown[id(value)] = _substitute(value, path, live, tensors, rehearsal)
    originals = {id(new): key for key, new in shown.items()}
    try:
        for _, table, name, value in places:
            table[name] = shown[id(value)]
        yield
        outcome.copies = {originals.get(id(to), id(to)): saved for to, saved in tensors.copies}
        for path, table, name, value in places:
            new: Any = table[name] if name in table else None
            if id(value) not in partitioned:
                if new is shown[id(value)] and _shape(new) != _shape(value):
                    outcome.reshaped[id(value)] = torch.empty((), dtype=new.dtype, device=new.device).expand(new.shape)
            elif _shape(new) != partitioned[id(value)].shard.shape:
                outcome.error = RuntimeError(f"It changes the shape of {path!r}, which the engine has partitioned.")
            elif not rehearsal:
                tensors.adopt(partitioned[id(value)].shard, new)
    finally:
        tensors.copies.clear()
        for _, table, name, value in places:
            table[name] = value


def _substitute(tensor: Any, name: str, live: LiveModel, tensors: OnDemand, rehearsal: bool) -> torch.Tensor:
    ctx, engine = tensors.ctx, tensors.engine
    if entry := engine.partitioned.get(id(tensor)):
        ctx.offered["live", live.path, name] = entry.shard
        empty = torch.empty(entry.shard.shape, dtype=entry.shard.dtype, device=CPU)
        new = tensors.make(empty, entry.shard, True, None if rehearsal else entry.shard)
    elif isinstance(tensor, nn.UninitializedBuffer):
        return nn.UninitializedBuffer(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[arg-type]
    elif not (engine.tensors.is_distributed(tensor) or is_dense(tensor)):
        return copy.deepcopy(tensor)
    else:
        values = live.materialized.get(id(tensor), (None, tensor))[1]
        try:
            source = engine.tensors.shard(values)
        except (TypeError, ValueError, NotImplementedError):
            return live.spare(tensor, name, ctx)
        new = tensors.make(engine.tensors.empty_like(values, values.dtype), source, True)
    return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


def _shape(tensor: Any) -> tuple[int, ...] | None:
    return None if tensor is None or nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


@contextmanager
def _undone(live: LiveModel, ctx: LoadContext) -> Iterator[None]:
    """Puts back each module's class and attributes, what is in its lists, dicts and sets, and the generators."""
    modules = [(module, type(module)) for _, module in live.index.modules]
    containers = [
        (value, value.copy())
        for module, _ in modules
        for value in (vars(module), *vars(module).values())
        if type(value) in (dict, OrderedDict, defaultdict, list, set)
    ]
    generators = torch.get_rng_state(), ctx.runtime.rng_states()
    try:
        # FSDP2's would take the copies for its parameters.
        for table in (hooks(module) for module, _ in modules for hooks in (load_pre_hooks, load_post_hooks)):
            for key in [key for key, hook in table.items() if origin_of(hook).startswith(torch_adapter.FSDP2_CODE)]:
                del table[key]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for module, kind in modules:
            object.__setattr__(module, "__class__", kind)
        torch.set_rng_state(generators[0])
        ctx.runtime.set_rng_states(generators[1])
