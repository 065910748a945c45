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
"""The optimizer inside DeepSpeed's wrappers."""

import unittest

import pytest
import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import PerProcess

from ...checks import assert_refused, snapshot, warnings_of
from ...harness import FORMS, ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator, require_deepspeed, tiered
from .setups import OFFLOAD, SETUPS, ZERO12, Setup, assert_matches, model_and_optimizer


def use_original_optimizer(setup):
    originals = []

    def remember(groups):
        originals.append(torch.optim.AdamW(groups))
        return originals[0]

    job = Job(make_accelerator(setup.engine, deepspeed={"zero_optimization": setup.zero}), optimizer=remember)
    job.train(2)
    accelerator = job.accelerator
    expected = accelerator.get_state_dict(job.optimizer, all_processes=True)
    for optimizer in (originals[0], job.model.optimizer):
        assert_same(accelerator.get_state_dict(optimizer, all_processes=True), expected)
        job.train(1)
        accelerator.load_from_state_dict(expected, optimizer)
        assert_same(accelerator.get_state_dict(job.optimizer, all_processes=True), expected)


def run_optimizer_hooks(setup):
    job = setup.job()
    job.train(1)
    inner, seen = job.model.optimizer.optimizer, []
    inner.register_state_dict_post_hook(lambda _, state: {**state, "note": "saved"})
    inner.register_load_state_dict_pre_hook(lambda _, state: seen.append(state.pop("note")))
    inner.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    job.accelerator.load_from_state_dict(job.accelerator.get_state_dict(job.optimizer), job.optimizer)
    assert seen == ["saved", "loaded"]


def read_with_deepspeeds_getter(setup):
    from deepspeed.utils import safe_get_full_optimizer_state

    plain = PlainJob()
    plain.train(2)
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(plain.optimizer_state(), job.optimizer)
    for name, parameter in job.model.module.named_parameters():
        if parameter.requires_grad:
            expected = plain.optimizer_state()["state"][name]["exp_avg"]
            assert_same(safe_get_full_optimizer_state(parameter, "exp_avg"), expected, path=name)


def continue_from_plain_torch(setup):
    plain = setup.plain_job()
    plain.train(2)
    job = setup.job(seed=1, dropout=0)
    state = {
        "model": plain.model_state(),
        "optimizer": plain.optimizer_state(),
        "scheduler": plain.scheduler.state_dict(),
        "progress": {"batches": 2},
    }
    job.accelerator.load_from_state_dict(state, {key: job.targets[key] for key in state})
    assert_same(job.train(3), plain.train(3), **ROUNDING)
    assert_matches(model_and_optimizer(job), (plain.model_state(), plain.optimizer_state()), **ROUNDING)


def load_before_prepare():
    accelerator = make_accelerator("zero2", "fp16")
    plain = PlainJob()
    plain.train(1)
    fresh = PlainJob()
    with pytest.raises(ValueError, match="Call `accelerator.prepare` first"):
        accelerator.load_from_state_dict(plain.optimizer_state(), fresh.optimizer)
    assert not fresh.optimizer.state


def as_per_process(setup):
    def targets(job):
        return {**job.targets, "optimizer": PerProcess(job.optimizer)}

    job = setup.job()
    job.train(2)
    assert warnings_of(job.accelerator.get_state_dict)[1] == ""
    states = [job.accelerator.get_state_dict(targets(job), form=form) for form in FORMS]
    expected = job.train(3), snapshot(job, job.model)
    for state in states:
        job = setup.job(seed=1)
        job.accelerator.load_from_state_dict(state, targets(job))
        assert_same((job.train(3), snapshot(job, job.model)), expected)

    other = Job(make_accelerator(setup.engine), first_group=lambda name: "blocks.0" in name)
    assert_refused(other, states[0], targets(other), "has shape|not the state of one")


def parameters_that_zero_leaves_out(engine):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
        # ZeRO-3 cannot run a module that has only an empty parameter, so this one is never called.
        model[1].spare = torch.nn.ParameterList([torch.empty(0, 3)])
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def train_plain():
        (plain(torch.ones(3)).square().sum() + plain[1].spare[0].sum()).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    plain, plain_optimizer = build()
    train_plain()
    plain[0].requires_grad_(False)
    train_plain()
    names = {parameter: name for name, parameter in plain.named_parameters()}
    groups = [{**plain_optimizer.param_groups[0], "params": list(names.values())}]
    slots = {names[parameter]: value for parameter, value in plain_optimizer.state.items()}
    state = {"model": plain.state_dict(), "optimizer": {"state": slots, "param_groups": groups}}

    accelerator, (model, optimizer) = make_accelerator(engine), build()
    model[0].requires_grad_(False)
    targets = dict(zip(state, accelerator.prepare(model, optimizer)))
    result = accelerator.load_from_state_dict(state, targets)
    assert set(result.skipped_keys) == {f"optimizer/state/{name}" for name in ("1.spare.0", "0.weight", "0.bias")}
    train_plain()
    accelerator.backward(targets["model"](torch.ones(3, device=accelerator.device)).square().sum())
    state = accelerator.get_state_dict(targets, all_processes=True)
    assert_same(state["model"], dict(plain.state_dict()), **ROUNDING)

    # The other way round, nothing is missing.
    accelerator = make_accelerator("ddp")
    accelerator.load_from_state_dict(state, {"model": plain, "optimizer": plain_optimizer})


@require_deepspeed
class OptimizerTest(unittest.TestCase):
    @tiered([("zero2", {}), ("zero3", {}), ("zero2", OFFLOAD)], quick=[("zero3", {})])
    def test_the_users_original_stands_for_the_prepared_one(self, engine, zero):
        Setup(engine, "no", "", zero, op="CPUAdam" if zero else None).launch(use_original_optimizer)

    @tiered(["zero0_bf16", "zero2", "zero3_sub_groups"], quick=["zero3_sub_groups"])
    def test_hooks_run(self, name):
        SETUPS[name].launch(run_optimizer_hooks)

    @tiered(["zero2", "zero1_fp32_gradients", "zero3_sub_groups"], quick=[])
    def test_deepspeeds_own_getter_sees_a_load(self, name):
        SETUPS[name].launch(read_with_deepspeeds_getter)

    @slow
    def test_deepspeeds_own_optimizers_continue_a_plain_run(self):
        SETUPS["zero0_fused"].launch(continue_from_plain_torch)
        Setup("zero2", "no", ZERO12, OFFLOAD, op="CPUAdam").launch(continue_from_plain_torch)

    @tiered(["zero2", "zero1_fp32_gradients", "zero3_bf16"], quick=[])
    def test_per_process_optimizer_resumes(self, name):
        SETUPS[name].launch(as_per_process)

    @tiered(["zero2", "zero3"], quick=[])
    def test_slots_of_frozen_and_empty_parameters_are_skipped(self, engine):
        launch(parameters_that_zero_leaves_out, 2, engine)

    @slow
    def test_loading_before_prepare_says_to_prepare_first(self):
        launch(load_before_prepare, 2)
