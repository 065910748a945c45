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
"""DeepSpeed's own loss scale and counters, which travel with the optimizer's state."""

import math
import unittest

from accelerate.test_utils.testing import slow

from ...harness import assert_same, require_deepspeed, tiered
from .setups import SETUPS, ZERO12, Setup, finish


def overflow(job):
    job.accelerator.backward(job.model(job.local_batch(0)) * math.inf)
    assert job.optimizer.step_was_skipped


def after_an_overflow(job):
    scaler = getattr(job.model.optimizer, "loss_scaler", None) or job.model.optimizer.loss_scale_config
    skipped = job.optimizer.step_was_skipped
    # The hysteresis is used up, so a second overflow halves the scale. It doubles again after three more steps.
    overflow(job)
    scales = [float(scaler.cur_scale)]
    for _ in range(5):
        job.train(1)
        scales.append(float(scaler.cur_scale))
    return skipped, scales, finish(job)


def overflow_and_resume(setup):
    job = setup.job()
    job.train(5)
    overflow(job)
    state = job.accelerator.get_state_dict()
    expected = after_an_overflow(job)
    assert expected[1] == [256.0, 256.0, 256.0, 256.0, 512.0, 512.0]

    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state)
    assert_same(after_an_overflow(job), expected)
    return state


def load_loss_scale(setup, state):
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state["optimizers"][0], job.optimizer)
    return job.model.optimizer.loss_scale


@require_deepspeed
class LossScaleTest(unittest.TestCase):
    @tiered(["zero0_fp16", "zero0_fused_fp16", "zero2_fp16", "zero3_fp16"], quick=["zero2_fp16"])
    def test_resume_after_an_overflowed_step(self, name):
        state = SETUPS[name].launch(overflow_and_resume)[0]
        extras = {
            "global_steps": 6,
            "global_samples": 12,
            "skipped_steps": 1,
            "micro_steps": 6,
            "overflow": True,
            "loss_scaler": {"cur_scale": 512.0, "cur_iter": 6, "last_overflow_iter": 5, "cur_hysteresis": 1},
        }
        assert_same(state["optimizers"][0]["_accelerate"]["deepspeed"], extras)

    @slow
    def test_only_a_dynamic_scale_takes_the_saved_one(self):
        state = SETUPS["zero0_fp16"].launch(overflow_and_resume)[0]
        static = Setup("zero2", "fp16", ZERO12, config={"fp16": {"loss_scale": 64}})
        for setup, scale in [(SETUPS["zero3_fp16"], 512), (static, 64), (SETUPS["zero2_bf16"], 1)]:
            assert setup.launch(load_loss_scale, state) == [scale, scale]
