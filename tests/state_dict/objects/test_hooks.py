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
"""Users' state-dict hooks and extra state, on each way of holding parameters."""

import unittest

import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ..checks import assert_raises_everywhere, assert_refused, on_main, snapshot, trained
from ..harness import assert_same, launch, make_accelerator, tiered


FLAT = ["fsdp1", "fsdp1_flat", "zero3"]
ENGINES = ["ddp", "fsdp2", *FLAT, "zero2"]


def head_of(job):
    return job.accelerator.unwrap_model(job.model).head


def renaming(engine):
    job = trained(engine)
    expected, calls = snapshot(job, job.model), []

    def rename(module, state, prefix, metadata):
        state[f"{prefix}shift"] = state.pop(f"{prefix}bias")

    def restore(module, state, prefix, *args):
        state[f"{prefix}bias"] = state.pop(f"{prefix}shift") * 2

    head = head_of(job)
    handles = [
        head.register_state_dict_pre_hook(lambda *args: calls.append("before get")),
        head.register_state_dict_post_hook(rename),
        head.register_load_state_dict_pre_hook(restore),
        head.register_load_state_dict_post_hook(lambda module, keys: calls.append(keys.missing_keys)),
    ]
    state = snapshot(job, job.model)
    assert calls == ["before get"] and "head.bias" not in state
    assert_same(state["head.shift"], expected["head.bias"])

    job.train(1)
    assert_refused(job, expected, job.model, "head.shift: is missing")
    assert [] not in calls, "Keys are checked before load hooks run"
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.model)
    assert calls[-1] == []
    for handle in handles:
        handle.remove()
    assert_same(snapshot(job, job.model), {**expected, "head.bias": expected["head.bias"] * 2})


def hook_keeps_a_weight(engine):
    job = trained(engine)
    state = snapshot(job, job.model)
    job.train(1)
    kept = snapshot(job, job.model)["head.bias"]
    head_of(job).register_load_state_dict_pre_hook(lambda module, state, prefix, *args: state.pop(f"{prefix}bias"))
    job.accelerator.load_from_state_dict(state, job.model)
    assert_same(snapshot(job, job.model), {**state, "head.bias": kept})


def converting(engine):
    job = trained(engine)
    expected = snapshot(job, job.model)

    def negate(module, state, prefix, *args):
        state[f"{prefix}bias"] = -state[f"{prefix}bias"]

    head = head_of(job)
    handles = [
        head.register_state_dict_post_hook(lambda *args: negate(*args)),
        head.register_load_state_dict_pre_hook(negate),
    ]
    if engine in FLAT:
        assert_raises_everywhere(NotImplementedError, "head.bias: a state-dict hook computes", snapshot, job)
        return
    state = snapshot(job, job.model)
    assert_same(state["head.bias"], -expected["head.bias"])
    job.train(1)
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.model)
    for handle in handles:
        handle.remove()
    assert_same(snapshot(job, job.model), expected)


class WithExtras(nn.Linear):
    def __init__(self, seen):
        super().__init__(3, 3)
        self.norm = nn.BatchNorm1d(3)
        self.seen = seen

    def get_extra_state(self):
        return {"seen": self.seen, "count": len(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def extra_state(engine):
    accelerator = make_accelerator(engine)
    source = WithExtras(torch.arange(4))
    source.norm(torch.randn(4, 3))
    state = [source.state_dict()]
    torch.distributed.broadcast_object_list(state)
    model = WithExtras(torch.arange(1))
    if engine.startswith("zero"):
        model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    else:
        model = accelerator.prepare(model)
    accelerator.load_from_state_dict(on_main(accelerator, state[0]), model)
    assert_same(accelerator.unwrap_model(model).seen, torch.arange(4))
    assert_same(accelerator.get_state_dict(model, all_processes=True), state[0])


class Overriding(nn.Linear):
    temperature = 1.0

    def state_dict(self, *args, **kwargs):
        return {**super().state_dict(*args, **kwargs), "temperature": self.temperature}

    def load_state_dict(self, state):
        self.temperature = state.pop("temperature")
        super().load_state_dict(state)


def overridden_methods(engine, compile):
    def build(temperature):
        accelerator = make_accelerator(engine, compile=compile)
        torch.manual_seed(int(temperature))
        inner = Overriding(3, 5)
        inner.temperature = temperature
        weights = {name: parameter.detach().clone() for name, parameter in inner.named_parameters()}
        model, _ = accelerator.prepare(inner, torch.optim.AdamW(inner.parameters()))
        return accelerator, model, inner, {**weights, "temperature": temperature}

    accelerator, model, _, expected = build(0.25)
    state = accelerator.get_state_dict(model, all_processes=True)
    assert_same(state, expected)
    accelerator, model, inner, _ = build(2.0)
    accelerator.load_from_state_dict(on_main(accelerator, state), model)
    assert inner.temperature == 0.25
    assert_same(accelerator.get_state_dict(model, all_processes=True), expected)


def optimizer_hooks(engine):
    job = trained(engine)
    optimizer, seen = job.optimizer.optimizer, []
    optimizer.register_state_dict_post_hook(lambda optimizer, state: {**state, "note": torch.arange(3)})
    optimizer.register_load_state_dict_pre_hook(lambda optimizer, state: seen.append(state["note"].tolist()))
    optimizer.register_load_state_dict_post_hook(lambda optimizer: seen.append("loaded"))
    job.accelerator.load_from_state_dict(job.accelerator.get_state_dict(job.optimizer), job.optimizer)
    assert seen == [[0, 1, 2], "loaded"]


def directory_hooks():
    job = trained("ddp")
    calls = []
    job.accelerator.register_save_state_pre_hook(lambda *args: calls.append("save"))
    job.accelerator.register_load_state_pre_hook(lambda *args: calls.append("load"))
    job.accelerator.load_from_state_dict(job.accelerator.get_state_dict())
    assert calls == []


class HooksTest(unittest.TestCase):
    @tiered(ENGINES, quick=["fsdp1"])
    def test_hooks_that_rename(self, engine):
        launch(renaming, 2, engine)

    @tiered(ENGINES, quick=[])
    def test_hook_that_keeps_a_weight(self, engine):
        launch(hook_keeps_a_weight, 2, engine)

    @tiered(ENGINES, quick=["fsdp2"])
    def test_hooks_that_convert(self, engine):
        launch(converting, 2, engine)

    @tiered(ENGINES, quick=["zero3"])
    def test_extra_state(self, engine):
        launch(extra_state, 2, engine)

    @tiered(["ddp", "fsdp2", "fsdp1"], quick=["fsdp1"])
    def test_optimizer_hooks(self, engine):
        launch(optimizer_hooks, 2, engine)

    @tiered([("ddp", True), *((engine, False) for engine in ENGINES if engine != "fsdp1_flat")], quick=[])
    def test_models_own_methods_run_inside_wrappers(self, engine, compile):
        launch(overridden_methods, 2, engine, compile)

    @slow
    def test_save_states_hooks_do_not_run(self):
        launch(directory_hooks, 2)
