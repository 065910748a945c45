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
"""Several engines at once, and models that are frozen, built in pieces or oddly shaped."""

import unittest

import pytest
import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ...harness import ROUNDING, Job, Model, PlainJob, assert_same, launch, make_accelerator, require_deepspeed, tiered
from .setups import job_with_reference, loss_of, plain_loss, plugin, seeded_model


def overwrite_reference(zero):
    job, reference = job_with_reference(0, **zero)
    accelerator, plain = job.accelerator, PlainJob()
    assert_same(accelerator.get_state_dict(reference, all_processes=True), seeded_model(10).state_dict())
    for weights_of in (lambda model: accelerator.get_state_dict(model, form="full"), nn.Module.state_dict):
        job.train(2), plain.train(2)
        loss_of(reference, accelerator)
        accelerator.load_from_state_dict(weights_of(job.model), reference)
        assert_same(loss_of(reference, accelerator), plain_loss(plain.model), **ROUNDING)

    state = accelerator.get_state_dict(all_processes=True)
    assert len(state["models"]) == 2 and len(state["optimizers"]) == 1
    expected = job.train(2), loss_of(reference, accelerator)
    job, reference = job_with_reference(1, **zero)
    job.accelerator.load_from_state_dict(state)
    assert_same((job.train(2), loss_of(reference, job.accelerator)), expected)


def model_without_optimizer():
    accelerator = make_accelerator("zero0", "bf16")
    model = accelerator.prepare(seeded_model(0))
    assert type(model.optimizer).__name__ == "BF16_Optimizer"
    state = accelerator.get_state_dict(all_processes=True)
    assert state["optimizers"] == []
    state["models"][0] = seeded_model(5).bfloat16().state_dict()
    accelerator.load_from_state_dict(state)
    assert_same(model.module.head.weight.data, state["models"][0]["head.weight"])
    with pytest.raises(TypeError, match="prepared without one"):
        accelerator.get_state_dict(model.optimizer)


def two_trained_engines(seed):
    accelerator = make_accelerator("zero2", deepspeed_plugins={"first": plugin(2), "second": plugin(3)})
    job = Job(accelerator, seed)
    accelerator.state.select_deepspeed_plugin("second")
    model = seeded_model(seed + 10)
    second, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))

    def train(steps):
        losses = []
        for _ in range(steps):
            # `accelerator.backward` only knows the first engine.
            loss = second(job.local_batch(job.progress.batches))
            second.backward(loss)
            second.step()
            losses.append((loss.item(), job.train(1)))
        return losses

    return accelerator, train


def resume_two_trained_engines():
    accelerator, train = two_trained_engines(0)
    train(2)
    state = accelerator.get_state_dict()
    expected = train(3), accelerator.get_state_dict()
    accelerator, train = two_trained_engines(1)
    accelerator.load_from_state_dict(state)
    assert_same((train(3), accelerator.get_state_dict()), expected)


def fill_zero_init_model():
    import deepspeed

    accelerator = make_accelerator("zero3")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = Model()
    assert model.embed.weight.numel() == 0
    plain = PlainJob(seed=3)
    accelerator.load_from_state_dict(plain.model_state() if accelerator.is_main_process else None, model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), plain.model_state())
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert_same(loss_of(model, accelerator), plain_loss(plain.model), **ROUNDING)


class OddShapes(nn.Module):
    """A scalar, whose moments have the shape of `step`, and a parameter with four dimensions."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))
        self.kernel = nn.Parameter(torch.randn(3, 2, 3, 3))

    def forward(self):
        return (self.kernel * self.scale).square().sum()


def odd_shapes(engine):
    def build(seed):
        torch.manual_seed(seed)
        model = OddShapes()
        return model, torch.optim.Adam([model.scale, model.kernel], lr=0.1)

    plain, plain_optimizer = build(0)
    accelerator = make_accelerator(engine)
    model, _ = accelerator.prepare(*build(0))
    for seed in (1, 2):
        plain().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        accelerator.backward(model())
        state = accelerator.get_state_dict(all_processes=True)
        assert_same(state["models"][0], plain.state_dict(), **ROUNDING)
        slots = {name: plain_optimizer.state[getattr(plain, name)] for name in ("scale", "kernel")}
        assert_same(state["optimizers"][0]["state"], slots, **ROUNDING)
        accelerator = make_accelerator(engine)
        model, _ = accelerator.prepare(*build(seed))
        accelerator.load_from_state_dict(state)


def freeze_between_calls():
    accelerator = make_accelerator("zero3")
    bare = nn.Linear(3, 2)
    model, _ = accelerator.prepare(bare, torch.optim.AdamW(bare.parameters()))
    for trains, names in [(True, ["weight", "bias"]), (False, ["weight"]), (True, ["weight", "bias"])]:
        bare.bias.requires_grad_(trains)
        assert list(accelerator.get_state_dict(model, trainable_only=True, all_processes=True)) == names


@require_deepspeed
class ModelsTest(unittest.TestCase):
    @slow
    def test_trainable_only_follows_a_parameter_that_is_frozen_between_calls(self):
        launch(freeze_between_calls, 2)

    @tiered([({},), ({"offload_param": {"device": "cpu"}},)], quick=[({},)])
    def test_a_frozen_zero3_reference_is_overwritten(self, zero):
        launch(overwrite_reference, 2, zero)

    @slow
    def test_a_model_prepared_alone_has_no_optimizer(self):
        launch(model_without_optimizer, 2)

    def test_two_trained_engines_resume(self):
        launch(resume_two_trained_engines, 2)

    def test_a_zero_init_model_is_filled_before_it_is_prepared(self):
        launch(fill_zero_init_model, 3)

    @tiered(["zero2", "zero3"], quick=[])
    def test_odd_shapes(self, engine):
        launch(odd_shapes, 3, engine)
