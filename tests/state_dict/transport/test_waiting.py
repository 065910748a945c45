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
"""A job that is slow, large or being debugged, and in which nothing is wrong."""

import itertools
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from accelerate.state_dict.engines import runtime_for
from accelerate.state_dict.errors import ProcessLostError
from accelerate.state_dict.geometry.shard import Shard
from accelerate.state_dict.transport import rendezvous
from accelerate.state_dict.transport.comm import BUCKET_BYTES
from accelerate.test_utils.testing import slow

from ..checks import on_main, snapshot, trained
from ..harness import NUM_GPUS, assert_same, launch, make_accelerator


# NCCL takes seconds to connect a pair of processes, and its watchdog ends a job that overruns.
TIMEOUT = 20 if NUM_GPUS else 3


def slow_source():
    accelerator = make_accelerator("fsdp2")
    # One tensor, of which each process has four buckets.
    weight = torch.arange(3 * BUCKET_BYTES, dtype=torch.int32).view(3072, -1)
    model = nn.Linear(weight.shape[1], len(weight), bias=False)
    model, state = accelerator.prepare(model), {"weight": weight.view(torch.float32)}
    accelerator.wait_for_everyone()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))
    view = Shard.view

    def slow_view(shard, box):
        # Only the whole tensor is slow, as a mapped file would be. Four buckets take longer than the timeout.
        time.sleep(0.3 * TIMEOUT * (shard.is_whole and accelerator.is_main_process))
        return view(shard, box)

    with mock.patch.object(Shard, "view", slow_view):
        for given in (on_main(accelerator, state), state):
            model.weight.data.zero_()
            accelerator.load_from_state_dict(given, model)
            assert_same(model.weight.to_local(), state["weight"].chunk(3)[accelerator.process_index])
        assert_same(accelerator.get_state_dict(model, form="full"), on_main(accelerator, state) or {})


def in_debug_mode():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    job = trained("fsdp2", steps=1)
    state, expected = snapshot(job), job.train(1)
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets)
    assert job.train(1) == expected


def blobs():
    comm = runtime_for(make_accelerator("ddp")).comm
    comm.arrive("test", None)
    comm.chunk_bytes = 16
    for lengths in [(0, 0, 0), (5, 0, 43), (16, 17, 1)]:
        each = [bytes(range(255 - rank, 255 - rank - length, -1)) for rank, length in enumerate(lengths)]
        assert comm.all_gather(each[comm.rank]) == each
        assert comm.gather(each[comm.rank]) == ([] if comm.rank else each)
        assert comm.scatter([] if comm.rank else each) == each[comm.rank]
        assert comm.broadcast(each[comm.rank]) == each[0]
    # As on a device, where they all go through this.
    comm.scratch = torch.empty(4, dtype=torch.int32)
    assert comm.maximum([i * (i % 3 == comm.rank) for i in range(10)]) == list(range(10))


class CountingStore:
    """Counts the times that anyone asks after a single process."""

    def __init__(self):
        self.store, self.asked = dist.HashStore(), []

    def __getattr__(self, name):
        return getattr(self.store, name)

    def check(self, keys):
        self.asked += [key for key in keys if "/arrived/" in key or "/alive/" in key]
        return self.store.check(keys)


class SleepClock(threading.local):
    """Counts only a thread's own sleeps, so a pause of the whole process, as for a garbage collection, ends no wait."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        seconds = max(seconds, 0.001)
        self.now += seconds
        time.sleep(seconds)


class WaitingTest(unittest.TestCase):
    @slow
    def test_transfer_may_take_longer_than_the_timeout(self):
        launch(slow_source, 3)

    @slow
    def test_torchs_debug_mode(self):
        launch(in_debug_mode, 3)

    def test_blobs_that_span_chunks(self):
        launch(blobs, 3)

    @mock.patch.multiple(rendezvous, PATIENCE=0.2, ROLL_CALL=0.5, _calls=itertools.repeat(0), time=SleepClock())
    def test_one_process_finds_out_who_is_absent(self):
        store, size = CountingStore(), 16

        def without_the_main_process(rank):
            waiting = rendezvous.Rendezvous(store, rank, size, "load_from_state_dict")
            with self.assertRaisesRegex(ProcessLostError, "has not been called on process 0. "):
                waiting.arrive(0.5, None)
            return waiting.roll_call()

        with self.assertLogs(rendezvous.logger) as logs, ThreadPoolExecutor(size) as threads:
            (message,) = set(threads.map(without_the_main_process, range(1, size)))
        assert "lost process 0." in message and len(logs.output) == 1
        # For the warning, the error and the roll call.
        assert len(store.asked) == 3 * size
