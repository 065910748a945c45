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
"""Each engine's own tools for whole tensors and for files, and the bare movement of bytes. States are in our layout."""

import os
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint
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
    """Every process needs the whole state."""
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

    for name, parameter in model.module.named_parameters():
        safe_set_full_fp32_param(parameter, state["model"][name])
        for moment in MOMENTS:
            safe_set_full_optimizer_state(parameter, state["optimizer"]["state"][name][moment], moment)


def save_state(accelerator: Any, folder: Path) -> None:
    """Waits for the disk, as `write_state_dict` does. The processes share the files between them."""
    accelerator.save_state(folder)
    dist.barrier()
    paths = sorted([folder, *folder.rglob("*")], key=lambda path: (path.is_dir(), path.name[::-1]))
    for path in paths[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def convert_and_load(engine: Any, folder: Path) -> None:
    """`ds_to_universal.py` on the checkpoint with the tag `zero`, without its start-up, and the load of its result."""
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        # With more than one worker it would fork this process.
        workers = {"num_extract_workers": 1, "num_merge_workers": 1}
        flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
        paths = {"input_folder": str(folder / "zero"), "output_folder": str(folder / "universal")}
        ds_to_universal.main(Namespace(**paths, **workers, **flags))
    dist.barrier()
    engine._config.load_universal_checkpoint = True
    engine.load_checkpoint(folder, "universal")
    engine._config.load_universal_checkpoint = False


@cache
def _background_group() -> Any:
    return dist.new_group(backend="gloo")


def async_save(model: Any, optimizer: Any, folder: Path) -> Any:
    state = dict(zip(("model", "optimizer"), dcp.get_state_dict(model, optimizer.optimizer)))
    return checkpoint.async_save(state, checkpoint_id=folder, process_group=_background_group())


def stream_fsdp2(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        yield name, parameter.detach().full_tensor()


def stream_zero3(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    import deepspeed

    for name, parameter in model.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            yield name, parameter.data


def floor(share: torch.Tensor) -> torch.Tensor | None:
    """
    Bring each process's flat `share` into new memory on the main one, which copies its own meanwhile.

    From a GPU these are plain blocking copies, which pinned memory can beat.
    """
    if dist.get_rank():
        dist.send(share, 0)
        return None
    whole = torch.empty(dist.get_world_size(), len(share), dtype=share.dtype)
    landing = whole[1:] if share.is_cpu else torch.empty_like(whole[1:], device=share.device)
    receipts = [dist.irecv(row, rank) for rank, row in enumerate(landing, 1)]
    whole[0].copy_(share)
    for receipt, row, landed in zip(receipts, whole[1:], landing):
        receipt.wait()  # type: ignore[union-attr]
        if not share.is_cpu:
            row.copy_(landed)
    return whole
