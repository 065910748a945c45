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
"""Loading into a job that is under way."""

import copy
import unittest

from accelerate.test_utils.testing import slow

from ..checks import snapshot, trained
from ..harness import Job, assert_same, launch, make_accelerator, tiered


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]


def rollback(engine):
    job = trained(engine)
    state = job.accelerator.get_state_dict()
    pristine = copy.deepcopy(state)
    expected = job.train(3)
    for _ in range(3):
        job.accelerator.load_from_state_dict(state)
        assert job.train(3) == expected
    assert_same(state, pristine)


def pending_gradients():
    state = snapshot(trained("fsdp2"))
    job = Job(make_accelerator("fsdp2"), seed=1)
    job.accelerator.backward(job.model(job.local_batch(0)))
    job.accelerator.load_from_state_dict(state, job.targets)
    assert_same(snapshot(job), state)


class RollbackTest(unittest.TestCase):
    @tiered(ENGINES, quick=["fsdp1"])
    def test_rollback(self, engine):
        launch(rollback, 2, engine)

    @slow
    def test_fresh_optimizer_with_pending_gradients(self):
        launch(pending_gradients, 2)
