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
"""What is known about the slots that optimizers keep for each parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class Recipe(NamedTuple):
    """What one class of optimizer keeps. A fresh optimizer has no state to compare a saved one with."""

    # An option that its groups have always had.
    option: str
    slots: tuple[str, ...]
    # Slots that it keeps only where the group's option of this name is set.
    optional: Mapping[str, str] = {}

    def required(self, group: Mapping[str, Any]) -> frozenset[str]:
        return frozenset([*self.slots, *(slot for slot, option in self.optional.items() if group.get(option))])

    def allowed(self) -> frozenset[str]:
        return frozenset([*self.slots, *self.optional])


_ADAM = Recipe("betas", ("step", "exp_avg", "exp_avg_sq"), {"max_exp_avg_sq": "amsgrad"})
_RECIPES = {
    **dict.fromkeys(["Adam", "AdamW", "RAdam", "SparseAdam", "FusedAdam", "DeepSpeedCPUAdam"], _ADAM),
    "ASGD": Recipe("lambd", ("step", "eta", "mu", "ax")),
    "Adadelta": Recipe("rho", ("step", "square_avg", "acc_delta")),
    "Adafactor": Recipe("beta2_decay", ("step",), dict.fromkeys(["row_var", "col_var", "variance"], "")),
    "Adagrad": Recipe("lr_decay", ("step", "sum")),
    "Adamax": Recipe("betas", ("step", "exp_avg", "exp_inf")),
    "DeepSpeedCPUAdagrad": Recipe("eps", ("step", "exp_avg_sq")),
    "Muon": Recipe("ns_steps", ("momentum_buffer",)),
    "NAdam": Recipe("momentum_decay", ("step", "mu_product", "exp_avg", "exp_avg_sq")),
    "RMSprop": Recipe("alpha", ("step", "square_avg"), {"momentum_buffer": "momentum", "grad_avg": "centered"}),
    "Rprop": Recipe("etas", ("step", "prev", "step_size")),
    "SGD": Recipe("momentum", (), {"momentum_buffer": "momentum"}),
}

# One number for a whole parameter. For a 0-dim parameter, only the name tells these from the others.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# One number for each element, in any optimizer that has not been seen to do otherwise.
PER_ELEMENT = frozenset().union(*(r.allowed() for r in _RECIPES.values())) - COUNTERS - {"row_var", "col_var"}
# These choose an implementation for the hardware at hand, so a load leaves them as they are.
LOCAL_OPTIONS = frozenset({"foreach", "fused", "capturable", "differentiable", "param_names"})
# What torch's schedulers add to a group.
SCHEDULER_OPTIONS = frozenset({"initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"})


def is_builtin(optimizer: torch.optim.Optimizer) -> bool:
    # Adafactor and Muon give the package itself as their module.
    return f"{type(optimizer).__module__}.".startswith(("torch.optim.", "deepspeed.ops."))


def recipe_for(optimizer: torch.optim.Optimizer) -> Recipe | None:
    return _RECIPES.get(type(optimizer).__name__) if is_builtin(optimizer) else None


def factored_shape(slot: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of one of the two factors that torch's Adafactor keeps for a matrix."""
    return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}.get(slot)
