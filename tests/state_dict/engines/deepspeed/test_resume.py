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
"""DeepSpeed's stages, wrappers and precisions: each resumes exactly."""

import copy
import unittest

from ...harness import assert_same, require_deepspeed, tiered
from .setups import ALL_SETUPS, ONE_OF_EACH_WRAPPER, SETUPS, evaluate, finish, through_file


def train_through(setup, form):
    job = setup.job()
    job.train(4)
    return through_file(job.accelerator.get_state_dict(form=form)), finish(job)


def resume(setup, states):
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(states[job.accelerator.process_index])
    return finish(job)


def train_without_taking_state(setup):
    job = setup.job()
    job.train(4)
    return finish(job)


def roll_back(setup, steps_before):
    job = setup.job()
    job.train(steps_before)
    state = job.accelerator.get_state_dict(all_processes=True)
    kept = copy.deepcopy(state)
    first = evaluate(job), finish(job)
    # Leaves parameters gathered under ZeRO-3.
    evaluate(job)
    job.accelerator.load_from_state_dict(state)
    assert_same((evaluate(job), finish(job)), first)
    assert_same(state, kept)


@require_deepspeed
class ResumeTest(unittest.TestCase):
    def assert_resumes(self, setup, form):
        states, expected = zip(*setup.launch(train_through, form))
        assert_same(setup.launch(resume, states), list(expected))

    # The others resume in new processes from the sharded form, and roll back to the full one.
    @tiered([name for name in ALL_SETUPS if name not in ONE_OF_EACH_WRAPPER], quick=["zero0_bf16", "zero3_offload"])
    def test_new_processes_resume_bit_for_bit(self, name):
        self.assert_resumes(ALL_SETUPS[name], "full")

    @tiered([*ONE_OF_EACH_WRAPPER, "zero2_round_robin", "zero3_sub_groups"], quick=["zero3_sub_groups"])
    def test_sharded_form_resumes_bit_for_bit(self, name):
        self.assert_resumes(SETUPS[name], "sharded")

    @tiered(["zero2_fp16", "zero3_fp16"], quick=[])
    def test_taking_state_does_not_change_the_run(self, name):
        results = [result for _, result in SETUPS[name].launch(train_through, "full")]
        assert_same(results, SETUPS[name].launch(train_without_taking_state))

    @tiered([*ONE_OF_EACH_WRAPPER, "zero3", "zero3_offload", "zero3_hpz", "zero3_one_process"], quick=["zero3_fp16"])
    def test_rollback_after_a_no_grad_forward(self, name):
        SETUPS[name].launch(roll_back, 2)

    @tiered(["zero1_fp32_gradients", "zero2_fp16", "zero3_fp16"], quick=[])
    def test_rollback_to_a_fresh_optimizer(self, name):
        SETUPS[name].launch(roll_back, 0)
