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
"""Optimizers around other optimizers, whose `state_dict` does not have torch's shape."""

import copy
import unittest

import torch

from accelerate.utils import PerProcess

from ..checks import assert_raises_everywhere, assert_refused, snapshot, tensors_of, warnings_of
from ..harness import ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator, tiered
from ..resuming import assert_resumes


class Nesting(torch.optim.Optimizer):
    """Counts the steps of its inner optimizer."""

    def __init__(self, groups):
        self.inner, self.calls = torch.optim.AdamW(groups), 0

    param_groups = property(
        lambda self: self.inner.param_groups, lambda self, groups: setattr(self.inner, "param_groups", groups)
    )
    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        self.calls += 1
        self.inner.step()

    def state_dict(self):
        return {"state": {"inner": [self.inner.state_dict()]}, "calls": self.calls}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["state"]["inner"][0])
        self.calls = state["calls"]


class Lookahead(Nesting):
    """Makes a slow copy of the weights at its first step."""

    slow = ()

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.slow = self.slow or [parameter.detach().clone() for parameter in parameters]
        self.inner.step()
        for slow, parameter in zip(self.slow, parameters):
            parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return {**super().state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.slow = state["slow"]


class Pair(torch.optim.Optimizer):
    """Another kind of optimizer for each of two groups."""

    defaults = {}

    def __init__(self, groups):
        self.parts = [torch.optim.AdamW(groups[:1]), torch.optim.SGD(groups[1:], momentum=0.9)]

    param_groups = property(lambda self: [part.param_groups[0] for part in self.parts])

    def zero_grad(self, set_to_none=True):
        for part in self.parts:
            part.zero_grad(set_to_none)

    def step(self, closure=None):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, state):
        for part, saved in zip(self.parts, state):
            part.load_state_dict(saved)


def wrappers(engine):
    is_flat = engine not in ("ddp", "fsdp2")
    options = {"deepspeed": {"zero_allow_untested_optimizer": True}}
    for kind in [Nesting] if is_flat else [Nesting, Lookahead, Pair]:
        assert_resumes(lambda seed: Job(make_accelerator(engine, **options), seed=seed, optimizer=kind), steps=2)
        if kind is Lookahead and engine == "fsdp2":
            # Plain torch's state does not say that the slow weights are to be sharded.
            continue
        plain, job = PlainJob(optimizer=kind), Job(make_accelerator(engine, **options), 1, kind, dropout=0.0)
        plain.train(2)
        state = {key: getattr(plain, key).state_dict() for key in ("model", "optimizer", "scheduler")}
        state = copy.deepcopy({**state, "progress": {"batches": 2}})
        job.accelerator.load_from_state_dict(state, {key: job.targets[key] for key in state})
        if kind is Nesting:
            assert_same(snapshot(job, job.optimizer)["state"], plain.optimizer_state()["state"])
        assert_same(job.train(3), plain.train(3), **ROUNDING)
        assert_refused(job, PlainJob().optimizer_state(), job.optimizer, "wrapper: is (missing|not what)")

    if is_flat:
        slices_without_names(engine, options)


def slices_without_names(engine, options):
    def build(seed):
        # ZeRO steps one group at a time, which this Lookahead does not expect.
        job = Job(make_accelerator(engine, **options), seed, lambda g: Lookahead([*g[0]["params"], *g[1]["params"]]))
        return job, {**job.targets, "optimizer": PerProcess(job.optimizer)}

    job, targets = build(0)
    job.train(2)
    get = job.accelerator.get_state_dict
    assert_raises_everywhere(NotImplementedError, "`Lookahead` keeps.*form='sharded'", get, job.optimizer)
    state, sharded, expected = get(targets), get(job.targets, form="sharded"), job.train(3)
    job, targets = build(1)
    job.accelerator.load_from_state_dict(state, targets)
    assert job.train(3) == expected
    job, _ = build(2)
    job.accelerator.load_from_state_dict(sharded, job.targets)
    assert job.train(3) == expected


def on_pipeline_stages():
    accelerator = make_accelerator("ddp")
    model = torch.nn.ParameterDict({f"layer{accelerator.process_index}": torch.ones(2) + accelerator.process_index})
    optimizer = Lookahead(list(model.parameters()))
    optimizer.step()
    targets = {"model": model, "optimizer": optimizer}
    state, warned = warnings_of(accelerator.get_state_dict, targets)
    expected = copy.deepcopy(optimizer.state_dict())
    for tensor in tensors_of(optimizer.state_dict()):
        tensor.detach().zero_()
    accelerator.load_from_state_dict(state, targets)
    assert not warned
    assert_same(optimizer.state_dict(), expected)


class WrappedOptimizersTest(unittest.TestCase):
    @tiered(["ddp", "fsdp2", "fsdp1", "zero2", "zero3"], quick=["fsdp2"])
    def test_wrappers_resume(self, engine):
        launch(wrappers, 2, engine)

    def test_stages_with_tensors_outside_their_slots_keep_them(self):
        launch(on_pipeline_stages, 2)
