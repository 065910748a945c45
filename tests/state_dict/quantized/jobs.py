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
"""Small jobs with quantized weights or optimizer state, and the checks that all of them pass."""

import copy

import torch
from torch import nn

from accelerate.utils import flatten_state_dict, read_state_dict, unflatten_state_dict, write_state_dict

from ..checks import on_main
from ..harness import assert_same, make_accelerator
from ..resuming import from_bytes, to_bytes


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
            loss = self.model(x.to(accelerator.device if accelerator else "cpu"))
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
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        slots = {names[parameter]: slots for parameter, slots in self.optimizer.state.items()}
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


def through_folder(job, state, folder):
    write_state_dict(state, folder)
    job.accelerator.wait_for_everyone()
    return read_state_dict(folder)


def check_resume(make_job, folder, full=True):
    """Each form goes on bit for bit in a job that started from other weights, and as a rollback. Returns the first job."""
    job = make_job(seed=0)
    job.train(range(2))
    sharded = job.get(form="sharded")
    states = {"own dict": from_bytes(to_bytes(sharded)), "folder": through_folder(job, sharded, folder / "sharded")}
    states["folder on the main process"] = on_main(job.accelerator, states["folder"])
    if full:
        whole = job.get(all_processes=True)
        states["full"] = job.get()
        states["full folder"] = through_folder(job, states["full"], folder / "full")
        states["full on every process"] = whole
        for other in (
            read_state_dict(folder / "sharded", form="full"),
            unflatten_state_dict(*flatten_state_dict(whole)),
        ):
            assert_same(opened(other), opened(whole))
        assert_same(opened(job.get(all_processes=True, out=states["full folder"])), opened(whole))
        with job.accelerator.iter_state_dict(job.model, all_processes=True) as stream:
            items, metadata = dict(stream), stream.metadata
        assert_same(opened(items), opened(whole["model"]))
        assert [(n, t.shape, t.dtype) for n, t in metadata.items()] == [
            (n, t.shape, t.dtype) for n, t in items.items()
        ]
    expected = job.train(range(2, 5))
    assert len(set(expected)) == 3
    for name in ["own dict", "full"] if full else ["own dict"]:
        job.load(states[name])
        assert_same(job.train(range(2, 5)), expected, path=f"rollback from {name}")
    for name, state in states.items():
        other = make_job(seed=1)
        other.load(state)
        assert_same(other.train(range(2, 5)), expected, path=name)
    return other
