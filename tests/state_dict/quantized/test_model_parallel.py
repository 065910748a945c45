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
"""Quantized weights and optimizers in a model or an optimizer that is split between the processes."""

import unittest
from functools import partial

import pytest
import torch

from accelerate.test_utils.testing import require_torchao, slow
from accelerate.utils import gather_object, is_bnb_available, read_state_dict

from ..engines.deepspeed.parallel_jobs import FUSED, Pipeline, auto_tp, fused_plan, layers, mixture, moe
from ..engines.parallel_jobs import Stage, perceptron, zero_redundancy
from ..engines.splitting import check_same_setup
from ..harness import assert_same, launch, require_deepspeed, require_transformers, temporary_folder
from .jobs import low_bit


FLAT = "for one process's partition"
require_bitsandbytes = unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")


def in_8_bits(unsplit, split, *arguments):
    from bitsandbytes.optim import AdamW8bit

    class Everywhere(AdamW8bit):
        def __init__(self, groups, lr=0.01, **options):
            super().__init__(groups, lr, min_8bit_size=0, **options)

    return lambda seed: split(unsplit(seed).with_optimizer(Everywhere), *arguments)


def torchs_layouts(folder):
    check_same_setup(in_8_bits(perceptron, zero_redundancy), folder / "zero")
    check_same_setup(in_8_bits(perceptron, Stage), folder / "stages")


def deepspeeds_layouts(folder):
    check_same_setup(in_8_bits(mixture, moe, "zero0", 2), folder / "whole experts")
    check_same_setup(in_8_bits(mixture, moe, "zero2", 2, "bf16"), folder / "flat experts", FLAT)
    check_same_setup(in_8_bits(layers, Pipeline, "zero0", 2), folder / "whole layers")
    for engine in ("zero0", "zero2"):
        start = in_8_bits(FUSED, auto_tp, engine, "no", fused_plan([2, -1], 0))
        _, state = check_same_setup(start, folder / engine, FLAT)
    # These slices have the same shapes, and other rows.
    other = in_8_bits(FUSED, auto_tp, "zero2", "no", fused_plan([4, -1], 0))(1)
    for key, target in other.targets.items():
        with pytest.raises(ValueError, match="(?s)(?=.*bound to the partitioning).*gate_up_proj"):
            other.accelerator.load_from_state_dict(state, {key: target})


def one_stage_quantizes_its_state(folder):
    torch.compiler.set_stance("force_eager")

    def start(seed):
        # The second stage has 4096 elements in its matrices, which is the least that torchao quantizes.
        return Pipeline(layers(seed, width=252).with_optimizer(partial(low_bit(), lr=0.01, block_size=32)), "zero1", 2)

    run, _ = check_same_setup(start, folder, FLAT)
    kinds = {type(slots["exp_avg"]) for slots in run.model.basic_optimizer.state.values()}
    assert (kinds == {torch.Tensor}) == run.accelerator.is_main_process
    # So the resumes above needed both copies of the tied weight.
    first, second = gather_object([run.model.module.tied_modules.ends.weight.tolist()])
    assert first != second


def one_stage_has_quantized_weights(folder):
    from bitsandbytes.nn import Linear4bit

    def start(seed):
        plain = layers(seed, width=64, linear=partial(Linear4bit, quant_type="nf4"))
        return Pipeline(plain, "zero0", 2)

    run, _ = check_same_setup(start, folder / "state")
    accelerator = run.accelerator
    full = accelerator.get_state_dict(run.model, all_processes=True)
    assert "2.0.weight.absmax" in full
    with accelerator.iter_state_dict(run.model, all_processes=True) as stream:
        assert_same(dict(stream), full)
    accelerator.save_model(run.model, folder / "whole")
    accelerator.wait_for_everyone()
    assert_same(dict(sorted(read_state_dict(folder / "whole").items())), dict(sorted(full.items())))

    # What only one stage cannot describe sends both to the engine's own gather.
    if accelerator.is_last_process:
        run.model.module.register_state_dict_post_hook(lambda module, state, *_: state.update(note="not a tensor"))
    accelerator.save_model(run.model, folder / "own", safe_serialization=False)
    accelerator.wait_for_everyone()
    assert "0.weight" in torch.load(folder / "own" / "pytorch_model.bin")


@slow
class QuantizedModelParallelTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @require_bitsandbytes
    def test_an_8_bit_optimizer_in_torchs_layouts(self):
        launch(torchs_layouts, 2, self.folder)

    @require_bitsandbytes
    @require_deepspeed
    @require_transformers
    def test_an_8_bit_optimizer_in_deepspeeds_layouts(self):
        launch(deepspeeds_layouts, 2, self.folder)

    @require_deepspeed
    @require_torchao
    def test_an_optimizer_that_is_bound_on_one_stage_only(self):
        launch(one_stage_quantizes_its_state, 2, self.folder)

    @require_bitsandbytes
    @require_deepspeed
    def test_quantized_weights_on_one_stage_only(self):
        launch(one_stage_has_quantized_weights, 2, self.folder)
