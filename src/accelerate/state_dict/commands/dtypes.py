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
Decides which dtype each exported weight gets.

A job in mixed precision has fp32 masters of its trained weights beside frozen ones in 16 bits, and those must not end up
mixed. But a model may also keep a few vectors in fp32 on purpose, such as the bias that picks its experts, and a quantized
model's scales must stay exactly as they are.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from ..format.stored import StoredTensor
from .contents import dtype_name


_USUAL = {torch.float16, torch.bfloat16, torch.float32}
# What bitsandbytes stores beside its 4-bit and 8-bit weights.
_QUANTIZATION_STATE = re.compile(r".*\.(quant_state\.bitsandbytes__\w+|SCB)")


def choose_dtype(
    weights: Mapping[str, StoredTensor], config: Mapping[str, Any], asked: str | None, may_have_masters: bool
) -> torch.dtype | None:
    """The dtype of the exported model, or `None` to leave each weight as it is."""
    has_float8 = any(tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 for tensor in weights.values())
    if has_float8 or config.get("quantization_config") or any(map(_QUANTIZATION_STATE.fullmatch, weights)):
        if asked:
            raise ValueError("The weights are quantized, and a cast would spoil their scales. Leave out `--dtype`.")
        return None
    if asked:
        return getattr(torch, asked)
    of_matrices = {tensor.dtype for tensor in weights.values() if len(tensor.shape) > 1} & _USUAL
    return reduce(torch.promote_types, of_matrices) if of_matrices and may_have_masters else None


def cast(weights: Mapping[str, StoredTensor], dtype: torch.dtype, may_round: bool) -> dict[str, StoredTensor]:
    """`weights` as they are to be written. Nothing is read yet, and the names of a tied weight still share one object."""
    results: dict[StoredTensor, StoredTensor] = {}
    for name, tensor in weights.items():
        # `from_pretrained` casts any other vector itself, unless the model has said that it must stay in fp32.
        is_ordinary = len(tensor.shape) > 1 or name.rpartition(".")[2] in ("weight", "bias")
        if tensor.dtype.is_floating_point and tensor.dtype != dtype:
            if torch.promote_types(tensor.dtype, dtype) == dtype or (may_round and is_ordinary):
                results.setdefault(tensor, _CastTensor(name, tensor, dtype))
    return {name: results.get(tensor, tensor) for name, tensor in weights.items()}


class _CastTensor(StoredTensor):
    """Reading a `StoredTensor` copies its pieces into a tensor of its own dtype, so a cast takes no further memory."""

    __slots__ = ("name", "source")

    def __init__(self, name: str, source: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(source.shape, dtype, source.boxes, source.views)
        self.name, self.source = name, source

    def full_tensor(self) -> torch.Tensor:
        full = super().full_tensor()
        is_finite = not full.numel() or all(extreme.isfinite() for extreme in full.aminmax())
        if not is_finite and (full.isinf() & self.source.full_tensor().isfinite()).any():
            raise ValueError(f"{self.name!r} has values that are too large for {dtype_name(self.dtype)}.")
        return full
