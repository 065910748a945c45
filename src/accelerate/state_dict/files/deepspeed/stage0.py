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
Finds the master weights and the optimizer's state in a checkpoint that DeepSpeed wrote without ZeRO.

The file does not say which parameter a master belongs to. But a master rounds to its 16-bit weight, which identifies
nearly all of them. If any stays in doubt, the optimizer's parameters keep their numbers in place of names, and a load
matches them by their position in the live optimizer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...format.stored import StoredTensor
from ...format.tree import is_dense
from ...geometry.boxes import whole
from ...objects.optimizer.live import MASTERS


_SAMPLED_ELEMENTS = 64


def read_stage0(wrapper: Any, weights: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The masters by name, and the optimizer's state. `wrapper` is what the engine has saved as its optimizer."""
    if not wrapper or "optimizer_state_dict" not in wrapper:
        return {}, wrapper or None
    # A tied weight goes by its first name.
    first: dict[Any, str] = {}
    for name, value in weights.items():
        if is_dense(value) and value.is_floating_point() and value.numel():
            first.setdefault((value.data_ptr(), value.shape), name)
    distinct = {name: weights[name] for name in first.values()}
    if "fp32_groups_flat" in wrapper:
        return _from_flat_groups(wrapper["fp32_groups_flat"], wrapper["optimizer_state_dict"], distinct)

    optimizer = wrapper["optimizer_state_dict"]
    masters = [master.detach() for group in wrapper["fp32_groups"] for master in group]
    names = _owners(masters, distinct)
    named = {name: master for name, master in zip(names, masters) if name is not None}
    if len(named) < len(masters):
        return named, {**optimizer, MASTERS: {i: master for i, master in enumerate(masters) if names[i] is None}}
    groups = [{**group, "params": [names[i] for i in group["params"]]} for group in optimizer["param_groups"]]
    return named, {"state": {names[i]: slots for i, slots in optimizer["state"].items()}, "param_groups": groups}


def _owners(masters: Sequence[torch.Tensor], weights: Mapping[Any, torch.Tensor]) -> list[Any]:
    """For each master, the key of the one weight that it rounds to, or `None`."""

    def sample(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        values = tensor.detach().reshape(-1)[:_SAMPLED_ELEMENTS].to(dtype).contiguous()
        return tensor.shape, dtype, values.view(torch.uint8).numpy().tobytes()

    by_sample = defaultdict(list)
    for key, weight in weights.items():
        by_sample[sample(weight, weight.dtype)].append(key)
    dtypes = {weight.dtype for weight in weights.values()}
    owners = []
    for master in masters:
        found = [key for dtype in dtypes for key in by_sample.get(sample(master, dtype), ())]
        if len(found) > 1:
            found = [key for key in found if torch.equal(master.to(weights[key].dtype), weights[key])]
        owners.append(found[0] if len(found) == 1 else None)
    return owners


def _from_flat_groups(
    flats: Sequence[torch.Tensor], optimizer: dict[str, Any], weights: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """
    A fused optimizer has one flat master for each parameter group. The group's weights are views of a flat 16-bit
    buffer with the same layout. `torch.save` preserves views, so a weight's offset also locates its master.
    """
    members = defaultdict(list)
    for name, weight in weights.items():
        members[weight.data_ptr() - weight.storage_offset() * weight.itemsize].append(name)
    buffers = {}
    for names in members.values():
        names.sort(key=lambda name: weights[name].data_ptr())
        buffers[tuple(names)] = weights[names[0]].new_empty(0).set_(weights[names[0]].untyped_storage())
    groups = _owners(flats, buffers)
    if None in groups:
        raise NotImplementedError(
            "Its master weights match none of its weights, so there is no telling which is which."
        )

    def piece(flat: torch.Tensor, name: str) -> StoredTensor:
        shape, start = tuple(weights[name].shape), weights[name].storage_offset()
        view = flat.detach()[start : start + weights[name].numel()].view(shape)
        return StoredTensor(shape, flat.dtype, whole(shape), [view])

    def slot_of(value: Any, name: str) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return piece(value, name) if value.ndim else value.clone()

    state = {
        name: {slot: slot_of(value, name) for slot, value in slots.items()}
        for i, slots in optimizer["state"].items()
        for name in groups[i]
    }
    options = [{**group, "params": list(names)} for group, names in zip(optimizer["param_groups"], groups)]
    masters = {name: piece(flat, name) for flat, names in zip(flats, groups) for name in names}
    return masters, {"state": state, "param_groups": options}
