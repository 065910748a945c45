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
"""Weights that are loaded reach their masters, and every other copy that DeepSpeed keeps."""

import importlib
import unittest

import pytest
import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ...harness import (
    ROUNDING,
    HostPeak,
    Model,
    assert_same,
    launch,
    make_accelerator,
    require_deepspeed,
    require_peak_memory,
    tiered,
)
from .setups import (
    GATHER_ON_SAVE,
    ONE_OF_EACH_WRAPPER,
    SETUPS,
    ZERO3,
    ZERO12,
    Setup,
    evaluate,
    loss_of,
    plain_loss,
    seeded_model,
    visible_weights,
)


def load_weights_alone(setup):
    job = setup.job(dropout=0)
    job.train(2)
    weights = seeded_model(5).state_dict()
    if setup.wrapper == ZERO12:
        # As after swapping in an average for evaluation, which cuts the parameters off from the flat buffer.
        for parameter in job.model.parameters():
            parameter.data = parameter.data.clone()
    job.accelerator.load_from_state_dict(weights, job.model)
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    for _ in range(2):
        visible = visible_weights(job.model)
        for name, _ in job.model.module.named_parameters():
            assert_same(visible[name], weights[name].to(visible[name].dtype), path=name)
        # A step would bring the old weights back, had their masters not been loaded.
        job.train(1)


def load_optimizer_alone(setup):
    job = setup.job()
    job.train(2)
    state = job.accelerator.get_state_dict(job.optimizer)
    job.train(2)
    before = visible_weights(job.model), job.accelerator.get_state_dict(job.model, form="full")
    with pytest.warns(UserWarning, match="load the model first"):
        result = job.accelerator.load_from_state_dict(state, job.optimizer)
    assert result.skipped_keys
    assert_same((visible_weights(job.model), job.accelerator.get_state_dict(job.model, form="full")), before)


def load_rounded_weights_after_a_step(setup):
    job = setup.job()
    job.train(2)
    accelerator = job.accelerator
    accelerator.load_from_state_dict(accelerator.get_state_dict(job.optimizer), job.optimizer)
    job.train(1)
    weights = visible_weights(job.model)
    accelerator.load_from_state_dict(weights, job.model)
    masters = accelerator.get_state_dict(job.model, all_processes=True)
    assert_same(masters["embed.weight"], weights["embed.weight"].float())


def load_existing_call(setup):
    job = setup.job()
    job.train(2)
    weights, expected = job.accelerator.get_state_dict(job.model), visible_weights(job.model)
    if job.accelerator.is_main_process:
        assert_same(weights, expected)
    else:
        assert (weights is None) == (setup.engine == "zero3")
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(weights, job.model)
    assert_same(visible_weights(job.model), expected)


def load_submodule(setup):
    job = setup.job(dropout=0)
    job.train(2)
    evaluate(job)
    expected = Model()
    expected.load_state_dict(visible_weights(job.model))
    expected.blocks[1] = seeded_model(5).blocks[1]
    job.accelerator.load_from_state_dict(expected.blocks[1].state_dict(), job.model.module.blocks[1])
    assert_same(loss_of(job.model, job.accelerator), plain_loss(expected), **ROUNDING)
    unwrapped = job.accelerator.unwrap_model(job.model)
    assert_same(job.accelerator.get_state_dict(unwrapped, all_processes=True), expected.state_dict())


def load_while_gathered():
    import deepspeed

    job = SETUPS["zero3_sub_groups"].job()
    job.train(1)
    weights = seeded_model(5).state_dict()
    with deepspeed.zero.GatheredParameters(list(job.model.parameters()), modifier_rank=0):
        job.accelerator.load_from_state_dict(weights, job.model)
        assert_same(job.model.module.state_dict(), weights)
    assert_same(visible_weights(job.model), weights)


def read_persistent_parameter():
    job = SETUPS["zero3_sub_groups"].job()
    job.train(1)
    model = seeded_model(5)
    job.accelerator.load_from_state_dict(model.state_dict(), job.model)
    assert_same(job.model.module.head.bias.data, model.head.bias.data)
    assert job.model.module.embed.weight.numel() == 0


def many_persistent_parameters():
    def layers(seed):
        torch.manual_seed(seed)
        # Neither size divides by 3, and the last process has no part of a bias.
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))

    # A stack has room for 64 weights.
    gather_adapter = importlib.import_module("accelerate.state_dict.engines.deepspeed.gather_adapter")
    gather_adapter._STACK_BYTES = 1024
    accelerator = make_accelerator("zero3")
    model = layers(0)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    x = torch.ones(1, 2, device=accelerator.device)
    # The engine is fresh at the first load, has run only a forward pass at the second, and has stepped at the third.
    for seed in (1, 2, 3):
        plain = layers(seed)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            accelerator.load_from_state_dict(plain.state_dict(), model)
        assert sum(event.name.startswith("c10d::") for event in profile.events()) < 50
        assert_same([p.data for p in model.parameters()], [p.data for p in plain.parameters()])
        assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 200
        loss = model(x).sum()
        assert_same(loss.detach(), plain(x.cpu()).sum().detach(), **ROUNDING)
        if seed > 1:
            accelerator.backward(loss)
            optimizer.step()


def load_into_a_transposed_view():
    accelerator, model, plain = make_accelerator("zero2"), nn.Linear(4, 4), torch.arange(16.0).view(4, 4)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    # It begins where it did in DeepSpeed's buffer.
    model.module.weight.data = model.module.weight.data.T
    accelerator.load_from_state_dict({"weight": plain, "bias": plain[0]}, model)
    assert_same(model.module.weight.data, plain)


def transpose_on_save(module, state, prefix, _):
    state[f"{prefix}transposed"] = state.pop(f"{prefix}weight").detach().T.clone(memory_format=torch.contiguous_format)


def transpose_on_load(module, state, prefix, *_):
    state[f"{prefix}weight"] = state.pop(f"{prefix}transposed").T


def with_hooks(model):
    model.blocks[0].mlp[0].register_state_dict_post_hook(transpose_on_save)
    model.blocks[0].mlp[0].register_load_state_dict_pre_hook(transpose_on_load)
    return model


def load_through_converting_hooks():
    job = SETUPS["zero2"].job()
    job.train(1)
    with_hooks(job.model.module)
    weights = with_hooks(seeded_model(5)).state_dict()
    job.accelerator.load_from_state_dict(weights, job.model)
    assert_same(job.accelerator.get_state_dict(job.model, all_processes=True), weights)


def cast_in_a_hook():
    job = SETUPS["zero3"].job()
    layer, seen = job.model.module.blocks[0].mlp[0], []

    def hook(module, *_):
        seen.append(module.weight.dtype)
        module.half()

    layer.register_state_dict_pre_hook(hook)
    for _ in range(2):
        job.accelerator.get_state_dict(job.model, form="full")
    assert seen == [layer.weight.dtype] * 2 == [torch.float32] * 2


def load_other_weights(setup):
    job = setup.job(dropout=0)
    job.train(1)
    evaluate(job)
    model = seeded_model(5)
    job.accelerator.load_from_state_dict(model.state_dict(), job.model)
    for _ in range(2):
        assert_same(loss_of(job.model, job.accelerator), plain_loss(model), **ROUNDING)


def load_large_weight(engine):
    accelerator = make_accelerator(engine)
    model = nn.Embedding.from_pretrained(torch.zeros(6001, 7001), freeze=False)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    weight = torch.arange(6001.0)[:, None] * torch.arange(7001.0)
    on_gpu = accelerator.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    peak = HostPeak()
    accelerator.load_from_state_dict({"weight": weight} if accelerator.is_main_process else None, model)
    rise = torch.cuda.max_memory_allocated() - before if on_gpu else peak.rise()
    assert rise < 128 * 2**20 < weight.nbytes
    assert torch.equal(visible_weights(model)["weight"], weight)


@require_deepspeed
class WeightsTest(unittest.TestCase):
    @tiered([*ONE_OF_EACH_WRAPPER[1:], "zero2", "zero3_offload"], quick=["zero2"])
    def test_weights_loaded_alone_outlast_a_step(self, name):
        SETUPS[name].launch(load_weights_alone)

    @tiered(["zero0_bf16", "zero2_bf16", "zero3_bf16"], quick=["zero2_bf16"])
    def test_an_optimizer_never_changes_the_weights(self, name):
        SETUPS[name].launch(load_optimizer_alone)

    @slow
    def test_loaded_masters_are_kept_only_until_the_next_step(self):
        SETUPS["zero2_bf16"].launch(load_rounded_weights_after_a_step)

    @tiered([("zero2", ZERO12), ("zero3", ZERO3)], quick=[("zero3", ZERO3)])
    def test_the_existing_call_gives_16_bit_weights_that_load(self, engine, wrapper):
        Setup(engine, "bf16", wrapper, GATHER_ON_SAVE).launch(load_existing_call)

    @tiered(["zero2", "zero3"], quick=[])
    def test_a_submodule_loads(self, name):
        SETUPS[name].launch(load_submodule)

    @tiered(["zero2", "zero3"], quick=[])
    @require_peak_memory
    def test_a_large_weight_loads_without_a_second_copy(self, engine):
        launch(load_large_weight, 2, engine)

    @slow
    def test_an_open_gathered_block_does_not_undo_a_load(self):
        launch(load_while_gathered, 2)

    @slow
    def test_persistent_parameters_are_gathered_again(self):
        launch(read_persistent_parameter, 2)

    @slow
    def test_a_parameter_that_views_its_buffer_otherwise_is_linked_again(self):
        launch(load_into_a_transposed_view, 2)

    def test_many_persistent_parameters_take_few_collectives(self):
        launch(many_persistent_parameters, 3)

    @slow
    def test_hpz_copies_of_frozen_and_trained_weights_are_dropped(self):
        SETUPS["zero3_hpz"].launch(load_other_weights)

    def test_a_weight_that_hooks_convert_reaches_its_master(self):
        launch(load_through_converting_hooks, 2)

    @slow
    def test_what_a_hook_does_to_a_stand_in_ends_with_the_call(self):
        launch(cast_in_a_hook, 2)
