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
"""FSDP1, with `use_orig_params` on (`fsdp1`) and off (`fsdp1_flat`)."""

import copy
import unittest

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from accelerate.test_utils.testing import slow

from ..checks import assert_raises_everywhere, assert_refused, on_main, snapshot, trained, warnings_of
from ..harness import ROUNDING, Job, assert_same, launch, make_accelerator, on_accelerator, tiered
from ..resuming import CASES, check_follows_plain_torch, check_resumes


ENGINES = ["fsdp1", "fsdp1_flat"]


def after_evaluation(engine, strategy):
    job = trained(engine, fsdp={"reshard_after_forward": strategy})
    state = snapshot(job)
    expected = job.train(2)
    later = snapshot(job, {"optimizer": job.optimizer})
    with torch.no_grad():
        job.model(job.local_batch(0))
    assert_same(snapshot(job, {"optimizer": job.optimizer}), later)
    # A forward that expects a backward leaves the root gathered.
    job.model(job.local_batch(0))
    assert_same(snapshot(job, {"optimizer": job.optimizer}), later)
    job.accelerator.load_from_state_dict(state, job.targets)
    assert job.train(2) == expected


def channels_last(engine):
    accelerator = make_accelerator(engine)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Conv2d(5, 7, 3)).to(memory_format=torch.channels_last)
    weights = copy.deepcopy(dict(model.state_dict()))
    oracle = copy.deepcopy(model).to(accelerator.device)
    model = accelerator.prepare(model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), weights)

    weights = {name: torch.randn(value.shape) for name, value in weights.items()}
    accelerator.load_from_state_dict(on_main(accelerator, weights), model)
    oracle.load_state_dict(weights)
    image = torch.randn(1, 3, 6, 6, device=accelerator.device)
    torch.testing.assert_close(model(image), oracle(image))


def parts_of_a_model(engine):
    job = trained(engine)
    accelerator, state = job.accelerator, snapshot(job)["model"]
    bare = accelerator.unwrap_model(job.model)
    assert_same(accelerator.get_state_dict(bare, all_processes=True), state)
    head = accelerator.get_state_dict(bare.head, all_processes=True)
    assert_same(head, {"weight": state["head.weight"], "bias": state["head.bias"]})


def raw_dict(engine):
    job = trained(engine)
    raw = [copy.deepcopy(job.optimizer.state_dict())]
    torch.distributed.broadcast_object_list(raw)
    job.train(1)
    assert_refused(job, raw[0], job.optimizer, "one process's own `optimizer.state_dict\\(\\)`")


def uneven_counts():
    job = trained("fsdp1_flat")
    state = snapshot(job, job.optimizer)
    state["state"]["blocks.0.gate.bias"]["step"] -= 1
    assert_refused(job, state, job.optimizer, "blocks.0.gate.bias: has other slots or counts")

    del state["state"]["blocks.0.gate.bias"]
    _, warned = warnings_of(job.accelerator.load_from_state_dict, state, job.optimizer)
    assert "'blocks.0.gate.bias', have no saved optimizer state" in warned
    slots = snapshot(job, job.optimizer)["state"]["blocks.0.gate.bias"]
    assert_same(slots, {"step": torch.tensor(2.0), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)})


def adafactor(engine):
    job = Job(make_accelerator(engine), optimizer=torch.optim.Adafactor)
    call = job.accelerator.get_state_dict
    assert_raises_everywhere(NotImplementedError, "`Adafactor` keeps its state for one process's", call, job.optimizer)


def own_model_call(engine):
    job = trained(engine)
    accelerator, expected = job.accelerator, snapshot(job, job.model)
    # Accelerate's own call offloads in a way that only works from a GPU.
    state = accelerator.get_state_dict(job.model) if accelerator.device.type != "cpu" else job.model.state_dict()
    state = copy.deepcopy(state)
    job.train(1)
    accelerator.load_from_state_dict(state, job.model)
    assert_same(snapshot(job, job.model), expected)


def two_layers(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)).to(dtype)


def steps(accelerator, model, optimizer):
    losses = []
    for _ in range(2):
        loss = model(torch.ones(2, 6, device=accelerator.device)).float().square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def prepared(engine, model, **options):
    accelerator = make_accelerator(engine, fsdp={"auto_wrap_policy": None}, **options)
    return accelerator, dict(
        zip(("model", "optimizer"), accelerator.prepare(model, torch.optim.AdamW(model.parameters())))
    )


def built_in_bf16():
    """`prepare` upcasts the flat parameter, and leaves the original ones on the old memory."""
    accelerator, targets = prepared("fsdp1", two_layers(0, torch.bfloat16), mixed_precision="bf16")
    steps(accelerator, **targets)
    state, expected = accelerator.get_state_dict(targets), steps(accelerator, **targets)
    accelerator, targets = prepared("fsdp1", two_layers(1, torch.bfloat16), mixed_precision="bf16")
    accelerator.load_from_state_dict(state, targets)
    assert steps(accelerator, **targets) == expected


def wrapped_by_hand(use_orig_params):
    accelerator, oracle = make_accelerator("ddp"), two_layers(0)
    model = FSDP(
        two_layers(0), use_orig_params=use_orig_params, device_id=torch.empty(0, device=accelerator.device).device
    )
    optimizer, plain = (
        torch.optim.AdamW(model.parameters()),
        torch.optim.AdamW(oracle.to(accelerator.device).parameters()),
    )
    steps(accelerator, model, optimizer), steps(accelerator, oracle, plain)
    state = accelerator.get_state_dict({"model": model, "optimizer": optimizer}, all_processes=True)
    expected = {name: plain.state[parameter] for name, parameter in oracle.named_parameters()}
    assert_same(state["optimizer"]["state"], expected, **ROUNDING)
    assert_raises_everywhere(NotImplementedError, "Pass that model too", accelerator.get_state_dict, optimizer)


def own_dict_of_whole_parameters():
    """Each process has one whole layer, so no tensor of its dict shows that it is only a part."""
    accelerator, targets = prepared("fsdp1", two_layers(0))
    steps(accelerator, **targets)
    own = accelerator.get_state_dict(targets["optimizer"], form="sharded")
    accelerator, targets = prepared("ddp", two_layers(0))
    load = accelerator.load_from_state_dict
    assert_raises_everywhere(ValueError, "pass the list of all processes' dicts", load, own, targets["optimizer"])


def inside_summon():
    job = trained("fsdp1")
    state, load = snapshot(job), job.accelerator.load_from_state_dict
    with FSDP.summon_full_params(job.model):
        assert_raises_everywhere(RuntimeError, "Load outside it", load, state, job.targets)


class FSDP1Test(unittest.TestCase):
    @tiered(
        [(engine, case) for engine in ENGINES for case in CASES],
        quick=[("fsdp1", "bf16"), ("fsdp1_flat", "fp16_sharded")],
    )
    def test_later_losses_are_identical(self, engine, case):
        if (engine, case) == ("fsdp1_flat", "compiled"):
            self.skipTest("torch.compile needs use_orig_params=True")
        check_resumes(engine, **CASES[case])

    @tiered(ENGINES, quick=[])
    def test_state_is_that_of_plain_torch(self, engine):
        check_follows_plain_torch(engine, 3)

    @tiered(ENGINES, quick=[])
    def test_activation_checkpointing(self, engine):
        check_follows_plain_torch(engine, fsdp={"activation_checkpointing": True})

    @tiered(
        [(e, s) for e in ENGINES for s in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")],
        quick=[("fsdp1", "SHARD_GRAD_OP")],
    )
    def test_gathered_parameters_hide_nothing(self, engine, strategy):
        launch(after_evaluation, 2, engine, strategy)

    @tiered(ENGINES, quick=[])
    def test_channels_last(self, engine):
        launch(channels_last, 3, engine)

    @tiered(ENGINES, quick=[])
    def test_unwrapped_model_and_submodule(self, engine):
        launch(parts_of_a_model, 2, engine)

    @tiered(ENGINES, quick=[])
    def test_raw_optimizer_dict_is_explained(self, engine):
        launch(raw_dict, 2, engine)

    @tiered(ENGINES, quick=[])
    def test_fsdps_own_full_dict_loads(self, engine):
        launch(own_model_call, 2, engine)

    @slow
    def test_model_built_in_bf16(self):
        launch(built_in_bf16, 2)

    @tiered(ENGINES, quick=[])
    @on_accelerator
    def test_cpu_offload(self, engine):
        check_resumes(engine, fsdp={"cpu_offload": True})

    @tiered([(True,), (False,)], quick=[(False,)])
    def test_model_wrapped_by_hand(self, use_orig_params):
        launch(wrapped_by_hand, 2, use_orig_params)

    @slow
    def test_own_sharded_dict_does_not_load_half_an_optimizer(self):
        launch(own_dict_of_whole_parameters, 2)

    @slow
    def test_load_inside_summon_full_params_is_refused(self):
        launch(inside_summon, 2)

    def test_flat_parameter_has_one_step_count(self):
        launch(uneven_counts, 2)

    @tiered(ENGINES, quick=["fsdp1"])
    def test_slots_of_a_partition_are_refused(self, engine):
        launch(adafactor, 2, engine)
