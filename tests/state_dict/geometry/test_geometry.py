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
"""Boxes and plans, against counting elements one by one."""

import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accelerate.state_dict.geometry.boxes import alike, covers, flat_range, index_of, intersect, split, whole
from accelerate.state_dict.geometry.ranges import FlatTensor
from accelerate.state_dict.transport.plan import Uncovered, choose_senders, cut, in_rounds, plan_gather


quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    offset = tuple(draw(st.integers(0, n - 1)) for n in shape)
    return offset, tuple(draw(st.integers(1, n - start)) for n, start in zip(shape, offset))


@st.composite
def partitions(draw, shape, parts):
    """Each part's boxes of a tensor that is flattened and cut anywhere."""
    total = math.prod(shape)
    cuts = [0, *sorted(draw(st.integers(0, total)) for _ in range(parts - 1)), total]
    return [flat_range(shape, start, stop) for start, stop in zip(cuts, cuts[1:])]


def elements(shape, *boxes):
    numbered = torch.arange(math.prod(shape)).reshape(shape)
    return [i for o, n in boxes for i in numbered[tuple(slice(a, a + b) for a, b in zip(o, n))].flatten().tolist()]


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
    held = [[whole((2,)), flat_range((4,), 0, 2)], [(), flat_range((4,), 3, 4)]]
    with pytest.raises(Uncovered) as caught:
        plan_gather([(2,), (4,)], [torch.float32] * 2, [pickle.dumps(boxes) for boxes in held])
    assert caught.value.position == 1


@given(st.lists(st.integers(0, 9), max_size=60), st.integers(0, 12), st.integers(0, 40))
def test_rounds_have_each_tensor_once_and_fit(sizes, small, room):
    groups = alike(sizes)
    rounds = in_rounds(zip(groups.values(), groups), small, room)
    assert sorted(i for runs in rounds for _, run in runs for i in run) == list(range(len(sizes)))
    for runs in rounds:
        assert all(sizes[i] == list(groups)[group] for group, run in runs for i in run)
        stacked = [sizes[i] for _, run in runs for i in run if len(run) > 1]
        assert sum(stacked) <= room and all(0 < size <= small for size in stacked)
    assert len(rounds) <= 1 + sum(size for size in sizes if size <= small) / max(room - 2 * 9, 1)
