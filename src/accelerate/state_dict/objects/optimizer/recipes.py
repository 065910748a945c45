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
Which slots torch's and DeepSpeed's optimizers keep for each parameter.

An optimizer makes its slots at its first step, so a fresh one cannot show whether a saved state is of its kind. Without
this table, SGD's state would load into Adam and fail only at the next step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class Recipe(NamedTuple):
    """What one class of optimizer keeps."""

    # An option that its groups have had in every release. A state that lacks the option is another optimizer's.
    option: str
    # The slots that it always keeps.
    slots: tuple[str, ...]
    # Each further slot, with the option that turns the slot on.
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

# Slots with one number for a whole parameter. For a 0-dim parameter, only the name tells them from per-element slots.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# Slots with one number for each element. Another optimizer's slot of the same name is taken to be one too, unless the
# state lists it as irregular.
PER_ELEMENT = frozenset().union(*(r.allowed() for r in _RECIPES.values())) - COUNTERS - {"row_var", "col_var"}


def is_builtin(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the class is torch's or DeepSpeed's own. A subclass from elsewhere may keep other slots."""
    # Adafactor and Muon give the package itself as their module.
    return f"{type(optimizer).__module__}.".startswith(("torch.optim.", "deepspeed.ops."))


def recipe_for(optimizer: torch.optim.Optimizer) -> Recipe | None:
    return _RECIPES.get(type(optimizer).__name__) if is_builtin(optimizer) else None


def factored_shape(slot: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of one of the two factors that torch's Adafactor keeps for a matrix."""
    return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}.get(slot)
