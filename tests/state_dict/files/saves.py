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
"""Real states of a few steps, which a test can write in any order from one process."""

import os
import re
from functools import cache
from typing import Any, NamedTuple

import pytest

from accelerate.utils import read_state_dict, write_state_dict

from ..checks import Box
from ..harness import Job, assert_same, launch, make_accelerator


class Step(NamedTuple):
    full: Any
    sharded: list[Any]


def _train():
    job = Job(make_accelerator("fsdp2"))
    # Its state has a DTensor, so the header says how that is sharded.
    average = Box(weight=job.model.embed.weight.detach())
    states = []
    for step in range(4):
        job.train(1)
        targets = {**job.targets, "average": average, "step": step}
        states.append([job.accelerator.get_state_dict(targets, form=form) for form in ("full", "sharded")])
    return states


@cache
def steps():
    return [Step(each[0][0], [own for _, own in each]) for each in zip(*launch(_train, 2))]


def write_all(step, folder):
    for state in step.sharded:
        write_state_dict(state, folder)


def step_in(folder):
    """Which step `folder` has, or `None`. It must have the whole of it."""
    try:
        state = read_state_dict(folder, form="full")
    except FileNotFoundError:
        return None
    assert_same(state, steps()[state["step"]].full)
    return state["step"]


def files_in(folder):
    return sorted(folder.glob("state-*.safetensors*"))


def refused(path, *parts):
    return pytest.raises(ValueError, read_state_dict, path).match("(?s:.*)".join(map(re.escape, map(str, parts))))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)
