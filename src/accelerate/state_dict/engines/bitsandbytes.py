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
The weights of bitsandbytes. Their memory is packed bytes like that of any tensor, and the scales that give those a meaning
are kept beside them. Its layers leave the scales out of their `state_dict` once an engine has sharded the weight, and
cannot always load them, so both are done here.
"""

from __future__ import annotations

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn


# The slot in which the optimizers of bitsandbytes show a dict of all their tensors for a parameter.
NESTED_SLOTS = "__bnb_optimizer_quant_state__"


class Scales(ABC):
    """The scales of one quantized layer, under the keys of the layer's own `state_dict`, without its prefix."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def entries(self) -> dict[str, torch.Tensor]:
        """The scales and the settings, or nothing if the weight has not been quantized yet."""

    @abstractmethod
    def is_settings(self, key: str) -> bool:
        """Whether this entry says how the weight is packed. Its length may differ from one save to the next."""

    @abstractmethod
    def read_settings(self, tensor: torch.Tensor) -> object:
        """What must be equal in two settings for their weights to be packed alike."""

    @abstractmethod
    def load(self, entries: Mapping[str, torch.Tensor]) -> None:
        """Take over the saved `entries`. Runs once the weight has been written."""


class _FourBit(Scales):
    @property
    def _states(self) -> list[Any]:
        states = (getattr(holder, "quant_state", None) for holder in (self.module.weight, self.module))
        return [state for state in states if state is not None]

    def entries(self) -> dict[str, torch.Tensor]:
        packed = self._states[0].as_dict(packed=True) if self._states else {}
        return {f"weight.{key}": tensor for key, tensor in packed.items()}

    def is_settings(self, key: str) -> bool:
        return key.startswith("weight.quant_state.")

    def read_settings(self, tensor: torch.Tensor) -> object:
        settings = json.loads(bytes(tensor.tolist()))
        # The offset is a statistic of the weight, and the dtype only the one that it is unpacked to.
        return {**settings, "nested_offset": type(settings.get("nested_offset")).__name__, "dtype": None}

    def load(self, entries: Mapping[str, torch.Tensor]) -> None:
        for state in self._states:
            # In place, since gathered copies of the weight refer to it too.
            vars(state).update(vars(type(state).from_dict(dict(entries), state.absmax.device)))


class _EightBit(Scales):
    @property
    def _holders(self) -> list[Any]:
        # The first forward moves the scales from the weight to the layer's `state`.
        return [held for held in (self.module.weight, self.module.state) if getattr(held, "SCB", None) is not None]

    def entries(self) -> dict[str, torch.Tensor]:
        if self.module.state.has_fp16_weights or not self._holders:
            return {}
        return {"SCB": self._holders[0].SCB, "weight_format": torch.tensor(0, dtype=torch.uint8)}

    def is_settings(self, key: str) -> bool:
        return key == "weight_format"

    def read_settings(self, tensor: torch.Tensor) -> object:
        return tensor.tolist()

    def load(self, entries: Mapping[str, torch.Tensor]) -> None:
        for holder in self._holders:
            holder.SCB.copy_(entries["SCB"])
            if holder.CB is not None:
                holder.CB = self.module.weight.data


def is_among(objects: Iterable[object]) -> bool:
    """Whether any of these modules and parameters is a quantized layer or weight of bitsandbytes."""
    # Importing bitsandbytes is slow, and a job that has not done so has none of its objects.
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None:
        return False
    own = (layers.Linear4bit, layers.Linear8bitLt, layers.Params4bit, layers.Int8Params)
    return any(issubclass(kind, own) for kind in set(map(type, objects)))


def scales_of(module: nn.Module) -> Scales | None:
    layers = sys.modules["bitsandbytes.nn"]
    if isinstance(module, layers.Linear4bit):
        return _FourBit(module)
    return _EightBit(module) if isinstance(module, layers.Linear8bitLt) else None


def has_scales(tensor: object) -> bool:
    """Whether `tensor` is a weight that has been quantized already, and carries its scales."""
    return is_packed(tensor) and any(vars(tensor).get(name) is not None for name in ("quant_state", "SCB"))


def is_packed(tensor: object) -> bool:
    """Whether `tensor` is of one of the classes of bitsandbytes for quantized weights."""
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(tensor, (layers.Params4bit, layers.Int8Params))
