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
"""The sharded form in the files of `torch.distributed.checkpoint`."""

import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from accelerate.utils import read_state_dict

from ..checks import comparable, snapshot, trained
from ..harness import Job, assert_same, launch, make_accelerator


def through_distributed_checkpoint(folder):
    job = trained("fsdp2")
    dcp.save(job.accelerator.get_state_dict(job.targets, form="sharded"), checkpoint_id=folder)
    expected = snapshot(job)
    job.train(1)
    # In place, as torch loads: into a state of the same shape.
    state = job.accelerator.get_state_dict(job.targets, form="sharded")
    dcp.load(state, checkpoint_id=folder)
    job.accelerator.load_from_state_dict(state, job.targets)
    assert_same(snapshot(job), expected)
    job.train(1)
    job.accelerator.load_from_state_dict(read_state_dict(folder), job.targets)
    assert_same(snapshot(job), expected)
    return expected


def load_file(path):
    job = Job(make_accelerator("ddp"), seed=1)
    state = torch.load(path, weights_only=True, mmap=True)
    job.accelerator.load_from_state_dict(state, job.targets)
    return snapshot(job)


class DistributedCheckpointTest(unittest.TestCase):
    def test_sharded_form_through_distributed_checkpoint(self):
        with tempfile.TemporaryDirectory() as folder:
            expected = launch(through_distributed_checkpoint, 3, folder)[0]
            dcp_to_torch_save(folder, Path(folder, "all.pt"))
            assert_same(comparable(launch(load_file, 2, Path(folder, "all.pt"))[0]), comparable(expected))
