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
"""The backend "strict": gloo underneath, with the rules of NCCL."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from . import stream
from .device import DEVICE, memory, on_host


class Work(dist.Work):
    def __init__(self, finish, result):
        super().__init__()
        self.finish, self.tensors = finish, result
        stream.unfinished.add(id(self))

    def wait(self, timeout=None):
        finish, self.finish = self.finish, None
        if finish:
            stream.unfinished.discard(id(self))
            finish()
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.tensors)
        return future


class StrictGroup(dist.ProcessGroup):
    """Takes only contiguous tensors on the device. Until `wait`, they must not change, and nothing has arrived."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        # NCCL would keep buffers for each of these `(sender, receiver)`. The value says whether torch's cache held
        # memory at their first message.
        self.pairs = {}
        # The operations on host tensors, which a job with "cpu:gloo" in its backend may run.
        self.on_host = []

    @property
    def _device_types(self):
        if self not in dist.distributed_c10d._world.pg_backend_config:
            # torch asks while it builds the group, and attaches no flight recorder to one without devices.
            return []
        return [torch.device("cpu"), DEVICE] if "cpu:" in dist.get_backend_config(self) else [DEVICE]

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return "strict"

    def _get_backend(self, device):
        return self.gloo

    def _run(self, name, reads, writes, *args, pairs=(), at_once=True):
        """Calls gloo's method `name` with `args`, in which each tensor is replaced by a private copy on the host."""
        reads, writes = tree_leaves(reads), tree_leaves(writes)
        tensors = {id(tensor): tensor for tensor in reads + writes}
        for tensor in tensors.values():
            if tensor.device not in self._device_types:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        if any(tensor.is_cpu for tensor in tensors.values()):
            self.on_host.append(name)
        else:
            self.pairs = {**dict.fromkeys(pairs, memory.has_cache), **self.pairs}
        copies = {key: on_host(tensor).clone() for key, tensor in tensors.items()}
        guards = [stream.guard(on_host(tensor), f"The buffer of a {name}") for tensor in tensors.values()]
        work = getattr(self.gloo, name)(*tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], args))

        def finish():
            work.wait()
            for guard in guards:
                guard()
            for tensor in writes:
                on_host(tensor).copy_(copies[id(tensor)])

        posted = Work(finish, writes)
        if at_once:
            posted.wait()
        return posted

    def _others(self, root):
        """The processes that this one talks to in a gather or scatter, which NCCL makes of sends and receives."""
        return set(range(self.size())) - {root} if self.rank() == root else {self.rank()}

    def send(self, tensors, peer, tag):
        return self._run("send", tensors, [], tensors, peer, tag, pairs=[(self.rank(), peer)], at_once=False)

    def recv(self, tensors, peer, tag):
        return self._run("recv", [], tensors, tensors, peer, tag, pairs=[(peer, self.rank())], at_once=False)

    def broadcast(self, tensors, options):
        writes = [] if options.rootRank == self.rank() else tensors
        return self._run("broadcast", tensors, writes, tensors, options, at_once=False)

    def allreduce(self, tensors, options=None):
        return self._run("allreduce", tensors, tensors, tensors, options or dist.AllreduceOptions(), at_once=False)

    def gather(self, outputs, inputs, options):
        pairs = [(rank, options.rootRank) for rank in self._others(options.rootRank)]
        return self._run("gather", inputs, outputs, outputs, inputs, options, pairs=pairs)

    def scatter(self, outputs, inputs, options):
        pairs = [(options.rootRank, rank) for rank in self._others(options.rootRank)]
        return self._run("scatter", inputs, outputs, outputs, inputs, options, pairs=pairs)

    def allgather(self, outputs, inputs, options=None):
        return self._run("allgather", inputs, outputs, outputs, inputs)

    def all_gather_single(self, output, tensor, options=None):
        return self._run("_allgather_base", tensor, output, output, tensor)

    def all_gather_single_coalesced(self, outputs, inputs, options=None):
        """What `DTensor.full_tensor` calls."""
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs)][-1]

    def reduce_scatter_single(self, output, tensor, options):
        return self._run("_reduce_scatter_base", tensor, output, output, tensor, options)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def barrier(self, opts=None):
        return self.gloo.barrier()


dist.Backend.register_backend("strict", StrictGroup, devices=[DEVICE.type])
