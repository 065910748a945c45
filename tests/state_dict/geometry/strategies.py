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
"""Random shapes and boxes, and the oracle for them: counting elements one by one."""

import math

import torch
from hypothesis import settings
from hypothesis import strategies as st

from accelerate.state_dict.geometry.boxes import split, whole


quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape):
    offset = tuple(draw(st.integers(0, n - 1)) for n in shape)
    return offset, tuple(draw(st.integers(1, n - start)) for n, start in zip(shape, offset))


@st.composite
def partitions(draw, shape, parts):
    """Each part's boxes of a tensor that is cut anywhere, also inside a row."""
    pieces = tuple(split(whole(shape)[0], draw(st.integers(1, math.prod(shape)))))
    cuts = [0, *sorted(draw(st.integers(0, len(pieces))) for _ in range(parts - 1)), len(pieces)]
    return [pieces[start:stop] for start, stop in zip(cuts, cuts[1:])]


def elements(shape, *boxes):
    numbered = torch.arange(math.prod(shape)).reshape(shape)
    return [i for o, n in boxes for i in numbered[tuple(slice(a, a + b) for a, b in zip(o, n))].flatten().tolist()]
