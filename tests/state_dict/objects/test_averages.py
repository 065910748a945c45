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
"""Moving averages of the weights, which are split as the engine splits the model."""

import unittest

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from accelerate.utils import PerProcess

from ..checks import trained, warnings_of
from ..harness import Job, Model, assert_same, launch, make_accelerator, tiered


class ListAverage:
    def __init__(self, parameters):
        self.tensors = [parameter.detach().clone() for parameter in parameters]

    def update_parameters(self, model):
        for average, parameter in zip(self.tensors, model.parameters()):
            average.lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        self.tensors = state["tensors"]


def averages(engine):
    def build(seed):
        job = Job(make_accelerator(engine), seed=seed)
        module = AveragedModel(Model(), job.accelerator.device, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        if engine == "fsdp2":
            torch.distributed.fsdp.fully_shard(module.module, mesh=job.model.embed.weight.device_mesh)
        return job, {"module": module, "list": ListAverage(job.model.parameters())}

    def train(job, averages):
        for _ in range(2):
            job.train(1)
            for average in averages.values():
                average.update_parameters(job.model)
        tensors = [*averages["module"].parameters(), *averages["list"].tensors]
        return [tensor.full_tensor() if engine == "fsdp2" else tensor.detach().clone() for tensor in tensors]

    job, first = build(0)
    expected = train(job, first)
    state = job.accelerator.get_state_dict({**job.targets, **first})
    if state:
        assert_same(state["list"]["tensors"], expected[len(expected) // 2 :])
        assert_same(state["module"]["module.embed.weight"], expected[0])
    expected = train(job, first)
    job, second = build(1)
    job.accelerator.load_from_state_dict(state, {**job.targets, **second})
    assert_same(train(job, second), expected)


def average_of_flat_slices(engine):
    job = trained(engine)
    average = ListAverage(getattr(parameter, "ds_tensor", parameter) for parameter in job.model.parameters())
    for target in (average, PerProcess(average)):
        state, warned = warnings_of(job.accelerator.get_state_dict, target)
        expected, average.tensors = average.tensors, []
        job.accelerator.load_from_state_dict(state, target)
        assert not warned
        assert_same(average.tensors, expected)


class AveragesTest(unittest.TestCase):
    @tiered(["ddp", "fsdp2", "zero2"], quick=["fsdp2"])
    def test_moving_averages(self, engine):
        launch(averages, 2, engine)

    @tiered(["fsdp1", "zero3"], quick=[])
    def test_average_of_flat_slices_comes_back(self, engine):
        launch(average_of_flat_slices, 2, engine)
