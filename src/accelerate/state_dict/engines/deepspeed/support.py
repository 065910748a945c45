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
Which of DeepSpeed's setups can be described. Each function returns `None` for a setup that is fine, and else the words of
an error: the cause, and what to do instead. The caller raises that error only if the call needs the state in question.
"""

from __future__ import annotations

from collections.abc import Sequence

import deepspeed
import torch
from packaging.version import Version
from torch import nn

from . import adapter, gradient_adapter
from .wrapper import Wrapper


_INSTEAD = "Use `accelerator.save_state` and `accelerator.load_state`."
NOT_THIS_ACCELERATOR = (
    "a DeepSpeed engine that this `Accelerator` did not prepare. Use the `Accelerator` that did, or pass the engine "
    "itself as the model."
)


def engine_problem(engine: deepspeed.DeepSpeedEngine) -> str | None:
    """Why neither the model nor the optimizer of `engine` can be described."""
    if problem := _too_old(adapter.OLDEST_RELEASE, "its state"):
        return problem
    if adapter.uses_nvme(engine):
        cause = "NVMe offload is not supported: the state is in swap files"
    elif adapter.uses_deepcompile(engine):
        cause = "DeepCompile is not supported: it keeps copies of the state that cannot be refreshed"
    elif adapter.is_unknown_engine(engine):
        cause = f"`{type(engine).__name__}` is not supported: where it keeps its weights is not known"
    elif adapter.has_unknown_wrapper(engine):
        cause = f"`{type(engine.optimizer).__name__}` is not supported: where it keeps its state is not known"
    elif adapter.has_offloaded_states(engine.optimizer):
        return "DeepSpeed's `offload_states` has moved the state away. Call `model.reload_states()` first."
    else:
        return None
    return f"DeepSpeed's {cause}. {_INSTEAD}"


def why_not_reshardable(engine: deepspeed.DeepSpeedEngine) -> str | None:
    """Why the state of `engine` is not reshardable: this process's piece can be found, but not its place in the whole."""
    if adapter.has_own_tensor_parallelism(engine):
        return "With tensor parallelism through DeepSpeed's `mpu`, only the model's own code knows where its slices belong"
    if adapter.autoep_layer(engine) is not None:
        return "DeepSpeed's AutoEP renames and regroups the weights of the experts"
    return None


def why_parameter_not_reshardable(parameter: torch.Tensor, holders: Sequence[nn.Module]) -> str | None:
    """Like `why_not_reshardable`, for one parameter of which AutoTP has no usable record."""
    if adapter.is_tensor_parallel(parameter, holders):
        return (
            "DeepSpeed has no usable record of where a tensor-parallel slice lies in the whole weight. That is so in "
            "older releases, in a copy of the model, and in a few kinds of layer"
        )
    if adapter.is_lora_base(parameter):
        return (
            "DeepSpeed's `OptimizedLinear` may keep one piece of its frozen weight on each process, which "
            "`trainable_only=True` leaves out"
        )
    return None


def optimizer_problem(wrapper: Wrapper) -> str | None:
    """Why the optimizer cannot be described, although its model can."""
    if adapter.is_one_bit(wrapper.inner):
        name = type(wrapper.inner).__name__
        return f"DeepSpeed's `{name}` is not supported: part of its state is outside its slots. {_INSTEAD}"
    return _too_old(adapter.OLDEST_MUON_RELEASE, "Muon's momentum") if adapter.is_muon(wrapper.inner) else None


def gradients_problem() -> str | None:
    """Why no state can be taken or loaded in the middle of gradient accumulation."""
    if Version(deepspeed.__version__) >= Version(gradient_adapter.OLDEST_RELEASE):
        return None
    return (
        f"In the middle of gradient accumulation, DeepSpeed {deepspeed.__version__} is too old: where it keeps its "
        f"gradients is only known from {gradient_adapter.OLDEST_RELEASE} on. Upgrade it, or save and load where "
        "`accelerator.sync_gradients` is true."
    )


def process_count_problem(counted: int) -> str | None:
    """Why no state can be taken from a job in which Accelerate has `counted` its processes."""
    actual = torch.distributed.get_world_size()
    if actual == counted:
        return None
    return (
        f"DeepSpeed runs on {actual} processes, but Accelerate counts {counted}, so each process would save its own "
        "part as if it were the whole. Accelerate has to join the process group that DeepSpeed uses. On CPUs, pass "
        "`kwargs_handlers=[InitProcessGroupKwargs(backend='gloo')]` to the first `Accelerator`."
    )


def _too_old(release: str, what: str) -> str | None:
    if Version(deepspeed.__version__) >= Version(release):
        return None
    return (
        f"DeepSpeed {deepspeed.__version__} is too old: where it keeps {what} is only known from {release} on. "
        f"{_INSTEAD} Or upgrade DeepSpeed."
    )


def parameter_problem(parameter: torch.Tensor, is_placed: bool) -> str | None:
    """
    Why `parameter` cannot be described, as the rest of a sentence that starts with its path. `is_placed` says that it
    is known not to be reshardable, or is a slice or an expert whose place in the unsplit model is known.
    """
    if not is_placed and (adapter.is_tensor_parallel(parameter) or adapter.is_lora_base(parameter)):
        return "is one process's slice of a weight. Pass the module that holds it as a target of its own."
    if not is_placed and adapter.is_expert(parameter):
        return "is an MoE expert whose global number is not known. Prepare its model, and pass that."
    if adapter.is_quantized(parameter):
        return "is a frozen weight that DeepSpeed has quantized. Leave it out with `trainable_only=True`."
    if adapter.is_on_nvme(parameter):
        return f"is offloaded to NVMe, which is not supported. {_INSTEAD}"
    return None


def looks_taken_over(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer` is one of DeepSpeed's wrappers, or ZeRO has emptied its groups or put flat partitions there."""
    if isinstance(optimizer, adapter.WRAPPERS):
        return True
    groups = [group["params"] for group in optimizer.param_groups]
    flat = (len(g) == 1 and type(g[0]) is torch.Tensor and g[0].ndim == 1 and g[0].numel() > 1 for g in groups)
    return not any(groups) or all(flat)
