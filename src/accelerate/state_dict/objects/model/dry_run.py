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
Tries a model's load hooks without changing the model, to learn whether they accept a state that does not fit as it is.

The hooked modules hold copies of their tensors for the length of the run, and are then put back as they were. A dry run
can also go on nothing but placeholders, which needs no memory. If the hooks get through that without asking for a value,
they only rename, and the run has shown which saved tensor each parameter gets.
"""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ... import torch_adapter
from ...format.tree import is_composite, is_dense, rebuild
from ...geometry.composite import Composite
from ...geometry.shard import SavedTensor
from ...torch_adapter import EXTRA_STATE, load_post_hooks, load_pre_hooks
from .guard import Guard
from .hooks import Inputs, Outcome, Versions, origin_of, run, tensors_under
from .live import LiveModel


def dry_run(
    live: LiveModel,
    state: Mapping[str, Any],
    versions: Versions,
    inputs: Inputs | None,
    prefixes: tuple[str, ...],
    post_hooks: bool,
) -> Outcome:
    """
    Run the hooks, and undo what they did. With `inputs`, the modules under `prefixes` hold copies of their tensors. The
    run is stopped as soon as a hook uses any tensor that is not such a copy, or among `inputs`.
    """

    def detached(value: Any, _: object) -> Any:
        # A hook may change a tensor's shape or an object in place, which the next run must not see.
        if is_dense(value):
            return value.detach()
        return value if isinstance(value, (SavedTensor, Composite, torch.Tensor)) else copy.deepcopy(value)

    outcome = Outcome(versions)
    with live.engine.exposed(live.module), _undone(live, post_hooks):
        # On placeholders no collective may start, since another process may already have given up its run.
        guard = Guard(live, tensors_under(live, ("",)), allows_collectives=inputs is not None)
        own_inputs = Inputs()
        if inputs:
            copies = {key: _copy_of(tensor, inputs, live) for key, tensor in tensors_under(live, prefixes).items()}
            own_inputs = Inputs(rebuild(inputs.entries, detached, stop=is_composite), copies)
        state = rebuild(dict(state), detached, stop=is_composite)
        try:
            run(live, state, own_inputs, guard, outcome)
        except Exception as error:
            # Hooks may raise anything, which is their way to refuse a state.
            outcome.error = f"{type(error).__name__}: {error}"
    outcome.lacked_values = guard.refusal is not None
    return outcome


def _copy_of(tensor: torch.Tensor, inputs: Inputs, live: LiveModel) -> torch.Tensor:
    """What a module holds in place of `tensor` during a dry run."""
    tensors, values = live.engine.tensors, live.with_memory(tensor)
    if id(tensor) in inputs.substitutes:
        new = inputs.substitutes[id(tensor)].detach()
    elif isinstance(tensor, nn.UninitializedBuffer):
        return nn.UninitializedBuffer(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[arg-type]
    elif not (tensors.is_distributed(tensor) or is_dense(tensor)):
        return copy.deepcopy(tensor)
    elif type(tensors.local(tensor)) not in (torch.Tensor, nn.Parameter) and id(tensor) not in live.weight_of:
        # A quantized weight that is left out of the load is not written, and may be most of the model.
        return tensor
    else:
        new = tensors.empty_subclass_like(values) if tensors.has_parts(values) else values.detach().clone()
    return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


@contextmanager
def _undone(live: LiveModel, post_hooks: bool) -> Iterator[None]:
    """Puts back each module's class and attributes, what is in its lists, dicts and sets, and torch's generators."""

    def set_extra_state(module: nn.Module, name: str, saved: object) -> None:
        # The module's method may change objects that cannot be put back, so it is given what it already has. Like a
        # post-hook it cannot rename anything, and runs only to show whether it uses the module's tensors.
        if post_hooks and name in live.entries:
            type(module).set_extra_state(module, live.entries[name])

    modules = [(module, type(module)) for _, module in live.index.modules]
    containers = [
        (value, value.copy())
        for module, _ in modules
        for value in (vars(module), *vars(module).values())
        if type(value) in (dict, OrderedDict, defaultdict, list, set)
    ]
    host_rng, device_rngs = torch.get_rng_state(), live.ctx.runtime.rng_states()
    try:
        for prefix, module in live.index.modules:
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                vars(module)["set_extra_state"] = partial(set_extra_state, module, prefix + EXTRA_STATE)
            if not post_hooks:
                load_post_hooks(module).clear()
            # FSDP2's hooks would take the copies for its parameters.
            for table in (load_pre_hooks(module), load_post_hooks(module)):
                for key in [
                    key for key, hook in table.items() if origin_of(hook).startswith(torch_adapter.FSDP2_CODE)
                ]:
                    del table[key]
        # The real run gives the hooks' warnings.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for module, kind in modules:
            object.__setattr__(module, "__class__", kind)
        torch.set_rng_state(host_rng)
        live.ctx.runtime.set_rng_states(device_rngs)
