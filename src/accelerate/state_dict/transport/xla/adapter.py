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
Whole tensors to and from an XLA device, and its generator. Every private call into torch_xla, as of 2.9, is here.

Slicing or casting an XLA tensor compiles a graph for each shape, so all of that happens on the host.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch_xla.core.xla_model as xm
from torch_xla import _XLAC
from torch_xla.distributed.spmd import ShardingType

from ...geometry.shard import CPU


# Far more random operations than a graph that XLA can compile has.
MAX_DRAWS = 1 << 20


def is_xla(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def run_pending() -> None:
    """
    Run the pending graph, which leaves device data in every tensor. Unlike `torch_xla.sync`, this does not end the
    step, so it neither reseeds the generator nor runs the user's step closures.
    """
    _XLAC._xla_sync_live_tensors(_XLAC._xla_get_default_device(), [], True)
    forget_collectives()


def forget_collectives() -> None:
    """Drop the token that orders collectives, which would pull those that have already run into the next graph."""
    _XLAC._set_all_reduce_token(_XLAC._xla_get_default_device(), None)


def sharding_type(tensor: torch.Tensor) -> int | None:
    return _XLAC._get_xla_sharding_type(tensor) if is_xla(tensor) else None


def is_tiled(tensor: torch.Tensor) -> bool:
    """Whether SPMD splits `tensor` between devices."""
    return sharding_type(tensor) in (ShardingType.TILED, ShardingType.PARTIAL)


def tile_like(new: torch.Tensor, tensor: torch.Tensor) -> None:
    _XLAC._xla_mark_sharding(new, _XLAC._get_xla_op_sharding(tensor))


def materialize(tensors: Sequence[torch.Tensor]) -> None:
    """Compute those of `tensors` that are lazy in one graph, and not in one each."""
    if any(_XLAC._check_tensor_need_materialization(list(tensors))):
        run_pending()


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The values of `tensors` on the host, to be read only. They are fetched together, and waited for once."""
    tiled = [i for i, tensor in enumerate(tensors) if is_tiled(tensor)]
    whole = sorted({i for i, tensor in enumerate(tensors) if is_xla(tensor)} - set(tiled))
    values = list(tensors)
    if whole:
        for i, value in zip(whole, _XLAC._xla_get_cpu_tensors([tensors[i] for i in whole])):
            values[i] = value
    if tiled:
        # torch_xla's own way compiles a graph for each tensor, and puts all of the tensor on every device.
        sources = [tensors[i] for i in tiled]
        places = _XLAC._get_local_shard_replica_and_indices(sources)
        for i, tiles, indexes in zip(tiled, _XLAC._get_local_shards(sources), places):
            values[i] = torch.empty(tensors[i].shape, dtype=tensors[i].dtype, device=CPU)
            for (tile, _), (replica, index) in zip(tiles, indexes):
                if replica == 0:
                    part = values[i][tuple(index)]
                    part.copy_(_unpadded(tile, part))
    return values


def upload(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Overwrite `tensor`, on any device, with the host tensor `value`. It keeps its sharding."""
    if not is_tiled(tensor):
        tensor.copy_(value.to(tensor.dtype))
        return
    # `copy_` would put all of `value` on every device, and split it in a graph.
    parts = [value[tuple(index)] for _, index in _XLAC._get_local_shard_replica_and_indices([tensor])[0]]
    padded = [max(sizes) for sizes in zip(*(part.shape for part in parts))]
    tiles = [torch.zeros(padded, dtype=tensor.dtype, device=CPU) for _ in parts]
    for tile, part in zip(tiles, parts):
        _unpadded(tile, part).copy_(part)
    _XLAC._load_local_shards(tensor, tiles, _XLAC._xla_get_runtime_devices())


def _unpadded(tile: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    return tile[tuple(slice(size) for size in part.shape)]


def get_generator(device: torch.device) -> tuple[int, int]:
    """
    The seed of this step, and the number of draws since the step began.

    Each draw advances a running seed, while the next step's seed follows from this step's. `xm.get_rng_state` has only
    the running one, so it is exact only right after a sync, and a sync of our own would change the later run.
    """
    running = xm.get_rng_state()
    # This rewinds the running seed to the step's. Drawing again brings it back.
    _XLAC._get_base_seed_as_tensor(str(device))
    seed = xm.get_rng_state()
    xm.set_rng_state(seed)
    for draws in range(MAX_DRAWS):
        if xm.get_rng_state() == running:
            return seed, draws
        _draw(device)
    xm.set_rng_state(running)
    raise RuntimeError("The position of XLA's generator cannot be found. Call `torch_xla.sync()` before this call.")


def set_generator(device: torch.device, seed: int, draws: int) -> None:
    xm.set_rng_state(seed)
    for _ in range(draws):
        _draw(device)


def _draw(device: torch.device) -> None:
    # Nothing keeps the result, so it is never computed.
    torch.empty((), dtype=torch.float32, device=device).uniform_()


def is_fsdp_parameter(value: object) -> bool:
    """XLA's FSDP marks its slices, and the emptied parameters that it leaves as attributes of the inner modules."""
    return isinstance(value, torch.Tensor) and (hasattr(value, "_is_sharded") or hasattr(value, "_has_full_param"))
