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
The private names of torch's modules, optimizers and tensors that every engine needs, as of torch 2.13.

Any release of torch may change these, so no other file uses them directly. A folder that needs further private names has
an `adapter.py` of its own. The adapters are the files to check against a new release.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


# The attributes under which torch.compile, FSDP1, activation checkpointing and XLA's SPMD FSDP keep their module.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_module")
# The attributes of `WRAPPED` whose wrapper has hooks that keep them out of the keys of a `state_dict`.
UNLISTED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# The package that FSDP2's hooks come from.
FSDP2_CODE = "torch.distributed.fsdp._fully_shard"
# Ends the key under which a module's `state_dict` has its `get_extra_state()`.
EXTRA_STATE = "_extra_state"

# A `(table, key, value)`: one entry that `engines.base.swapped` sets for a while, such as a module's parameter or hook.
Swap = tuple[dict[Any, Any], Any, object]

# A module's own tables, by name. Its public iterators leave out the second name of a tied weight, and are read-only.
_Table = Callable[[nn.Module], dict[Any, Any]]
own_parameters: _Table = attrgetter("_parameters")
own_buffers: _Table = attrgetter("_buffers")
children: _Table = attrgetter("_modules")
state_dict_pre_hooks: _Table = attrgetter("_state_dict_pre_hooks")
state_dict_post_hooks: _Table = attrgetter("_state_dict_hooks")
load_pre_hooks: _Table = attrgetter("_load_state_dict_pre_hooks")
load_post_hooks: _Table = attrgetter("_load_state_dict_post_hooks")


def mark_gradients_spent(optimizer: torch.optim.Optimizer) -> None:
    """Runs after each step. One gradient is enough: any new accumulation begins by dropping or zeroing them all."""
    if not torch.compiler.is_compiling():
        for gradient in _gradients(optimizer):
            vars(gradient)["_spent_version"] = gradient._version
            return


def has_spent_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the gradients are still as the last step left them."""
    return any(vars(gradient).get("_spent_version") == gradient._version for gradient in _gradients(optimizer))


def _gradients(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def gradient_scale(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> float:
    """What the gradients of `optimizer` are multiplied by at present. Clipping them, for one, has unscaled them."""
    stage = vars(scaler).get("_per_optimizer_states", {}).get(id(optimizer), {}).get("stage")
    return scaler.get_scale() if stage is None or stage.name == "READY" else 1.0


def children_swap(module: nn.Module, table: dict[str, nn.Module]) -> Swap:
    """Makes `module` show `table` as its children."""
    return vars(module), "_modules", table


def parameters_swap(module: nn.Module, table: dict[str, nn.Parameter]) -> Swap:
    """Makes `module` show `table` as its own parameters."""
    return vars(module), "_parameters", table


def own_load_method(module: nn.Module) -> Callable[..., None] | None:
    """The `_load_from_state_dict` of the module's class, unless that is `nn.Module`'s."""
    method = type(module)._load_from_state_dict
    return None if method is nn.Module._load_from_state_dict else method


def plain_entries(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and persistent buffers, as `state_dict` would give them with no hook or override."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, tensor


def module_versions(state: Mapping[str, Any]) -> Any:
    """What a module's `state_dict` carries beside its entries: the version of each module's class."""
    return getattr(state, "_metadata", None)


def with_module_versions(state: Mapping[str, Any], versions: Any) -> dict[str, Any]:
    """A copy of `state` that carries `versions`, for `load_state_dict` to pass to each module."""
    marked = OrderedDict(state)
    marked._metadata = versions  # type: ignore[attr-defined]
    return marked


def optimizer_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks that run before a load, and the hooks that run after it."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def has_scheduler(optimizer: Any) -> bool:
    """Whether an `LRScheduler` was built on `optimizer`. Each but `ReduceLROnPlateau` marks the optimizer's `step`."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def version_of(tensor: torch.Tensor) -> int:
    """A counter that goes up with each change to `tensor` in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


class OperatorWatch(TorchDispatchMode):
    """Calls `check(arguments, is_collective)` before each operator, also one that TorchScript or C++ code runs."""

    def __init__(self, check: Callable[[object, bool], None]) -> None:
        super().__init__()
        self.check = check

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # By default the first operator would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.check([args, kwargs], "c10d" in func.namespace)
        return func(*args, **(kwargs or {}))


def swap_data(a: torch.Tensor, b: torch.Tensor) -> None:
    """
    Exchange the data of `a` and `b`. Unlike `torch.utils.swap_tensors`, this leaves each with its own attributes, and
    allows the weak references that RNNs hold to their weights.
    """
    torch._C._swap_tensor_impl(a, b)
