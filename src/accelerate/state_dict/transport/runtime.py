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
How a device moves data and draws random numbers. Which data it holds is the engine's business.

A device with collectives of its own needs a subclass of `Runtime`, which its engine names as `runtime`. See `xla/`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .comm import Comm
from .group import TorchComm
from .mover import Mover


class Runtime:
    """A device that torch drives itself, such as a CPU or a GPU. One is made for each call."""

    # Whether the device only records operations, and has to be told to run them.
    is_lazy = False

    def __init__(self, device: torch.device, comm: Comm) -> None:
        self.device = device
        self.comm = comm

    @classmethod
    def of_process(cls, device: torch.device, rank: int, size: int) -> Runtime:
        """The runtime of process `rank` in a job of `size` processes."""
        return cls(device, TorchComm(device) if size > 1 else Comm(device))

    def mover(self, sends: bool = True) -> Mover:
        """`sends=False` promises that no data will leave this process, which saves the memory for buckets."""
        return Mover(self.comm, self.device, sends)

    def run_pending(self) -> None:
        """Run what a lazy device has recorded."""

    def rng_states(self) -> list[torch.Tensor]:
        """The states of this process's device generators. The CPU's generator is not among them."""
        return [torch.get_device_module(device).get_rng_state(device) for device in self._rng_devices()]

    def check_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        """Raise `ValueError` if `set_rng_states` could not use `states`."""
        for saved, live in zip(states, self.rng_states()):
            if (saved.shape, saved.dtype) != (live.shape, live.dtype):
                raise ValueError("the device's generator keeps another kind of state")

    def set_rng_states(self, states: Sequence[torch.Tensor]) -> None:
        for device, state in zip(self._rng_devices(), states):
            torch.get_device_module(device).set_rng_state(state, device)

    def _rng_devices(self) -> list[torch.device]:
        own = self.device
        if own.type == "cpu":
            return []
        if self.comm.size > 1:
            return [own]
        # A lone process may spread its model over every device. Its own comes first, whatever its index.
        count = torch.get_device_module(own).device_count()
        return [torch.device(own.type, ((own.index or 0) + i) % count) for i in range(count)]
