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
"""Joining the processes' sharded dicts. These are built by hand, for layouts that few engines give."""

import pytest
import torch

from accelerate.state_dict.format.sharded import new_dict, new_reference
from accelerate.state_dict.geometry.shard import Shard
from accelerate.utils import read_state_dict, write_state_dict

from ..harness import assert_same


A, B = torch.arange(12.0).view(6, 2), -torch.arange(12.0).view(6, 2)


class Process:
    def __init__(self):
        self.stacks = []

    def holds(self, start, stop, *tensors):
        """The references to rows `start` to `stop` of each of `tensors`, which share one stack."""
        shard = Shard((6, 2), torch.float32, (((start, 0), (stop - start, 2)),) if start < stop else ())
        references = [new_reference(shard, len(self.stacks), row) for row in range(len(tensors))]
        if start < stop:
            self.stacks.append(torch.stack([tensor[start:stop] for tensor in tensors]))
        return references


@pytest.fixture
def join(tmp_path):
    def join(trees, per_process_keys=()):
        """`trees` has a function for each process, which takes its `Process.holds` and gives its state."""
        for rank, tree in enumerate(trees):
            process = Process()
            own = new_dict(tree(process.holds), process.stacks, per_process_keys, rank, len(trees), {"save_id": "s"})
            write_state_dict(own, tmp_path)
        return read_state_dict(tmp_path, form="full")

    return join


def test_each_process_has_rows_and_stacks_of_its_own(join):
    state = join(
        [
            lambda holds: dict(zip("ab", holds(0, 2, A, B))),
            lambda holds: dict(zip("ba", holds(2, 5, B, A))),
            lambda holds: {"b": holds(5, 6, B)[0], "a": holds(5, 6, A)[0]},
        ]
    )
    assert_same(state, {"a": A, "b": B})


@pytest.mark.parametrize("start", [0, 2])
def test_where_replicas_differ_the_first_process_stands(join, start):
    state = join(
        [
            lambda holds: {"step": 1, "both": holds(0, 4, A, B)},
            lambda holds: {"step": 2, "both": holds(start, 4, A + 1, B + 1)},
            lambda holds: {"step": 3, "both": holds(3, 6, A + 2, B + 2)},
        ]
    )
    assert_same(state, {"step": 1, "both": [torch.cat([each[:4], each[4:] + 2]) for each in (A, B)]})


def test_a_tie_survives_where_the_first_process_has_no_piece(join):
    def tied(a, b):
        return {"a": a, "tied": a, "b": b}

    state = join([lambda holds: tied(*holds(0, 0, A) * 2), lambda holds: tied(*holds(0, 6, A, B))])
    assert_same(state, tied(A, B))
    assert state["a"] is state["tied"]


def test_keys_that_only_later_processes_have(join):
    state = join(
        [
            lambda holds: {"slots": {}, "names": ["x"]},
            lambda holds: {"slots": {"y": {"a": holds(0, 3, A)[0]}}, "names": ["y"], "other": 1},
            lambda holds: {"slots": {"y": {"a": holds(3, 6, A)[0], "b": holds(0, 6, B)[0]}}, "names": ["x", "z"]},
        ],
        [("slots", "y"), ("slots",), ("names",)],
    )
    assert_same(state, {"slots": {"y": {"a": A, "b": B}}, "names": ["x", "y", "z"]})


def test_a_gap_is_refused(join):
    with pytest.raises(ValueError, match="a: The sharded dict is damaged: .* do not add up"):
        join([lambda holds: {"a": holds(0, 3, A)[0]}, lambda holds: {"a": holds(4, 6, A)[0]}])
