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
An optimizer as an engine runs it on one process: which tensors it steps, and which parameters lie in those tensors.

Under FSDP1 and ZeRO an optimizer steps flat partitions or master weights, and not the model's parameters. Each tensor that
it steps is called a unit, and each entry of its state for a unit, such as `exp_avg` or `step`, is called a slot.
`LocalOptimizer` reads and writes the slots by unit. Naming them after parameters is the job of `objects/optimizer/`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..format.layout import Path
from ..torch_adapter import optimizer_load_hooks
from .flat import Member
from .nesting import find_entries, nest, unnest


class SteppedTensor(NamedTuple):
    """A unit: a tensor that the optimizer steps, and keeps one set of slots for."""

    # The parameter, or else the flat partition.
    tensor: torch.Tensor
    # The position of its group in `param_groups`.
    group: int
    # A tensor with the shape, dtype, device and sharding that a new per-element slot is to have.
    like: torch.Tensor
    # The parameters that the engine has flattened into `tensor`, also those that lie wholly on other processes. `None`
    # if `tensor` is itself a parameter of the model.
    members: Sequence[Member] | None = None
    # Whether the optimizer never steps the unit on this process, because all of its elements lie on others.
    idle: bool = False


class OptimizerState(NamedTuple):
    """An optimizer's `state_dict`, taken apart. The values are whatever the optimizer's class keeps."""

    # Each group's options, without "params".
    groups: list[dict[str, Any]]
    # Each unit's slots, in the order of the units.
    slots: list[dict[str, Any]]
    # Entries of `optimizer.state` that belong to no parameter.
    shared: dict[Any, Any]
    # What the optimizer's class or hooks add beside "state" and "param_groups".
    other: dict[str, Any]
    # Where its own `state_dict` has those two entries: `()` at the top, or `None` if nowhere. See `nesting.py`.
    nesting: Path | None


class _HandedOver(dict[str, Any]):
    """
    A state that nobody else refers to. Some optimizers, such as those of bitsandbytes, begin their `load_state_dict` with
    a deep copy, which would hold the whole state a second time.
    """

    def __deepcopy__(self, memo: object) -> _HandedOver:
        return self


class LocalOptimizer:
    """Reads and writes an optimizer whose own `state_dict` lists `units`, in their order."""

    # Whether some units are idle on some processes, so that no process has the slots of all.
    has_per_process_keys = False
    # Whether each group has its parameters in the order that the user gave. If not, the model's order is taken.
    ordered = True
    # Whether the engine has taken frozen and empty parameters out of the groups.
    drops_frozen = False

    def __init__(self, optimizer: Optimizer, units: Sequence[SteppedTensor]) -> None:
        # The optimizer that holds `state` and `param_groups`, inside any wrapper of the engine's.
        self.optimizer = optimizer
        self.units = units

    def read(self) -> OptimizerState:
        """The live state, not copied. Runs the optimizer's state-dict hooks."""
        own = self._own_state_dict()
        nesting = find_entries(own, len(self.units))
        packed = unnest(own, nesting, self.optimizer.param_groups)
        state, groups = dict(packed.pop("state")), packed.pop("param_groups")
        indexes = range(len(self.units)) if nesting is None else [i for group in groups for i in group["params"]]
        slots = [state.get(index, {}) for index in indexes]
        for index in indexes:
            state.pop(index, None)
        return OptimizerState(list(map(options_of, groups)), slots, state, packed, nesting)

    def _own_state_dict(self) -> dict[str, Any]:
        # Adagrad makes its slots when it is built, and keeps them after FSDP2 has replaced the parameters. torch's
        # `state_dict` fails on slots whose parameter is in no group, so hide those from it.
        optimizer = self.optimizer
        state = getattr(optimizer, "state", {})
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        stale = {id(key) for key in state if id(key) not in stepped and isinstance(key, torch.Tensor)}
        if not stale:
            return optimizer.state_dict()
        optimizer.state = defaultdict(dict, {key: slots for key, slots in state.items() if id(key) not in stale})
        try:
            return optimizer.state_dict()
        finally:
            optimizer.state = state  # type: ignore[assignment]

    def write(self, new: OptimizerState) -> None:
        """Make `new` the optimizer's state, with no copy or cast. Runs the optimizer's load hooks."""
        optimizer = self.optimizer
        groups = [{**options, "params": []} for options in new.groups]
        for index, unit in enumerate(self.units):
            groups[unit.group]["params"].append(index)
        state = {index: slots for index, slots in enumerate(new.slots) if slots}
        packed = nest({**new.other, "state": {**state, **new.shared}, "param_groups": groups}, new.nesting)

        live_groups = optimizer.param_groups
        if new.nesting is None:
            # `packed` has no "param_groups" for the code below to take the options from.
            adopt_options(live_groups, groups)
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            # The class has its own way to load, which usually ends in torch's and so replaces `param_groups`. Put the
            # live list back afterwards, with the loaded options.
            holders = _holders(optimizer, live_groups, [])
            optimizer.load_state_dict(_HandedOver(packed) if new.nesting == () else packed)
            loaded = (holder.param_groups for holder in holders if holder.param_groups is not live_groups)
            adopt_options(live_groups, next(loaded, live_groups))
            for holder in holders:
                if holder.param_groups is not live_groups and "param_groups" in vars(holder):
                    holder.param_groups = live_groups
            return
        # torch's own method would cast every slot to its parameter's dtype, and is quadratic in the parameters.
        pre_hooks, post_hooks = optimizer_load_hooks(optimizer)
        for hook in pre_hooks:
            packed = hook(optimizer, packed) or packed
        tensors = {index: unit.tensor for index, unit in enumerate(self.units)}
        adopt_options(live_groups, packed["param_groups"])
        # This is where each torch optimizer brings state from an older release up to date.
        optimizer.__setstate__(
            {"state": defaultdict(dict, {tensors.get(k, k): v for k, v in packed["state"].items()})}
        )
        for post_hook in post_hooks:
            post_hook(optimizer)

    def extras(self) -> dict[str, Any]:
        """Plain values that the engine needs to resume, stored in the optimizer's header under the engine's name."""
        return {}

    def check_extras(self, header: dict[str, Any]) -> None:
        """Raise `StateMismatchError` if `load_extras` could not use `header`. It may be empty, or another engine's."""

    def load_extras(self, header: dict[str, Any], masters_loaded: bool) -> None:
        """Runs after `write`. `masters_loaded` says whether the state had `master_weights` that were all used."""


def stepped_parameters(optimizer: Optimizer) -> list[SteppedTensor]:
    """A unit for each tensor in the groups of `optimizer`, taken as a parameter of the model."""
    return [SteppedTensor(p, i, p) for i, group in enumerate(optimizer.param_groups) for p in group["params"]]


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def adopt_options(live_groups: list[dict[str, Any]], groups: Sequence[dict[str, Any]]) -> None:
    """Update `live_groups` in place, since schedulers, engines and users hold on to the live list and its dicts."""
    for live, group in zip(live_groups, groups):
        live.update(options_of(group))


def _holders(optimizer: Optimizer, groups: list[dict[str, Any]], found: list[Optimizer]) -> list[Optimizer]:
    """`optimizer` and the optimizers inside it that share its `groups`, as the base of Lookahead or SAM does."""
    found.append(optimizer)
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is groups and inner not in found:
            _holders(inner, groups, found)
    return found
