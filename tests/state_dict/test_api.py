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
"""The two methods' arguments and results, on DDP."""

import collections
import copy
import random
import subprocess
import sys
import tempfile
import types
import unittest

import numpy as np
import pytest
import torch
from torch import nn

from accelerate.state_dict.load import default_device
from accelerate.utils import LoadResult, PerProcess, RNGState, set_seed

from .checks import Box, assert_raises_everywhere, assert_refused, on_main, snapshot, tensors_of, trained, warnings_of
from .harness import Job, assert_same, launch, make_accelerator


def everything():
    job = trained("ddp", mixed_precision="fp16")
    accelerator = job.accelerator
    state = accelerator.get_state_dict()
    if not accelerator.is_main_process:
        assert state == {}
        return None
    names = ["models", "optimizers", "schedulers", "dataloaders", "custom", "scaler", "rng", "step", "_accelerate"]
    assert list(state) == names
    assert state["custom"] == [{"batches": 2}] and state["step"] == 2
    assert state["scaler"] == accelerator.scaler.state_dict()
    assert (state["_accelerate"]["version"], state["_accelerate"]["num_processes"]) == (1, 2)
    assert "_accelerate" not in state["models"][0]
    assert all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors_of(state))
    return state


def each_target_alone():
    job = trained("ddp", mixed_precision="fp16")
    accelerator, expected = job.accelerator, snapshot(job)
    states = {key: accelerator.get_state_dict(target, form="full") for key, target in job.targets.items()}
    assert "_accelerate" not in states["model"] and "_accelerate" not in states["progress"]
    job.train(3)
    for key, target in job.targets.items():
        assert accelerator.load_from_state_dict(states[key], target) == LoadResult()
    assert_same(snapshot(job), expected)

    # The objects inside Accelerate's wrappers are the same targets.
    inner = {"optimizer": job.optimizer.optimizer, "scheduler": job.scheduler.scheduler}
    assert_same(snapshot(job, inner), snapshot(job, {key: job.targets[key] for key in inner}))


def values():
    accelerator = make_accelerator("ddp")
    saved = {"epoch": 3, "done": False, "name": "a", "loss": np.float32(0.5), "scaler": None, "run": {"seen": 7}}
    state = accelerator.get_state_dict(saved)
    if accelerator.is_main_process:
        assert "scaler" not in state and type(state["loss"]) is float
        state["theirs"] = object()
    fresh = {"epoch": 0, "done": True, "name": "", "loss": 0.0, "scaler": None, "run": {"seen": 0}}
    result = accelerator.load_from_state_dict(state, fresh)
    assert result == LoadResult(values={"epoch": 3, "done": False, "name": "a", "loss": 0.5, "run": {"seen": 7}})
    assert fresh["epoch"] == 0


def random_streams():
    accelerator = make_accelerator("ddp")
    set_seed(accelerator.process_index)
    generator = torch.Generator().manual_seed(10 + accelerator.process_index)

    def draw():
        on_device = torch.rand(1, device=accelerator.device).item()
        return (
            random.gauss(0, 1),
            np.random.randn(),
            torch.rand(1).item(),
            on_device,
            torch.rand(1, generator=generator),
        )

    # After one normal draw, Python and NumPy each hold a second one back.
    draw()
    targets = {"rng": RNGState(), "generator": generator}
    state = accelerator.get_state_dict(targets)
    expected = [draw(), draw()]
    accelerator.load_from_state_dict(state, targets)
    assert_same([draw(), draw()], expected)
    return expected


def custom_objects():
    accelerator = make_accelerator("ddp")
    rank = accelerator.process_index
    Point = collections.namedtuple("Point", "x y")
    local = Box(seen=torch.full((rank + 2,), rank), history=collections.deque([rank], 3), array=np.arange(2) + rank)
    shared = Box(rank=rank, counts=collections.Counter(a=rank), spot=types.SimpleNamespace(t=torch.ones(1) * rank))
    targets = {"local": PerProcess(local), "shared": shared}
    state = accelerator.get_state_dict(targets)
    local.state["seen"] += 9
    local.state["history"].append(9)
    shared.state["spot"].t += 9
    accelerator.load_from_state_dict(state, targets)

    assert_same(local.state["seen"], torch.full((rank + 2,), rank))
    assert local.state["history"] == collections.deque([rank]) and local.state["history"].maxlen == 3
    assert local.state["array"].tolist() == [rank, rank + 1]
    assert shared.state["rank"] == 0 and shared.state["spot"].t.item() == 0
    assert type(shared.state["counts"]) is collections.Counter

    # A local class cannot be sent, and that is an error and not a hang.
    unsendable = PerProcess(Box(point=Point(1, 2)))
    assert_raises_everywhere(RuntimeError, "pickle", accelerator.get_state_dict, unsendable)


def identities():
    job = trained("ddp")
    accelerator = job.accelerator
    box = Box(tensor=torch.ones(3), items=[1])
    targets = {**job.targets, "box": box}
    state = snapshot(job, targets)
    pristine = copy.deepcopy(state)
    job = Job(accelerator, seed=1)
    targets.update(job.targets)
    parameters, groups = list(job.model.parameters()), list(job.optimizer.param_groups)
    accelerator.load_from_state_dict(types.MappingProxyType(collections.OrderedDict(state)), targets)

    assert all(a is b for a, b in zip(job.model.parameters(), parameters, strict=True))
    assert all(a is b for a, b in zip(job.optimizer.param_groups, groups, strict=True))
    assert job.model.module.head.weight is job.model.module.embed.weight
    job.train(3)
    box.state["tensor"] += 1
    box.state["items"].append(2)
    assert_same(state, pristine)


def exact_slots():
    job = Job(make_accelerator("ddp"))
    fresh = snapshot(job, job.optimizer)
    assert fresh["state"] == {} and not job.optimizer.state
    job.train(1)
    job.accelerator.load_from_state_dict(fresh, job.optimizer)
    assert not job.optimizer.state


def not_strict():
    job = trained("ddp")
    state = snapshot(job)
    job.train(1)
    expected = snapshot(job)
    bias = state["model"].pop("head.bias")
    state["model"]["tail.bias"] = bias
    del state["progress"]
    message = assert_refused(job, state, job.targets, "strict=False")
    for line in ["model/head.bias: is missing", "progress: is missing", "model/tail.bias: is in the state"]:
        assert line in message

    result = job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets, strict=False)
    assert result == LoadResult(["progress", "model/head.bias"], ["model/tail.bias"])
    del state["model"]["tail.bias"]
    state["model"]["head.bias"] = expected["model"]["head.bias"]
    assert_same(snapshot(job), {**state, "progress": expected["progress"]})

    state["model"]["head.bias"] = bias[:1]
    assert_refused(job, state, job.targets, r"model/head.bias: has shape \(1,\) in the state", strict=False)


def reuse(form):
    job = trained("ddp")
    accelerator = job.accelerator
    first = accelerator.get_state_dict(job.targets, form=form)
    addresses = [tensor.data_ptr() for tensor in tensors_of(first)]
    job.train(1)
    expected = accelerator.get_state_dict(job.targets, form=form)
    second = accelerator.get_state_dict(job.targets, form=form, out=first)
    assert [tensor.data_ptr() for tensor in tensors_of(second)] == addresses
    assert_same(tensors_of(second), tensors_of(expected))

    # The live tensors are no place for a snapshot.
    state = accelerator.get_state_dict(job.model, form=form, out=accelerator.get_state_dict(job.model))
    before = copy.deepcopy(state)
    job.train(1)
    assert_same(state, before)


def bad_arguments():
    job = trained("ddp")
    get, load, state = job.accelerator.get_state_dict, job.accelerator.load_from_state_dict, snapshot(job)
    for location in ("cuda", torch.device("cpu"), {"a": "b"}):
        choices = "`None`, `'cpu'` or `'on_device'`"
        assert_raises_everywhere(TypeError, choices, load, state, job.targets, map_location=location)
    assert_raises_everywhere(ValueError, "'full' or 'sharded'", get, job.model, form="whole")
    assert_raises_everywhere(ValueError, "cannot go with", get, form="sharded", all_processes=True)
    assert_raises_everywhere(TypeError, "floating-point", get, job.model, dtype=torch.int8)
    assert_raises_everywhere(ValueError, "unwrap=False", get, job.model, False, form="full")
    assert_raises_everywhere(TypeError, "t: A `Tensor` is not a target", get, {"t": torch.ones(1)})
    assert_raises_everywhere(TypeError, "The class `RNGState`", get, {"rng": RNGState})
    assert_raises_everywhere(TypeError, "`NoneType` is not a target", get, None)
    assert_raises_everywhere(ValueError, "reserved", get, {"_accelerate": 1})
    assert_raises_everywhere(TypeError, "not both", get, job.model, model=job.model)
    assert_raises_everywhere(TypeError, "`None` on the main process", load, None, job.model)
    assert_raises_everywhere(TypeError, "`PerProcess` takes", PerProcess, 3)
    assert_raises_everywhere(TypeError, "UninitializedParameter", get, nn.LazyLinear(2), form="full")


def each_reads_its_own():
    job = trained("ddp")
    accelerator = job.accelerator
    state = {key: value + accelerator.process_index for key, value in snapshot(job, job.model).items()}
    _, warned = warnings_of(accelerator.load_from_state_dict, state, job.model)
    assert "different values" in warned
    assert_same(job.model.module.state_dict(), state)


def inference_mode():
    job = trained("ddp")
    with torch.inference_mode():
        state = job.accelerator.get_state_dict(job.targets)
    expected = job.train(2)
    job = Job(job.accelerator, seed=1)
    with torch.inference_mode():
        job.accelerator.load_from_state_dict(state, job.targets)
    assert job.train(2) == expected


class APITest(unittest.TestCase):
    def test_everything_opens_with_torch_alone(self):
        state = launch(everything, 2)[0]
        with tempfile.NamedTemporaryFile() as file:
            torch.save(state, file.name)
            blocked = "import sys; sys.modules['accelerate'] = sys.modules['numpy'] = None"
            code = f"{blocked}; import torch; print(torch.load({file.name!r}, weights_only=True)['step'])"
            assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2\n"

    def test_each_target_alone(self):
        launch(each_target_alone, 2)

    def test_plain_values(self):
        launch(values, 2)

    def test_each_process_gets_its_own_random_streams(self):
        first, second = launch(random_streams, 2)
        assert all(a != b for a, b in zip(first[0], second[0]))

    def test_custom_objects(self):
        launch(custom_objects, 2)

    def test_load_keeps_identities_and_no_reference(self):
        launch(identities, 2)

    def test_optimizer_ends_with_the_saved_slots(self):
        launch(exact_slots, 2)

    def test_strict(self):
        launch(not_strict, 2)

    def test_out_is_overwritten(self):
        for form in ("full", "sharded"):
            launch(reuse, 2, form)

    def test_bad_arguments(self):
        launch(bad_arguments, 2)

    def test_each_process_reads_its_own_dict(self):
        launch(each_reads_its_own, 2)

    def test_inference_mode(self):
        launch(inference_mode, 2)


@pytest.mark.parametrize(
    "map_location, processes, expected",
    [(None, 1, "cpu"), (None, 2, "cuda:1"), ("cpu", 2, "cpu"), ("on_device", 1, "cuda:1")],
)
def test_map_location(map_location, processes, expected):
    assert default_device(map_location, torch.device("cuda:1"), processes) == torch.device(expected)
