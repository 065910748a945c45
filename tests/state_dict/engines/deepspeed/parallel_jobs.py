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
"""Jobs under DeepSpeed's tensor, expert and pipeline parallelism and its Muon, each with a twin in plain torch."""

from functools import partial

import torch
from torch import nn

from accelerate.utils import DummyOptim

from ...harness import make_accelerator
from ..splitting import Run, adamw, language_model, parameter_groups, regression_batch, regression_loss


UNEVEN, ONE_HEAD, FUSED = (partial(language_model, kind) for kind in ("uneven", "one_head", "fused"))


def fused_plan(shape, dim):
    column = {"patterns": [r".*\.gate_up_proj\.weight$"], "partition_type": "column"}
    row = {"patterns": [r".*\.down_proj\.weight$"], "partition_type": "row"}
    specs = [{**column, "shape": shape, "partition_dim": dim}, row]
    return {"partition_config": {"use_default_specs": False, "layer_specs": specs}}


def auto_tp(plain, engine, precision="no", options=None):
    config = {"tensor_parallel": {"autotp_size": 2, **(options or {})}}
    accelerator = make_accelerator(engine, precision, deepspeed=config)
    model, optimizer = accelerator.prepare(plain.model, plain.optimizer)
    down = model.module.model.layers[0].mlp.down_proj.weight
    assert getattr(down, "ds_shape", down.shape)[1] < model.module.config.intermediate_size
    return Run(model, optimizer, plain.loss, accelerator)


class PlainMoE(nn.Module):
    """Gives each token to its best expert, as DeepSpeed's layer does, and has that layer's names."""

    def __init__(self):
        super().__init__()
        gate = nn.ModuleDict({"wg": nn.Linear(8, 4, bias=False)})
        experts = nn.ModuleDict({"deepspeed_experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(4))})
        self.deepspeed_moe = nn.ModuleDict({"gate": gate, "experts": experts})

    def forward(self, tokens):
        weight, choice = self.deepspeed_moe.gate.wg(tokens).softmax(-1).max(-1)
        outputs = torch.stack([expert(tokens) for expert in self.deepspeed_moe.experts.deepspeed_experts])
        return (weight[:, None] * outputs[choice, range(len(tokens))],)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.moe, self.last = nn.Linear(8, 8), PlainMoE(), nn.Linear(8, 8)

    def forward(self, inputs):
        return self.last(self.moe(self.first(inputs))[0])


def mixture(seed):
    torch.manual_seed(seed)
    model = Mixture()
    return Run(model, adamw(parameter_groups(model)), regression_loss)


def moe(plain, engine, ep_size, precision="no", config=None):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    accelerator = make_accelerator(engine, precision, deepspeed=config)
    model, whole = plain.model, plain.model.moe.deepspeed_moe
    model.moe = MoE(8, nn.Linear(8, 8), num_experts=4, ep_size=ep_size, use_rts=False, capacity_factor=4.0)
    model.moe.deepspeed_moe.gate.load_state_dict(whole.gate.state_dict())
    experts = model.moe.deepspeed_moe.experts.deepspeed_experts
    for number, expert in enumerate(experts, start=accelerator.process_index % ep_size * len(experts)):
        expert.load_state_dict(whole.experts.deepspeed_experts[number].state_dict())
    # A group has room for two experts, so the number of groups follows `ep_size`, as it does in a large model.
    groups = split_params_into_different_moe_groups_for_optimizer(parameter_groups(model), max_group_size=128)
    return Run(*accelerator.prepare(model, plain.make_optimizer(groups)), plain.loss, accelerator)


class Layers(nn.ModuleDict):
    """The names are those of a `PipelineModule`. On 4 stages each but the third lacks one of the parameter groups."""

    def __init__(self, width=2, linear=nn.Linear):
        tied = nn.ModuleDict({"ends": nn.Linear(8, 8, bias=False)})
        middle = nn.Sequential(linear(8, width), nn.Tanh(), nn.Linear(width, 8))
        super().__init__({"0": nn.LayerNorm(8), "tied_modules": tied, "2": middle})

    def forward(self, inputs):
        return self.tied_modules.ends(self["2"](self.tied_modules.ends(self["0"](inputs))))


def layers(seed, **options):
    torch.manual_seed(seed)
    model = Layers(**options)
    return Run(model, adamw(parameter_groups(model)), regression_loss)


class Pipeline(Run):
    def __init__(self, plain, engine, stages, precision="no", kind="PipelineModule", tied_bias=False, slices=1):
        from deepspeed import pipe
        from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

        accelerator = make_accelerator(engine, precision, gradient_accumulation_steps=4)
        replicas = accelerator.num_processes // stages // slices
        accelerator.deepspeed_plugin.deepspeed_config["train_batch_size"] = 4 * replicas
        tied = pipe.TiedLayerSpec("ends", nn.Linear, 8, 8, bias=tied_bias)
        model = getattr(pipe, kind)(
            [plain.model["0"], tied, plain.model["2"], tied],
            num_stages=stages,
            topology=PipeModelDataParallelTopology(stages, slices, replicas) if slices > 1 else None,
            loss_fn=nn.MSELoss(),
            partition_method="uniform",
        )
        model.load_state_dict(plain.model.state_dict(), strict=False)
        super().__init__(*accelerator.prepare(model, plain.make_optimizer(parameter_groups(model))), None, accelerator)

    def step(self, index):
        dtype = next(self.model.parameters()).dtype
        inputs, targets = (tensor.to(dtype).chunk(4) for tensor in regression_batch(index))
        return self.model.train_batch(zip(inputs, targets)).item()


MUON = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.9, "eps": 1e-4, "betas": (0.9, 0.95)}


def with_muon(seed):
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    # Compiling its Newton-Schulz iteration would take a minute.
    torch.compiler.set_stance("force_eager")
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 8))
    groups = [{**MUON, "params": g["params"], "use_muon": g["name"] == "decay"} for g in parameter_groups(model)]
    return Run(model, MuonWithAuxAdam(groups, torch.optim.AdamW), regression_loss)


def muon(plain, engine, precision="no", zero=None, config=None):
    optimizer = {"type": "Muon", "params": {**MUON, "torch_adam": True}}
    config = {"optimizer": optimizer, "zero_optimization": {"reduce_scatter": False, **(zero or {})}, **(config or {})}
    accelerator = make_accelerator(engine, precision, deepspeed=config)
    return Run(*accelerator.prepare(plain.model, DummyOptim(plain.model.parameters())), plain.loss, accelerator)
