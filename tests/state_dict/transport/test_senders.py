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
"""Who sends which box in a gather, against counting elements one by one."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate.state_dict.geometry.boxes import whole
from accelerate.state_dict.transport.plan import cut
from accelerate.state_dict.transport.senders import Uncovered, choose_senders, plan_gather

from ..geometry.strategies import elements, partitions, quick, shapes


@quick
@given(st.data(), st.lists(shapes, min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 2))
def test_each_element_arrives_once(data, tensors, parts, replicas):
    columns = [data.draw(st.permutations(data.draw(partitions(shape, parts)) * replicas)) for shape in tensors]
    dtypes = [data.draw(st.sampled_from([torch.uint8, torch.float32])) for _ in tensors]
    held = list(zip(*columns))
    bucket = data.draw(st.integers(4, 64))
    alone = data.draw(st.integers(1, bucket))

    orders = list(zip(*map(choose_senders, tensors, columns)))
    assert list(orders[0]) == list(held[0]), "The main process's own replica needs no sending"
    arrived = [[] for _ in tensors]
    for order, has in zip(orders, held):
        for dtype, count, contents in cut(zip(range(len(tensors)), order, dtypes), bucket, alone):
            assert count == sum(math.prod(box[1]) for _, box in contents) and 0 < count * dtype.itemsize <= bucket
            for position, box in contents:
                assert dtypes[position] == dtype
                assert set(elements(tensors[position], box)) <= set(elements(tensors[position], *has[position]))
                arrived[position] += elements(tensors[position], box)
    assert [sorted(found) for found in arrived] == [list(range(math.prod(shape))) for shape in tensors]


@quick
@given(st.data(), shapes)
def test_replicas_that_are_cut_differently_arrive_once(data, shape):
    held = data.draw(st.permutations([*data.draw(partitions(shape, 2)), *data.draw(partitions(shape, 3))]))
    chosen = choose_senders(shape, held)
    assert sorted(elements(shape, *sum(chosen, ()))) == list(range(math.prod(shape)))
    assert chosen[0] == held[0]
    assert all(set(elements(shape, *sent)) <= set(elements(shape, *own)) for sent, own in zip(chosen, held))


def test_a_gap_is_found():
    held = [[whole((2,)), (((0,), (2,)),)], [(), (((3,), (1,)),)]]
    with pytest.raises(Uncovered) as caught:
        plan_gather([(2,), (4,)], [torch.float32] * 2, [pickle.dumps(boxes) for boxes in held])
    assert caught.value.position == 1
