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
"""Adafactor's state on flat partitions belongs to no parameter, and still resumes on the same set-up."""

import unittest

import torch

from ..checks import assert_raises_everywhere
from ..harness import assert_same, launch
from .jobs import Net, QuantizedJob


def resume():
    def job_on(engine, seed):
        return QuantizedJob(engine, Net, torch.optim.Adafactor, seed)

    job = job_on("fsdp1", 0)
    job.train(range(2))
    assert_raises_everywhere(NotImplementedError, "cannot be put together by name.*form='sharded'", job.get)
    state, expected = job.get(form="sharded"), job.train(range(2, 4))
    job = job_on("fsdp1", 1)
    job.load(state)
    assert_same(job.train(range(2, 4)), expected)
    assert_raises_everywhere(ValueError, "bound to the partitioning that saved it", job_on("ddp", 1).load, state)


class FloorTest(unittest.TestCase):
    def test_resumes_only_on_the_same_setup(self):
        launch(resume, 2)
