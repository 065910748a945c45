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
"""A job that stops and goes on in new processes, against one that never stopped. These engines keep tensors whole."""

import unittest

from ..harness import tiered
from ..resuming import CASES, check_follows_plain_torch, check_model_call_is_stock, check_resumes


ENGINES = ["single", "ddp"]


class ResumeTest(unittest.TestCase):
    @tiered(
        [(engine, case) for engine in ENGINES for case in CASES],
        quick=[("single", "fresh"), ("ddp", "fp16_accumulation")],
    )
    def test_later_losses_are_identical(self, engine, case):
        check_resumes(engine, **CASES[case])

    @tiered(ENGINES, quick=["ddp"])
    def test_state_is_that_of_plain_torch(self, engine):
        check_follows_plain_torch(engine)

    @tiered([(engine, compile) for engine in ENGINES for compile in (False, True)], quick=[("ddp", False)])
    def test_model_call_is_unchanged(self, engine, compile):
        check_model_call_is_stock(engine, compile)
