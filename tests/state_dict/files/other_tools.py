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
"""The standard job, saved by `save_state` and DeepSpeed and resumed from their folders."""

import contextlib
import os
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from accelerate.utils import read_state_dict

from ..engines.deepspeed.setups import ALL_SETUPS
from ..harness import NUM_GPUS, ROUNDING, Job, PlainJob, assert_same, make_accelerator


STEPS = 3
# A few roundings to 8 bits. Every folder is also resumed in fp32, where the losses must agree far better.
BF16_ROUNDING = {"rtol": 2**-6, "atol": 0}


class Case(NamedTuple):
    # One of DeepSpeed's setups, or another engine with `_full` for FSDP's whole files and `_bf16` or `_fp16`.
    writer: str
    reader: str

    @property
    def precision(self):
        if self.writer in ALL_SETUPS:
            return ALL_SETUPS[self.writer].precision
        return next((each for each in ("bf16", "fp16") if self.writer.endswith(each)), "no")

    def job(self, seed=0, dropout=0.0):
        if self.writer in ALL_SETUPS:
            return ALL_SETUPS[self.writer].job(seed, dropout)
        engine = self.writer.removesuffix(f"_{self.precision}").removesuffix("_full")
        kind = "FULL_STATE_DICT" if "_full" in self.writer else "SHARDED_STATE_DICT"
        return Job(make_accelerator(engine, self.precision, fsdp={"state_dict_type": kind}), seed, dropout=dropout)


def without_offloading():
    """FSDP1's offloading assumes that `.cpu()` copies, so on CPU processes it crashes or writes wrong values."""
    original = FullyShardedDataParallel.state_dict_type

    def state_dict_type(model, kind, *configs):
        for config in configs:
            config.offload_to_cpu = False
            if hasattr(config, "rank0_only"):
                config.rank0_only = False
        return original(model, kind, *configs)

    patch = mock.patch.object(FullyShardedDataParallel, "state_dict_type", state_dict_type)
    return contextlib.nullcontext() if NUM_GPUS else patch


def save_state(job, folder):
    with without_offloading():
        job.accelerator.save_state(folder)
    job.accelerator.wait_for_everyone()


def write(cases, folder):
    """Beside each folder, the state that `get_state_dict` took from the live job."""
    for case in cases:
        job = case.job()
        job.train(STEPS)
        if state := job.accelerator.get_state_dict():
            torch.save(state, folder / f"{case.writer}.pt")
        save_state(job, folder / case.writer)


def _slots_by_name(optimizer, names):
    """Without FSDP or ZeRO the files have no names, and an optimizer's parameters are numbered."""
    return {names[key] if type(key) is int else key: slots for key, slots in optimizer["state"].items()}


def assert_opens(case, folder):
    """In this process, which has no process group."""
    expected, state = torch.load(folder / f"{case.writer}.pt"), read_state_dict(folder / case.writer, form="full")
    (model,), (optimizer,), (live,) = state["models"], state["optimizers"], expected["optimizers"]
    assert expected["models"][0].keys() - model.keys() <= {"head.weight"}
    # FSDP1 computes with a buffer in bf16, and saves it in fp32.
    expected["models"][0]["offset"] = expected["models"][0]["offset"].to(model["offset"].dtype)
    assert_same(model, {name: expected["models"][0][name] for name in model})
    names = [name for group in live["param_groups"] for name in group["params"]]
    assert_same(_slots_by_name(optimizer, names), live["state"])
    for group, other in zip(optimizer["param_groups"], live["param_groups"], strict=True):
        assert_same({**group, "params": None}, {**other, "params": None})
    for key in ("schedulers", "custom", "scaler", "rng", "step"):
        assert_same(state[key], expected[key], path=key)
    if case.writer in ALL_SETUPS:
        extras = live["_accelerate"]["deepspeed"]
        saved = optimizer["_accelerate"]["deepspeed"]
        assert_same({key: saved[key] for key in extras}, {**extras, "micro_steps": 0})


def assert_equals_zero_to_fp32(case, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    ours = read_state_dict(folder / case.writer, form="full")["models"][0]
    # Its earlier releases leave this to torch, which now refuses their files.
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        theirs = get_fp32_state_dict_from_zero_checkpoint(str(folder / case.writer))
    # At stage 1 it loses the frozen weights. It also casts the buffers.
    assert ours.keys() - theirs.keys() <= ({"frozen.weight"} if case.writer.startswith("zero1") else set())
    for name, tensor in theirs.items():
        assert torch.equal(ours[name].to(tensor.dtype), tensor), name


def plain_losses(case, saved):
    """Those of a run that never stopped. Half precision drifts from that, so there plain torch goes on from `saved`."""
    plain = PlainJob()
    plain.train(STEPS)
    if case.precision != "no":
        plain.model.load_state_dict(saved["models"][0])
        for name, parameter in plain.model.named_parameters():
            for slot, value in plain.optimizer.state.get(parameter, {}).items():
                value.copy_(saved["optimizers"][0]["state"][name][slot])
    return plain.train(STEPS)


def resume(cases, folder):
    for i, case in enumerate(cases):
        expected = torch.load(folder / f"{case.writer}.pt")
        for precision in ("no", "bf16") if case.precision == "bf16" else ("no",):
            job = Job(make_accelerator(case.reader, precision), seed=1, dropout=0.0)
            accelerator = job.accelerator
            # In turn each process reads for itself, and the main one for all.
            state = read_state_dict(folder / case.writer) if i % 2 == 0 or accelerator.is_main_process else None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert set(accelerator.load_from_state_dict(state).skipped_keys) <= {"rng", "scaler"}, case

            loaded = accelerator.get_state_dict(all_processes=True)
            for name, tensor in loaded["models"][0].items():
                # DeepSpeed keeps no masters of frozen weights and buffers.
                assert torch.equal(tensor, expected["models"][0][name].to(tensor.dtype)), (case, name)
            assert_same(loaded["optimizers"][0]["state"], expected["optimizers"][0]["state"], path=str(case))
            tolerance = ROUNDING if precision == "no" else BF16_ROUNDING
            assert_same(job.train(STEPS), plain_losses(case, expected), path=str(case), **tolerance)
        if case.writer.startswith(("zero1", "zero2", "zero3")) and "fp32_gradients" not in case.writer:
            assert_equals_zero_to_fp32(case, folder)
