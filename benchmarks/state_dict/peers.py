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
"""Each engine's own tools for whole tensors and for files. States are in our layout."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


State = dict[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq")


def get_fsdp2(model: Any, optimizer: Any) -> State:
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    return dict(zip(("model", "optimizer"), dcp.get_state_dict(model, optimizer.optimizer, options=options)))


def load_fsdp2(state: State, model: Any, optimizer: Any) -> None:
    # `set_state_dict` hangs when only the main process has the weights.
    options = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dcp.set_model_state_dict(model, state.get("model", {}), options=options)
    dcp.set_optimizer_state_dict(model, optimizer.optimizer, state.get("optimizer", {}), options=options)


def get_fsdp1(model: Any, optimizer: Any) -> State:
    # Its offloading assumes that `.cpu()` copies, so on CPU processes it crashes or gives wrong values.
    offload = model.compute_device.type != "cpu"
    configs = FullStateDictConfig(offload, rank0_only=True), FullOptimStateDictConfig(offload, rank0_only=True)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs):
        return {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer.optimizer)}


def get_zero(model: Any, optimizer: Any) -> State:
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    weights, slots = {}, {}
    for name, parameter in model.module.named_parameters():
        weight = safe_get_full_fp32_param(parameter)
        moments = {moment: safe_get_full_optimizer_state(parameter, moment) for moment in MOMENTS}
        if dist.get_rank() == 0:
            weights[name], slots[name] = weight.cpu(), {moment: value.cpu() for moment, value in moments.items()}
    return {"model": weights, "optimizer": {"state": slots}}


def load_zero(state: State, model: Any, optimizer: Any) -> None:
    """DeepSpeed's setters need each tensor on every process, so the main process broadcasts it first."""

    def broadcast(name: str, moment: str | None, parameter: Any) -> torch.Tensor:
        shape = getattr(parameter, "ds_shape", parameter.shape)
        tensor = _find(state, name, moment).to(model.device) if state else torch.empty(shape, device=model.device)
        dist.broadcast(tensor, 0)
        return tensor

    _set_each(model, broadcast)


def set_zero(state: State, model: Any, optimizer: Any) -> None:
    """The setters alone, for a `state` that every process has."""
    _set_each(model, lambda name, moment, _: _find(state, name, moment))


def _find(state: State, name: str, moment: str | None) -> torch.Tensor:
    return state["optimizer"]["state"][name][moment] if moment else state["model"][name]


def _set_each(model: Any, value_of: Callable[[str, str | None, Any], torch.Tensor]) -> None:
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

    for name, parameter in model.module.named_parameters():
        safe_set_full_fp32_param(parameter, value_of(name, None, parameter))
        for moment in MOMENTS:
            safe_set_full_optimizer_state(parameter, value_of(name, moment, parameter), moment)


def save_state(accelerator: Any, folder: Path) -> None:
    """Waits for the disk, as `write_state_dict` does. The processes share the files between them."""
    accelerator.save_state(folder)
    dist.barrier()
    paths = sorted([folder, *folder.rglob("*")], key=lambda path: (path.is_dir(), path.name[::-1]))
    for path in paths[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
