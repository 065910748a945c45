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
"""Times operations that all processes run together, and finds how far they raise the processes' memory. For Linux."""

import ctypes
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from state_dict.harness import HostPeak


# An operation sits out turns so that its samples add up to about this. Some peers take seconds on many tensors.
SECONDS_FOR_EACH = 5


class Operation(NamedTuple):
    run: Callable[..., Any]
    # Not measured. It returns the arguments for `run`.
    prepare: Callable[[], tuple[Any, ...]] = tuple
    # In the first turn, `spoil` runs before `prepare`. `check` then gets the result, and raises if a value is wrong.
    check: Callable[[Any], object] = lambda _: None
    spoil: Callable[[], object] = tuple
    # What the result takes on this process, and so is left out of its peak.
    host_bytes: int = 0
    device_bytes: int = 0
    # Whether its time is of interest. If not, the first turn is enough to find its peak.
    is_timed: bool = True
    # Starts to watch the host's memory.
    host_peak: Callable[[], Any] = HostPeak


class Sample(NamedTuple):
    """The worst of any process."""

    seconds: float
    host_peak: float
    device_peak: float


def in_turns(operations: Mapping[str, Operation], device: torch.device, repeats: int) -> dict[str, list[Sample]]:
    """
    The operations take turns, so that a disturbance hits all alike. The first turn warms up and checks the values, and
    counts only for an operation that has no other sample.
    """
    first = {name: [_measure(operation, device, is_checked=True)] for name, operation in operations.items()}
    samples: dict[str, list[Sample]] = {name: [] for name in operations if operations[name].is_timed}
    for turn in range(repeats):
        for name, taken in samples.items():
            # A slow operation's samples are spread from the first turn to the last. All processes have the same
            # samples, so they agree on this.
            if turn == repeats - 1 or sum(each.seconds for each in taken) <= SECONDS_FOR_EACH * turn / (repeats - 1):
                taken.append(_measure(operations[name], device, is_checked=False))
    return {name: samples.get(name) or first[name] for name in operations}


def _measure(operation: Operation, device: torch.device, is_checked: bool) -> Sample:
    if is_checked:
        operation.spoil()
    arguments = operation.prepare()
    # Checkpoints are far apart, so each starts with memory that it has yet to touch. A loop would reuse the last one's.
    ctypes.CDLL(None).malloc_trim(0)
    host, device_before, on_gpu = operation.host_peak(), 0, device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        device_before = torch.cuda.memory_allocated(device)

    _synchronize(device)
    start = time.perf_counter()
    result = operation.run(*arguments)
    _synchronize(device)
    seconds = time.perf_counter() - start

    host_peak = host.rise() - operation.host_bytes
    device_peak = torch.cuda.max_memory_allocated(device) - device_before - operation.device_bytes if on_gpu else 0
    worst = torch.tensor([seconds, max(host_peak, 0), max(device_peak, 0)], dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if is_checked:
        operation.check(result)
    return Sample(*worst.tolist())


def _synchronize(device: torch.device) -> None:
    dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
