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
"""State that cannot be put together resumes from the sharded form on the same set-up, and is refused anywhere else."""

import unittest
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial

from accelerate.test_utils.testing import require_torchao, slow
from accelerate.utils import DummyOptim, is_bnb_available, read_state_dict

from ..checks import Box, assert_raises_everywhere
from ..harness import (
    assert_same,
    launch,
    make_accelerator,
    on_accelerator,
    require_deepspeed,
    require_transformers,
    temporary_folder,
    tiered,
)
from .jobs import Net, QuantizedJob, adamw_8bit, low_bit
from .resuming import check_resume


BOUND = "bound to the partitioning that saved it"


class Factored(torch.optim.Optimizer):
    """Keeps a sum for each row and for each column. Under FSDP2 the first is sharded, and the second a partial sum."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            for name, dim in [("rows", -1), ("columns", 0)]:
                squares = p.grad.square().sum(dim, keepdim=True)
                state[name] = state[name] + squares if name in state else squares
            p.sub_(self.param_groups[0]["lr"] * p.grad / (state["rows"].sqrt() + state["columns"].sqrt() + 1e-3))


def whole_blocks():
    """torchao quantizes the state of a partition only if its size is a multiple of 256."""
    model = Net()
    model.first.bias.requires_grad_(False), model.last.bias.requires_grad_(False)
    return model


class Experts(torch.nn.Module):
    def __init__(self):
        from transformers import MixtralConfig, MixtralModel

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        self.config = MixtralConfig(vocab_size=8, num_hidden_layers=1, num_local_experts=4, **sizes)
        self.model = MixtralModel(self.config)

    def forward(self, x):
        return (self.model(x.argsort()[:, :8] % 8).last_hidden_state.float() - x[:8]).square().mean()


def autoep(engine, folder):
    config = {
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
    }
    # ZeRO-2 has to group the experts itself, since they do not exist before `prepare`.
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    job = check_resume(partial(QuantizedJob, engine, Experts, DummyOptim, deepspeed=config), folder, full=False)
    experts = [p for name, p in job.model.named_parameters() if ".experts." in name]
    assert experts and all(getattr(p, "ds_shape", p.shape)[0] == 2 for p in experts)
    accelerator = job.accelerator
    for call, target in [(accelerator.get_state_dict, job.optimizer), (accelerator.iter_state_dict, job.model)]:
        assert_raises_everywhere(NotImplementedError, "AutoEP.*form='sharded'", call, target)
    assert_raises_everywhere(NotImplementedError, "AutoEP", accelerator.load_from_state_dict, {"x": 0}, job.model)

    whole = QuantizedJob("ddp", Experts)
    state = read_state_dict(folder / "sharded")
    assert_raises_everywhere(
        ValueError,
        "(?s)bound to.*share . of 2.*AutoEP",
        whole.accelerator.load_from_state_dict,
        state,
        {"model": whole.model},
    )


def resumed(engine, optimizer, folder, model=Net, **options):
    job = check_resume(partial(QuantizedJob, engine, model, optimizer, **options), folder, full=False)
    assert_raises_everywhere(NotImplementedError, "optimizer.*form='sharded'", job.get)
    with pytest.raises(ValueError, match=f"optimizer: .*{BOUND}, and has no full form"):
        read_state_dict(folder / "sharded", form="full")
    return job


def resume(*args):
    resumed(*args)


def bitsandbytes_under_zero(engine, folder):
    job = resumed(engine, adamw_8bit, folder, mixed_precision="bf16")

    # Taken apart, the optimizer brings the master weights that the rounded model lacks.
    get, load = job.accelerator.get_state_dict, job.accelerator.load_from_state_dict
    model, optimizer = get(job.model, dtype=torch.bfloat16), get(job.optimizer, form="sharded")
    expected = job.train(range(4))
    load(model, job.model), load(optimizer, job.optimizer)
    assert_same(job.train(range(4)), expected)
    assert job.model.global_steps == 9


def other_partitionings(folder):
    state = read_state_dict(folder / "sharded")
    for engine, optimizer in [("ddp", torch.optim.Adafactor), ("fsdp1", torch.optim.AdamW)]:
        job = QuantizedJob(engine, Net, optimizer)
        before = job.get(all_processes=True)
        assert_raises_everywhere(ValueError, f"{BOUND}, and this job's is another.*`Adafactor` keeps", job.load, state)
        assert_same(job.get(all_processes=True), before)
    # The model is not bound.
    job.accelerator.load_from_state_dict(state, {"model": job.model})


def adafactor_under_fsdp1(folder):
    resume("fsdp1", torch.optim.Adafactor, folder)
    other_partitionings(folder)


def fewer_processes(folder):
    job = QuantizedJob("single", Net, torch.optim.Adafactor)
    with pytest.raises(ValueError, match=f"{BOUND}, and needs 2 processes, where there are 1"):
        job.load(read_state_dict(folder / "sharded"))


def flat_optimizers(folder):
    resume("zero2", torch.optim.Adafactor, folder / "2")
    resume("zero3", torch.optim.Adafactor, folder / "3")


def partial_sums():
    job = QuantizedJob("fsdp2", Net)
    accelerator, mesh = job.accelerator, job.model.first.bias.device_mesh
    own = torch.full((3,), accelerator.process_index + 1.0, device=accelerator.device)
    job.model.register_buffer("total", DTensor.from_local(own.clone(), mesh, [Partial()]))
    targets = {"model": job.model, "box": Box(total=DTensor.from_local(own.clone(), mesh, [Partial("max")]))}
    assert_raises_everywhere(NotImplementedError, "placed as.*form='sharded'", accelerator.get_state_dict, targets)
    state = accelerator.get_state_dict(targets, form="sharded")
    expected = job.train(range(1))

    job.model.total.to_local().zero_()
    targets["box"] = Box()
    accelerator.load_from_state_dict(state, targets)
    assert_same(job.train(range(1)), expected)
    assert job.model.total.full_tensor().tolist() == [3.0] * 3
    assert targets["box"].state["total"].full_tensor().tolist() == [2.0] * 3


class Slices(Net):
    """As some releases of transformers leave a model: each process has other weights, and only `tp_size` says so."""

    tp_size, calls = 2, 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def plain_slices(folder):
    def make_job(seed):
        accelerator = make_accelerator("ddp")
        job = QuantizedJob(None, Slices, seed=2 * seed + accelerator.process_index)
        job.accelerator = accelerator
        job.model.to(accelerator.device)
        return job

    job = check_resume(make_job, folder, full=False)
    assert_raises_everywhere(NotImplementedError, "into plain tensors.*form='sharded'", job.get)


class BoundStateTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @tiered(["zero1", "zero2", "zero3"], quick=["zero2"])
    @require_deepspeed
    @unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
    def test_bitsandbytes_under_zero(self, engine):
        launch(bitsandbytes_under_zero, 2, engine, self.folder)

    @slow
    @require_deepspeed
    def test_adafactor_under_zero(self):
        launch(flat_optimizers, 2, self.folder)

    @slow
    @require_deepspeed
    @require_torchao
    def test_torchao_under_zero(self):
        launch(resume, 2, "zero2", low_bit(), self.folder, whole_blocks)

    @slow
    def test_adafactor_under_fsdp1_and_elsewhere(self):
        launch(adafactor_under_fsdp1, 2, self.folder)
        launch(fewer_processes, 1, self.folder)

    @tiered(["zero0", "zero2", "zero3"], quick=[])
    @require_deepspeed
    @require_transformers
    def test_autoep(self, engine):
        launch(autoep, 2, engine, self.folder)

    @slow
    def test_slots_with_a_sharding_of_their_own(self):
        launch(resume, 2, "fsdp2", Factored, self.folder)

    @slow
    def test_partial_sums(self):
        launch(partial_sums, 2)

    @slow
    def test_slices_that_look_whole(self):
        launch(plain_slices, 2, self.folder)

    @slow
    @on_accelerator
    def test_on_an_accelerator(self):
        launch(resume, 2, "fsdp1", torch.optim.Adafactor, self.folder)
