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
"""Each stage, wrapper and precision has the state that plain torch has."""

import copy
import dataclasses
import unittest

import torch

from ...harness import ROUNDING, global_batch, require_deepspeed, tiered
from .setups import FUSED, SETUPS, UNFUSED, assert_matches, compare_in_fp32, model_and_optimizer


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
class PlainTorchTest(unittest.TestCase):
    @tiered(SETUPS, quick=["zero0_bf16", "zero1_fp32_gradients", "zero2_round_robin"])
    def test_state_agrees_name_by_name(self, name):
        setup = SETUPS[name]
        setup.launch(compare_in_fp32 if setup.precision == "no" else compare_in_16_bits)
