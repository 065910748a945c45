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
"""Users' own objects, shared or with a state for each process."""

import collections
import types
import unittest

import numpy as np
import torch

from accelerate.utils import PerProcess

from ..checks import Box, assert_raises_everywhere
from ..harness import assert_same, launch, make_accelerator


def custom_objects():
    accelerator = make_accelerator("ddp")
    rank = accelerator.process_index
    Point = collections.namedtuple("Point", "x y")
    local = Box(seen=torch.full((rank + 2,), rank), history=collections.deque([rank], 3), array=np.arange(2) + rank)
    shared = Box(rank=rank, counts=collections.Counter(a=rank), spot=types.SimpleNamespace(t=torch.ones(1) * rank))
    targets = {"local": PerProcess(local), "shared": shared}
    state = accelerator.get_state_dict(targets)
    local.state["seen"] += 9
    local.state["history"].append(9)
    shared.state["spot"].t += 9
    accelerator.load_from_state_dict(state, targets)

    assert_same(local.state["seen"], torch.full((rank + 2,), rank))
    assert local.state["history"] == collections.deque([rank]) and local.state["history"].maxlen == 3
    assert local.state["array"].tolist() == [rank, rank + 1]
    assert shared.state["rank"] == rank and shared.state["spot"].t.item() == rank
    assert type(shared.state["counts"]) is collections.Counter

    # Two messages of one size, which the main process must send in the order in which the others expect them.
    own = {"floats": torch.full((2,), rank + 0.5), "bytes": torch.full((8,), rank, dtype=torch.uint8)}
    empty = Box()
    accelerator.load_from_state_dict(accelerator.get_state_dict(PerProcess(Box(**own))), PerProcess(empty))
    assert_same(empty.state, own)

    # A local class cannot be sent, and that is an error and not a hang.
    unsendable = PerProcess(Box(point=Point(1, 2)))
    assert_raises_everywhere(RuntimeError, "pickle", accelerator.get_state_dict, unsendable)


class CustomTest(unittest.TestCase):
    def test_custom_objects(self):
        launch(custom_objects, 2)
