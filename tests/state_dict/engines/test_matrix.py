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
"""State from any engine and number of processes goes on under any other."""

import functools
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from parameterized import parameterized
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from accelerate.utils import PerProcess, RNGState, is_deepspeed_available

from ..checks import assert_refused, on_main, snapshot, trained, warnings_of
from ..harness import NUM_GPUS, ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator
from ..harness.job import Progress
from ..resuming import from_bytes, to_bytes


SHARDING = ["fsdp1", "fsdp1_flat", "fsdp2", *(["zero1", "zero2", "zero3"] if is_deepspeed_available() else [])]
SETUPS = [("single", 1), ("ddp", 2), ("ddp", 3), *((engine, count) for engine in SHARDING for count in (1, 2, 3))]
SETUPS = [(engine, count) for engine, count in SETUPS if not 2 <= NUM_GPUS < count]


def save(engine):
    job = trained(engine, steps=3, job_options={"dropout": 0.0})
    return [to_bytes(job.accelerator.get_state_dict(job.targets, form=form)) for form in ("full", "sharded")]


@functools.cache
def saved_everywhere():
    return {setup: launch(save, setup[1], setup[0]) for setup in SETUPS}


def comparable(state):
    """What every engine has. The header holds each one's extras, and the RNGs belong to a process count."""
    optimizer = {key: state["optimizer"][key] for key in ("state", "param_groups")}
    return {"optimizer": optimizer, **{key: state[key] for key in ("model", "scheduler", "progress")}}


def load_each(engine, saves, expected_losses):
    accelerator = make_accelerator(engine)
    job = Job(accelerator, seed=1, dropout=0.0)
    blank = accelerator.get_state_dict(job.targets, form="sharded")
    for turn, (origin, files) in enumerate(saves.items()):
        full, sharded = from_bytes(files[0][0]), [from_bytes(file[1]) for file in files]
        for form, state in [("full", full), ("sharded", sharded)]:
            # In turns: into a fresh optimizer or a used one, and from the main process or from each.
            if turn % 2:
                accelerator.load_from_state_dict(blank, job.targets)
            given = state if turn % 4 < 2 else on_main(accelerator, state)
            result, _ = warnings_of(accelerator.load_from_state_dict, given, job.targets)
            assert result.skipped_keys == ["rng"] * (origin[1] != accelerator.num_processes)
            assert_same(comparable(snapshot(job)), comparable(full), path=f"{origin} {form}")
            assert_same(job.train(2), expected_losses, path=f"{origin} {form} losses", **ROUNDING)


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
    return expected


def load_file(path):
    job = Job(make_accelerator("ddp"), seed=1)
    state = torch.load(path, weights_only=True, mmap=True)
    job.accelerator.load_from_state_dict(state, job.targets)
    return snapshot(job)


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

    before = torch.get_rng_state()
    result, warned = warnings_of(job.accelerator.load_from_state_dict, state, targets, strict=False)
    assert result.skipped_keys == ["rng", "generator", "own"]
    assert torch.equal(torch.get_rng_state(), before) and targets["own"].obj.batches == 0
    assert "rng: The RNG state was skipped" in warned and "saved on 2 processes, and there are 3" in warned
    assert "ticked 2 times for each optimizer step when it was saved, and ticks 3 times now" in warned
    assert targets["scheduler"].scheduler.last_epoch == 2


class MatrixTest(unittest.TestCase):
    @parameterized.expand(SETUPS)
    def test_loads_from_every_setup(self, engine, processes):
        launch(load_each, processes, engine, saved_everywhere(), PlainJob().train(5)[3:], timeout=180)

    def test_every_setup_saves_the_state_of_plain_torch(self):
        oracle = PlainJob()
        oracle.train(3)
        for setup, files in saved_everywhere().items():
            state = comparable(from_bytes(files[0][0]))
            assert_same(state["model"], oracle.model_state(), path=str(setup), **ROUNDING)
            assert_same(state["optimizer"], oracle.optimizer_state(), path=str(setup), **ROUNDING)

    def test_sharded_form_through_distributed_checkpoint(self):
        with tempfile.TemporaryDirectory() as folder:
            expected = launch(through_distributed_checkpoint, 3, folder)[0]
            dcp_to_torch_save(folder, Path(folder, "all.pt"))
            assert_same(comparable(launch(load_file, 2, Path(folder, "all.pt"))[0]), comparable(expected))

    def test_rules_for_another_process_count(self):
        launch(load_counted, 3, launch(take_counted, 2)[0])
