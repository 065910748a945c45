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

"""The private names of torch that moving data needs, as of torch 2.13."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def copy_all(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One call for many copies. For small tensors, Python's cost for each would exceed that of the copy."""
    if any(map(torch.Tensor.is_conj, destinations)) or any(map(torch.Tensor.is_neg, destinations)):
        # The batched copy cannot write through a view that conjugates or negates.
        for destination, source in zip(destinations, sources):
            destination.copy_(source)
    else:
        torch._foreach_copy_(destinations, sources)  # type: ignore[arg-type]


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def group_backend(device: torch.device, group: dist.ProcessGroup | None = None) -> Any:
    """The gloo or NCCL object that serves `device` in `group`, or in the default process group."""
    return (group or dist.distributed_c10d._get_default_group())._get_backend(device)


def collective_timeout(device: torch.device) -> timedelta:
    return getattr(getattr(group_backend(device), "options", None), "_timeout", dist.default_pg_timeout)
