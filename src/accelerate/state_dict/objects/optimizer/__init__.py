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
An optimizer's state, keyed by parameter name.

torch numbers an optimizer's parameters, and FSDP1 and ZeRO replace them with flat partitions, so an optimizer's own
`state_dict` fits only the set-up that saved it. This package gives it the layout that the bare model would have on one
process, and fits that layout into whatever the optimizer steps now:

    {"state": {"head.weight": {"step": ..., "exp_avg": ...}}, "param_groups": [{"lr": ..., "params": ["head.weight"]}]}

Two words recur. A *unit* is a tensor that the optimizer steps: a parameter, or a flat partition of several. A *slot* is
one entry of its state for a unit, such as `exp_avg`.

    target.py    where a get and a load enter
    live.py      the live optimizer, with a name for each of its parameters
    units.py     the two kinds of unit: how each describes, checks and allocates its slots
    check.py     compares a saved state with the live optimizer, with the help of
      groups.py    for the parameter groups
      slots.py     for the slots of one parameter
      recipes.py   for the slots that torch's and DeepSpeed's optimizers are known to keep
    flattened.py brings a state that torch has flattened back to this layout
    plan.py      writes a state that has passed the check
    masters.py   the fp32 master weights of a mixed-precision engine
    gradients.py the gradients of an accumulation that has not reached its step yet
    initial.py   the learning rate and weight decay that a run began with
    local.py     state that cannot be resharded, which each process saves as it has it
"""

from .live import MASTERS
from .target import OptimizerTarget


__all__ = ["MASTERS", "OptimizerTarget"]
