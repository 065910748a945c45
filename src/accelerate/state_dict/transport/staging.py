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
The buffers between tensors and the wire, and the copies in and out of them.

The wire is the device that the backend sends from: the GPU for NCCL, and the host for gloo. A tensor may be on either, so
a bucket may have to cross between the two before it is sent and after it has arrived.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from ..geometry.boxes import alike
from ..geometry.shard import CPU
from .adapter import copy_all
from .plan import Message


DEVICES_WITH_PINNED_MEMORY = {"cuda", "xpu"}


def has_pinned_memory(device: torch.device) -> bool:
    return device.type in DEVICES_WITH_PINNED_MEMORY


class Stage:
    """
    Room for one bucket. On a GPU, every copy between host and device goes through pinned memory and is only queued, so
    the host waits once a message and not once a tensor.
    """

    def __init__(self, wire: torch.device, device: torch.device, nbytes: int) -> None:
        self.gpu = device if has_pinned_memory(device) else None
        self.buffer = torch.empty(nbytes, dtype=torch.uint8, device=wire, pin_memory=bool(self.gpu) and wire == CPU)
        # Pinned memory, through which tensors in pageable host memory reach a `buffer` that is on the GPU.
        self.bounce = None
        if self.gpu and wire != CPU:
            self.bounce = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)
        # Marks the end of the queued copies.
        self._event: torch.Event | None = None
        # The `(tensor, view of bounce)` copies that remain to be done on the host once the queued copies have ended.
        self._unbounced: list[tuple[torch.Tensor, torch.Tensor]] = []

    def flat(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        return self.buffer[: count * dtype.itemsize].view(dtype)

    def flats(self, messages: Sequence[Message]) -> list[torch.Tensor]:
        """Room for each of `messages`, which have one dtype."""
        counts = [message.numel for message in messages]
        return list(self.flat(messages[0].dtype, sum(counts)).split_with_sizes(counts))

    def pack(self, flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        """Fill `flat` with `tensors`, ready to be sent."""
        pairs = list(zip(_views_for(flat, tensors), tensors))
        if self.bounce is not None and any(tensor.is_cpu for tensor in tensors):
            host = self.bounce[: flat.nbytes].view(flat.dtype)
            self.copy((view, tensor) for view, tensor in zip(_views_for(host, tensors), tensors) if tensor.is_cpu)
            # One copy brings all the host tensors to the GPU. The GPU's own tensors then fill the gaps between them.
            pairs = [(flat, host), *((view, tensor) for view, tensor in pairs if not tensor.is_cpu)]
        self.copy(pairs)
        if flat.is_cpu:
            # A backend that sends from the host does not wait for the stream.
            self.finish()

    def unpack(self, flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        """Start to copy `flat` into `tensors`. They have their values after `finish`."""
        pairs = list(zip(tensors, _views_for(flat, tensors)))
        if self.bounce is not None:
            direct = [not tensor.is_cpu or takes_direct_copy(tensor, flat.dtype) for tensor in tensors]
            if not all(direct):
                host = self.bounce[: flat.nbytes].view(flat.dtype)
                self._unbounced = [pair for pair, ok in zip(zip(tensors, _views_for(host, tensors)), direct) if not ok]
                pairs = [(host, flat), *(pair for pair, ok in zip(pairs, direct) if ok)]
        self.copy(pairs)

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Copy the second of each pair into the first."""
        if self.gpu is None:
            if columns := list(zip(*pairs)):
                copy_all(*columns)
            return
        for destination, source in pairs:
            # The event only covers this process's own device.
            destination.copy_(source, non_blocking=self._is_own(destination) or self._is_own(source))
        self._event = torch.get_device_module(self.gpu).current_stream(self.gpu).record_event()

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.gpu

    def finish(self) -> None:
        """Wait for the copies that were started, after which the buffer is free."""
        event, unbounced = self._event, self._unbounced
        self._event, self._unbounced = None, []
        if event is not None:
            event.synchronize()
        for destination, source in unbounced:
            destination.copy_(source)


def takes_direct_copy(host: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a GPU can copy `dtype` data to or from this host tensor with nothing in between."""
    return host.dtype == dtype and host.is_contiguous() and host.is_pinned()


def _views_for(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A view of `flat` for each of `tensors`. Tensors of one shape lie together, so that one call makes all their views."""
    views, start = [flat] * len(tensors), 0
    for shape, positions in alike([tensor.shape for tensor in tensors]).items():
        stop = start + len(positions) * shape.numel()
        for position, view in zip(positions, flat[start:stop].view(len(positions), *shape).unbind()):
            views[position] = view
        start = stop
    return views
