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
`cpu_offload`, `disk_offload` and `dispatch_model` leave meta tensors in a model, and keep its weights in a map that a hook
reads before each forward. A get has to read that map, and a load has to write to it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from ...hooks import AlignDevicesHook, SequentialHook
from ...utils import OffloadedWeightsLoader, PrefixedDataset, named_module_tensors
from ..torch_adapter import Swap, own_buffers, own_parameters


class Offloaded:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Puts each weight back into its module, as a host tensor over the memory or the file that the map reads.
        self.swaps: list[Swap] = []
        # The weights that were read from safetensors files: the module, the map, the key in it, and the tensor.
        self._from_safetensors: list[tuple[nn.Module, OffloadedWeightsLoader, str, torch.Tensor]] = []
        # Offloading unties the meta tensors. Weights on the same memory are still tied.
        shown: dict[object, torch.Tensor] = {}
        for module in modules:
            for hook in _offloading_hooks(vars(module).get("_hf_hook")):
                for name, meta in named_module_tensors(module, hook.offload_buffers, hook.place_submodules, True):
                    path, _, attribute = name.rpartition(".")
                    holder, table = module.get_submodule(path), own_buffers
                    weight = self._weight(holder, hook.weights_map, name).detach()  # type: ignore[arg-type]
                    if attribute in own_parameters(holder):
                        weight, table = nn.Parameter(weight, meta.requires_grad), own_parameters
                    key = (weight.data_ptr() or id(weight), weight.shape, weight.stride())
                    self.swaps.append((table(holder), attribute, shown.setdefault(key, weight)))

    def _weight(self, holder: nn.Module, weights: Mapping[str, torch.Tensor], key: str) -> torch.Tensor:
        """The weight that `weights` has for `key`. Writing to it changes what the next forward reads, where possible."""
        while isinstance(weights, PrefixedDataset):
            key, weights = weights.prefix + key, weights.dataset
        if not isinstance(weights, OffloadedWeightsLoader) or key in weights.state_dict:
            return weights[key]
        info = weights.index[key]
        if info.get("safetensors_file") is not None:
            self._from_safetensors.append((holder, weights, key, weights[key]))
            return self._from_safetensors[-1][-1]
        file, dtype = os.path.join(weights.save_folder, f"{key}.dat"), getattr(torch, info["dtype"])  # type: ignore[arg-type]
        return torch.from_file(file, shared=True, size=math.prod(info["shape"]), dtype=dtype).view(info["shape"])

    def keep_loaded(self, model: nn.Module) -> None:
        """Safetensors files are the user's own checkpoint, and are never written. What was loaded stays in memory."""
        modules = set(model.modules()) if self._from_safetensors else ()
        for holder, weights, key, weight in self._from_safetensors:
            if holder in modules:
                weights.state_dict[key] = weight


def _offloading_hooks(hook: object) -> Iterator[AlignDevicesHook]:
    if isinstance(hook, SequentialHook):
        for inner in hook.hooks:
            yield from _offloading_hooks(inner)
    elif isinstance(hook, AlignDevicesHook) and hook.offload:
        yield hook
