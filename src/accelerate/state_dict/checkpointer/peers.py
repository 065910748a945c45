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
The two ways in which the processes of a `Checkpointer` agree.

`on_all` is for work on the storage, which may fail on one process alone or outlast the process group's timeout.
`Polls` is for the few flags of each `step`, which must cost next to nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ...utils import DistributedType
from ..engines import runtime_for
from ..errors import DamagedCheckpointError, StorageError
from ..files import job
from ..geometry.shard import CPU
from ..transport.call import Call
from ..transport.group import TorchComm


if TYPE_CHECKING:
    from ...accelerator import Accelerator

Result = TypeVar("Result")

# A process that is at work tells the others so this often, which restarts the timeout of their collective.
_ROUND_SECONDS = 0.5
# How many calls of `step` a poll has to finish in the background.
_POLL_DELAY = 2


def meet(accelerator: Accelerator, method: str, facts: str = "") -> Call:
    """Wait until all processes are in `method`, and name any that stay away. All must bring the same `facts`."""
    if (
        accelerator.num_processes > 1
        and accelerator.distributed_type != DistributedType.XLA
        and not dist.is_initialized()
    ):
        raise RuntimeError("The process group is gone. Close the `Checkpointer` before `accelerator.end_training()`.")
    return Call(runtime_for(accelerator), f"Checkpointer.{method}").meet(facts)


def on_all(call: Call, work: Callable[[], Result]) -> list[Result]:
    """What `work` returns on each process, by rank. If it raises on any process, all raise."""
    with job.ThreadPool(1) as pool:
        future = pool.submit(work)
        while wait([future], _ROUND_SECONDS).not_done:
            call.comm.check_in()
    with call.step():
        # A step keeps the type of an error only for a few exact types.
        error = future.exception()
        if isinstance(error, OSError):
            raise StorageError(str(error)) from error
        if isinstance(error, ValueError) and not isinstance(error, DamagedCheckpointError):
            raise ValueError(str(error)) from error
        future.result()
    results = call.exchange(future.result)
    call.comm.leave()
    return results


def on_main(call: Call, work: Callable[[], Result]) -> Result:
    """Like `on_all`, for work that the main process does alone. Every process gets the result."""
    return on_all(call, lambda: [] if call.comm.rank else [work()])[0][0]


class Flags(NamedTuple):
    """What one process knows. The answer to a poll has the largest value of each field among the processes."""

    # The number of the signal that has told the job to stop.
    signal: int = 0
    time_is_up: int = False
    step: int = 0
    # Whether the process sees no reason to save at this batch, and so does not wait for this poll.
    goes_on: int = True
    is_on_last_batch: int = False
    has_metric: int = False
    # Whether gradients are pending, and whether Accelerate has not counted their batches.
    accumulates: int = False
    accumulates_by_hand: int = False
    # Whether the last save is still being written, or has failed.
    is_writing: int = False


class Polls:
    """
    One all-reduce of `Flags` for each batch. A process that waits for the latest poll cannot hang the job, since the others
    start that poll too. The polls get a gloo group of their own, as NCCL would make the host wait for the device.
    """

    def __init__(self, accelerator: Accelerator, call: Call) -> None:
        self._accelerator, self._group = accelerator, None
        if isinstance(call.comm, TorchComm) and call.comm.backend != "mpi":
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=call.comm.timeout))
        self._polls: deque[tuple[dist.Work | None, torch.Tensor]] = deque(maxlen=_POLL_DELAY)

    def start(self, flags: Flags) -> None:
        work, values = None, list(flags)
        if self._group is None and self._accelerator.num_processes > 1:
            # XLA and MPI have no store from which to make a gloo group, so their own collective has to do.
            values = meet(self._accelerator, "step").comm.maximum(values)
        tensor = torch.tensor(values, dtype=torch.int32, device=CPU)
        if self._group is not None:
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
        self._polls.append((work, tensor))

    def earlier(self) -> Flags:
        """Before `start`: the answer from two batches ago, which has usually arrived by now."""
        return self._answer(0) if len(self._polls) == _POLL_DELAY else Flags()

    def latest(self) -> Flags:
        return self._answer(-1)

    def _answer(self, index: int) -> Flags:
        work, tensor = self._polls[index]
        if work is not None:
            work.wait()
        return Flags(*tensor.tolist())

    def drain(self) -> None:
        """Wait for the polls that are under way, and forget their answers."""
        while self._polls:
            self._answer(0)
            self._polls.popleft()

    def close(self) -> None:
        """Call this on every process, after `drain` and another collective."""
        if self._group is not None:
            dist.destroy_process_group(self._group)
