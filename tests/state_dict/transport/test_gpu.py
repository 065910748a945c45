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
What only means something on an accelerator: placement, its generator, pinned memory and device memory. Where there is no
GPU, these run on the emulated device.
"""

import dataclasses
import unittest

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accelerate.utils import RNGState, set_seed

from ..checks import Box, comparable, on_main, snapshot, tensors_of, trained
from ..harness import NUM_GPUS, ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator, on_accelerator, tiered
from ..objects.adapting import adapts, unusual_hooks
from ..resuming import check_resumes
from .device_jobs import resume_from_each_source, shrink_transfers


ENGINES = ["ddp", "fsdp2", "fsdp1", "zero2", "zero3"]
MIB = 1 << 20

VARIANTS = [
    *((engine, "plain") for engine in ["single", "ddp", "fsdp1_flat", "zero0", "zero1"]),
    *((engine, "offload") for engine in ["fsdp2", "fsdp1", "zero2", "zero3"]),
    *((engine, "fused") for engine in ["single", "fsdp2", "fsdp1", "zero2"]),
    *((engine, "capturable") for engine in ["single", "ddp", "fsdp2", "zero3"]),
]


def processes(engine):
    return 1 if engine == "single" else "all"


def follows_plain_torch(engine):
    state, oracle = comparable(snapshot(trained(engine, 3, job_options={"dropout": 0.0}))), PlainJob()
    oracle.train(3)
    assert_same([state["model"], state["optimizer"]], [oracle.model_state(), oracle.optimizer_state()], **ROUNDING)


def load_code_fetches(engine):
    # A process that reads a tensor by itself then checks in while the others wait for it.
    shrink_transfers(16, 1)
    adapts(engine)
    if engine in ("fsdp1", "zero3"):
        unusual_hooks(engine)


@dataclasses.dataclass(slots=True)
class Statistics:
    mean: torch.Tensor
    history: list


def placement(engine):
    job = trained(engine)
    accelerator, cpu = job.accelerator, torch.device("cpu")
    device = torch.empty(0, device=accelerator.device).device
    inside = Statistics(torch.ones(2, device=device), [torch.ones(3), nn.Parameter(torch.ones(4, device=device))])
    saved = Box(
        host=torch.ones(2, device=device), device=torch.ones(2), new=torch.ones(2, device=device), inside=inside
    )
    state = accelerator.get_state_dict({**job.targets, "box": saved})
    assert all(tensor.is_cpu for tensor in tensors_of(state))
    assert not state or state["box"]["inside"].mean.is_cpu
    slots = [tensor.device for tensor in tensors_of(list(job.optimizer.state.values()))]
    expected = job.train(2)

    default = device if accelerator.num_processes > 1 else cpu
    for map_location, new in [(None, default), ("cpu", cpu), ("on_device", device)]:
        job = Job(make_accelerator(engine), seed=1)
        inside = Statistics(torch.zeros(2, device=device), [torch.zeros(3)])
        box = Box(host=torch.zeros(2), device=torch.zeros(2, device=device), inside=inside)
        job.accelerator.load_from_state_dict(state, {**job.targets, "box": box}, map_location=map_location)
        inside = box.state.pop("inside")
        assert {key: tensor.device for key, tensor in box.state.items()} == {"host": cpu, "device": device, "new": new}
        assert [tensor.device for tensor in (inside.mean, *inside.history)] == [device, cpu, new]
        assert_same([inside.mean, *inside.history], [torch.ones(size) for size in (2, 3, 4)])
        assert type(inside.history[1]) is nn.Parameter and inside.history[1].requires_grad
        assert [tensor.device for tensor in tensors_of(list(job.optimizer.state.values()))] == slots
        assert job.train(2) == expected


def device_generators():
    accelerator = make_accelerator("ddp")
    torch.manual_seed(accelerator.process_index)
    # The emulated device has only its default generator.
    own = [torch.Generator(accelerator.device).manual_seed(10 + accelerator.process_index)] if NUM_GPUS else []

    def draw():
        return [torch.rand(3, device=accelerator.device, generator=source).tolist() for source in (None, *own)]

    draw()
    targets = {"rng": RNGState(), "generators": own}
    state = accelerator.get_state_dict(targets)
    expected = draw()
    set_seed(99)
    accelerator.load_from_state_dict(state, targets)
    assert draw() == expected
    return expected


def pinned_out(engine):
    job = trained(engine)
    get = job.accelerator.get_state_dict
    for form in ("full", "sharded"):
        out = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, get(job.optimizer, form=form))
        job.train(1)
        if NUM_GPUS:
            # With the stream busy, a copy that is queued but not waited for shows as the old values.
            torch.cuda._sleep(200_000_000)
        state = get(job.optimizer, form=form, out=out)
        arrived = [tensor.clone() for tensor in tensors_of(state)]
        assert [tensor.data_ptr() for tensor in tensors_of(state)] == [tensor.data_ptr() for tensor in tensors_of(out)]
        assert_same(arrived, tensors_of(get(job.optimizer, form=form)))


def _rise(device, call, *args):
    """The result of `call`, and the most device memory that it held beyond what it leaves allocated."""
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    result = call(*args)
    return result, module.max_memory_allocated(device) - module.memory_allocated(device)


def device_memory(engine):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    accelerator = make_accelerator(engine, deepspeed={"zero_optimization": buckets})
    # The emulated device is slow, and has no allocator that rounds up.
    rows, most = (8192, 128 * MIB) if NUM_GPUS else (768, 40 * MIB)
    model = nn.Linear(16384, rows)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    targets = {"model": model, "optimizer": optimizer}
    no_slots = accelerator.get_state_dict(optimizer)
    accelerator.backward(model(torch.randn(2, 16384, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()

    state, rise = _rise(accelerator.device, accelerator.get_state_dict, targets)
    assert rise <= most
    assert _rise(accelerator.device, accelerator.load_from_state_dict, state, targets)[1] <= most
    accelerator.load_from_state_dict(no_slots, optimizer)
    assert _rise(accelerator.device, accelerator.load_from_state_dict, state, targets)[1] <= most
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


@on_accelerator
class GPUTest(unittest.TestCase):
    @tiered(["single", *ENGINES], quick=[])
    def test_new_processes_resume_and_follow_plain_torch(self, engine):
        check_resumes(engine)
        launch(follows_plain_torch, processes(engine), engine)

    @tiered(VARIANTS, quick=[("zero3", "offload")])
    def test_resume_from_each_source(self, engine, variant):
        launch(resume_from_each_source, processes(engine), engine, variant)

    @tiered(["ddp", "fsdp2", "fsdp1", "zero3"], quick=[])
    def test_load_code_fetches_what_it_reads(self, engine):
        launch(load_code_fetches, 2, engine)

    @tiered(["single", *ENGINES], quick=["single"])
    def test_where_loaded_tensors_land(self, engine):
        launch(placement, processes(engine), engine)

    def test_each_process_gets_its_own_device_generators(self):
        first, *others = launch(device_generators, "all")
        assert all(a != b for other in others for a, b in zip(first, other))

    # On one process no collective drains the stream.
    @tiered(["single", *ENGINES], quick=["single"])
    def test_pinned_out_is_filled_when_the_call_returns(self, engine):
        launch(pinned_out, processes(engine), engine)

    @tiered(ENGINES, quick=[])
    def test_peak_device_memory_is_bounded(self, engine):
        launch(device_memory, "all", engine)

    @tiered(ENGINES, quick=["fsdp1"])
    @unittest.skipUnless(NUM_GPUS > 1, "test requires several GPUs")
    def test_other_processes_leave_the_first_gpu_alone(self, engine):
        launch(first_gpu_stays_free, "all", engine)
