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
The scales of the quantized layers of bitsandbytes.

Such a layer's weight is packed bytes, which mean nothing without the scales that are kept beside them. New bytes with
old scales would be a model that runs and is wrong, so the two load together or not at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from ...engines import bitsandbytes
from ...format.layout import Path, at
from ...format.subclass import difference
from ...geometry.boxes import Box
from ...geometry.shard import CPU, SavedTensor, Shard, whole_shard
from ...torch_adapter import own_parameters
from ...transport.deliver import ReadItem
from ..context import LoadContext
from ..names import ModelIndex
from ..place import place


class QuantizedLayer(NamedTuple):
    scales: bitsandbytes.Scales
    # What comes before the layer's own keys in the model's names.
    prefix: str
    # The scales and the settings, under the model's names.
    entries: dict[str, torch.Tensor]


def quantized_layers(index: ModelIndex, entries: Mapping[str, Any], path: Path) -> dict[str, QuantizedLayer]:
    """The layers whose weight is among `entries` and has been quantized, by the name of that weight."""
    if not bitsandbytes.is_among(chain((module for _, module in index.modules), index.parameters.values())):
        return {}
    found = {}
    # A state-dict hook may have given a weight another name.
    renamed = {id(value): name for name, value in entries.items()}
    for prefix, module in index.modules:
        if scales := bitsandbytes.scales_of(module):
            name = f"{prefix}weight"
            name = name if name in entries else renamed.get(id(index.parameters.get(name)), "")
            if name and (own := scales.entries()):
                prefix = name.removesuffix("weight")
                found[name] = QuantizedLayer(scales, prefix, {prefix + key: tensor for key, tensor in own.items()})
            continue
        for name, parameter in own_parameters(module).items():
            if prefix + name in entries and bitsandbytes.has_scales(parameter):
                why = "is a weight of bitsandbytes outside its own layers, so its scales have no key."
                raise TypeError(at((*path, prefix + name), f"{why} Leave it out with `trainable_only=True`."))
    return found


class ScalesPlan:
    """Checks and loads the scales of one model. The model's plan calls each method from its own of the same name."""

    def __init__(
        self, layers: Mapping[str, QuantizedLayer], saved: dict[Any, Any], path: Path, ctx: LoadContext
    ) -> None:
        """Takes the scales out of `saved`, and reports what does not fit."""
        self.layers, self.path = layers, path
        # The saved scales of each weight that the state has with its scales.
        self.saved: dict[str, dict[str, Any]] = {}
        # The weights that the state has without any scales.
        self.without_scales: list[str] = []
        # The values that `finish_check` needs, and the tensor that each saved setting arrives in.
        self.to_check: list[ReadItem] = []
        self._settings: list[tuple[QuantizedLayer, str, torch.Tensor]] = []
        self._with_other_bytes: set[str] = set()
        for name, layer in layers.items():
            own = {key: saved.pop(key) for key in layer.entries if key in saved}
            absent = [key for key in (name, *layer.entries) if key not in own and key not in saved]
            if not absent:
                self.saved[name] = own
                self._check_scales(layer, own, ctx)
            elif own:
                ctx.report.mismatch((*path, name), f"is quantized, and cannot be loaded in part: it lacks {absent}.")
            elif name in saved:
                self.without_scales.append(name)
            else:
                for key in layer.entries:
                    ctx.report.missing((*path, key))

    def _check_scales(self, layer: QuantizedLayer, saved: Mapping[str, Any], ctx: LoadContext) -> None:
        for key, value in saved.items():
            if type(value) is SavedTensor and layer.scales.is_settings(key.removeprefix(layer.prefix)):
                tensor = torch.empty(value.shape, dtype=value.dtype, device=CPU)
                self._settings.append((layer, key, tensor))
                self.to_check.append((value, whole_shard(tensor)))
            elif why := difference(value, layer.entries[key]):
                ctx.report.mismatch((*self.path, key), why)

    def require_same_bytes(self, name: str, saved: SavedTensor, live: Shard) -> None:
        """A weight that comes without its scales is only accepted if it is the weight that the model already has."""
        # `compare` is kept in `self`, so it must not refer to `self`. Such a cycle would keep the saved tensors alive.
        with_other_bytes = self._with_other_bytes

        def compare(box: Box, incoming: torch.Tensor) -> None:
            # Packed bytes in a floating-point tensor may read as NaN, which is equal to nothing.
            ours, theirs = (t.flatten().contiguous().view(torch.uint8) for t in (live.view(box), incoming))
            if not torch.equal(ours, theirs.to(ours.device)):
                with_other_bytes.add(name)

        self.to_check.append((saved, Shard(live.shape, live.dtype, live.boxes, live.views, compare)))

    def finish_check(self, ctx: LoadContext) -> None:
        for (scales, _, entries), key, tensor in self._settings:
            try:
                was, now = scales.read_settings(tensor), scales.read_settings(entries[key])
            except (ValueError, TypeError, AttributeError):
                ctx.report.mismatch((*self.path, key), "is damaged: it does not say how the weight is packed.")
                continue
            if was != now:
                ctx.report.mismatch((*self.path, key), f"has the settings {was} in the state, and {now} here.")
        why = "is quantized, and the state has other bytes for it without their scales. Build the saved base model."
        for name in sorted(self._with_other_bytes):
            ctx.report.mismatch((*self.path, name), why)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.saved = place(self.saved, None, reads, ctx, CPU)
        return reads

    def commit(self) -> None:
        for name, own in self.saved.items():
            scales, prefix, _ = self.layers[name]
            scales.load({key.removeprefix(prefix): tensor for key, tensor in own.items()})
