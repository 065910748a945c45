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
"""Mistakes and failures: the same clear error on every live process, and no hang."""

import copy
import functools
import gc
import itertools
import os
import resource
import signal
import sys
import unittest
from datetime import timedelta

import psutil
import pytest
import torch
from parameterized import parameterized
from torch import nn
from torch.overrides import TorchFunctionMode

from accelerate.state_dict.transport import rendezvous
from accelerate.test_utils.testing import slow
from accelerate.utils import gather_object, is_deepspeed_available

from ..checks import Box, assert_raises_everywhere, assert_refused, come_late, on_main, snapshot, trained, warnings_of
from ..harness import NUM_GPUS, Job, assert_same, launch, launch_outcomes, make_accelerator, tiered


ENGINES = ["ddp", "fsdp2", "fsdp1", *(["zero3"] if is_deepspeed_available() else [])]


def only_on_main():
    job = trained("fsdp2")
    accelerator, expected = job.accelerator, snapshot(job)
    rendezvous.PATIENCE = 0.3
    backend = torch.distributed.group.WORLD._get_backend(accelerator.device)
    message = None
    if accelerator.is_main_process:
        timeout, backend.options._timeout = backend.options._timeout, timedelta(seconds=1)
        with pytest.raises(RuntimeError) as caught:
            accelerator.get_state_dict(job.optimizer)
        message, backend.options._timeout = str(caught.value), timeout
    # The others have gone on to a collective of their own, which the call must not have joined.
    total = accelerator.reduce(torch.tensor(accelerator.process_index + 1, device=accelerator.device))
    assert total.item() == 6
    assert_same(snapshot(job), expected)
    return message


def slow_reader():
    job = trained("ddp")
    state, expected = snapshot(job), job.train(1)
    come_late(0)
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets)
    assert job.train(1) == expected


def restarted():
    """The store is as an attempt leaves it that died in each of its first calls."""
    job = trained("ddp")
    accelerator = job.accelerator
    tidy, rendezvous.Rendezvous.tidy = rendezvous.Rendezvous.tidy, lambda self: None
    for _ in range(4):
        state = snapshot(job)
    expected = job.train(1)
    rendezvous.Rendezvous.tidy, rendezvous._calls, rendezvous._job_name = tidy, itertools.count(), ""

    for _ in range(2):
        accelerator.load_from_state_dict(on_main(accelerator, state), job.targets)
        assert job.train(1) == expected
    target = job.optimizer if accelerator.is_main_process else job.scheduler
    assert_raises_everywhere(ValueError, "different calls", accelerator.get_state_dict, target)


def end_right_after_a_call(form):
    job = trained("ddp", steps=1)
    # gloo's threads now run only while this one sleeps, and never get the GIL unless it is handed to them. So they are
    # still tidying up after the last collective when the group is destroyed.
    core = {min(os.sched_getaffinity(0))}
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, core)
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(10)
    job.accelerator.get_state_dict(job.targets, form=form)
    job.accelerator.end_training()
    job.accelerator.free_memory()
    # DDP held the last reference to the group.
    del job
    gc.collect()


def different_calls():
    job = trained("fsdp2")
    other = Job(job.accelerator)
    get, load = job.accelerator.get_state_dict, job.accelerator.load_from_state_dict
    state, main = snapshot(job), job.accelerator.is_main_process
    message = assert_raises_everywhere(ValueError, "different calls", get, job.optimizer if main else job.scheduler)
    assert "On process 0: get_state_dict(optimizer" in message and "On processes 1, 2: get_state_dict(sch" in message
    assert_raises_everywhere(ValueError, "different calls", get, job.model if main else other.model, form="full")
    assert_raises_everywhere(ValueError, "form='sharded'", get, job.model, form="full" if main else "sharded")
    assert_raises_everywhere(
        ValueError, "different calls", lambda: get(job.targets) if main else load(None, job.targets)
    )
    assert_raises_everywhere(TypeError, "On process 0: .*not a target", get, 3 if main else job.optimizer)
    assert_refused(job, state, job.targets, "strict=False", strict=main)
    some = state if job.accelerator.process_index != 1 else None
    assert_refused(job, some, job.targets, "No state was passed on process 1")
    assert_refused(job, state if main else {"epoch": 3}, job.targets, "states with different entries")


def different_states(engine):
    job = trained(engine)
    accelerator, main, old = job.accelerator, job.accelerator.is_main_process, snapshot(job)
    job.train(1)
    new = snapshot(job)
    # What is left on each process of results that were put together by hand.
    for key in ("model", "progress"):
        composed = {key: accelerator.get_state_dict(job.targets[key], form="full"), "epoch": 3}
        assert_refused(job, composed, {key: job.targets[key]}, "states with different entries", strict=False)
    fewer = {name: value for name, value in old["model"].items() if main or name != "head.bias"}
    assert_refused(job, fewer, job.model, "do not agree on what the state has", strict=False)
    assert_refused(job, new if main else old, job.targets, "optimizer states from different steps")

    stale = {**new["model"], "blocks.0.gate.bias": (new if main else old)["model"]["blocks.0.gate.bias"]}
    assert "different values" in warnings_of(accelerator.load_from_state_dict, stale, job.model)[1]
    assert "different values" in warnings_of(accelerator.load_from_state_dict, {"step": int(main)}, {"step": 0})[1]


def failing_hooks(engine):
    job = trained(engine)
    accelerator, state = job.accelerator, snapshot(job)
    expected = job.train(2)
    later = snapshot(job)

    def fail(*args):
        if accelerator.process_index == 1:
            raise KeyError("no such thing")

    head = accelerator.unwrap_model(job.model).head
    with head.register_state_dict_pre_hook(fail):
        assert_raises_everywhere(RuntimeError, "On process 1: KeyError: 'no such thing'", snapshot, job)

    load = accelerator.load_from_state_dict
    with head.register_load_state_dict_pre_hook(fail):
        message = assert_raises_everywhere(RuntimeError, "On process 1: KeyError", load, state, job.targets)
    assert "while loading model" in message and "Loaded by then: nothing" in message
    assert_same(snapshot(job)["optimizer"], later["optimizer"])

    job.progress.load_state_dict = fail
    message = assert_raises_everywhere(RuntimeError, "On process 1: KeyError", load, state, job.targets)
    assert "Loaded by then: model, optimizer, scheduler." in message
    del job.progress.load_state_dict
    load(state, job.targets)
    assert job.train(2) == expected


def failed_allocation():
    accelerator = make_accelerator("fsdp2")
    model = nn.Linear(8192, 4096, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    targets = {"model": model, "optimizer": optimizer}
    state = accelerator.get_state_dict(targets)
    if accelerator.is_main_process:
        moment = state["model"]["weight"].fill_(1)
        state["optimizer"]["state"]["weight"] = {"step": torch.tensor(1.0), "exp_avg": moment, "exp_avg_sq": moment}
    before = model.weight.to_local().clone()

    room = 48 << 20
    if accelerator.process_index == 1:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))
    pattern = "On process 1: .*(alloc|memory)"
    assert_raises_everywhere(RuntimeError, pattern, accelerator.load_from_state_dict, state, targets)
    assert_raises_everywhere(RuntimeError, pattern, accelerator.get_state_dict, targets, all_processes=True)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert torch.equal(model.weight.to_local(), before) and not optimizer.state


class DieAtMessage(TorchFunctionMode):
    """Kills this process when it is about to post its third message."""

    left = 3

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.view and args[1:] == (torch.uint8,):
            self.left -= 1
            if not self.left:
                os.kill(os.getpid(), signal.SIGKILL)
        return func(*args, **(kwargs or {}))


def killed(victim, method):
    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))))
    state = accelerator.get_state_dict(model, form="full")
    rendezvous.ROLL_CALL = 2.0
    if accelerator.process_index == victim:
        DieAtMessage().__enter__()
    if method == "get_state_dict":
        accelerator.get_state_dict(model, form="full")
    else:
        accelerator.load_from_state_dict(state, model)


def mismatches(engine):
    job = trained(engine)
    good = snapshot(job)
    job.train(1)
    state = copy.deepcopy(good)
    slots = state["optimizer"]["state"]
    del state["model"]["offset"], slots["head.bias"]["exp_avg_sq"]
    state["model"]["extra"] = torch.ones(1)
    state["model"]["blocks.0.mlp.0.weight"] = torch.ones(13, 1)
    state["model"]["head.bias"] = [0.0] * 11
    slots["embed.weight"]["exp_avg"] = torch.ones(7, 11)
    slots["blocks.1.gate.bias"]["step"] = torch.ones(2)
    slots["ghost"] = slots["embed.weight"]
    state["scheduler"]["base_lrs"] = [0.1]
    state["rng"]["process_0"]["torch"] = state["rng"]["process_1"]["torch"] = torch.zeros(3, dtype=torch.uint8)
    for given in (state, on_main(job.accelerator, state)):
        message = assert_refused(job, given, job.targets, "nothing was loaded")
        for line in [
            "model/offset: is missing",
            "model/extra: is in the state, but not here",
            "model/blocks.0.mlp.0.weight: has shape (13, 1) in the state, and (13, 7) here",
            "model/head.bias: should be a tensor",
            "optimizer/state/head.bias/exp_avg_sq: is missing",
            "optimizer/state/embed.weight/exp_avg: has shape (7, 11)",
            "optimizer/state/blocks.1.gate.bias/step: should be one number",
            "optimizer/state/ghost: is in the state, but not here",
            "scheduler/base_lrs: has 1 items in the state",
            "rng/process_1: is not valid RNG state",
        ]:
            assert line in message

    assert_refused(job, {**good, "_accelerate": {"version": 3}}, job.targets, "format version 3.*Upgrade")
    assert_refused(job, {**good, "_accelerate": "1"}, job.targets, "_accelerate: is damaged")
    assert_refused(job, {**good, "optimizer": {"state": [], "param_groups": 3}}, job.targets, "damaged")
    assert_refused(job, {**good, "model": {"offset": torch.empty(7, device="meta")}}, job.targets, "meta tensor")


def cycles():
    job = trained("ddp")
    state = snapshot(job)
    loop = {}
    loop["a"] = loop["b"] = loop
    deep = [1]
    for _ in range(5000):
        deep = [deep]
    for bad in (loop, deep):
        assert_refused(job, {**state, "progress": {"batches": bad}}, job.targets, "more than 100 deep, or contains")
    assert_raises_everywhere(ValueError, "more than 100 deep", job.accelerator.get_state_dict, loop)
    job.progress.batches = loop
    assert_raises_everywhere(ValueError, "progress/batches/a.*contains itself", snapshot, job)


def bad_lists():
    job = trained("fsdp2")
    accelerator, rank = job.accelerator, job.accelerator.process_index
    first, second = (gather_object([accelerator.get_state_dict(job.targets, form="sharded")]) for _ in "ab")
    job.train(1)
    assert_refused(job, first[:2], job.targets, "saved by 3 processes, and lacks the dict of process 2")
    assert_refused(job, [first[0]] * 3, job.targets, "lacks the dict of processes 1, 2")
    assert_refused(job, on_main(accelerator, first[0]), job.targets, "lacks the dict of processes 1, 2")
    assert_refused(job, first[0], job.targets, "On processes 1, 2: .*each process's own")
    assert_refused(job, [*first[:2], second[2]], job.targets, "different saves")
    assert_refused(job, (first if rank else second)[rank], job.targets, "different saves")
    assert_refused(job, first if rank else second, job.targets, "different saves")
    assert_refused(job, [*first[:2], None], job.targets, "not sharded dicts")
    changes = [lambda t: t[:1], lambda t: t[0], torch.Tensor.long, torch.Tensor.numpy, lambda t: t.to("meta")]
    for damage in [lambda tensors: tensors[:5], *(functools.partial(map, change) for change in changes)]:
        short = copy.deepcopy(first)
        short[1]["process_1"]["tensors"] = list(damage(short[1]["process_1"]["tensors"]))
        assert_refused(job, short, job.targets, "damaged")
    # A shape in the file allocates nothing, not even for a custom object that would take any.
    box = Box(tensor=torch.ones(2))
    inflated = gather_object([accelerator.get_state_dict(box, form="sharded")])
    for i, part in enumerate(inflated):
        tree = part[f"process_{i}"]["tree"][0]
        tree["tensor"] = (tree["tensor"][0], (1 << 50,), *tree["tensor"][2:])
    assert_refused(job, inflated, box, "do not add up to the whole")
    assert_refused(job, inflated[rank], box, "only a slice|do not add up")
    newer = copy.deepcopy(first)
    newer[2]["process_2"]["_accelerate"]["version"] += 1
    assert_refused(job, newer, job.targets, "format version 3")
    flat = Job(make_accelerator("fsdp1"))
    assert_refused(flat, first[rank], flat.targets, "pass the list of all processes' dicts")


class FaultsTest(unittest.TestCase):
    def test_call_on_the_main_process_only(self):
        main = launch_outcomes(only_on_main, 3)[0]
        absent = "`get_state_dict` has not been called on processes 1, 2. Every process must make this call"
        assert main.error is None, main.traceback
        assert absent in main.value and absent in main.output and "Process 0 has waited" in main.output

    @slow
    def test_slow_process_is_waited_for(self):
        outcomes = launch_outcomes(slow_reader, 2)
        assert [outcome.traceback for outcome in outcomes] == ["", ""]
        assert "has not been called on process 0" in outcomes[1].output

    @parameterized.expand(["full", "sharded"])
    @slow
    @unittest.skipIf(sys.platform != "linux", "test sets the priority of threads, on Linux")
    def test_script_that_ends_right_after_a_call_does_not_hang(self, form):
        assert launch(end_right_after_a_call, 2, form) == [None, None]

    @slow
    def test_keys_left_by_an_earlier_attempt_settle_nothing(self):
        launch(restarted, 2)

    def test_different_calls(self):
        launch(different_calls, 3)

    @tiered(["ddp", "fsdp2"], quick=["fsdp2"])
    def test_different_states(self, engine):
        launch(different_states, 2, engine)

    @tiered(ENGINES, quick=["fsdp1"])
    def test_hook_that_fails_on_one_process(self, engine):
        launch(failing_hooks, 2, engine)

    @unittest.skipIf(NUM_GPUS or sys.platform != "linux", "test limits host memory, on Linux")
    def test_allocation_that_fails_on_one_process(self):
        launch(failed_allocation, 2)

    @tiered([(2, "get_state_dict"), (1, "load_from_state_dict"), (0, "get_state_dict")], quick=[(2, "get_state_dict")])
    @unittest.skipIf(NUM_GPUS > 1, "NCCL's watchdog ends the other processes itself")
    def test_process_killed_during_a_transfer(self, victim, method):
        outcomes = launch_outcomes(killed, 4, victim, method)
        assert outcomes.pop(victim).died
        (message,) = {str(outcome.error) for outcome in outcomes}
        assert message.startswith(f"`{method}` lost process {victim}.")

    @tiered(ENGINES, quick=["fsdp2"])
    def test_every_mismatch_is_listed(self, engine):
        launch(mismatches, 2, engine)

    @slow
    def test_dict_that_contains_itself(self):
        launch(cycles, 2)

    @slow
    def test_sharded_lists(self):
        launch(bad_lists, 3)
