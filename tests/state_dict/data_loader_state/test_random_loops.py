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
"""
Random loops, stopped at a random step, go on as if they had not been.

`RANDOM_LOOPS=500 RUN_SLOW=1` runs that many loops on one process, in two halves that can run side by side.
"""

import os
import random
import unittest

import pytest

from accelerate.test_utils.testing import require_torchdata_stateful_dataloader

from ..checks import warnings_of
from ..harness import launch, tiered
from .random_loops import Program, Training


def prepare(program, seed):
    accelerator, first = program.cases[0].prepare(seed)
    dataloaders = [first, *(case.prepare(seed + 2, accelerator)[1] for case in program.cases[1:])]
    return accelerator, dataloaders, Training(accelerator, program.accumulation)


def stop_and_resume(seed):
    program, rng, saves = Program.draw(seed), random.Random(seed), []
    stops = rng.sample(range(1, program.steps), 3)
    accelerator, dataloaders, training = prepare(program, 0)

    def save(step, epoch, done):
        # Beside the random stops, those that are easiest to get wrong.
        if step in stops or step - 1 in program.events or dataloaders[0].end_of_dataloader:
            saves.append((step, epoch, done, *warnings_of(accelerator.get_state_dict, all_processes=True)))

    expected, _ = program.run(dataloaders, training=training, pause=save)
    # The resumed runs of a loop that is left early go on for longer, since one warning comes only after an epoch.
    program.steps += 14 if program.events else 0
    for step, epoch, done, state, at_save in rng.sample(
        saves, min(len(saves), 2 if dataloaders[0].num_workers else 3)
    ):
        accelerator, dataloaders, training = prepare(program, 1)
        _, at_load = warnings_of(accelerator.load_from_state_dict, state)
        seen, in_loop = program.run(dataloaders, step, epoch, training)
        # A loop that tells its dataloaders no epoch is told that its first loop is empty. It must still be exact.
        warned = [
            text for text in (at_save, at_load, *in_loop) if "dataloader" in text and "loop is empty" not in text
        ]
        # A loop with a second pass or a `break` may get a warning in place of an exact resume. No other may.
        assert not warned or program.events, (seed, program, step, warned)
        if not warned:
            seen, rest = seen[: len(expected) - done], expected[done:]
            assert [record[:2] for record in seen] == [record[:2] for record in rest], (seed, program, step, epoch)
            # Several processes add up the gradients of an interrupted accumulation in another order.
            tolerance = 1e-5 if accelerator.num_processes > 1 and program.accumulation > 1 else 0
            losses = pytest.approx([record[2] for record in rest], rel=tolerance, abs=0)
            assert [record[2] for record in seen] == losses, (seed, program, step, epoch)


def stop_and_resume_all(seeds):
    for seed in seeds:
        stop_and_resume(seed)


LOOPS = int(os.environ.get("RANDOM_LOOPS", 60))


@require_torchdata_stateful_dataloader
class RandomLoopTest(unittest.TestCase):
    @tiered([(1, 0, LOOPS // 2), (1, LOOPS // 2, LOOPS), (2, 1000, 1010)], quick=[])
    def test_a_resumed_run_is_the_uninterrupted_one(self, num_processes, first, last):
        launch(stop_and_resume_all, num_processes, range(first, last), timeout=200 + 2 * (last - first))
