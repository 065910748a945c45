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
"""State that belongs to a number of processes, loaded on another number."""

import random
import unittest

import torch

from accelerate.utils import PerProcess, RNGState

from ..checks import assert_refused, trained, warnings_of
from ..harness import launch, make_accelerator
from ..harness.job import Progress


def counted_targets(accelerator):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    _, _, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    return {"rng": RNGState(), "generator": torch.Generator(), "own": PerProcess(Progress()), "scheduler": scheduler}


def take_counted():
    accelerator = make_accelerator("ddp")
    targets = counted_targets(accelerator)
    targets["scheduler"].step()
    targets["own"].obj.batches = 5
    return accelerator.get_state_dict(targets)


def load_counted(state):
    job = trained("ddp")
    targets = counted_targets(job.accelerator)
    assert_refused(job, state, targets, "own: has state for each of 2 processes, and there are 3 now")

    # Each process has its own seed for torch, and all have the same for Python.
    torch.manual_seed(job.accelerator.process_index)
    random.seed(0)
    result, warned = warnings_of(job.accelerator.load_from_state_dict, state, targets, strict=False)
    assert result.skipped_keys == ["rng", "generator", "own"]
    assert targets["own"].obj.batches == 0
    assert "rng: The RNG state was skipped" in warned and "saved on 2 processes, and there are 3" in warned
    assert "ticked 2 times for each optimizer step when it was saved, and ticks 3 times now" in warned
    assert targets["scheduler"].scheduler.last_epoch == 2
    return torch.rand(()).item(), random.random(), torch.rand((), generator=targets["generator"]).item()


class ProcessCountTest(unittest.TestCase):
    def test_rules_for_another_process_count(self):
        own, shared, passed = map(set, zip(*launch(load_counted, 3, launch(take_counted, 2)[0])))
        assert (len(own), len(shared), len(passed)) == (3, 1, 1)
        assert not own & {torch.rand((), generator=torch.Generator().manual_seed(seed)).item() for seed in range(3)}
        assert shared != {random.Random(0).random()} and passed != {torch.rand((), generator=torch.Generator()).item()}
