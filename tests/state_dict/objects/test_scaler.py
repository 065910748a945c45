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
"""The gradient scaler of fp16 training."""

import unittest

from ..harness import Job, launch, make_accelerator, tiered
from ..resuming import assert_resumes


def overflow(engine):
    def build(seed):
        job = Job(make_accelerator(engine, mixed_precision="fp16"), seed=seed)
        train = job.train

        def train_with_overflow(steps):
            losses = train(steps - 1)
            handle = job.model.register_forward_hook(lambda module, args, loss: loss * 1e30)
            train(1)
            handle.remove()
            assert job.optimizer.step_was_skipped
            return losses

        job.train = train_with_overflow
        return job

    assert_resumes(build)


class ScalerTest(unittest.TestCase):
    @tiered(["ddp", "fsdp2"], quick=["fsdp2"])
    def test_step_that_overflowed(self, engine):
        launch(overflow, 2, engine)
