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
"""What cannot be described under DeepSpeed is refused on every process, with nothing changed."""

import copy
import unittest

import pytest
import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ...checks import assert_raises_everywhere
from ...harness import (
    Job,
    Model,
    assert_same,
    launch,
    make_accelerator,
    require_deepspeed,
    tiered,
)
from .setups import (
    ALL_SETUPS,
    OFFLOAD,
    SETUPS,
    ZERO12,
    Setup,
    assert_engine_refused,
    assert_refused,
    job_with_reference,
    plugin,
    seeded_model,
    visible_weights,
)


def nvme():
    job = SETUPS["zero3_bf16"].job()
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig

    # Set afterwards, because starting with it needs libaio.
    job.model._config.zero_config.offload_optimizer = DeepSpeedZeroOffloadOptimizerConfig(device="nvme")
    assert_engine_refused(job.accelerator, job.model, job.optimizer, "NVMe offload is not supported")


def unknown_wrapper():
    job = SETUPS["zero2"].job()
    job.model.optimizer.__class__ = type("Derived", (type(job.model.optimizer),), {})
    assert_engine_refused(job.accelerator, job.model, job.optimizer, "`Derived` is not supported")


def offloaded_states():
    job, reference = job_with_reference(0)
    job.train(2)
    accelerator = job.accelerator
    expected = accelerator.get_state_dict()
    job.model.offload_states(pin_memory=False)
    assert_engine_refused(accelerator, job.model, job.optimizer, r"Call `model.reload_states\(\)` first")

    # Only the calls that involve that engine.
    accelerator.load_from_state_dict(accelerator.get_state_dict(reference, form="full"), reference)
    job.model.reload_states()
    assert_same(accelerator.get_state_dict(), expected)


def adafactor():
    job = Job(make_accelerator("zero2"), optimizer=torch.optim.Adafactor)
    job.train(1)
    assert_refused(job.accelerator, job.optimizer, "for one process's partition")


def optimized_linear():
    from deepspeed.linear import LoRAConfig, OptimizedLinear

    accelerator = make_accelerator("zero2", "bf16")
    torch.manual_seed(accelerator.process_index)
    model = nn.Sequential(OptimizedLinear(4, 4, lora_config=LoRAConfig(lora_r=2, base_weight_sharding=2)))
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    assert_refused(accelerator, model, "`trainable_only=True`.*form='sharded'", model.module.state_dict())
    own, sharded = copy.deepcopy(model.module.state_dict()), accelerator.get_state_dict(model, form="sharded")
    model.module[0].weight.zero_()
    accelerator.load_from_state_dict(sharded, model)
    assert_same(model.module.state_dict(), own)
    state = accelerator.get_state_dict(model, trainable_only=True, all_processes=True)
    assert {name: tensor.shape for name, tensor in state.items()} == {
        "0.lora_weight_1.weight": (2, 4),
        "0.lora_weight_2.weight": (4, 2),
    }


class Holder:
    """A custom object that saves a module, which hides that module from the engine."""

    def __init__(self, module):
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


def weights_in_a_custom_object(setup):
    job = setup.job()
    job.train(1)
    gate = seeded_model(5).blocks[0].mlp[0]
    message = "weight: is a weight that DeepSpeed manages"
    assert_refused(job.accelerator, Holder(job.model.module.blocks[0].mlp[0]), message, gate.state_dict())


def another_accelerators_engine(setup):
    job = setup.job()
    job.train(1)
    expected = job.accelerator.get_state_dict({"model": job.model, "optimizer": job.optimizer})
    other = type(job.accelerator)()
    message = "that this `Accelerator` did not prepare"
    assert_refused(other, job.model.module, message, Model().state_dict())
    assert_refused(other, job.optimizer, message)
    assert_refused(other, job.model.optimizer.optimizer, message)
    assert_same(other.get_state_dict({"model": job.model, "optimizer": job.optimizer}), expected)


def prepared_twice():
    accelerator = make_accelerator("zero2", deepspeed_plugins={"only": plugin(2)})
    module = seeded_model(0)
    for _ in range(2):
        model, optimizer = accelerator.prepare(module, torch.optim.Adam(module.parameters()))
    assert_engine_refused(accelerator, model, optimizer, "master weights in two DeepSpeed engines")


def second_optimizer_on_zero3():
    job = SETUPS["zero3_bf16"].job()
    assert_refused(job.accelerator, torch.optim.Adam(job.model.parameters()), "Prepare it together with its model")


def assert_state_refused(job, state, message):
    accelerator, targets = job.accelerator, {"model": job.model, "optimizer": job.optimizer}
    before = accelerator.get_state_dict(targets), visible_weights(job.model)
    with pytest.raises(ValueError, match=message):
        accelerator.load_from_state_dict({"model": seeded_model(5).state_dict(), "optimizer": state}, targets)
    assert_same((accelerator.get_state_dict(targets), visible_weights(job.model)), before)


def raw_state(setup):
    job = setup.job()
    job.train(1)
    assert_state_refused(
        job, job.optimizer.state_dict(), r"one process's own `optimizer.state_dict\(\)` from DeepSpeed"
    )


def moment_of_the_wrong_size(setup):
    job = setup.job()
    job.train(1)
    for wrong in (torch.zeros(3), torch.zeros(())):
        state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
        state["state"]["head.bias"]["exp_avg"] = wrong
        assert_state_refused(job, state, "head.bias/exp_avg")


def damaged_extras():
    job = SETUPS["zero2_fp16"].job()
    job.train(1)
    state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
    good = state["_accelerate"]["deepspeed"]
    for bad in (
        None,
        {**good, "global_steps": "1"},
        {**good, "loss_scaler": {"cur_scale": 2.0}},
        {**good, "loss_scaler": {**good["loss_scaler"], "cur_scale": 0.0}},
    ):
        state["_accelerate"]["deepspeed"] = bad
        assert_state_refused(job, state, "in the header is damaged")


def accumulation_on_an_old_release():
    import deepspeed

    job = ALL_SETUPS["zero2_accumulation"].job()
    job.train(1)
    pending = job.accelerator.get_state_dict(job.targets)
    deepspeed.__version__ = "0.16.9"
    assert_raises_everywhere(NotImplementedError, "0.16.9 is too old", job.accelerator.get_state_dict)
    job.train(1)
    load = job.accelerator.load_from_state_dict
    assert_raises_everywhere(NotImplementedError, "0.16.9 is too old", load, pending, job.targets)


def counted_as_one_process():
    from accelerate import PartialState

    job = ALL_SETUPS["zero2"].job()
    job.train(1)
    # This is how Accelerate is left on CPUs if it is given no backend, and DeepSpeed then joins the processes by itself.
    for state in (PartialState(), job.accelerator.state):
        state.num_processes, state.process_index = 1, 0
    with pytest.raises(RuntimeError, match="DeepSpeed runs on 2 processes, but Accelerate counts 1"):
        job.accelerator.get_state_dict(form="sharded")


@require_deepspeed
class UnsupportedTest(unittest.TestCase):
    @tiered(
        [
            (case.__name__, case)
            for case in (
                nvme,
                unknown_wrapper,
                offloaded_states,
                adafactor,
                optimized_linear,
                prepared_twice,
                second_optimizer_on_zero3,
            )
        ],
        quick=[("nvme", nvme)],
    )
    def test_refused(self, _, case):
        launch(case, 2)

    @tiered(["zero0_bf16", "zero2", "zero3_bf16"], quick=[])
    def test_weights_in_a_custom_object(self, name):
        SETUPS[name].launch(weights_in_a_custom_object)

    @tiered(["zero2", "zero3_bf16"], quick=[])
    def test_another_accelerators_engine_must_be_passed_itself(self, name):
        SETUPS[name].launch(another_accelerators_engine)


@require_deepspeed
class BadStateTest(unittest.TestCase):
    @tiered(["zero0_fp16", "zero1_fp32_gradients", "zero2", "zero3_bf16"], quick=["zero2"])
    def test_deepspeeds_raw_state(self, name):
        SETUPS[name].launch(raw_state)

    @slow
    def test_a_moment_of_the_wrong_size_never_reaches_cpu_adam(self):
        Setup("zero2", "no", ZERO12, OFFLOAD, op="CPUAdam").launch(moment_of_the_wrong_size)

    @slow
    def test_damaged_extras(self):
        launch(damaged_extras, 2)

    @slow
    def test_old_releases_wait_for_the_end_of_accumulation(self):
        launch(accumulation_on_an_old_release, 2)

    def test_job_that_accelerate_counts_as_one_process(self):
        launch(counted_as_one_process, 2)
