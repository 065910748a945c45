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
"""Boxes, against counting elements one by one."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate.state_dict.geometry.boxes import covers, index_of, intersect, split

from .strategies import boxes_in, elements, partitions, quick, shapes


@quick
@given(st.data(), shapes)
def test_intersection(data, shape):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    expected = sorted(set(elements(shape, a)) & set(elements(shape, b)))
    common = intersect(a, b)
    assert (elements(shape, common) if common else []) == expected
    if common:
        assert torch.tensor(elements(shape, a)).reshape(a[1])[index_of(common, a)].flatten().tolist() == expected


@quick
@given(st.data(), shapes)
def test_covers(data, shape):
    boxes = [box for part in data.draw(partitions(shape, 3)) for box in part]
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=1))
    box = data.draw(boxes_in(shape))
    held = elements(shape, *boxes)
    assert covers(tuple(boxes), box) == all(held.count(element) == 1 for element in elements(shape, box))


@quick
@given(st.data(), shapes, st.integers(1, 30))
def test_split(data, shape, limit):
    box = data.draw(boxes_in(shape))
    pieces = list(split(box, limit))
    assert elements(shape, *pieces) == elements(shape, box)
    assert all(math.prod(size) <= limit for _, size in pieces)
