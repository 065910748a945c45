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
"""What the emulated device can tell and a GPU cannot: who talks to whom, and whether a race would be noticed."""

import unittest

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accelerate.state_dict.transport.mover import Mover
from accelerate.state_dict.transport.staging import Stage
from accelerate.test_utils.testing import slow
from accelerate.utils import PerProcess

from ..checks import Box, assert_raises_everywhere, on_main, snapshot, trained
from ..harness import assert_same, emulated, launch, make_accelerator, on_emulated_device, tiered
from .device_jobs import resume_from_each_source


def pairs():
    job = trained("ddp")
    accelerator, group, rank = job.accelerator, dist.group.WORLD, job.accelerator.process_index
    own = Box(seen=torch.full((rank + 2,), rank, device=accelerator.device))
    targets = {**job.targets, "own": PerProcess(own)}
    state = snapshot(job, targets)
    assert [state["own"][f"process_{i}"]["seen"].tolist() for i in range(3)] == [[0, 0], [1, 1, 1], [2, 2, 2, 2]]
    for given in (on_main(accelerator, state), state):
        own.state["seen"] = own.state["seen"] + 9
        accelerator.load_from_state_dict(given, targets)
        assert own.state["seen"].tolist() == [rank] * (rank + 2)
    sums = []
    accelerator.unwrap_model(job.model).register_load_state_dict_pre_hook(
        lambda module, saved, *args: sums.append([value.sum().item() for value in saved.values()])
    )
    accelerator.load_from_state_dict(on_main(accelerator, state), targets)
    assert sums[-1] == [value.sum().item() for value in state["model"].values()]
    assert group.pairs == {}, "Under DDP no weight has to move"

    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(nn.Linear(300, 300))
    state = accelerator.get_state_dict(model, form="full")
    assert group.pairs.keys() == {(peer, 0) for peer in ([rank] if rank else [1, 2])}
    torch.ones(1, device=accelerator.device)
    accelerator.load_from_state_dict(state, model)
    assert len(group.pairs) == (2 if rank else 4)
    assert not any(group.pairs.values()), "torch's cache was in the way of a new pair's buffers"


def no_free_byte():
    from ..harness.emulated.device import memory

    job = trained("fsdp2")
    accelerator, state = job.accelerator, snapshot(job)
    full = accelerator.process_index == 1

    def fill(*args):
        memory.limit = 0 if full else memory.limit

    def assert_reported(call, *args):
        """The check itself needs the device."""
        with pytest.raises(RuntimeError) as caught:
            call(*args)
        memory.limit = float("inf")

        def again():
            raise caught.value

        assert_raises_everywhere(RuntimeError, "process 1.* out of memory", again)
        assert_same(snapshot(job), state)

    fill()
    assert_reported(accelerator.get_state_dict, job.targets)
    fill()
    assert_reported(accelerator.load_from_state_dict, state, job.targets)
    # The memory runs out in the middle of a call.
    job.progress.state_dict, usual = lambda: fill() or usual(), job.progress.state_dict
    with pytest.raises(RuntimeError, match="On process 1: .* out of memory"):
        accelerator.get_state_dict(job.targets)


def beside_gloo():
    dist.init_process_group(f"{emulated.BACKEND},cpu:gloo")
    job = trained("fsdp2", fsdp={"cpu_offload": True})
    dist.group.WORLD.on_host.clear()
    state = job.accelerator.get_state_dict(job.targets)
    job.accelerator.load_from_state_dict(state, job.targets)
    assert dist.group.WORLD.on_host == [], "gloo would need its guards against hanging"


def with_planted_bug(bug):
    set_up, copy = Mover.__init__, Stage.copy

    def copy_without_event(stage, pairs):
        copy(stage, pairs)
        stage._event = None

    def set_up_wrongly(mover, comm, device, sends=True):
        set_up(mover, comm, device, sends)
        if bug == "new_tensor":
            mover.stages = [Stage(torch.device("cpu"), device, len(stage.buffer)) for stage in mover.stages]
        else:
            del mover.stages[2:]

    if bug == "missing_wait":
        Stage.copy = copy_without_event
    else:
        Mover.__init__ = set_up_wrongly
    resume_from_each_source("fsdp2")


BUGS = {
    "missing_wait": "without waiting for the device|changed while it was being read",
    "new_tensor": "No backend type associated with device type cpu",
    "early_reuse": "changed while it was being read",
}


@on_emulated_device
class EmulatedTest(unittest.TestCase):
    def test_only_sharded_data_connects_pairs_of_processes(self):
        launch(pairs, 3)

    def test_device_with_no_free_byte(self):
        launch(no_free_byte, 2)

    @slow
    def test_group_that_also_has_gloo_uses_one_backend(self):
        launch(beside_gloo, 2)

    @tiered(BUGS, quick=["early_reuse"])
    def test_planted_bug_is_noticed(self, bug):
        with pytest.raises(AssertionError, match=BUGS[bug]):
            launch(with_planted_bug, 2, bug)
