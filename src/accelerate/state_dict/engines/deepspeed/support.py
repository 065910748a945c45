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
"""Which of DeepSpeed's setups can be described. For each of the others, the cause and what to do instead."""

from __future__ import annotations

from typing import Any

import deepspeed
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from packaging.version import Version

from . import adapter
from .wrapper import Wrapper


_INSTEAD = "Use `accelerator.save_state` and `accelerator.load_state`."
NOT_THIS_ACCELERATOR = (
    "a DeepSpeed engine that this `Accelerator` did not prepare. Use the `Accelerator` that did, or pass the engine "
    "itself as the model."
)


def engine_problem(engine: Any) -> str | None:
    """Why neither the model nor the optimizer of `engine` can be described."""
    if Version(deepspeed.__version__) < Version(adapter.OLDEST_RELEASE):
        return (
            f"DeepSpeed {deepspeed.__version__} is too old: where it keeps its state is only known from "
            f"{adapter.OLDEST_RELEASE} on. {_INSTEAD} Or upgrade DeepSpeed."
        )
    outer = engine.optimizer
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if engine.pipeline_parallelism:
        cause = "pipeline parallelism is not supported: each process has other layers"
    elif engine.has_moe_layers:
        cause = "MoE layers are not supported: different experts have the same name on different processes"
    elif adapter.uses_tensor_parallelism(engine):
        cause = "tensor parallelism (AutoTP) is not supported: each process has slices that look like whole weights"
    elif any(offload is not None and offload.device == "nvme" for offload in offloads):
        cause = "NVMe offload is not supported: the state is in swap files"
    elif adapter.uses_deepcompile(engine):
        cause = "DeepCompile is not supported: it keeps copies of the state that cannot be refreshed"
    elif type(engine) is not DeepSpeedEngine:
        cause = f"`{type(engine).__name__}` is not supported: where it keeps its weights is not known"
    elif outer is not None and outer is not engine.basic_optimizer and type(outer) not in adapter.WRAPPERS:
        # By exact class: ZenFlow, SuperOffload, Reflow and MiCS are subclasses that keep their state elsewhere.
        cause = f"`{type(outer).__name__}` is not supported: where it keeps its state is not known"
    elif getattr(outer, "offloaded_states", None):
        return "DeepSpeed's `offload_states` has moved the state away. Call `model.reload_states()` first."
    else:
        return None
    return f"DeepSpeed's {cause}. {_INSTEAD}"


def optimizer_problem(wrapper: Wrapper) -> str | None:
    """Why the optimizer cannot be described, although its model can."""
    # The ordinary ones are in `deepspeed.ops`. These are Muon and the 1-bit optimizers.
    if any(cls.__module__.startswith("deepspeed.runtime.") for cls in type(wrapper.inner).__mro__):
        name = type(wrapper.inner).__name__
        return f"DeepSpeed's `{name}` is not supported: part of its state is outside its slots. {_INSTEAD}"
    if wrapper.engine.random_ltd_enabled():
        return f"DeepSpeed's random layerwise token dropping is not supported: its schedule would be lost. {_INSTEAD}"
    return None


def parameter_problem(parameter: torch.Tensor) -> str | None:
    """Why `parameter` cannot be described, from the marks that DeepSpeed leaves on it. The text follows its path."""
    marks = parameter.__dict__
    if not marks:
        return None
    if marks.get("tensor_model_parallel") or marks.get("allreduce") is False:
        return f"is a tensor-parallel slice or an MoE expert, and so differs between processes. {_INSTEAD}"
    partition = marks.get("ds_tensor")
    if marks.get("ds_optim_param") or hasattr(partition, "ds_quant_scale"):
        return (
            "is a frozen weight that DeepSpeed has quantized, or holds for an `OptimizedLinear`. Leave it out with "
            "`trainable_only=True`."
        )
    if getattr(partition, "final_location", None) == "nvme":
        return f"is offloaded to NVMe, which is not supported. {_INSTEAD}"
    return None


def is_placeholder(optimizer: Any) -> bool:
    """Whether `optimizer` is what an engine has in place of one. `prepare` lists it among the optimizers."""
    return isinstance(optimizer, adapter.DeepSpeedZeRoOffload) or not getattr(optimizer, "using_real_optimizer", True)


def looks_taken_over(optimizer: Any) -> bool:
    """Whether `optimizer` is one of DeepSpeed's wrappers, or has its groups as they leave them."""
    if isinstance(optimizer, adapter.WRAPPERS):
        return True
    groups = [group["params"] for group in optimizer.param_groups]
    flat = (len(g) == 1 and type(g[0]) is torch.Tensor and g[0].ndim == 1 and g[0].numel() > 1 for g in groups)
    return not any(groups) or all(flat)
