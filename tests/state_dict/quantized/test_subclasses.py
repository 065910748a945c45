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
"""torchao's quantized weights and low-bit slots, in the full form."""

import unittest

from accelerate.test_utils.testing import require_torchao

from ..harness import launch, tiered
from .jobs import Net, check_follows_plain_torch, int8_frozen, low_bit


def follows_plain_torch(engine):
    check_follows_plain_torch(engine, Net, low_bit())
    check_follows_plain_torch("ddp", int8_frozen, low_bit())


@require_torchao
class SubclassTest(unittest.TestCase):
    @tiered(["ddp", "fsdp2"], quick=["fsdp2"])
    def test_follows_plain_torch(self, engine):
        launch(follows_plain_torch, 2, engine)
