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
"""Random draws in worker processes resume exactly, and are fresh where they cannot."""

import random
import unittest

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from accelerate import PartialState
from accelerate.test_utils.testing import require_torchdata_stateful_dataloader, slow
from accelerate.utils import set_seed

from ..checks import warnings_of
from ..harness import assert_same, launch, make_accelerator, tiered
from .dataloader_cases import (
    ALL_CASES,
    DISPATCH,
    NOISY_WORKER_CASES,
    PERSISTENT,
    SHUFFLE,
    TWO,
    Augmented,
    Case,
    load,
    no_warnings,
    run,
    run_and_save,
)


def resume(names, pauses):
    """Resume at each of `pauses`. The first resumed run is stopped again, a batch later."""
    for name in names:
        case = ALL_CASES[name]
        with no_warnings():
            expected, states = run_and_save(*case.prepare(seed=0), epochs=2)
            stops = [states[pause] for pause in pauses]
            for done, state in stops:
                accelerator, dataloader = case.prepare(seed=1)
                load(accelerator, dataloader, state)
                steps, again = run_and_save(accelerator, dataloader, only=1 if state is stops[0][1] else -1)
                assert steps == expected[done:], (name, done)
                stops += [(done + more, state) for more, state in again]


class Counted(Augmented):
    def __init__(self):
        super().__init__()
        self.counts = torch.zeros(len(self), dtype=torch.int64).share_memory_()

    def __getitem__(self, index):
        self.counts[index] += 1
        return super().__getitem__(index)


def skipped_samples_are_not_read():
    case = Case(TWO, Counted)
    _, states = run_and_save(*case.prepare(seed=0), epochs=1, only=3)
    accelerator, dataloader = case.prepare(seed=1)
    load(accelerator, dataloader, states[0][1])
    run(dataloader, epochs=1)
    assert dataloader.dataset.counts.tolist() == [0] * 6 + [1] * 7


def compare_with_torch(context):
    """The underlying dataloader is also read directly, with the workers that the prepared one has started."""
    results = []
    for prepared in (True, False):
        accelerator = make_accelerator("single")
        set_seed(0)
        options = SHUFFLE | PERSISTENT | {"multiprocessing_context": context, "worker_init_fn": random.seed}
        plain = dataloader = DataLoader(Augmented(), batch_size=2, **options)
        if prepared:
            dataloader = accelerator.prepare(plain)
            plain = dataloader.base_dataloader
        results.append([list(dataloader), list(plain), list(dataloader), torch.get_rng_state()])
        assert dataloader.worker_init_fn == random.seed
    assert_same(*results)


class Draws(Dataset):
    """A sample is its index, and a draw from each generator."""

    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(32))
        self.lazy, self.rank = None, PartialState().process_index

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(f"{self.rank} {getattr(get_worker_info(), 'id', 0)}")
        draws = torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random(), self.rng.random()
        return torch.tensor([index, *draws, self.lazy.random()], dtype=torch.float64)


def draws_in(steps):
    """Those in the samples, and those of the training steps."""
    return [value for step in steps for value in (*step[2], *step[4]) if value % 1]


def save_draws(options, config):
    steps, states = run_and_save(*Case(SHUFFLE | options, Draws, config).prepare(seed=0), epochs=1, only=2)
    return steps[:2], states[0][1]


def resume_draws(options, config, state):
    # The script sets the same seeds as in its first run, as scripts do.
    accelerator, dataloader = Case(SHUFFLE | options, Draws, config).prepare(seed=0)
    warnings_of(load, accelerator, dataloader, state)
    with no_warnings():
        return run(dataloader, epochs=1)


class WorkerTest(unittest.TestCase):
    def test_the_hardest_case(self):
        launch(resume, 1, ["persistent_transform"], [3, 8])

    @tiered(list(NOISY_WORKER_CASES), quick=[])
    @require_torchdata_stateful_dataloader
    def test_each_kind_of_noise(self, name):
        # After the first batch, when a worker has yet to deliver any, and in the second epoch.
        launch(resume, 1, [name], [1, -4, -2] if "persistent" in name else [1, -4])

    @slow
    def test_on_two_processes(self):
        launch(resume, 2, ["workers_noise", "workers_noise_dispatch"], [1, -3])

    @slow
    def test_skipped_samples_are_not_read(self):
        launch(skipped_samples_are_not_read, 1)

    @tiered(["fork", "spawn"], quick=[])
    def test_a_program_that_never_saves_draws_as_on_plain_torch(self, context):
        launch(compare_with_torch, 1, context)

    @tiered(
        [
            (2, {}, 1, {}, {}),
            (1, TWO, 1, {"num_workers": 3}, {}),
            (1, TWO, 1, {}, {}),
            (1, {}, 1, TWO | PERSISTENT, {}),
            (1, TWO, 2, TWO, {}),
            (2, {}, 1, {}, DISPATCH),
        ],
        quick=[(2, {}, 1, {}, {})],
    )
    def test_draws_are_fresh_on_other_readers(self, before, saved_options, after, options, config):
        saved = launch(save_draws, before, saved_options, config)
        resumed = launch(resume_draws, after, options, config, saved[0][1])
        earlier = {draw for steps, _ in saved for draw in draws_in(steps)}
        later = [draw for steps in resumed for draw in draws_in(steps)]
        assert earlier and later and not earlier & set(later)
        assert len(set(later)) == len(later)
        samples = [step[2][::6] for steps in (*(steps for steps, _ in saved), *resumed) for step in steps]
        assert sorted(sum(samples, [])) == list(range(24))
