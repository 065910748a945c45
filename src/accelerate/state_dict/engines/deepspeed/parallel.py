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
Makes a model that DeepSpeed has split between processes show the names and the shapes of the unsplit model.

DeepSpeed numbers each process's experts from 0, so one name stands for different weights on different processes.
`SplitModules` renames them while the model is read. AutoTP keeps the names and shrinks the weights, and `slice_of` finds
where such a slice belongs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ...geometry.boxes import Box, Shape, strides_of, volume
from ...geometry.slices import Slice, merged_offsets
from ...torch_adapter import Swap, children, children_swap, own_parameters, parameters_swap
from ..base import modules_of
from . import adapter


class SplitModules:
    """The experts and the pipeline stages among `modules`. Other processes have other experts and stages."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # While these are in place, each parameter has a name that stands for the same weight on every process.
        self.swaps: list[Swap] = []
        # The modules that have other children on each process.
        self.containers: set[nn.Module] = set()
        # The ids of the parameters of the experts whose global numbers are known.
        self.experts: set[int] = set()
        for module in modules:
            if found := adapter.local_experts(module):
                self._number_experts(*found)
            elif adapter.is_stage(module):
                self.containers.add(module)
                self._name_untied(module)
            elif isinstance(module, adapter.PipelineEngine):
                # The engine lists the model's loss function as a second child of its own.
                self.swaps.append(children_swap(module, {"module": module.module}))
        # The modules below `containers`, whose names mean nothing without the whole model.
        self.inside = set(modules_of(child for each in self.containers for child in each.children()))

    def _number_experts(self, experts: nn.ModuleList, rank: int, size: int) -> None:
        self.experts.update(map(id, experts.parameters()))
        if size > 1:
            self.containers.add(experts)
            numbered = enumerate(children(experts).values(), start=rank * len(experts))
            self.swaps.append(children_swap(experts, {str(number): expert for number, expert in numbered}))

    def _name_untied(self, stage: nn.Module) -> None:
        """
        Each stage that uses a tied layer has a copy, and DeepSpeed keeps only the `tied_weight_attr` of the copies equal.
        Any other parameter, such as a bias, is the stage's own. In each copy but the first, its name gets the layer's number.
        """
        for layer, number, tied in adapter.later_copies(stage):
            for module in layer.modules():
                table = own_parameters(module)
                names = [
                    name if p is None or id(p) in tied else f"{name}_in_layer_{number}" for name, p in table.items()
                ]
                if names != list(table):
                    self.swaps.append(parameters_swap(module, dict(zip(names, table.values()))))


def slice_of(parameter: torch.Tensor, holders: Sequence[nn.Module]) -> Slice | None:
    """Where AutoTP's own record puts `parameter`, which may be the whole. `None` if it has no record that fits."""
    record = adapter.slice_record(parameter, holders)
    if record is None:
        return None
    # The record is about views, which may split the first dimension further, for instance into heads.
    shape, local_shape = record.shape, adapter.shape_of(parameter)
    if _merged(record.view, len(shape)) != shape or _merged(record.local_view, len(shape)) != local_shape:
        return None
    blocks: list[tuple[Box, Shape]] = []
    for size, (start, strides), (local_start, local_strides) in record.pieces:
        if 0 in size:
            continue
        # A block that is transposed, or skips elements, is not a box.
        if (tuple(strides), tuple(local_strides)) != (strides_of(record.view), strides_of(record.local_view)):
            return None
        here = merged_offsets(size, local_start, local_strides, local_shape)
        there = merged_offsets(size, start, strides, shape)
        blocks += [((local, size[-len(shape) :]), offset) for local, offset in zip(here, there)]
    is_complete = sum(volume(box) for box, _ in blocks) == math.prod(local_shape)
    return Slice(shape, local_shape, tuple(blocks)) if is_complete else None


def _merged(shape: Shape, ndim: int) -> Shape:
    """`shape` with its leading dimensions multiplied out, so that `ndim` are left."""
    count = len(shape) - ndim + 1
    return (math.prod(shape[:count]), *shape[count:])
