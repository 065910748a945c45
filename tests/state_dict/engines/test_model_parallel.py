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
"""torch's and transformers' own ways of splitting a model or an optimizer."""

import tempfile
import unittest
from functools import partial

import torch
from torch import nn

from accelerate import Accelerator, ParallelismConfig
from accelerate.test_utils.testing import slow
from accelerate.utils import gather_object

from ..checks import assert_raises_everywhere
from ..harness import configure_process, launch, make_accelerator, require_transformers
from .parallel_jobs import Stage, perceptron, zero_redundancy
from .splitting import (
    Layout,
    Run,
    adamw,
    check_layouts,
    language_loss,
    language_model,
    parameter_groups,
)


def overlapped_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    accelerator = make_accelerator("ddp")
    optimizer = ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), torch.optim.AdamW, overlap_with_ddp=True)
    assert_raises_everywhere(NotImplementedError, "overlap_with_ddp", accelerator.get_state_dict, optimizer)


def from_pretrained(plain, sizes):
    from transformers.distributed import DistributedConfig

    configure_process("fsdp2")
    is_sharded = "fsdp_size" in sizes
    accelerator = Accelerator(parallelism_config=None if is_sharded else ParallelismConfig(tp_size=sizes["tp_size"]))
    with tempfile.TemporaryDirectory() as folder:
        plain.model.save_pretrained(folder)
        shared = gather_object([folder])[0]
        model = type(plain.model).from_pretrained(shared, distributed_config=DistributedConfig(**sizes)).train()
        accelerator.wait_for_everyone()
    if is_sharded:
        model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    else:
        model = accelerator.prepare(model)
    assert any(hasattr(p, "placements") and p.to_local().shape != p.shape for p in model.parameters())
    return Run(model, accelerator.prepare(adamw(parameter_groups(model))), language_loss, accelerator)


def strided_twice(plain):
    plan = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
    run = from_pretrained(plain, {"tp_size": 2, "fsdp_size": 2, "tp_plan": plan})
    placements = run.model.get_parameter("model.layers.0.mlp.gate_up_proj.weight").placements
    assert [placement.split_factor for placement in placements] == [2, 2]
    # transformers itself puts this weight's rows in the wrong places. The losses show whether this load does better.
    run.accelerator.load_from_state_dict(plain.model.state_dict(), run.model)
    return run


TIED, FUSED, EXPERTS = (partial(language_model, kind) for kind in ("tied", "fused", "experts"))


class ModelParallelTest(unittest.TestCase):
    def test_zero_redundancy_optimizer(self):
        check_layouts(Layout(perceptron, zero_redundancy, exports=False))

    @slow
    def test_pipeline_stages_and_zero_redundancy_on_other_process_counts(self):
        check_layouts(
            Layout(perceptron, Stage, exports=False),
            Layout(perceptron, Stage, processes=3, exports=False),
            Layout(perceptron, zero_redundancy, (True,), processes=3, exports=False),
        )

    @slow
    def test_an_overlapped_zero_redundancy_optimizer_is_refused(self):
        launch(overlapped_zero_redundancy, 2)

    @slow
    @require_transformers
    def test_transformers_tensor_and_expert_parallelism(self):
        check_layouts(
            Layout(TIED, from_pretrained, ({"tp_size": 2},)),
            Layout(EXPERTS, from_pretrained, ({"tp_size": 2, "ep_size": 2},)),
            Layout(TIED, from_pretrained, ({"tp_size": 2, "fsdp_size": 2},), processes=4),
            Layout(EXPERTS, from_pretrained, ({"fsdp_size": 4, "ep_size": 2},), processes=4),
            Layout(FUSED, strided_twice, processes=4),
        )
