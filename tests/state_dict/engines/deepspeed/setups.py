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
"""The ways of configuring DeepSpeed that the tests run on, and what those tests share."""

import copy
import dataclasses
import functools
import signal
import unittest

import pytest
import torch

from accelerate.test_utils.testing import parse_flag_from_env
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler, set_seed

from ...harness import (
    NUM_GPUS,
    ROUNDING,
    Job,
    Model,
    PlainJob,
    assert_same,
    configure_process,
    global_batch,
    launch,
    make_accelerator,
)
from ...harness.job import Progress
from ...resuming import from_bytes, to_bytes


# DeepSpeed compiles an op the first time that a machine uses it.
BUILD_SECONDS = 1500

ZERO12, ZERO3, BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
FUSED, UNFUSED = "FP16_Optimizer", "FP16_UnfusedOptimizer"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
OFFLOAD_BOTH = {**OFFLOAD, "offload_param": {"device": "cpu"}}
GATHER_ON_SAVE = {"stage3_gather_16bit_weights_on_model_save": True}
KEEP_TORCH_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
# On a CPU, FusedAdam is CPUAdam's kernel with its running product of the betas. The powers of these are exact.
EXACT_BETAS = (0.5, 0.75)
FROM_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1, "betas": EXACT_BETAS}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": 0.02, "warmup_num_steps": 10}},
}
# With torch's AdamW in place of FusedAdam there is nothing to compile.
TORCH_FROM_CONFIG = copy.deepcopy(FROM_CONFIG)
TORCH_FROM_CONFIG["optimizer"]["params"]["torch_adam"] = True


def load_op(name):
    configure_process("zero0")
    from deepspeed.ops import op_builder
    from torch.utils.cpp_extension import CUDA_HOME

    if NUM_GPUS and CUDA_HOME is None:
        raise unittest.SkipTest("test requires the CUDA toolkit, to compile one of DeepSpeed's ops")
    getattr(op_builder, f"{name}Builder")().load()


@functools.cache
def build_op(name):
    assert parse_flag_from_env("RUN_SLOW"), f"A test that compiles {name} belongs in the slow tier."
    # Compiling does not count against the time limit of the test that happens to be first.
    seconds_left = signal.alarm(0)
    launch(load_op, 1, name, timeout=BUILD_SECONDS)
    signal.alarm(seconds_left)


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
    "zero1_bf16": Setup("zero1", "bf16", ZERO12),
    "zero1_adagrad": Setup("zero1", "no", ZERO12, optimizer=torch.optim.Adagrad),
    "zero2_from_config": Setup("zero2", "bf16", ZERO12, {}, FROM_CONFIG, "config", "FusedAdam"),
    "zero3_from_config": Setup("zero3", "no", ZERO3, {}, FROM_CONFIG, "config", "FusedAdam"),
    "zero2_hidden_scheduler": Setup("zero2", "no", ZERO12, {}, FROM_CONFIG, "config_hidden_scheduler", "FusedAdam"),
    "zero2_torch_from_config": Setup("zero2", "bf16", ZERO12, {}, TORCH_FROM_CONFIG, "config"),
    "zero2_torch_hidden_scheduler": Setup("zero2", "no", ZERO12, {}, TORCH_FROM_CONFIG, "config_hidden_scheduler"),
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


def evaluate(job):
    job.model.eval()
    with torch.no_grad():
        loss = job.model(job.local_batch(99)).item()
    job.model.train()
    return loss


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


def visible_weights(model):
    """The weights that `model` computes with, gathered by DeepSpeed itself."""
    import deepspeed

    module = getattr(model, "module", model)
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}


def seeded_model(seed):
    torch.manual_seed(seed)
    return Model()


def plain_loss(model):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(global_batch(0)).item()


def loss_of(model, accelerator):
    model.eval()
    with torch.no_grad():
        return model(global_batch(0).to(accelerator.device)).item()


def plugin(stage, **zero):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 20, **zero}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)


def job_with_reference(seed, **zero):
    accelerator = make_accelerator("zero2", deepspeed_plugins={"trained": plugin(2), "reference": plugin(3, **zero)})
    job = Job(accelerator, seed, dropout=0)
    accelerator.state.select_deepspeed_plugin("reference")
    reference = accelerator.prepare(seeded_model(seed + 10).requires_grad_(False))
    accelerator.state.select_deepspeed_plugin("trained")
    assert type(reference.optimizer).__name__ == "DeepSpeedZeRoOffload"
    return job, reference


def assert_refused(accelerator, target, message, state=None):
    with pytest.raises(NotImplementedError, match=message):
        accelerator.get_state_dict(target, form="full")
    with pytest.raises(NotImplementedError, match=message):
        accelerator.load_from_state_dict(state or {"state": {}, "param_groups": []}, target)


def assert_engine_refused(accelerator, model, optimizer, message):
    before = copy.deepcopy(model.module.state_dict())
    assert_refused(accelerator, model, message, {name: tensor + 1 for name, tensor in before.items()})
    assert_refused(accelerator, optimizer, message)
    assert_same(model.module.state_dict(), before)
