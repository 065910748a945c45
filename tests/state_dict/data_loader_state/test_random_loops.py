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
"""Random loops, stopped at a random step, go on as if they had not been."""

import random
import unittest

from accelerate.test_utils.testing import require_torchdata_stateful_dataloader
from accelerate.utils import RNGState

from ..checks import warnings_of
from ..harness import launch, tiered
from .random_loops import Program


def prepare(program, seed):
    accelerator, first = program.cases[0].prepare(seed)
    dataloaders = [first, *(case.prepare(seed + 2, accelerator)[1] for case in program.cases[1:])]
    return accelerator, {"data": dataloaders, "rng": RNGState()}


def stop_and_resume(seed):
    program, rng, saves = Program.draw(seed), random.Random(seed), []
    stops = rng.sample(range(1, program.steps), 3)
    accelerator, targets = prepare(program, 0)

    def save(step, epoch):
        # Beside the random stops, those that are easiest to get wrong.
        if step in stops or step - 1 in program.events or targets["data"][0].end_of_dataloader:
            saves.append((step, epoch, *warnings_of(accelerator.get_state_dict, targets, all_processes=True)))

    expected, _ = program.run(targets["data"], after_step=save)
    # The resumed runs go on for longer, since one warning comes only when their first epoch has ended.
    program.steps += 14
    for step, epoch, state, at_save in rng.sample(saves, min(len(saves), 1 if targets["data"][0].num_workers else 4)):
        accelerator, targets = prepare(program, 1)
        _, at_load = warnings_of(accelerator.load_from_state_dict, state, targets)
        steps, in_loop = program.run(targets["data"], step, epoch)
        warned = [text for text in (at_save, at_load, *in_loop) if "dataloader" in text]
        # A loop with a second pass or a `break` may get a warning in place of an exact resume. No other may.
        assert not warned or program.events, (seed, program, step, warned)
        assert warned or steps[: len(expected) - step] == expected[step:], (seed, program, step)


def stop_and_resume_all(seeds):
    for seed in seeds:
        stop_and_resume(seed)


@require_torchdata_stateful_dataloader
class RandomLoopTest(unittest.TestCase):
    @tiered([(1, 0, 20), (1, 20, 55), (2, 150, 165)], quick=[])
    def test_a_resumed_run_is_the_uninterrupted_one(self, num_processes, first, last):
        launch(stop_and_resume_all, num_processes, range(first, last), timeout=200)
