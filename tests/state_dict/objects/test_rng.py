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
"""The global random generators, and a user's own."""

import random
import unittest

import numpy as np
import torch

from accelerate.utils import RNGState, set_seed

from ..harness import assert_same, launch, make_accelerator


def random_streams():
    accelerator = make_accelerator("ddp")
    set_seed(accelerator.process_index)
    generator = torch.Generator().manual_seed(10 + accelerator.process_index)

    def draw():
        on_device = torch.rand(1, device=accelerator.device).item()
        return (
            random.gauss(0, 1),
            np.random.randn(),
            torch.rand(1).item(),
            on_device,
            torch.rand(1, generator=generator),
        )

    # After one normal draw, Python and NumPy each hold a second one back.
    draw()
    targets = {"rng": RNGState(), "generator": generator}
    state = accelerator.get_state_dict(targets)
    expected = [draw(), draw()]
    accelerator.load_from_state_dict(state, targets)
    assert_same([draw(), draw()], expected)
    return expected


class RNGTest(unittest.TestCase):
    def test_each_process_gets_its_own_random_streams(self):
        first, second = launch(random_streams, 2)
        assert all(a != b for a, b in zip(first[0], second[0]))
