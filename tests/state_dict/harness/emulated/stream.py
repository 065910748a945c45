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
"""The device's one stream. It is as late as CUDA's may be: queued work is only done when the host waits for it."""

import contextlib
import itertools
from collections import deque

import torch


_queue = deque()
_tickets = itertools.count()
# Races are noted and not raised, because the code under test would catch an exception.
races = []
# Collectives and messages that nobody has waited for.
unfinished = set()
is_lazy = False


def enqueue(action):
    _queue.append((next(_tickets), action))
    if not is_lazy:
        synchronize()


def synchronize(device=None):
    Event().record().synchronize()


def guard(tensor, name):
    """Returns a function that notes a race if the host tensor `tensor` has changed since now."""

    def read():
        return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)

    def check():
        if is_lazy and not torch.equal(before, read()):
            races.append(f"{name} changed while it was being read")

    before = read()
    return check


@contextlib.contextmanager
def watched():
    """
    The stream is lazy in this block, which fails if it races or leaves work behind. Outside it copies are done at once,
    because DeepSpeed, which takes the device for a kind of CPU, never waits for its own.
    """
    global is_lazy
    races.clear()
    unfinished.clear()
    is_lazy = True
    try:
        yield
        assert not races, races
        assert not _queue and not unfinished, "The call returned without waiting for the device"
    finally:
        is_lazy = False
        synchronize()


class Event:
    def __init__(self, *args, **kwargs):
        self.ticket = -1

    def record(self, stream=None):
        self.ticket = next(_tickets)
        return self

    def query(self):
        return not _queue or _queue[0][0] > self.ticket

    def synchronize(self):
        while not self.query():
            _queue.popleft()[1]()

    def wait(self, stream=None):
        """Orders streams, and there is only one."""


class Stream(contextlib.nullcontext):
    stream_id = device_index = device_type = 0
    synchronize = staticmethod(synchronize)
    wait_stream = wait_event = Event.wait

    def __init__(self, *args, **kwargs):
        super().__init__()

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        return (event or Event()).record()
