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
"""The private names of FSDP1 that this engine uses, as of torch 2.13. FSDP1 has no public way to read a slice."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _state_dict_utils
from torch.distributed.fsdp._common_utils import TrainingState, clean_tensor_name
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.utils import _replace_by_prefix

from ... import torch_adapter
from ..base import stand_in
from ..flat import Member


_INNER = "_fsdp_wrapped_module."


class FlatParameter:
    """The parameters of one FSDP module, which lie end to end in a tensor that the processes share out."""

    def __init__(self, handle: FlatParamHandle) -> None:
        self._handle = handle
        # FSDP sets its attributes from outside the class, where a type checker does not see them.
        flat: Any = handle.flat_param
        self.tensor = flat
        if any(extension is not None for extension in flat._param_extensions):
            raise NotImplementedError("FSDP1 over tensor-parallel parameters is not supported. Use FSDP2 for that.")
        # This process's range of the flat tensor.
        self.local: torch.Tensor = flat._local_shard
        self.is_sharded = handle.uses_sharded_strategy
        # The user's own parameters, with `use_orig_params`.
        self.originals = flat._params or ()
        self.members = list(self._members())
        # For each member: every `(module, attribute)` that has it.
        holders = {(info.module, info.param_name): [(info.module, info.param_name)] for info in flat._param_infos}
        for info in flat._shared_param_infos:
            holders[info.prim_module, info.prim_param_name].append((info.module, info.param_name))
        self.holders = list(holders.values())

    def _members(self) -> Iterator[Member]:
        flat = self.tensor
        originals = self.originals or [flat] * len(flat._shapes)
        columns = zip(originals, flat._shapes, flat._strides, flat._contiguities, flat._shard_param_infos)
        for original, shape, strides, contiguous, info in columns:
            # FSDP flattens a parameter such as a `channels_last` one as it lies in memory.
            order = None if contiguous else tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
            if info.in_shard:
                start, stop, offset = info.intra_param_start_idx, info.intra_param_end_idx + 1, info.offset_in_shard
            else:
                start = stop = offset = 0
            yield Member(stand_in(shape, flat.dtype, original.requires_grad), tuple(shape), start, stop, offset, order)

    def unsharded_members(self) -> Iterator[Member]:
        """Where each of `members` lies in the whole flat tensor."""
        sizes = self.tensor._numels_with_padding
        spans = zip(itertools.accumulate(sizes, initial=0), sizes, self.tensor._is_padding_mask)
        places = [(offset, size) for offset, size, is_padding in spans if not is_padding]
        for member, (offset, size) in zip(self.members, places):
            yield member._replace(start=0, stop=size, offset=offset)

    def gradients(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """This process's range of the reduced gradient, and the whole gradient that it has accumulated by itself."""
        flat = self.tensor
        if self.originals and all(original.grad is None for original in self.originals):
            # `zero_grad` reaches only the user's parameters, and the flat gradient stays until the next forward.
            return None, None
        if flat.grad is not None and flat.grad.shape == flat._unpadded_unsharded_size:
            # A backward under `no_sync` puts an earlier reduced gradient aside.
            return getattr(flat, "_saved_grad_shard", None), flat.grad
        # FSDP never adds to an offloaded gradient, and shows the last step's again after any forward.
        return getattr(flat, "_saved_grad_shard", None if self._handle._offload_params else flat.grad), None

    def set_gradient(self, gradient: torch.Tensor | None) -> None:
        """Make `gradient`, which is laid out like `local`, all that has been accumulated so far."""
        flat, handle = self.tensor, self._handle
        vars(flat).pop("_saved_grad_shard", None)
        for original in self.originals:
            original.grad = None
        flat.grad = gradient
        if gradient is None:
            return
        if handle._offload_params:
            # FSDP accumulates on the device, and overwrites the copy on the host.
            flat._cpu_grad.copy_(gradient)
            if self.is_sharded:
                flat._saved_grad_shard = gradient.to(handle.device)
            else:
                flat.grad.data = gradient.to(handle.device)
        if self.originals:
            flat._is_grad_none_mask = [False] * len(self.originals)
            handle._use_sharded_grad_views()

    def drop_gathered_copy(self) -> None:
        if self.is_sharded and not self._handle.needs_unshard():
            self._handle.reshard(True)
            self._handle.post_reshard()
        self._handle._prefetched = False

    def point_parameters_at_shard(self) -> None:
        """Make the flat parameter, and the user's own parameters, views of `local` again."""
        self._handle._use_sharded_flat_param()


def flat_parameter(module: FSDP) -> FlatParameter | None:
    return FlatParameter(module._handle) if module._handle else None


def initialize(module: FSDP) -> None:
    """The part of FSDP's state-dict pre-hook that waits for the device and initializes lazily. Call it root first."""
    _state_dict_utils._common_pre_state_dict_hook(module, module)


def is_summoned(module: FSDP) -> bool:
    """Whether the caller is inside `summon_full_params`."""
    return module.training_state == TrainingState.SUMMON_FULL_PARAMS


def original_buffer_dtypes(module: FSDP) -> Iterator[tuple[torch.Tensor, torch.dtype]]:
    """Each buffer below the root `module`, with the dtype that it had before mixed precision cast it."""
    if not module._is_root:
        return
    for name, buffer in module.named_buffers():
        yield buffer, module._buffer_name_to_orig_dtype.get(clean_tensor_name(name), buffer.dtype)


def swaps_against_gathering(module: FSDP) -> Iterator[torch_adapter.Swap]:
    """
    What to swap so that `state_dict` and `load_state_dict` keep FSDP's names, run the user's hooks, and move no data.

    FSDP's own hooks gather each module whole on every process before they name its parameters, which takes several
    times as long as our gather, and memory that grows with the module.
    """
    for table, ours in (
        (torch_adapter.state_dict_pre_hooks(module), _do_nothing),
        (torch_adapter.state_dict_post_hooks(module), _drop_inner_name),
        (torch_adapter.load_pre_hooks(module), _add_inner_name),
        (torch_adapter.load_post_hooks(module), _do_nothing),
    ):
        for key, hook in table.items():
            if getattr(hook, "__module__", None) == _state_dict_utils.__name__:
                yield table, key, ours
    if "_flat_param" in torch_adapter.own_parameters(module.module):
        yield torch_adapter.own_parameters(module.module), "_flat_param", None


def _do_nothing(*args: object) -> None:
    pass


def _drop_inner_name(module: nn.Module, state: dict[str, Any], prefix: str, *args: object) -> None:
    _replace_by_prefix(state, prefix + _INNER, prefix)


def _add_inner_name(state: dict[str, Any], prefix: str, *args: object) -> None:
    _replace_by_prefix(state, prefix, prefix + _INNER)
