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
"""What a load promises and what its options do, on DDP."""

import collections
import copy
import gc
import types
import unittest
import weakref

import pytest
import torch

from accelerate.state_dict.pipeline.load import default_device
from accelerate.test_utils.testing import slow
from accelerate.utils import LoadResult

from ..checks import Box, assert_refused, on_main, snapshot, tensors_of, trained, warnings_of
from ..harness import Job, assert_same, launch, make_accelerator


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


def frees_the_dict():
    job = trained("ddp")
    state = snapshot(job)
    tensors = list(map(weakref.ref, tensors_of(state)))
    gc.collect()
    gc.disable()
    job.accelerator.load_from_state_dict(state, job.targets)
    del state
    assert not any(tensor() is not None for tensor in tensors)


def frees_the_model():
    accelerator = make_accelerator("ddp")
    gc.collect()
    gc.disable()
    for form in ("full", "sharded"):
        model = torch.nn.Linear(2, 2)
        state = accelerator.get_state_dict({"model": model}, form=form)
        accelerator.load_from_state_dict(state, {"model": model})
        list(accelerator.iter_state_dict(model))
        alive = list(map(weakref.ref, [model, model.weight, *tensors_of(state)]))
        del model, state
        assert not any(each() is not None for each in alive), form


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


def each_reads_its_own():
    job = trained("ddp")
    accelerator = job.accelerator
    state = {key: value + accelerator.process_index for key, value in snapshot(job, job.model).items()}
    _, warned = warnings_of(accelerator.load_from_state_dict, state, job.model)
    assert "different values" in warned
    assert_same(job.model.module.state_dict(), state)


class LoadTest(unittest.TestCase):
    def test_load_keeps_identities_and_no_reference(self):
        launch(identities, 2)

    @slow
    def test_the_dict_is_freed_without_a_garbage_collection(self):
        launch(frees_the_dict, 2)

    def test_no_cycle_keeps_a_model_or_a_sharded_dict_alive(self):
        launch(frees_the_model, 2)

    def test_strict(self):
        launch(not_strict, 2)

    @slow
    def test_each_process_reads_its_own_dict(self):
        launch(each_reads_its_own, 2)


@pytest.mark.parametrize(
    "map_location, processes, expected",
    [(None, 1, "cpu"), (None, 2, "cuda:1"), ("cpu", 2, "cpu"), ("on_device", 1, "cuda:1")],
)
def test_map_location(map_location, processes, expected):
    assert default_device(map_location, torch.device("cuda:1"), processes) == torch.device(expected)
