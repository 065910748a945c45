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
"""ZeRO's layout, against cutting lists of numbered elements."""

from hypothesis import given
from hypothesis import strategies as st

from accelerate.state_dict.geometry.zero import end_to_end, piece_size, span_in_group, span_of_piece, spans_in_group

from .strategies import quick


@quick
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 4))
def test_stages_1_and_2(numels, processes):
    buffer = [(parameter, i) for parameter, numel in enumerate(numels) for i in range(numel)]
    size = len(buffer) // processes + 1
    partitions = [buffer[rank * size :][:size] for rank in range(processes)]
    bounds = end_to_end([size] * processes)
    for parameter, (numel, position) in enumerate(zip(numels, end_to_end(numels))):
        spans = [span_in_group(position, numel, *ends) for ends in zip(bounds, bounds[1:])]
        for partition, (start, stop, offset) in zip(partitions, spans):
            own = [element for element in partition if element[0] == parameter]
            assert own == partition[offset:][: stop - start] == [(parameter, i) for i in range(start, stop)]
        if numel:
            reached = {rank: span for rank, span in enumerate(spans) if span.start < span.stop}
            assert spans_in_group(position, numel, bounds) == reached


@quick
@given(st.integers(0, 20), st.integers(1, 6))
def test_stage_3(numel, processes):
    size = piece_size(numel, processes)
    assert numel <= size * processes < numel + processes
    for rank in range(processes):
        start, stop, _ = span_of_piece(numel, size, rank)
        assert list(range(start, stop)) == list(range(numel))[rank * size :][:size]
