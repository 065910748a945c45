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
"""Accelerate swaps the user's optimizer for CPUAdam when it is offloaded."""

import tempfile
import unittest

import torch
from parameterized import parameterized

from accelerate.test_utils.testing import slow

from ...harness import ROUNDING, PlainJob, assert_same, require_deepspeed
from .setups import (
    OFFLOAD,
    OFFLOAD_BOTH,
    ZERO3,
    ZERO12,
    Setup,
    assert_matches,
    compare_in_fp32,
    model_and_optimizer,
    through_file,
)


def save_both_ways(setup, directory):
    job = setup.job(dropout=0)
    # `load_state` cuts the user's scheduler off from an optimizer that was swapped, so keep the rate as it is.
    job.scheduler.scheduler.gamma = 1.0
    job.train(30)
    job.accelerator.save_state(directory)
    return job.accelerator.get_state_dict(), job.train(8)


def resume_both_ways(setup, directory, states):
    results = []
    for ours in (True, False):
        job = setup.job(seed=1, dropout=0)
        if ours:
            job.accelerator.load_from_state_dict(states[job.accelerator.process_index])
        else:
            job.accelerator.load_state(directory)
        results.append((job.train(8), model_and_optimizer(job)))
    return results


def partial_offload_job(setup, seed):
    job = setup.job(seed)
    placement = job.model.optimizer.subgroup_to_device
    if job.accelerator.device.type == "cpu":
        # DeepSpeed picks the optimizer by comparing with the string "cpu", which here is also the device's name.
        placement[0] = torch.device("cpu")
    return job


def resume_with_partial_offload(setup):
    job = partial_offload_job(setup, 0)
    job.train(4)
    assert job.model.optimizer.backup_optimizer.state and job.model.optimizer.optimizer.state
    state = job.accelerator.get_state_dict(all_processes=True)
    trained = [name for name, parameter in job.model.module.named_parameters() if parameter.requires_grad]
    assert {name: slots["step"] for name, slots in state["optimizers"][0]["state"].items()} == dict.fromkeys(
        trained, 4
    )
    expected = job.train(3)

    job = partial_offload_job(setup, 1)
    job.accelerator.load_from_state_dict(state)
    assert_same(job.accelerator.get_state_dict(all_processes=True), state)
    assert_same(job.train(3), expected, **ROUNDING)


def offloaded_adam(setup, checkpoint=None):
    job = setup.job(dropout=0)
    if checkpoint is None:
        job.train(3)
        return through_file({"epoch": 3, "optimizer": job.accelerator.get_state_dict(job.optimizer)})
    job.accelerator.load_from_state_dict(checkpoint["optimizer"], job.optimizer)
    return job.accelerator.get_state_dict(job.optimizer), job.train(1), job.accelerator.get_state_dict(job.optimizer)


def load_fp32_slots_for_bf16_masters(setup):
    job = setup.job()
    job.train(2)
    state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
    assert state["state"]["head.bias"]["exp_avg"].dtype == torch.float32
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state, job.optimizer)
    assert_same(job.accelerator.get_state_dict(job.optimizer, all_processes=True), state)


@slow
@require_deepspeed
class CPUAdamTest(unittest.TestCase):
    @parameterized.expand([("zero2", ZERO12, OFFLOAD), ("zero3", ZERO3, OFFLOAD_BOTH)])
    def test_resumes_exactly_as_deepspeeds_own_checkpoint_does(self, engine, wrapper, zero):
        # CPUAdam keeps a running product of the betas, which no checkpoint has. So neither resume need be exact.
        setup = Setup(engine, "no", wrapper, zero, op="CPUAdam")
        with tempfile.TemporaryDirectory() as directory:
            states, losses = zip(*setup.launch(save_both_ways, directory))
            ours, theirs = setup.launch(resume_both_ways, directory, states)[0]
        assert_same(ours[0], theirs[0])
        assert_matches(ours[1], theirs[1])
        assert_same(ours[0], losses[0], **ROUNDING)

    def test_state_agrees_with_plain_torch(self):
        Setup("zero3", "no", ZERO3, OFFLOAD_BOTH, op="CPUAdam").launch(compare_in_fp32)

    def test_partial_offload_has_the_slots_of_both_optimizers(self):
        zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
        Setup("zero3", "no", ZERO3, zero, op="CPUAdam").launch(resume_with_partial_offload)

    def test_offloaded_adam_as_the_only_target(self):
        setup = Setup("zero2", "no", ZERO12, OFFLOAD, optimizer="adam", op="CPUAdam")
        checkpoints = setup.launch(offloaded_adam)
        plain = PlainJob(optimizer="adam")
        plain.train(3)
        assert_matches(({}, checkpoints[0]["optimizer"]), ({}, plain.optimizer_state()), **ROUNDING)

        loaded, _, stepped = setup.launch(offloaded_adam, checkpoints[0])[0]
        assert_same(loaded, checkpoints[0]["optimizer"])
        fresh = PlainJob(optimizer="adam")
        fresh.optimizer.load_state_dict(plain.optimizer.state_dict())
        fresh.train(1)
        assert_same(stepped["state"], fresh.optimizer_state()["state"], **ROUNDING)

    def test_cpu_adam_keeps_fp32_slots_for_bf16_masters(self):
        config = {"bf16": {"bf16_master_weights_and_grads": True}}
        Setup("zero2", "bf16", ZERO12, OFFLOAD, config, op="CPUAdam").launch(load_fp32_slots_for_bf16_masters)
