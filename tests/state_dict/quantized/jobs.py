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
"""Small jobs with quantized weights or optimizer state."""

import copy
import os
from functools import partial

import torch
from torch import nn

from ..checks import on_main
from ..harness import NUM_GPUS, assert_same, make_accelerator


class Net(nn.Module):
    """On two processes, half of each base weight is still large enough for an 8-bit optimizer to quantize its state."""

    _no_split_modules = ["Sequential"]

    def __init__(self, linear=nn.Linear, rows=128, columns=64, bias=False):
        super().__init__()
        self.first = nn.Linear(16, columns)
        self.base = nn.Sequential(linear(columns, rows, bias=bias), nn.Tanh(), linear(rows, columns, bias=bias))
        self.last = nn.Linear(columns, 16)

    def forward(self, x):
        x = x.to(self.first.bias.dtype)
        return (self.last(self.base(self.first(x))).float() - x.float().flip(1)).square().mean()


class QuantizedJob:
    """`make_model()` and `make_optimizer(parameters)` under an engine. With `engine=None`, in plain torch."""

    def __init__(self, engine, make_model, make_optimizer=torch.optim.AdamW, seed=0, **options):
        self.accelerator = engine and make_accelerator(engine, **options)
        torch.manual_seed(seed)
        self.model = make_model()
        if NUM_GPUS and not engine:
            # The jobs are compared bit for bit, and a GPU rounds differently from a CPU.
            self.model.cuda(int(os.environ["LOCAL_RANK"]))
        self.optimizer = make_optimizer([p for p in self.model.parameters() if p.requires_grad], lr=0.01 / (seed + 1))
        # DDP's first broadcast fails on torchao's frozen weights, or quantizes them again.
        frozen = [
            n for n, p in self.model.named_parameters() if hasattr(p, "__tensor_flatten__") and not p.requires_grad
        ]
        self.model._ddp_params_and_buffers_to_ignore = frozen
        if engine:
            self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)
        if engine == "fsdp2":
            # `prepare` tells parameters apart by their addresses, and most subclasses have none.
            self.optimizer.param_groups[0]["params"] = [p for p in self.model.parameters() if p.requires_grad]
        self.targets = {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps, same_data=False):
        """With `same_data`, two processes average equal gradients, and so compute the very bits that one does."""
        accelerator, losses = self.accelerator, []
        for step in steps:
            # Some weights round at random.
            torch.manual_seed(step)
            x = torch.randn(4, 16, 16)[0 if same_data or not accelerator else accelerator.process_index]
            loss = self.model(x.to(accelerator.device if accelerator else next(self.model.parameters()).device))
            # torchao compiles each of its updates, which takes minutes.
            with torch.compiler.set_stance("force_eager"):
                accelerator.backward(loss) if accelerator else loss.backward()
                self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def get(self, **options):
        return self.accelerator.get_state_dict(self.targets, **options)

    def load(self, state, **options):
        return self.accelerator.load_from_state_dict(state, self.targets, **options)

    def plain_state(self):
        names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        slots = {names[position]: slots for position, slots in self.optimizer.state_dict()["state"].items()}
        return copy.deepcopy(opened({"model": dict(self.model.state_dict()), "slots": slots}))


def opened(state):
    """`state` with the class, the shape and the inner tensors of each subclass, so that bytes are compared."""
    if isinstance(state, (list, tuple)):
        return list(map(opened, state))
    if isinstance(state, dict):
        return {key: opened(value) for key, value in state.items()}
    if hasattr(state, "__tensor_flatten__"):
        inner = {name: opened(getattr(state, name)) for name in state.__tensor_flatten__()[0]}
        return {"class": type(state).__name__, "shape": tuple(state.shape), **inner}
    return state


def check_follows_plain_torch(engine, make_model, make_optimizer):
    """The full form is that of the same job in plain torch, and goes on as that does in a job with other weights."""
    plain, job = (QuantizedJob(each, make_model, make_optimizer) for each in (None, engine))
    plain.train(range(2)), job.train(range(2), same_data=True)
    state = job.get(all_processes=True)
    assert_same(opened({"model": state["model"], "slots": state["optimizer"]["state"]}), plain.plain_state())
    job = QuantizedJob(engine, make_model, make_optimizer, seed=1)
    job.load(on_main(job.accelerator, state))
    assert_same(job.train(range(2, 4), same_data=True), plain.train(range(2, 4)))


def four_bit(storage=torch.uint8, **options):
    from bitsandbytes.nn import Linear4bit

    # Moving a layer is what quantizes it.
    return Net(partial(Linear4bit, **{"quant_type": "nf4", "quant_storage": storage, **options})).to("cpu")


def eight_bit():
    from bitsandbytes.nn import Linear8bitLt

    return Net(partial(Linear8bitLt, has_fp16_weights=False)).to("cpu")


def adamw_8bit(parameters, lr):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, lr)


def low_bit(name="AdamW8bit"):
    import torchao.optim

    return getattr(torchao.optim, name)


def int8_frozen():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = Net()
    model.first.requires_grad_(False)
    quantize_(model.base, Int8WeightOnlyConfig())
    return model
