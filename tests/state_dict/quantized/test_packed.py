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
"""The packed weights of bitsandbytes load together with their scales."""

import unittest
from functools import partial

import torch

from accelerate.utils import is_bnb_available

from ..harness import launch
from .jobs import Net, check_follows_plain_torch


def four_bit(storage=torch.uint8, **options):
    from bitsandbytes.nn import Linear4bit

    # Moving a layer is what quantizes it.
    return Net(partial(Linear4bit, **{"quant_type": "nf4", "quant_storage": storage, **options})).to("cpu")


def eight_bit():
    from bitsandbytes.nn import Linear8bitLt

    return Net(partial(Linear8bitLt, has_fp16_weights=False)).to("cpu")


def adamw_8bit(parameters, lr):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, lr)


@unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
class PackedTest(unittest.TestCase):
    def test_follows_plain_torch(self):
        launch(check_follows_plain_torch, 2, "ddp", four_bit, adamw_8bit)
