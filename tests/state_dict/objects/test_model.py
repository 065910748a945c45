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
"""A model's state on DDP, against torch's own `state_dict` and `load_state_dict`."""

import copy
import unittest

import torch
from torch import nn

from ..checks import assert_raises_everywhere, on_main
from ..harness import Model, assert_same, launch, make_accelerator


def there_and_back():
    accelerator = make_accelerator("ddp")
    get, load = accelerator.get_state_dict, accelerator.load_from_state_dict
    torch.manual_seed(0)
    plain = Model()
    expected, model = plain.state_dict(), accelerator.prepare(copy.deepcopy(plain))
    state = get(model, form="full")
    assert_same(state, expected if accelerator.is_main_process else {})
    assert_same(get(model, dtype=torch.bfloat16, all_processes=True), copy.deepcopy(plain).bfloat16().state_dict())
    assert expected.keys() - get(model, trainable_only=True, all_processes=True).keys() == {"frozen.weight"}

    other = accelerator.prepare(Model())
    before = copy.deepcopy(other.module.state_dict())
    assert_raises_everywhere(ValueError, "head.bias: has shape", load, {**expected, "head.bias": torch.ones(1)}, other)
    assert_same(other.module.state_dict(), before)
    load(state, other)
    assert_same(other.module.state_dict(), expected)


def load_code():
    """One layer gets its shape from the state, and the other renames its entries."""
    accelerator = make_accelerator("ddp")
    torch.manual_seed(0)
    state = nn.Sequential(nn.Linear(3, 4), nn.utils.weight_norm(nn.Linear(4, 2))).state_dict()
    ours, torchs = (
        nn.Sequential(nn.LazyLinear(4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))) for _ in range(2)
    )
    accelerator.load_from_state_dict(on_main(accelerator, state), ours)
    torchs.load_state_dict(state)
    assert_same(ours.state_dict(), torchs.state_dict())


class ModelTest(unittest.TestCase):
    def test_there_and_back(self):
        launch(there_and_back, 2)

    def test_modules_that_adapt_while_they_load(self):
        launch(load_code, 2)
