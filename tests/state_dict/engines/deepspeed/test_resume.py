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
"""DeepSpeed's stages, wrappers and precisions: each resumes exactly, and has the state that plain torch has."""

import copy
import dataclasses
import functools
import math
import tempfile
import unittest

import pytest
import torch
from parameterized import parameterized

from accelerate.utils import DummyOptim, DummyScheduler, set_seed

from ...harness import (
    ROUNDING,
    Job,
    Model,
    PlainJob,
    assert_same,
    configure_process,
    global_batch,
    launch,
    make_accelerator,
    require_deepspeed,
)
from ...harness.job import Progress
from ...resuming import from_bytes, to_bytes


# DeepSpeed compiles an op the first time that a machine uses it.
BUILD_SECONDS = 1500
pytestmark = pytest.mark.time_limit(BUILD_SECONDS + 300)

ZERO12, ZERO3, BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
FUSED, UNFUSED = "FP16_Optimizer", "FP16_UnfusedOptimizer"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
OFFLOAD_BOTH = {**OFFLOAD, "offload_param": {"device": "cpu"}}
KEEP_TORCH_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
# On a CPU, FusedAdam is CPUAdam's kernel with its running product of the betas. The powers of these are exact.
EXACT_BETAS = (0.5, 0.75)
FROM_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1, "betas": EXACT_BETAS}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": 0.02, "warmup_num_steps": 10}},
}


def load_op(name):
    configure_process("zero0")
    from deepspeed.ops import op_builder

    getattr(op_builder, f"{name}Builder")().load()


@functools.cache
def build_op(name):
    launch(load_op, 1, name, timeout=BUILD_SECONDS)


def fused_adam(groups):
    from deepspeed.ops.adam import FusedAdam

    return FusedAdam(groups, betas=EXACT_BETAS)


class ConfigJob(Job):
    """The standard job with the optimizer and the scheduler of the DeepSpeed config."""

    def __init__(self, accelerator, seed, dropout, with_scheduler=True):
        self.accelerator = accelerator
        torch.manual_seed(seed)
        model = Model(dropout)
        optimizer = DummyOptim(model.parameters(), lr=0.02, weight_decay=0.1)
        if with_scheduler:
            scheduler = DummyScheduler(optimizer, warmup_num_steps=10)
            self.model, self.optimizer, self.scheduler = accelerator.prepare(model, optimizer, scheduler)
        else:
            self.model, self.optimizer = accelerator.prepare(model, optimizer)
            self.scheduler = NoScheduler()
        self.progress = Progress()
        accelerator.register_for_checkpointing(self.progress)
        torch.manual_seed(1000 * (seed + 1) + accelerator.process_index)


class NoScheduler(Progress):
    def step(self):
        pass


@dataclasses.dataclass
class Setup:
    engine: str
    precision: str
    wrapper: str
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    # "config", "config_hidden_scheduler", or what `Job` takes.
    optimizer: object = "adamw"
    op: str | None = None
    processes: int = 2
    options: dict = dataclasses.field(default_factory=dict)

    def job(self, seed=0, dropout=0.1):
        set_seed(seed)
        config = copy.deepcopy({**self.config, "zero_optimization": self.zero})
        accelerator = make_accelerator(self.engine, self.precision, deepspeed=config, **self.options)
        if self.optimizer in ("config", "config_hidden_scheduler"):
            job = ConfigJob(accelerator, seed, dropout, with_scheduler=self.optimizer == "config")
        else:
            job = Job(accelerator, seed, self.optimizer, dropout)
        assert type(job.model.optimizer).__name__ == self.wrapper
        return job

    def plain_job(self):
        fused = self.optimizer is fused_adam
        return PlainJob(optimizer=functools.partial(torch.optim.AdamW, betas=EXACT_BETAS) if fused else self.optimizer)

    def launch(self, fn, *args, **kwargs):
        if self.op:
            build_op(self.op)
        return launch(fn, self.processes, self, *args, **kwargs)


SETUPS = {
    "zero0": Setup("zero0", "no", "AdamW"),
    "zero0_bf16": Setup("zero0", "bf16", UNFUSED),
    "zero0_fp16": Setup("zero0", "fp16", UNFUSED),
    "zero0_fused": Setup("zero0", "no", "FusedAdam", optimizer=fused_adam, op="FusedAdam"),
    "zero0_fused_bf16": Setup("zero0", "bf16", FUSED, optimizer=fused_adam, op="FusedAdam"),
    "zero0_fused_fp16": Setup("zero0", "fp16", FUSED, optimizer=fused_adam, op="FusedAdam"),
    "zero1": Setup("zero1", "no", ZERO12, processes=3),
    "zero1_fp16": Setup("zero1", "fp16", ZERO12),
    "zero1_fp32_gradients": Setup("zero1", "bf16", BF16, config=FP32_GRADIENTS),
    "zero2": Setup("zero2", "no", ZERO12),
    "zero2_bf16": Setup("zero2", "bf16", ZERO12),
    "zero2_fp16": Setup("zero2", "fp16", ZERO12),
    "zero2_round_robin": Setup("zero2", "no", ZERO12, {"round_robin_gradients": True}, processes=3),
    "zero2_aligned": Setup("zero2", "bf16", ZERO12, {"parameter_alignment": True, "round_robin_gradients": True}),
    "zero2_offload": Setup("zero2", "bf16", ZERO12, OFFLOAD, KEEP_TORCH_OPTIMIZER),
    "zero2_sgd": Setup("zero2", "no", ZERO12, optimizer="sgd_momentum"),
    "zero3": Setup("zero3", "no", ZERO3, processes=3),
    "zero3_one_process": Setup("zero3", "bf16", ZERO3, processes=1),
    "zero3_bf16": Setup("zero3", "bf16", ZERO3),
    "zero3_fp16": Setup("zero3", "fp16", ZERO3),
    "zero3_sub_groups": Setup("zero3", "no", ZERO3, {"sub_group_size": 40}),
    "zero3_offload": Setup("zero3", "bf16", ZERO3, OFFLOAD_BOTH, KEEP_TORCH_OPTIMIZER),
    "zero3_hpz": Setup("zero3", "no", ZERO3, {"zero_hpz_partition_size": 2}, processes=4),
}
# These have no counterpart in `PlainJob`.
OTHER_SETUPS = {
    "zero1_adagrad": Setup("zero1", "no", ZERO12, optimizer=torch.optim.Adagrad),
    "zero2_from_config": Setup("zero2", "bf16", ZERO12, {}, FROM_CONFIG, "config", "FusedAdam"),
    "zero3_from_config": Setup("zero3", "no", ZERO3, {}, FROM_CONFIG, "config", "FusedAdam"),
    "zero2_hidden_scheduler": Setup("zero2", "no", ZERO12, {}, FROM_CONFIG, "config_hidden_scheduler", "FusedAdam"),
    "zero2_accumulation": Setup("zero2", "bf16", ZERO12, options={"gradient_accumulation_steps": 2}),
    "zero3_accumulation": Setup("zero3", "fp16", ZERO3, options={"gradient_accumulation_steps": 2}),
    "zero2_autocast": Setup("zero2", "no", ZERO12, config={"torch_autocast": {"enabled": True, "dtype": "float16"}}),
    "zero3_kept_in_fp32": Setup(
        "zero3", "bf16", ZERO3, config={"data_types": {"keep_in_fp32_modules": ["head.bias"]}}
    ),
    "zero3_bf16_masters": Setup(
        "zero3",
        "bf16",
        ZERO3,
        config={"bf16": {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
    ),
    "zero2_compiled": Setup("zero2", "no", ZERO12, options={"compile": True}),
}
ALL_SETUPS = {**SETUPS, **OTHER_SETUPS}
ONE_OF_EACH_WRAPPER = ["zero0", "zero0_fp16", "zero0_fused_fp16", "zero1_fp32_gradients", "zero2_fp16", "zero3_fp16"]


def through_file(state):
    return from_bytes(to_bytes(state))


def engine_counters(engine):
    return engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps


def finish(job):
    return job.train(4), job.accelerator.get_state_dict(), engine_counters(job.model)


def train_through(setup, form):
    job = setup.job()
    job.train(4)
    return through_file(job.accelerator.get_state_dict(form=form)), finish(job)


def resume(setup, states):
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(states[job.accelerator.process_index])
    return finish(job)


def train_undisturbed(setup):
    job = setup.job()
    job.train(4)
    return finish(job)


def evaluate(job):
    job.model.eval()
    with torch.no_grad():
        loss = job.model(job.local_batch(99)).item()
    job.model.train()
    return loss


def roll_back(setup, steps_before):
    job = setup.job()
    job.train(steps_before)
    state = job.accelerator.get_state_dict(all_processes=True)
    kept = copy.deepcopy(state)
    first = evaluate(job), finish(job)
    # Leaves parameters gathered under ZeRO-3.
    evaluate(job)
    job.accelerator.load_from_state_dict(state)
    assert_same((evaluate(job), finish(job)), first)
    assert_same(state, kept)


def model_and_optimizer(job):
    state = job.accelerator.get_state_dict({"model": job.model, "optimizer": job.optimizer}, all_processes=True)
    return state["model"], state["optimizer"]


def assert_matches(actual, expected, **tolerance):
    """Compares `(model state, optimizer state)` pairs, except for options that only one optimizer class has."""
    assert_same(actual[0], expected[0], **tolerance)
    assert_same(actual[1]["state"], expected[1]["state"], **tolerance)
    groups = [
        [{key: group[key] for key in ("lr", "weight_decay", "params")} for group in optimizer["param_groups"]]
        for _, optimizer in (actual, expected)
    ]
    assert_same(*groups)


def compare_in_fp32(setup):
    job = setup.job(dropout=0)
    plain = setup.plain_job()
    assert_same(job.train(3), plain.train(3), **ROUNDING)
    assert_matches(model_and_optimizer(job), (plain.model_state(), plain.optimizer_state()), **ROUNDING)


def compare_in_16_bits(setup):
    """One step, on the same batch in every process, so that no sum in 16 bits depends on the order of its terms."""
    # At stage 0 DeepSpeed 0.20.3 divides the gradients by a scale that it has not multiplied the loss by.
    scale = 256 if setup.precision == "fp16" and setup.engine != "zero0" else 1
    job = dataclasses.replace(setup, config={**setup.config, "fp16": {"loss_scale": scale}}).job(dropout=0)
    device, dtype = job.accelerator.device, {"bf16": torch.bfloat16, "fp16": torch.float16}[setup.precision]
    batch = global_batch(0).to(device)
    job.accelerator.backward(job.model(batch))

    plain = setup.plain_job()
    working = copy.deepcopy(plain.model).to(device, dtype)
    (working(batch) * scale).backward()
    plain.model.load_state_dict(working.state_dict())
    pairs = [pair for pair in zip(plain.model.parameters(), working.parameters()) if pair[0].requires_grad]
    if setup.wrapper in (FUSED, UNFUSED):
        # These wrappers begin with a step on zeros.
        for master, _ in pairs:
            master.grad = torch.zeros_like(master)
        plain.optimizer.step()
    for master, weight in pairs:
        master.grad = weight.grad.float().cpu() / scale
    plain.optimizer.step()

    model, optimizer = model_and_optimizer(job)
    expected = plain.model_state()
    # They have no master.
    for name in ("frozen.weight", "offset"):
        expected[name] = expected[name].to(job.model.module.state_dict()[name].dtype)
    assert_matches((model, optimizer), (expected, plain.optimizer_state()), **ROUNDING)


@require_deepspeed
class ResumeTest(unittest.TestCase):
    def assert_resumes(self, setup, form):
        states, expected = zip(*setup.launch(train_through, form))
        assert_same(setup.launch(resume, states), list(expected))

    @parameterized.expand(list(ALL_SETUPS))
    def test_new_processes_resume_bit_for_bit(self, name):
        self.assert_resumes(ALL_SETUPS[name], "full")

    @parameterized.expand([*ONE_OF_EACH_WRAPPER, "zero2_round_robin", "zero3_sub_groups"])
    def test_sharded_form_resumes_bit_for_bit(self, name):
        self.assert_resumes(SETUPS[name], "sharded")

    @parameterized.expand(["zero2_fp16", "zero3_fp16"])
    def test_taking_state_does_not_change_the_run(self, name):
        disturbed = [result for _, result in SETUPS[name].launch(train_through, "full")]
        assert_same(disturbed, SETUPS[name].launch(train_undisturbed))

    @parameterized.expand([*ONE_OF_EACH_WRAPPER, "zero3", "zero3_offload", "zero3_hpz", "zero3_one_process"])
    def test_rollback_after_a_no_grad_forward(self, name):
        SETUPS[name].launch(roll_back, 2)

    @parameterized.expand(["zero1_fp32_gradients", "zero2_fp16", "zero3_fp16"])
    def test_rollback_to_a_fresh_optimizer(self, name):
        SETUPS[name].launch(roll_back, 0)


@require_deepspeed
class PlainTorchTest(unittest.TestCase):
    @parameterized.expand(list(SETUPS))
    def test_state_agrees_name_by_name(self, name):
        setup = SETUPS[name]
        setup.launch(compare_in_fp32 if setup.precision == "no" else compare_in_16_bits)


def overflow(job):
    job.accelerator.backward(job.model(job.local_batch(0)) * math.inf)
    assert job.optimizer.step_was_skipped


def after_an_overflow(job):
    scaler = getattr(job.model.optimizer, "loss_scaler", None) or job.model.optimizer.loss_scale_config
    skipped = job.optimizer.step_was_skipped
    # The hysteresis is used up, so a second overflow halves the scale. It doubles again after three more steps.
    overflow(job)
    scales = [float(scaler.cur_scale)]
    for _ in range(5):
        job.train(1)
        scales.append(float(scaler.cur_scale))
    return skipped, scales, finish(job)


def overflow_and_resume(setup):
    job = setup.job()
    job.train(5)
    overflow(job)
    state = job.accelerator.get_state_dict()
    expected = after_an_overflow(job)
    assert expected[1] == [256.0, 256.0, 256.0, 256.0, 512.0, 512.0]

    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state)
    assert_same(after_an_overflow(job), expected)
    return state


def load_loss_scale(setup, state):
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state["optimizers"][0], job.optimizer)
    return job.model.optimizer.loss_scale


@require_deepspeed
class LossScaleTest(unittest.TestCase):
    @parameterized.expand(["zero0_fp16", "zero0_fused_fp16", "zero2_fp16", "zero3_fp16"])
    def test_resume_after_an_overflowed_step(self, name):
        state = SETUPS[name].launch(overflow_and_resume)[0]
        extras = {
            "global_steps": 6,
            "global_samples": 12,
            "skipped_steps": 1,
            "micro_steps": 6,
            "overflow": True,
            "loss_scaler": {"cur_scale": 512.0, "cur_iter": 6, "last_overflow_iter": 5, "cur_hysteresis": 1},
        }
        assert_same(state["optimizers"][0]["_accelerate"]["deepspeed"], extras)

    def test_only_a_dynamic_scale_takes_the_saved_one(self):
        state = SETUPS["zero0_fp16"].launch(overflow_and_resume)[0]
        static = Setup("zero2", "fp16", ZERO12, config={"fp16": {"loss_scale": 64}})
        for setup, scale in [(SETUPS["zero3_fp16"], 512), (static, 64), (SETUPS["zero2_bf16"], 1)]:
            assert setup.launch(load_loss_scale, state) == [scale, scale]


def save_both_ways(setup, directory):
    job = setup.job(dropout=0)
    # `load_state` cuts the user's scheduler off from an optimizer that was swapped, so keep the rate as it is.
    job.scheduler.scheduler.gamma = 1.0
    job.train(30)
    job.accelerator.save_state(directory)
    return job.accelerator.get_state_dict(), job.train(8)


def resume_both_ways(setup, directory, states):
    results = []
    for ours in (True, False):
        job = setup.job(seed=1, dropout=0)
        if ours:
            job.accelerator.load_from_state_dict(states[job.accelerator.process_index])
        else:
            job.accelerator.load_state(directory)
        results.append((job.train(8), model_and_optimizer(job)))
    return results


def partial_offload_job(setup, seed):
    job = setup.job(seed)
    placement = job.model.optimizer.subgroup_to_device
    if job.accelerator.device.type == "cpu":
        # DeepSpeed picks the optimizer by comparing with the string "cpu", which here is also the device's name.
        placement[0] = torch.device("cpu")
    return job


def resume_with_partial_offload(setup):
    job = partial_offload_job(setup, 0)
    job.train(4)
    assert job.model.optimizer.backup_optimizer.state and job.model.optimizer.optimizer.state
    state = job.accelerator.get_state_dict(all_processes=True)
    trained = [name for name, parameter in job.model.module.named_parameters() if parameter.requires_grad]
    assert {name: slots["step"] for name, slots in state["optimizers"][0]["state"].items()} == dict.fromkeys(
        trained, 4
    )
    expected = job.train(3)

    job = partial_offload_job(setup, 1)
    job.accelerator.load_from_state_dict(state)
    assert_same(job.accelerator.get_state_dict(all_processes=True), state)
    assert_same(job.train(3), expected, **ROUNDING)


@require_deepspeed
class CPUAdamTest(unittest.TestCase):
    """Accelerate swaps the user's optimizer for CPUAdam when it is offloaded."""

    @parameterized.expand([("zero2", ZERO12, OFFLOAD), ("zero3", ZERO3, OFFLOAD_BOTH)])
    def test_resumes_exactly_as_deepspeeds_own_checkpoint_does(self, engine, wrapper, zero):
        # CPUAdam keeps a running product of the betas, which no checkpoint has. So neither resume need be exact.
        setup = Setup(engine, "no", wrapper, zero, op="CPUAdam")
        with tempfile.TemporaryDirectory() as directory:
            states, losses = zip(*setup.launch(save_both_ways, directory))
            ours, theirs = setup.launch(resume_both_ways, directory, states)[0]
        assert_same(ours[0], theirs[0])
        assert_matches(ours[1], theirs[1])
        assert_same(ours[0], losses[0], **ROUNDING)

    def test_state_agrees_with_plain_torch(self):
        Setup("zero3", "no", ZERO3, OFFLOAD_BOTH, op="CPUAdam").launch(compare_in_fp32)

    def test_partial_offload_has_the_slots_of_both_optimizers(self):
        zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
        Setup("zero3", "no", ZERO3, zero, op="CPUAdam").launch(resume_with_partial_offload)
