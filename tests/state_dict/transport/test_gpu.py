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
"""What only means something on GPUs: placement, the CUDA generator, pinned memory and device memory."""

import unittest

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accelerate.utils import RNGState, set_seed

from ..checks import Box, on_main, snapshot, tensors_of, trained
from ..harness import NUM_GPUS, Job, assert_same, launch, make_accelerator, tiered


ENGINES = ["ddp", "fsdp2", "fsdp1", "zero2", "zero3"]
MIB = 1 << 20


def placement(engine):
    job = trained(engine)
    accelerator, cpu = job.accelerator, torch.device("cpu")
    device = torch.empty(0, device=accelerator.device).device
    saved = Box(host=torch.ones(2, device=device), device=torch.ones(2), new=torch.ones(2, device=device))
    state = accelerator.get_state_dict({**job.targets, "box": saved})
    assert all(tensor.is_cpu for tensor in tensors_of(state))
    slots = [tensor.device for tensor in tensors_of(list(job.optimizer.state.values()))]
    expected = job.train(2)

    default = device if accelerator.num_processes > 1 else cpu
    for map_location, new in [(None, default), ("cpu", cpu), ("on_device", device)]:
        job, box = (
            Job(make_accelerator(engine), seed=1),
            Box(host=torch.zeros(2), device=torch.zeros(2, device=device)),
        )
        job.accelerator.load_from_state_dict(state, {**job.targets, "box": box}, map_location=map_location)
        assert {key: tensor.device for key, tensor in box.state.items()} == {"host": cpu, "device": device, "new": new}
        assert [tensor.device for tensor in tensors_of(list(job.optimizer.state.values()))] == slots
        assert job.train(2) == expected


def cuda_generators():
    accelerator = make_accelerator("ddp")
    set_seed(accelerator.process_index)
    generator = torch.Generator(accelerator.device).manual_seed(10 + accelerator.process_index)

    def draw():
        return [torch.rand(3, device=accelerator.device, generator=source).tolist() for source in (None, generator)]

    draw()
    targets = {"rng": RNGState(), "generator": generator}
    state = accelerator.get_state_dict(targets)
    expected = draw()
    set_seed(99)
    accelerator.load_from_state_dict(state, targets)
    assert draw() == expected
    return expected


def pinned_out(engine, form):
    job = trained(engine)
    get = job.accelerator.get_state_dict
    out = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, get(job.optimizer, form=form))
    job.train(1)
    # With the stream busy, a copy that is queued but not waited for shows as the old values.
    torch.cuda._sleep(200_000_000)
    state = get(job.optimizer, form=form, out=out)
    arrived = [tensor.clone() for tensor in tensors_of(state)]
    assert [tensor.data_ptr() for tensor in tensors_of(state)] == [tensor.data_ptr() for tensor in tensors_of(out)]
    assert_same(arrived, tensors_of(get(job.optimizer, form=form)))


def _rise(device, call, *args):
    """The result of `call`, and the most device memory that it held beyond what it leaves allocated."""
    torch.cuda.reset_peak_memory_stats(device)
    result = call(*args)
    return result, torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def device_memory(engine):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    accelerator = make_accelerator(engine, deepspeed={"zero_optimization": buckets})
    model = nn.Linear(16384, 8192)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    targets = {"model": model, "optimizer": optimizer}
    no_slots = accelerator.get_state_dict(optimizer)
    accelerator.backward(model(torch.randn(2, 16384, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()

    state, rise = _rise(accelerator.device, accelerator.get_state_dict, targets)
    assert rise <= 128 * MIB
    assert _rise(accelerator.device, accelerator.load_from_state_dict, state, targets)[1] <= 128 * MIB
    accelerator.load_from_state_dict(no_slots, optimizer)
    assert _rise(accelerator.device, accelerator.load_from_state_dict, state, targets)[1] <= 128 * MIB
    assert_same(accelerator.get_state_dict(targets), state)


def first_gpu_stays_free(engine):
    job = trained(engine)
    accelerator = job.accelerator
    before = torch.cuda.max_memory_allocated(0), torch._C._cuda_hasPrimaryContext(0)
    targets = {**job.targets, "box": Box(tensor=torch.ones(2, device=accelerator.device))}
    state = snapshot(job, targets)
    accelerator.load_from_state_dict(accelerator.get_state_dict(targets, form="sharded"), targets)
    if accelerator.is_main_process:
        # As from a checkpoint that was written on the first GPU and read with no `map_location`.
        for key in ("model", "box"):
            state[key] = tree_map_only(torch.Tensor, torch.Tensor.cuda, state[key])
    accelerator.load_from_state_dict(on_main(accelerator, state), targets)
    if not accelerator.is_main_process:
        assert (torch.cuda.max_memory_allocated(0), torch._C._cuda_hasPrimaryContext(0)) == before


@unittest.skipUnless(NUM_GPUS, "test requires a GPU")
class GPUTest(unittest.TestCase):
    @tiered(["single", *ENGINES], quick=["single", "fsdp2"])
    def test_where_loaded_tensors_land(self, engine):
        launch(placement, 1 if engine == "single" else "all", engine, timeout=180)

    def test_each_process_gets_its_own_cuda_generators(self):
        first, *others = launch(cuda_generators, "all")
        assert all(a != b for other in others for a, b in zip(first, other))

    # On one process no collective drains the stream.
    @tiered(
        [(engine, form) for engine in ["single", *ENGINES] for form in ("full", "sharded")],
        quick=[("single", "full"), ("zero3", "sharded")],
    )
    def test_pinned_out_is_filled_when_the_call_returns(self, engine, form):
        launch(pinned_out, 1 if engine == "single" else "all", engine, form)

    @tiered(ENGINES, quick=["fsdp2"])
    def test_peak_device_memory_is_bounded(self, engine):
        launch(device_memory, "all", engine, timeout=240)

    @tiered(ENGINES, quick=["fsdp1"])
    @unittest.skipUnless(NUM_GPUS > 1, "test requires several GPUs")
    def test_other_processes_leave_the_first_gpu_alone(self, engine):
        launch(first_gpu_stays_free, "all", engine)
