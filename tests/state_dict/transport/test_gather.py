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
"""Nested state goes to the main process and back, and a failure on one process is raised on all."""

import unittest

import pytest
import torch

from accelerate.state_dict.geometry.shard import SavedTensor, Shard, whole_shard
from accelerate.state_dict.transport.call import Call
from accelerate.state_dict.transport.deliver import plan_deliveries
from accelerate.state_dict.transport.gather import gather, merge_keys
from accelerate.state_dict.transport.runtime import Runtime

from ..harness import assert_same, launch, make_accelerator


def open_call():
    accelerator = make_accelerator("ddp")
    call = Call(Runtime.of_process(accelerator.device, accelerator.process_index, accelerator.num_processes), "test")
    with call.opening():
        pass
    return call


def row_of(tensor, row):
    return Shard(tuple(tensor.shape), tensor.dtype, (((row, 0), (1, tensor.shape[1])),), (tensor[row : row + 1],))


def there_and_back():
    call = open_call()
    rank, size = call.comm.rank, call.comm.size
    # The small ones are alike, and so travel in a stack.
    tensors = [torch.arange(size * width).view(size, width) + i for i, width in enumerate([3, 3, 3, 100_000])]
    described = {"rows": [row_of(tensor, rank) for tensor in tensors], rank: whole_shard(torch.tensor(rank)), "n": 7}
    merge_keys(call, [described], to_all=False)
    expected = {"rows": tensors, "n": 7, **{i: torch.tensor(i) for i in range(size)}}
    assert_same(gather(described, call, all_processes=False, out=None)[0], {} if rank else expected)
    assert_same(gather(described, call, all_processes=True, out=None)[0], expected)

    wholes, blanks = list(map(whole_shard, tensors)), list(map(torch.zeros_like, tensors))
    saved = [SavedTensor(w.shape, w.dtype, i, None, w.boxes, () if rank else w.views) for i, w in enumerate(wholes)]
    reads = [(each, row_of(blank, rank)) for each, blank in zip(saved, blanks)]
    (deliver,) = plan_deliveries([reads], saved, True, call, call.runtime.mover())
    with call.step():
        deliver()
    for blank, tensor in zip(blanks, tensors):
        assert_same(blank, tensor * (torch.arange(size) == rank)[:, None])


def failures():
    call = open_call()
    with pytest.raises(ValueError, match="On process 1: only here"), call.step():
        if call.comm.rank == 1:
            raise ValueError("only here")
    with pytest.raises(RuntimeError, match="w: the processes' parts of this tensor do not add up"):
        gather({"w": row_of(torch.ones(2, 2), 0)}, open_call(), all_processes=False, out=None)


class GatherTest(unittest.TestCase):
    def test_there_and_back(self):
        launch(there_and_back, 3)

    def test_failures_are_raised_everywhere(self):
        launch(failures, 2)
