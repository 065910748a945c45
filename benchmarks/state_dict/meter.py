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
"""Times an operation that all processes run together, and finds how far it raises their memory. For Linux."""

import ctypes
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from state_dict.harness import HostPeak


class Operation(NamedTuple):
    run: Callable[..., Any]
    # Not measured. It returns the arguments for `run`.
    prepare: Callable[[], tuple[Any, ...]] = tuple
    # Not measured either. It gets what `run` returned, and raises if any value is wrong.
    check: Callable[[Any], None] | None = None
    # What the result takes on this process, and so is left out of its peak.
    host_bytes: int = 0
    device_bytes: int = 0
    # Whether `run` returns a future. The wait for it is not measured.
    in_background: bool = False


class Sample(NamedTuple):
    """The worst of any process."""

    seconds: float
    host_peak: float
    device_peak: float


def measure(operation: Operation, device: torch.device, check: bool) -> Sample:
    arguments = operation.prepare()
    # No operation pays for another's garbage.
    gc.collect()
    # Checkpoints are far apart, so each starts with memory that it has yet to touch. A loop would reuse the last one's.
    ctypes.CDLL(None).malloc_trim(0)
    host, device_before, on_gpu = HostPeak(), 0, device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        device_before = torch.cuda.memory_allocated(device)

    _synchronize(device)
    start = time.perf_counter()
    result = operation.run(*arguments)
    _synchronize(device)
    seconds = time.perf_counter() - start
    if operation.in_background:
        result.result()

    host_peak = host.rise() - operation.host_bytes
    device_peak = torch.cuda.max_memory_allocated(device) - device_before - operation.device_bytes if on_gpu else 0
    worst = torch.tensor([seconds, max(host_peak, 0), max(device_peak, 0)], dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if check and operation.check:
        operation.check(result)
    return Sample(*worst.tolist())


def _synchronize(device: torch.device) -> None:
    dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
