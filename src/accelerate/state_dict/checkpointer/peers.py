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

from ..engines import runtime_for
from ..errors import DamagedCheckpointError, by_process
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
# An error reaches the other processes as the first of these types that it has.
_ERROR_TYPES = (DamagedCheckpointError, OSError, MemoryError, NotImplementedError, TypeError, ValueError)


def meet(accelerator: Accelerator, method: str, facts: str = "") -> Call:
    """Wait until all processes are in `method`, and name any that stay away. All must bring the same `facts`."""
    call = Call(runtime_for(accelerator), f"Checkpointer.{method}")
    with call.opening() as step:
        step.compare = facts
    if step.differs:
        everyone = call.exchange(lambda: f"`{method}` {facts}")
        call.comm.leave()
        raise ValueError(f"Every process must make the same calls of the `Checkpointer`.\n{by_process(everyone)}")
    return call


def on_all(call: Call, work: Callable[[], Result]) -> list[Result]:
    """What `work` returns on each process, by rank. If it raises on any process, all raise."""
    with job.ThreadPool(1) as pool:
        future = pool.submit(work)
        while wait([future], _ROUND_SECONDS).not_done:
            call.comm.check_in()
    call.comm.barrier()
    error = future.exception()
    if call.comm.maximum([error is not None])[0]:
        failures = call.exchange(lambda: _describe(error) if error else (None, ""))
        call.comm.leave()
        kind = next(kind for kind, _ in failures if kind)
        messages = [message for _, message in failures]
        raise kind(messages[0] if len(set(messages)) == 1 else by_process(messages)) from error
    results = call.exchange(future.result)
    call.comm.leave()
    return results


def on_main(call: Call, work: Callable[[], Result]) -> Result:
    """Like `on_all`, for work that the main process does alone. Every process gets the result."""
    return on_all(call, lambda: [] if call.comm.rank else [work()])[0][0]


def _describe(error: BaseException) -> tuple[type[Exception], str]:
    kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), RuntimeError)
    return kind, str(error) if type(error) is kind and str(error) else f"{type(error).__name__}: {error}"


class Flags(NamedTuple):
    """What one process knows. The answer to a poll has the largest value of each field among the processes."""

    # The number of the signal that has told the job to stop.
    signal: int = 0
    time_is_up: int = False
    is_on_last_batch: int = False
    # Whether the last save is still being written, or has failed.
    is_writing: int = False


class Polls:
    """All-reduces of `Flags`. They get a gloo group of their own, since NCCL would make the host wait for the device."""

    def __init__(self, accelerator: Accelerator, call: Call) -> None:
        self._accelerator, self._group = accelerator, None
        if isinstance(call.comm, TorchComm) and call.comm.backend != "mpi":
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=call.comm.timeout))
        self._pending: deque[tuple[dist.Work, torch.Tensor]] = deque()

    def ask(self, flags: Flags) -> Flags:
        """The answer to this poll. It replaces the answers to earlier polls."""
        return self._poll(flags, delay=0)

    def ask_ahead(self, flags: Flags) -> Flags:
        """Start a poll, and return the answer to an earlier poll, which has usually arrived by now."""
        return self._poll(flags, _POLL_DELAY)

    def _poll(self, flags: Flags, delay: int) -> Flags:
        if self._accelerator.num_processes == 1:
            return flags
        if self._group is None:
            # XLA and MPI have no store from which to make a gloo group, so their own collective has to do.
            comm = meet(self._accelerator, "step").comm
            return Flags(*comm.maximum(list(flags)))
        values = torch.tensor(flags, dtype=torch.int32, device=CPU)
        self._pending.append((dist.all_reduce(values, dist.ReduceOp.MAX, self._group, async_op=True), values))
        return self.drain(leave=delay)

    def drain(self, leave: int = 0) -> Flags:
        """Wait for all but the last `leave` polls, and return the newest answer."""
        answer = Flags()
        while len(self._pending) > leave:
            work, values = self._pending.popleft()
            work.wait()
            answer = Flags(*values.tolist())
        return answer

    def close(self) -> None:
        """Call this on every process, after `drain` and another collective."""
        if self._group is not None:
            dist.destroy_process_group(self._group)
