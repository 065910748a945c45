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
"""Resumes a job from states in pageable, pinned and device memory, on GPUs or on the emulated device."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from accelerate.state_dict.transport import comm, group, mover, plan

from ..checks import on_main, snapshot, tensors_of
from ..harness import Job, assert_same, make_accelerator


_TO_CPU = {"device": "cpu"}

OFFLOAD = {
    "fsdp": {"cpu_offload": True},
    "deepspeed": {
        "zero_optimization": {"offload_optimizer": _TO_CPU, "offload_param": _TO_CPU},
        # CPUAdam would have to be compiled.
        "zero_force_ds_cpu_optimizer": False,
    },
}


def shrink_transfers(bucket_bytes, buckets_per_round):
    """A small job then takes many buckets, stacks and rounds, as a large one does."""
    comm.BUCKET_BYTES = mover.BUCKET_BYTES = plan.BUCKET_BYTES = bucket_bytes
    mover.FEW_BYTES, plan._TENSORS_IN_A_ROUND = bucket_bytes // 8, 8
    group.buckets_per_round = lambda timeout: buckets_per_round


def resume_from_each_source(engine, variant="plain"):
    shrink_transfers(512, 10)
    options = OFFLOAD if variant == "offload" else {}
    optimizer = functools.partial(torch.optim.AdamW, **{variant: True} if variant in ("fused", "capturable") else {})

    def build(seed):
        precision = "bf16" if engine.startswith("zero") else "no"
        return Job(make_accelerator(engine, precision, **options), seed, optimizer)

    def slot_devices(job):
        return sorted(str(tensor.device) for tensor in tensors_of(list(job.optimizer.state.values())))

    job = build(0)
    job.train(2)
    full, sharded = snapshot(job), job.accelerator.get_state_dict(job.targets, form="sharded")
    expected = slot_devices(job), job.train(2), snapshot(job)
    pinned = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, full)
    on_device = tree_map_only(torch.Tensor, lambda tensor: tensor.to(job.accelerator.device), full)
    from_main = [on_main(job.accelerator, state) for state in (full, pinned, on_device)]
    for i, state in enumerate([*from_main, pinned, sharded]):
        # Some go into a new job, and the others into one that has trained further.
        job = job if i % 3 else build(1)
        job.accelerator.load_from_state_dict(state, job.targets, map_location=["cpu", "on_device"][i % 2])
        assert_same((slot_devices(job), job.train(2)), expected[:2])
    assert_same(snapshot(job), expected[2])
