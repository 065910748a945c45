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
"""The options that make a model's state smaller: `dtype` and `trainable_only`."""

import unittest

import torch

from ..checks import assert_refused, on_main, snapshot, trained
from ..harness import Job, Model, assert_same, launch, make_accelerator, require_peft, tiered


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]


def export(engine):
    job = trained(engine)
    full = snapshot(job)
    state = job.accelerator.get_state_dict(job.targets, dtype=torch.bfloat16, all_processes=True)
    cast = {name: value.bfloat16() if value.is_floating_point() else value for name, value in full["model"].items()}
    assert_same(state["model"], cast)
    assert_same(state["optimizer"], full["optimizer"])
    assert state["model"]["head.weight"] is state["model"]["embed.weight"]


def lora(engine):
    from peft import LoraConfig, get_peft_model

    def build(seed):
        accelerator = make_accelerator(engine)
        torch.manual_seed(0)
        base = Model(dropout=0.1)
        torch.manual_seed(seed)
        model = get_peft_model(base, LoraConfig(r=2, target_modules=["mlp.0"], init_lora_weights=False))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
        job = Job(accelerator)
        job.model, job.optimizer = accelerator.prepare(model, optimizer)
        return job

    job = build(0)
    job.train(2)
    state = job.accelerator.get_state_dict(job.targets, trainable_only=True, all_processes=True)
    adapters = [f"blocks.{i}.mlp.0.lora_{half}.default.weight" for i in "01" for half in "AB"]
    assert set(state["model"]) == {f"base_model.model.{name}" for name in [*adapters, "offset", "batches_seen"]}
    expected = job.train(3)

    job = build(1)
    assert_refused(job, state, job.targets, "load it with the same option")
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets, trainable_only=True)
    assert job.train(3) == expected


class ExportTest(unittest.TestCase):
    @tiered(ENGINES, quick=["fsdp1_flat"])
    def test_export_in_another_dtype(self, engine):
        launch(export, 2, engine)

    @tiered(["ddp", "fsdp2", "fsdp1"], quick=["fsdp1"])
    @require_peft
    def test_lora(self, engine):
        launch(lora, 2, engine)
