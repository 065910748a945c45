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
"""The scheduler of the DeepSpeed config, which the engine owns and steps."""

import math
import unittest
import warnings

import pytest

from ...harness import assert_same, launch, require_deepspeed, tiered
from .setups import ALL_SETUPS


def load_without_hidden_scheduler(setup):
    job = setup.job()
    job.train(1)
    state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
    extras = state["_accelerate"]["deepspeed"]
    assert extras["lr_scheduler"] == {"class": "WarmupLR", "state": {"last_batch_iteration": 0}}
    extras["lr_scheduler"]["class"] = "OneCycle"
    with pytest.raises(ValueError, match="had the scheduler `OneCycle`"):
        job.accelerator.load_from_state_dict(state, job.optimizer)
    del extras["lr_scheduler"]
    with pytest.warns(UserWarning, match="no position for the `WarmupLR`"):
        job.accelerator.load_from_state_dict(state, job.optimizer)


def rates_after_each(job, steps):
    rates = []
    for _ in range(steps):
        job.train(1)
        rates.append(job.optimizer.param_groups[0]["lr"])
    return rates


def start_schedule(setup):
    job = setup.job()
    return rates_after_each(job, 3), job.accelerator.get_state_dict({"scheduler": job.scheduler})


def continue_schedule(setup, state):
    job = setup.job(seed=1)
    with warnings.catch_warnings():
        # A scheduler that Accelerate steps would warn here that its pace has changed.
        warnings.simplefilter("error")
        job.accelerator.load_from_state_dict(state, {"scheduler": job.scheduler})
    return rates_after_each(job, 4)


@require_deepspeed
class SchedulerTest(unittest.TestCase):
    @tiered(["zero2_hidden_scheduler", "zero2_torch_hidden_scheduler"], quick=["zero2_torch_hidden_scheduler"])
    def test_a_scheduler_that_only_the_engine_has_is_not_lost_silently(self, name):
        ALL_SETUPS[name].launch(load_without_hidden_scheduler)

    @tiered(["zero2_from_config", "zero2_torch_from_config"], quick=["zero2_torch_from_config"])
    def test_the_engines_scheduler_keeps_its_pace_on_another_process_count(self, name):
        setup = ALL_SETUPS[name]
        before, state = setup.launch(start_schedule)[0]
        (after,) = launch(continue_schedule, 1, setup, state)
        # WarmupLR's formula, with one tick for each optimizer step on two processes and on one.
        warmup = setup.config["scheduler"]["params"]
        expected = [warmup["warmup_max_lr"] * math.log(step, warmup["warmup_num_steps"]) for step in range(1, 8)]
        assert_same(before + after, expected, rtol=1e-12)
