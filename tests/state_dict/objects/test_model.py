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
"""A model's state on DDP, against torch's own `state_dict` and `load_state_dict`."""

import copy
import unittest
from functools import partial

import pytest
import torch
from torch import nn

from ..checks import assert_raises_everywhere, on_main
from ..harness import Model, assert_same, launch, make_accelerator


def there_and_back():
    accelerator = make_accelerator("ddp")
    get, load = accelerator.get_state_dict, accelerator.load_from_state_dict
    torch.manual_seed(0)
    plain = Model()
    expected, model = plain.state_dict(), accelerator.prepare(copy.deepcopy(plain))
    state = get(model, form="full")
    assert_same(state, expected if accelerator.is_main_process else {})
    assert_same(get(model, dtype=torch.bfloat16, all_processes=True), copy.deepcopy(plain).bfloat16().state_dict())
    assert expected.keys() - get(model, trainable_only=True, all_processes=True).keys() == {"frozen.weight"}

    other = accelerator.prepare(Model())
    before = copy.deepcopy(other.module.state_dict())
    assert_raises_everywhere(ValueError, "head.bias: has shape", load, {**expected, "head.bias": torch.ones(1)}, other)
    assert_same(other.module.state_dict(), before)
    load(state, other)
    assert_same(other.module.state_dict(), expected)


def load_code():
    """One layer gets its shape from the state, and the other renames its entries."""
    accelerator = make_accelerator("ddp")
    torch.manual_seed(0)
    state = nn.Sequential(nn.Linear(3, 4), nn.utils.weight_norm(nn.Linear(4, 2))).state_dict()
    ours, torchs = (
        nn.Sequential(nn.LazyLinear(4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))) for _ in range(2)
    )
    accelerator.load_from_state_dict(on_main(accelerator, state), ours)
    torchs.load_state_dict(state)
    assert_same(ours.state_dict(), torchs.state_dict())


def nothing_matches():
    load = partial(make_accelerator("single").load_from_state_dict, strict=False)

    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def rename(module, state, *args):
        if "net.0.bias" in state:
            state["0.bias"] = state.pop("net.0.bias")

    # Batch norm supplies its own count of batches where a state has none, which is no match.
    model, state = build(), {f"net.{name}": value for name, value in build().state_dict().items()}
    with pytest.raises(ValueError, match="No tensor of the model matches.*'net.0.weight'.*'0.weight'"):
        load(state, model)
    with pytest.raises(ValueError, match="No tensor of the model matches.*empty"):
        load({"model": {}, "epoch": 1}, {"model": model, "epoch": 0})
    with pytest.raises(ValueError) as refusal:
        load(state, model, strict=True)
    assert "strict=False" not in str(refusal.value)

    model.register_load_state_dict_pre_hook(rename)
    load(state, model)
    assert_same(model[0].bias.detach(), state["net.0.bias"])
    with pytest.raises(ValueError, match="No tensor of the model matches"):
        load({"net.0.weight": state["net.0.weight"]}, model)

    frozen = nn.Linear(2, 2)
    frozen.weight.requires_grad_(False)
    with pytest.raises(ValueError, match="No tensor of the model matches.*'weight'.*'bias'"):
        load({"weight": torch.ones(2, 2)}, frozen, trainable_only=True)
    for without_tensors in (frozen.requires_grad_(False), nn.ReLU()):
        assert load({"other": torch.ones(1)}, without_tensors, trainable_only=True).unexpected_keys == ["other"]


def one_stage_matches():
    accelerator = make_accelerator("ddp")
    load, rank = partial(accelerator.load_from_state_dict, strict=False), accelerator.process_index
    stage = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})
    for value, keyed in enumerate([False, True]):
        part = {"layer1.bias": torch.full((2,), float(value))}
        state, into = ({"stage0": {}, "stage1": part}, {f"stage{rank}": stage}) if keyed else (part, stage)
        expected = copy.deepcopy(stage)
        expected.load_state_dict(part, strict=False)
        load(on_main(accelerator, state), into)
        assert_same(stage.state_dict(), expected.state_dict())
    assert_raises_everywhere(ValueError, "No tensor of the model matches", load, {"layer2.bias": torch.ones(2)}, stage)


class ModelTest(unittest.TestCase):
    def test_there_and_back(self):
        launch(there_and_back, 2)

    def test_modules_that_adapt_while_they_load(self):
        launch(load_code, 2)

    def test_model_that_gets_no_tensor_is_refused(self):
        launch(nothing_matches, 1)

    def test_one_pipeline_stage_that_matches_is_enough(self):
        launch(one_stage_matches, 2)
