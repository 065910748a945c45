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

import itertools
import multiprocessing
import os
import random
import re
import signal
import time
import traceback
import warnings
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch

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
    return sorted(folder.glob("state-*.safetensors"), key=lambda path: path.name[40:])


def flip(path, position):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, position)[0] ^ 4]), position)


def _kill_writers(template, path, seed, rounds, set_up):
    """Two processes save as fast as they can, and each is killed at a moment of its own."""
    rng, done = random.Random(seed), multiprocessing.RawArray("q", 2)
    set_up()
    # Nothing keeps the two in step, so one gets several saves ahead.
    warnings.filterwarnings("ignore", ".*never completed")

    def write_forever(rank, first):
        (part,) = template[rank].values()
        for step in itertools.count(first):
            part["_accelerate"]["save_id"] = str(step)
            for stack in part["tensors"]:
                stack.fill_(step)
            write_state_dict(template[rank], path)
            done[rank] = step

    found, firsts = 0, range(10_000, 10_000 * (rounds + 1), 10_000)
    for first in firsts:
        children = []
        for rank in range(2):
            if not (child := os.fork()):
                try:
                    write_forever(rank, first)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            children.append(child)
        # The first job and the last always complete a save. Of the others, some are killed before that.
        while (min if first in (firsts[0], firsts[-1]) else max)(done) < first:
            assert not any(os.waitpid(child, os.WNOHANG)[0] for child in children)
            time.sleep(0.001)
        for child in rng.sample(children, 2):
            time.sleep(rng.random() * 0.05)
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        (step,) = read_state_dict(path, form="full")["weight"].unique().tolist()
        # A save counts if both processes were told that it is written.
        assert step >= max(found, min(done) if min(done) >= first else 0)
        found = step
    assert found >= firsts[-1]


def _one_weight():
    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(torch.nn.Linear(512, 512, bias=False))
    return accelerator.get_state_dict(model, form="sharded")


def check_random_kills(path, rounds, set_up=tuple):
    launch(_kill_writers, 1, launch(_one_weight, 2), path, 0, rounds, set_up)


def refused(path, *parts):
    return pytest.raises(ValueError, read_state_dict, path).match("(?s:.*)".join(map(re.escape, map(str, parts))))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)
