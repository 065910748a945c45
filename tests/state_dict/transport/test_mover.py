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
"""Boxes move between processes in bounded buckets."""

import unittest

import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate.state_dict.geometry.boxes import alike
from accelerate.state_dict.geometry.shard import whole_shard
from accelerate.state_dict.transport.comm import BUCKET_BYTES
from accelerate.state_dict.transport.plan import in_rounds
from accelerate.state_dict.transport.runtime import Runtime

from ..geometry.strategies import quick
from ..harness import assert_same, launch, make_accelerator, on_accelerator


def send_columns():
    """Each process sends one column, which is not contiguous and takes two buckets, and the main process casts it."""
    accelerator = make_accelerator("ddp")
    rank, size, rows = accelerator.process_index, accelerator.num_processes, BUCKET_BYTES // 4 + 5
    runtime = Runtime.of_process(accelerator.device, rank, size)
    runtime.comm.arrive("test", None)
    mover, values = runtime.mover(), torch.arange(float(rows * size)).view(rows, size)
    own, result = whole_shard(values.to(accelerator.device)), whole_shard(torch.zeros(rows, size, dtype=torch.float64))
    columns = [(((0, i), (rows, 1)),) for i in range(size)]
    if rank:
        mover.run([mover.send([(own, columns[rank], torch.float32)], 0)])
    else:
        streams = [mover.receive([(result, columns[peer], torch.float32)], peer) for peer in range(1, size)]
        mover.run(streams, copies=[((result, own), columns[0], torch.float32)])
        assert_same(result.views[0], values.double())
    assert runtime.comm.all_gather(b"x" * rank) == [b"x" * i for i in range(size)]
    runtime.comm.leave()


class MoverTest(unittest.TestCase):
    def test_boxes_arrive(self):
        launch(send_columns, 3)

    @on_accelerator
    def test_boxes_arrive_from_a_device(self):
        launch(send_columns, 2)


@quick
@given(st.lists(st.integers(0, 9), max_size=60), st.integers(0, 12), st.integers(0, 40))
def test_rounds_have_each_tensor_once_and_fit(sizes, small, room):
    groups = alike(sizes)
    rounds = in_rounds(zip(groups.values(), groups), small, room)
    assert sorted(i for runs in rounds for _, run in runs for i in run) == list(range(len(sizes)))
    for runs in rounds:
        assert all(sizes[i] == list(groups)[group] for group, run in runs for i in run)
        stacked = [sizes[i] for _, run in runs for i in run if len(run) > 1]
        assert sum(stacked) <= room and all(0 < size <= small for size in stacked)
    assert len(rounds) <= 1 + sum(size for size in sizes if size <= small) / max(room - 2 * 9, 1)
