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

from accelerate.test_utils.testing import slow

from ...harness import assert_same, launch, require_deepspeed, tiered
from .setups import ALL_SETUPS, ZERO12, Setup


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


def roll_back_the_token_schedule():
    pace = {"require_steps": 4, "seq_per_step": 2}
    schedule = {"min_value": 2, "max_value": 10, "schedule_type": "fixed_linear", "schedule_config": pace}
    options = {"enabled": True, "total_layer_num": 2, "random_ltd_layer_num": 1, "random_ltd_schedule": schedule}
    config = {"data_efficiency": {"enabled": True, "data_routing": {"enabled": True, "random_ltd": options}}}
    job = Setup("zero2", "no", ZERO12, config=config).job()
    job.train(2)
    state, tokens = job.accelerator.get_state_dict(), job.model.random_ltd_scheduler
    job.train(1)
    expected = tokens.state_dict()
    # Once at its maximum, the length no longer follows the step count.
    job.train(2)
    assert expected["current_value"] < tokens.get_current_seq() == 10
    job.accelerator.load_from_state_dict(state)
    job.train(1)
    assert_same(tokens.state_dict(), expected)


@require_deepspeed
class SchedulerTest(unittest.TestCase):
    @slow
    def test_the_schedule_of_random_token_dropping(self):
        launch(roll_back_the_token_schedule, 2)

    @tiered(["zero2_hidden_scheduler", "zero2_torch_hidden_scheduler"], quick=[])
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
