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
What a call costs for each tensor. Real models have thousands of small ones, so this decides how long a call takes.

These tests count, and use no clock, so they give the same result on a busy machine.
"""

import gc
import os
import sys
import unittest
import weakref
from collections import Counter

import fsspec
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from accelerate.state_dict.collector import collector_paused
from accelerate.test_utils.testing import slow
from accelerate.utils import read_state_dict, write_state_dict

from ..harness import launch, make_accelerator, require_deepspeed, temporary_folder


# Calls for each parameter, which has four tensors with AdamW's slots. Each is about a tenth above today's count
# on Python 3.11. If a change needs more, measure it with `make benchmark` before you raise one.
BUDGETS = {
    "fsdp2": {"get": 85, "sharded get": 71, "load": 124, "write": 13, "read and load": 251},
    "zero2": {"get": 89, "sharded get": 68, "load": 115, "write": 13, "read and load": 247},
    "zero3": {"get": 95, "sharded get": 81, "load": 137, "write": 13, "read and load": 264},
}
PARAMETERS = (40, 440)


class Layers(nn.Sequential):
    _no_split_modules = ["Sequential"]


def count_calls(operation):
    """
    The Python functions and torch operations that our own code calls. What those go on to call differs between the
    libraries' releases.
    """
    callers = Counter()

    def count(frame, event, argument):
        if event == "call":
            callers[frame.f_back.f_globals.get("__name__", "")] += 1
        elif event == "c_call" and (argument.__module__ == "torch" or isinstance(argument.__self__, torch.Tensor)):
            callers[frame.f_globals.get("__name__", "")] += 1

    sys.setprofile(count)
    try:
        operation()
    finally:
        sys.setprofile(None)
    return sum(calls for module, calls in callers.items() if module.startswith("accelerate."))


def operations_on(accelerator, parameters, folder):
    accelerator.free_memory()
    model = Layers(nn.Sequential(*(nn.Linear(4, 4) for _ in range(parameters // 2))))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(1, 4, device=accelerator.device)).sum())
    optimizer.step()
    optimizer.zero_grad()
    targets = {"model": model, "optimizer": optimizer}
    full, sharded = (accelerator.get_state_dict(targets, form=form) for form in ("full", "sharded"))
    return {
        "get": lambda: accelerator.get_state_dict(targets),
        "sharded get": lambda: accelerator.get_state_dict(targets, form="sharded", out=sharded),
        "load": lambda: accelerator.load_from_state_dict(full, targets),
        "write": lambda: write_state_dict(sharded, folder),
        "read and load": lambda: accelerator.load_from_state_dict(read_state_dict(folder), targets),
    }


def calls_for_each_parameter(engine, folder):
    accelerator, counts = make_accelerator(engine), []
    for parameters in PARAMETERS:
        counts.append({})
        for name, operation in operations_on(accelerator, parameters, folder).items():
            # The first run imports modules and fills caches.
            operation()
            accelerator.wait_for_everyone()
            counts[-1][name] = count_calls(operation)
            accelerator.wait_for_everyone()
    few, many = counts
    return {name: (many[name] - few[name]) / (PARAMETERS[1] - PARAMETERS[0]) for name in many}


def collections_during_calls(folder):
    operations, collections = operations_on(make_accelerator("fsdp2"), 200, folder), []
    gc.callbacks.append(lambda phase, info: phase == "start" and collections.append(info["generation"]))
    for name in ("get", "sharded get", "load"):
        operations[name]()
        gc.collect()
        collections.clear()
        operations[name]()
        # Those of the youngest objects may start as a call returns.
        assert collections.count(2) == 0 and len(collections) <= 1, (name, collections)
        assert gc.isenabled()
        # What the call has made is freed without the collector.
        gc.disable()
        operations[name]()
        assert gc.collect() < 100, name
        assert not gc.isenabled()
        gc.enable()


class Replaying:
    """Its load leaves garbage in cycles, as a stream may that skips the records which it has already served."""

    def state_dict(self):
        return {"records": 20_000}

    def load_state_dict(self, state):
        alive, self.most_alive = weakref.WeakSet(), 0
        for _ in range(state["records"]):
            record = Replaying()
            record.itself = record
            alive.add(record)
            self.most_alive = max(self.most_alive, len(alive))


class Littering(MemoryFileSystem):
    """Likewise for each download."""

    protocol, stream = "littering", Replaying()
    _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("littering://").strip("/"))

    def cat_file(self, *args, **kwargs):
        self.stream.load_state_dict(self.stream.state_dict())
        return super().cat_file(*args, **kwargs)


def garbage_of_other_code():
    accelerator, stream, model = make_accelerator("single"), Replaying(), nn.Linear(1024, 1024)
    accelerator.load_from_state_dict(accelerator.get_state_dict(stream), stream)
    assert 0 < stream.most_alive < 5_000

    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_load_state_dict_post_hook(lambda _: stream.load_state_dict(stream.state_dict()))
    stream.most_alive = 0
    accelerator.load_from_state_dict(accelerator.get_state_dict(optimizer), optimizer)
    assert 0 < stream.most_alive < 5_000

    fsspec.register_implementation("littering", Littering)
    write_state_dict(model.state_dict(), "littering://save")
    state = read_state_dict("littering://save")
    model.register_load_state_dict_post_hook(lambda *_: stream.load_state_dict(stream.state_dict()))
    stream.most_alive = Littering.stream.most_alive = 0
    accelerator.load_from_state_dict(state, model)
    assert 0 < stream.most_alive < 5_000 and 0 < Littering.stream.most_alive < 5_000


def collector_in_a_child():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
        assert not gc.isenabled()
    assert os.waitpid(child, 0)[1] == 0


class CostTest(unittest.TestCase):
    def check(self, engine):
        for counts in launch(calls_for_each_parameter, 2, engine, temporary_folder(self)):
            over = {name: count for name, count in counts.items() if not 0 < count <= BUDGETS[engine][name]}
            self.assertFalse(over, f"These make more calls for each parameter than {BUDGETS[engine]} allows.")

    def test_calls_under_fsdp2(self):
        self.check("fsdp2")

    @slow
    @require_deepspeed
    def test_calls_under_zero2(self):
        self.check("zero2")

    @require_deepspeed
    def test_calls_under_zero3(self):
        self.check("zero3")

    def test_a_call_leaves_the_collector_nothing_to_do(self):
        launch(collections_during_calls, 2, temporary_folder(self))

    def test_the_garbage_of_load_code_and_of_downloads_is_collected(self):
        launch(garbage_of_other_code, 1)

    def test_a_process_that_is_forked_during_a_call_collects(self):
        launch(collector_in_a_child, 1)
