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
"""AutoTP, MoE layers, pipelines and Muon."""

import copy
import unittest
from functools import partial

import pytest
import torch

from accelerate.test_utils.testing import slow

from ...checks import assert_raises_everywhere
from ...harness import assert_same, launch, make_accelerator, require_deepspeed, require_transformers, temporary_folder
from ..splitting import (
    Layout,
    adamw,
    check_layouts,
    check_same_setup,
)
from .parallel_jobs import (
    FUSED,
    ONE_HEAD,
    UNEVEN,
    Pipeline,
    auto_tp,
    fused_plan,
    layers,
    mixture,
    moe,
    muon,
    with_muon,
)
from .setups import FP32_GRADIENTS, KEEP_TORCH_OPTIMIZER, OFFLOAD


BF16 = {"dtype": torch.bfloat16}


def slices_with_no_record(folder):
    def start(engine, seed):
        run = auto_tp(UNEVEN(seed), engine)
        del run.model.module.model.layers[0].mlp.up_proj.weight.ds_autotp_universal_checkpoint_meta
        return run

    for engine in ("zero3", "zero0"):
        run, _ = check_same_setup(partial(start, engine), folder / engine, "no usable record")
    get = run.accelerator.get_state_dict
    twin = copy.deepcopy(run.model.module.model.layers[0].mlp.gate_proj)
    for target in (twin, run.optimizer):
        assert_raises_everywhere(NotImplementedError, "no usable record", get, target, form="full")
    assert_raises_everywhere(NotImplementedError, "Prepare it together", get, adamw(run.model.parameters()))


def one_expert_alone():
    run = moe(mixture(0), "zero0", 2)
    expert = run.model.module.moe.deepspeed_moe.experts.deepspeed_experts[0]
    assert_raises_everywhere(
        NotImplementedError, "Pass the whole model", run.accelerator.get_state_dict, {"e": expert}
    )


def slices_of_an_mpu(folder):
    def start(engine, precision, seed):
        # Each process has other weights, as the model's own code would have left them.
        return Pipeline(layers(2 * seed + torch.distributed.get_rank()), engine, 1, precision, slices=2)

    make_accelerator("zero0")
    for engine, precision in [("zero1", "bf16"), ("zero0", "no")]:
        _, state = check_same_setup(partial(start, engine, precision), folder / engine, "`mpu`")
    # Replicas have the very shapes of the slices.
    replicas = Pipeline(layers(0), "zero0", 1)
    for key, target in replicas.targets.items():
        with pytest.raises(ValueError, match="(?s)bound to the partitioning.*slice . of 2"):
            replicas.accelerator.load_from_state_dict(state, {key: target})


def what_each_stage_has_for_itself():
    def start(seed):
        plain = layers(seed)
        torch.manual_seed(seed + 10 * torch.distributed.get_rank())
        return Pipeline(plain, "zero1", 2, tied_bias=True)

    make_accelerator("zero1")
    run = start(0)
    run.train(0)
    state = run.accelerator.get_state_dict(run.targets, all_processes=True)
    biases = [state["model"][f"tied_modules.ends.{name}"] for name in ("bias", "bias_in_layer_3")]
    assert not torch.equal(*biases)
    assert_same(biases[run.accelerator.process_index], run.model.module.tied_modules.ends.bias)
    expected = run.train(2)

    run = start(1)
    run.accelerator.load_from_state_dict(state, run.targets)
    assert_same(run.train(2), expected)

    run.optimizer.param_groups[0]["lr"] = 1.0 + run.accelerator.process_index
    scheduler = torch.optim.lr_scheduler.StepLR(run.model.basic_optimizer, 1)
    state, expected = run.accelerator.get_state_dict({**run.targets, "scheduler": scheduler}), scheduler.base_lrs
    scheduler.base_lrs = [0.0] * len(expected)
    run.accelerator.load_from_state_dict(state, {"scheduler": scheduler})
    assert scheduler.base_lrs == expected


@require_deepspeed
class ModelParallelTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @require_transformers
    def test_auto_tp_with_uneven_heads_and_a_tied_embedding(self):
        check_layouts(Layout(UNEVEN, auto_tp, ("zero2",)))

    @slow
    @require_transformers
    def test_auto_tp_on_every_stage(self):
        check_layouts(
            Layout(UNEVEN, auto_tp, ("zero1",), processes=4),
            Layout(UNEVEN, auto_tp, ("zero3",), processes=4),
            Layout(ONE_HEAD, auto_tp, ("zero0",)),
            Layout(ONE_HEAD, auto_tp, ("zero0", "bf16"), **BF16),
            Layout(ONE_HEAD, auto_tp, ("zero2", "bf16"), **BF16),
            Layout(FUSED, auto_tp, ("zero2", "no", fused_plan([2, -1], 0))),
            Layout(FUSED, auto_tp, ("zero3", "no", fused_plan([2, -1, 16], 1))),
        )

    @slow
    @require_transformers
    def test_slices_with_no_record_are_bound(self):
        launch(slices_with_no_record, 2, self.folder)

    @slow
    def test_the_slices_of_an_mpu_are_bound(self):
        launch(slices_of_an_mpu, 2, self.folder)

    def test_moe_at_another_ep_size(self):
        check_layouts(Layout(mixture, moe, ("zero2", 2)), Layout(mixture, moe, ("zero1", 1)))

    @slow
    def test_moe_on_every_stage(self):
        check_layouts(
            Layout(mixture, moe, ("zero0", 4), processes=4),
            Layout(mixture, moe, ("zero1", 2), processes=4),
            Layout(mixture, moe, ("zero2", 2, "bf16"), processes=4, **BF16),
            Layout(mixture, moe, ("zero1", 2, "bf16", FP32_GRADIENTS), processes=4, **BF16),
        )

    @slow
    def test_one_expert_alone_is_refused(self):
        launch(one_expert_alone, 2)

    def test_a_tied_layers_bias_and_a_stages_learning_rate(self):
        launch(what_each_stage_has_for_itself, 2)

    @slow
    def test_pipelines_on_any_number_of_stages(self):
        check_layouts(
            # Stages with other numbers of groups train only on ZeRO-0.
            Layout(layers, Pipeline, ("zero0", 4), processes=4),
            Layout(layers, Pipeline, ("zero1", 2), processes=4),
            Layout(layers, Pipeline, ("zero1", 1)),
            Layout(layers, Pipeline, ("zero1", 2, "no", "DualPipeVModule")),
            Layout(layers, Pipeline, ("zero1", 2, "bf16"), **BF16),
        )

    def test_muon_with_matrices_that_span_partitions(self):
        check_layouts(Layout(with_muon, muon, ("zero2",)))

    @slow
    def test_muon_on_every_stage(self):
        check_layouts(
            Layout(with_muon, muon, ("zero0",)),
            Layout(with_muon, muon, ("zero1",)),
            Layout(with_muon, muon, ("zero2", "no", OFFLOAD, KEEP_TORCH_OPTIMIZER)),
            Layout(with_muon, muon, ("zero3", "no", {"save_muon_momentum_buffer_in_memory": True})),
            Layout(with_muon, muon, ("zero1", "bf16", {}, FP32_GRADIENTS), **BF16),
            Layout(with_muon, muon, ("zero2", "bf16"), **BF16),
            Layout(with_muon, muon, ("zero3", "bf16"), **BF16),
        )
