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
"""What a transfer costs, counted and not timed."""

import unittest

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from accelerate.state_dict.transport.comm import BUCKET_BYTES

from ..checks import tensors_of
from ..harness import NUM_GPUS, HostPeak, assert_same, launch, make_accelerator, require_peak_memory, tiered


ENGINES = ["fsdp2", "fsdp1", "zero2", "zero3"]
MIB = 1 << 20


class Weights(nn.Module):
    def __init__(self, count, elements):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(elements // count) for _ in range(count))

    def forward(self, x):
        return sum((weight * x).square().sum() for weight in self.weights)


def stepped(engine, count, elements):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    accelerator = make_accelerator(engine, deepspeed={"zero_optimization": buckets})
    model = nn.Sequential(Weights(count, elements))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones((), device=accelerator.device)))
    optimizer.step()
    optimizer.zero_grad()
    return accelerator, {"model": model, "optimizer": optimizer}


def operations(call, *args, **kwargs):
    """The result of `call`, and every operation that it gave to the process group, as torch's profiler saw them."""
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        result = call(*args, **kwargs)
    names = [event.name() for event in seen.profiler.kineto_results.events()]
    return result, [name for name in names if name.startswith("c10d::")]


def messages(engine):
    def count(tensors, elements):
        accelerator, targets = stepped(engine, tensors, elements)
        state, getting = operations(accelerator.get_state_dict, targets)
        _, loading = operations(accelerator.load_from_state_dict, state, targets)
        _, sharded = operations(accelerator.get_state_dict, targets, form="sharded")
        assert not {"c10d::send", "c10d::recv_"} & set(sharded)
        return len(getting), len(loading), len(sharded)

    # A job's first call has one more collective.
    make_accelerator(engine).get_state_dict({"step": 0})
    # Every piece is too small for a message of its own.
    few, many, heavy = count(20, 40_000), count(200, 40_000), count(200, 8_000_000)
    assert many == few, "Ten times the tensors, in the same bytes"
    buckets = 3 * 4 * 8_000_000 // 2 / BUCKET_BYTES
    assert buckets - 1 <= heavy[0] - many[0] <= buckets + 1
    assert buckets - 2 <= heavy[1] - many[1] <= buckets + 2
    assert heavy[2] == few[2]

    # Small tensors take several rounds, whose number follows the bytes too.
    assert count(400, 800_000) == count(800, 800_000)


def _rise(call, *args, **kwargs):
    """The result of `call`, and how far this process's memory rose during it."""
    peak = HostPeak()
    return call(*args, **kwargs), peak.rise()


def host_memory(engine):
    accelerator, targets = stepped(engine, 1, 80 * MIB)
    state, rise = _rise(accelerator.get_state_dict, targets)
    assert rise - sum(tensor.nbytes for tensor in tensors_of(state)) <= 128 * MIB
    assert _rise(accelerator.load_from_state_dict, state, targets)[1] <= 128 * MIB
    again, rise = _rise(accelerator.get_state_dict, targets, out=state)
    assert rise <= 128 * MIB
    assert_same([tensor.data_ptr() for tensor in tensors_of(again)], [t.data_ptr() for t in tensors_of(state)])


def reuse(engine, form):
    accelerator, targets = stepped(engine, 200, 200_000)
    out = accelerator.get_state_dict(targets, form=form)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        accelerator.get_state_dict(targets, form=form, out=out)
    # The collectives' few numbers are all that is allocated.
    assert sum(max(event.self_cpu_memory_usage, 0) for event in seen.events()) < 1000


class TransferTest(unittest.TestCase):
    @tiered(
        [("single", "full"), *((engine, "sharded") for engine in ENGINES)],
        quick=[("fsdp1", "sharded")],
    )
    @unittest.skipIf(NUM_GPUS, "on a GPU, copies go through buckets")
    def test_a_snapshot_into_out_that_sends_nothing_allocates_nothing(self, engine, form):
        launch(reuse, 1 if engine == "single" else 2, engine, form)

    @tiered(ENGINES, quick=["zero2"])
    def test_messages_follow_bytes_and_not_tensors(self, engine):
        launch(messages, 2, engine)

    @tiered(["fsdp2", "zero3"], quick=[])
    @require_peak_memory
    def test_one_large_tensor_takes_bounded_memory(self, engine):
        launch(host_memory, 2, engine)
