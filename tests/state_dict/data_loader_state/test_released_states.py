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
Dataloader states that the first release wrote resume exactly. `released.pt.xz` is never written again.

For each number of processes and each case of `dataloader_cases`, it has what `run_and_save` returned in that release:
every process's steps, and the states of some pauses. Together they have each field of an entry set and unset.
"""

import io
import lzma
import unittest
from pathlib import Path

import torch

from accelerate.test_utils.testing import require_torchdata_stateful_dataloader

from ..checks import warnings_of
from ..harness import launch, tiered
from .dataloader_cases import ALL_CASES, load, run


def resume_released(num_processes, with_workers):
    file = io.BytesIO(lzma.decompress(Path(__file__).with_name("released.pt.xz").read_bytes()))
    for name, (steps, states) in torch.load(file, weights_only=True)[num_processes].items():
        case = ALL_CASES[name.removesuffix(", left early")]
        for done, state in states if with_workers == ("workers" in name or "persistent" in name) else ():
            accelerator, dataloader = case.prepare(seed=1)
            _, at_load = warnings_of(load, accelerator, dataloader, state)
            rest, in_loop = warnings_of(run, dataloader, set_epoch=case.set_epoch)
            assert rest == steps[accelerator.process_index][done:], (name, done)
            assert ("dataloader" in at_load + in_loop) == name.endswith("left early"), (name, at_load, in_loop)


@require_torchdata_stateful_dataloader
class ReleasedStateTest(unittest.TestCase):
    @tiered([(1, False), (1, True), (2, False), (2, True)], quick=[(1, False)])
    def test_it_resumes_exactly(self, num_processes, with_workers):
        launch(resume_released, num_processes, num_processes, with_workers, timeout=200)
