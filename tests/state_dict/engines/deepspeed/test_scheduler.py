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

import unittest
import warnings

import pytest

from ...harness import (
    launch,
    require_deepspeed,
    tiered,
)
from .setups import (
    ALL_SETUPS,
)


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


def scheduler_ticks(setup, state=None):
    job = setup.job()
    if state is None:
        return job.accelerator.get_state_dict({"scheduler": job.scheduler})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        job.accelerator.load_from_state_dict(state, {"scheduler": job.scheduler})


@require_deepspeed
class SchedulerTest(unittest.TestCase):
    @tiered(["zero2_hidden_scheduler", "zero2_torch_hidden_scheduler"], quick=["zero2_torch_hidden_scheduler"])
    def test_a_scheduler_that_only_the_engine_has_is_not_lost_silently(self, name):
        ALL_SETUPS[name].launch(load_without_hidden_scheduler)

    @tiered(["zero2_from_config", "zero2_torch_from_config"], quick=["zero2_torch_from_config"])
    def test_the_engines_scheduler_keeps_its_pace_on_another_process_count(self, name):
        setup = ALL_SETUPS[name]
        launch(scheduler_ticks, 1, setup, setup.launch(scheduler_ticks)[0])
