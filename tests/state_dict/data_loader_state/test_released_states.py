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
Stored dataloader states of every version resume exactly. The two files are never written again.

`released.pt.xz` has entries of version 1, and `version_2.pt.xz` of version 2. For each number of processes and some cases
of `dataloader_cases`, a file has what `run_and_save` returned at the time: every process's steps, and the states of
some pauses.
"""

import io
import lzma
import unittest
from pathlib import Path

import pytest
import torch

from accelerate.test_utils.testing import require_torchdata_stateful_dataloader, slow

from ..checks import warnings_of
from ..harness import launch, tiered
from .dataloader_cases import ALL_CASES, load, run, run_and_save


def stored(name):
    file = io.BytesIO(lzma.decompress(Path(__file__).with_name(f"{name}.pt.xz").read_bytes()))
    return torch.load(file, weights_only=True)


def resume_stored(file, num_processes, with_workers):
    for name, (steps, states) in stored(file)[num_processes].items():
        if with_workers != ("workers" in name or "persistent" in name):
            continue
        case = ALL_CASES[name.removesuffix(", left early")]
        for done, state in states:
            accelerator, dataloader = case.prepare(seed=1)
            _, at_load = warnings_of(load, accelerator, dataloader, state)
            rest, in_loop = warnings_of(run, dataloader, set_epoch=case.set_epoch)
            assert rest == steps[accelerator.process_index][done:], (name, done)
            assert ("dataloader" in at_load + in_loop) == name.endswith("left early"), (name, at_load, in_loop)


def version_1_goes_on_with_the_next_epoch():
    name, done, state = next(
        (name, done, state)
        for name, (_, states) in stored("released")[1].items()
        for done, state in states
        if state["data"]["process_0"]["on_last_batch"]
    )
    accelerator, dataloader = ALL_CASES[name].prepare(seed=1)
    load(accelerator, dataloader, state)
    with pytest.warns(UserWarning, match="A script that counts this loop as epoch . runs one too many"):
        assert list(dataloader)


def workers_without_saved_states_draw_afresh():
    """Version 1 had no states of the workers."""
    case = ALL_CASES["workers_noise"]
    expected, [(done, state)] = run_and_save(*case.prepare(seed=0), epochs=1, only=2)
    entry = state["data"]["process_0"]
    entry["workers"] = entry["progress"]["read_ahead_checksum"] = None
    accelerator, dataloader = case.prepare(seed=0)
    load(accelerator, dataloader, state)
    earlier, later = (sum((step[2] for step in steps), []) for steps in (expected, run(dataloader, epochs=1)))
    assert [int(sample) for sample in later] == [int(sample) for sample in earlier[2 * done :]]
    assert all(abs(a % 1 - b % 1) > 1e-5 for a in earlier for b in later)


@require_torchdata_stateful_dataloader
class StoredStateTest(unittest.TestCase):
    @tiered(
        [(file, size, workers) for file in ("released", "version_2") for size in (1, 2) for workers in (False, True)],
        quick=[("released", 1, False), ("version_2", 1, True)],
    )
    def test_it_resumes_exactly(self, file, num_processes, with_workers):
        launch(resume_stored, num_processes, file, num_processes, with_workers)

    @slow
    def test_what_version_1_lacks(self):
        launch(version_1_goes_on_with_the_next_epoch, 1)
        launch(workers_without_saved_states_draw_afresh, 1)
