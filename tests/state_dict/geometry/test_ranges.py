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
"""Ranges of flattened tensors, against counting elements one by one."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate.state_dict.geometry.ranges import FlatTensor, flat_range

from .strategies import elements, quick, shapes


@quick
@given(st.data(), shapes)
def test_flat_range_is_its_elements_in_order(data, shape):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    boxes = flat_range(shape, start, stop)
    assert elements(shape, *boxes) == list(range(start, stop))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)

    shard = FlatTensor(torch.arange(start - 5, stop + 3)[2:]).shard(3, shape, start, stop)
    assert [view.flatten().tolist() for view in shard.views] == [elements(shape, box) for box in boxes]
