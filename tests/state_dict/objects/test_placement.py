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
"""Models whose weights are not ordinary tensors in their modules: on the meta device, offloaded, or odd views."""

import tempfile
import unittest
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from accelerate import cpu_offload, disk_offload, dispatch_model, init_empty_weights
from accelerate.test_utils.testing import slow

from ..checks import on_main, warnings_of
from ..harness import assert_same, assert_sharded, launch, make_accelerator, require_transformers, tiered


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.rnn, self.norm, self.head = (
            nn.Embedding(7, 3),
            nn.GRU(3, 3),
            nn.BatchNorm1d(3),
            nn.Linear(3, 7),
        )
        self.head.weight = self.embed.weight
        self.norm.running_mean.normal_()
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.eval()

    def forward(self, tokens):
        return self.head(self.norm(self.rnn(self.embed(tokens))[0])) * self.scale


TOKENS = torch.arange(5)


def offloaded():
    accelerator = make_accelerator("single")
    device_map = {"embed": "cpu", "rnn": "cpu", "norm": "disk", "head": "disk", "scale": "cpu"}

    def in_safetensors(model, folder):
        names = [name for name in model.state_dict() if name.startswith("norm")]
        save_file({name: model.state_dict()[name] for name in names}, f"{folder}/model.safetensors")
        index = {name: {"safetensors_file": f"{folder}/model.safetensors"} for name in names}
        dispatch_model(model, {**device_map, "head": "cpu"}, offload_index=index, offload_buffers=True)

    for offload in (
        lambda model, _: cpu_offload(model, "cpu"),
        lambda model, _: cpu_offload(model, "cpu", offload_buffers=True, preload_module_classes=["Net"]),
        lambda model, folder: disk_offload(model, folder, "cpu", offload_buffers=True),
        lambda model, folder: dispatch_model(model, device_map, offload_dir=folder),
        in_safetensors,
    ):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model = Net(0)
            offload(model, folder)
            files = {file: file.read_bytes() for file in Path(folder).glob("*.safetensors")}
            model(TOKENS)
            state = accelerator.get_state_dict(model, form="full")
            accelerator.load_from_state_dict(Net(1).state_dict(), model)
            assert_same(state, Net(0).state_dict())
            assert model.norm.weight.is_meta and all(file.read_bytes() == data for file, data in files.items())
            assert_same(model(TOKENS), Net(1)(TOKENS))
            assert_same(accelerator.get_state_dict(model, form="full"), Net(1).state_dict())


def from_meta():
    accelerator = make_accelerator("single")
    oracle = Net(0)
    reference = torch.optim.AdamW(oracle.parameters())

    def step(model, optimizer):
        model(TOKENS).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(oracle, reference)
    state = accelerator.get_state_dict({"model": oracle, "optimizer": reference})
    with init_empty_weights():
        model = Net(1)
    model.head.weight = model.embed.weight
    targets = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(ValueError, match="optimizer: is missing"):
        accelerator.load_from_state_dict({"model": state["model"]}, targets)
    assert all(parameter.is_meta for parameter in model.parameters())
    accelerator.load_from_state_dict(state, targets)
    step(oracle, reference), step(*targets.values())
    assert_same(model.state_dict(), oracle.state_dict())

    with init_empty_weights():
        model = Net(1)
    part = {name: value for name, value in oracle.state_dict().items() if name != "head.bias"}
    assert accelerator.load_from_state_dict(part, model, strict=False).missing_keys == ["head.bias"]
    assert [name for name, parameter in model.named_parameters() if parameter.is_meta] == ["head.bias"]

    with torch.device("meta"):
        model = Net(1)
    with pytest.raises(ValueError, match="scale: is a buffer on the meta device"):
        accelerator.load_from_state_dict(oracle.state_dict(), model, strict=False)


def what_a_meta_model_lacks():
    accelerator = make_accelerator("single")
    state = accelerator.get_state_dict(Net(0), form="full")

    def on_meta():
        with init_empty_weights():
            return Net(1)

    with pytest.warns(UserWarning, match="head.weight: is one tensor with 'embed.weight' in the state"):
        accelerator.load_from_state_dict(state, on_meta())

    del state["head.bias"]
    forgives, keeps, supplies = on_meta(), on_meta(), on_meta()
    forgives.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    keeps.register_load_state_dict_pre_hook(lambda net, saved, *_: saved.setdefault("head.bias", net.head.bias))
    supplies.register_load_state_dict_pre_hook(lambda _, saved, *__: saved.setdefault("head.bias", torch.ones(7)))
    for model in (forgives, keeps, supplies):
        model.head.weight = model.embed.weight
    for model in (forgives, keeps):
        with pytest.raises(RuntimeError, match="has given no values to 'head.bias'"):
            accelerator.load_from_state_dict(state, model)
    assert warnings_of(accelerator.load_from_state_dict, state, supplies)[1] == ""
    assert_same(dict(supplies.state_dict()), {**state, "head.bias": torch.ones(7)})


def odd_views():
    accelerator = make_accelerator("single")

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(2, 2)
        model.register_buffer("conjugate", torch.randn(3, dtype=torch.cfloat).conj())
        model.register_buffer("negative", torch.randn(3, dtype=torch.cfloat).conj().imag)
        with torch.inference_mode():
            model.register_buffer("inference", torch.randn(3))
        return model

    def values(model):
        return {name: value.resolve_conj().resolve_neg() for name, value in model.state_dict().items()}

    for form in ("full", "sharded"):
        model = build(1)
        accelerator.load_from_state_dict(accelerator.get_state_dict(build(0), form=form), model)
        assert_same(values(model), values(build(0)))

    model.register_buffer("expanded", torch.ones(1).expand(3))
    with pytest.raises(ValueError, match="nothing was loaded:\n.*expanded: is an expanded view"):
        accelerator.load_from_state_dict(model.state_dict(), model)

    first = accelerator.get_state_dict(model, out=None)
    with torch.no_grad():
        model.weight.zero_()
    assert_same(first["weight"], build(0).weight)


def llama_from_meta(engine):
    from transformers import LlamaConfig, LlamaForCausalLM

    accelerator = make_accelerator(engine)
    config = LlamaConfig(
        vocab_size=33, hidden_size=16, intermediate_size=21, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    oracle, tokens = LlamaForCausalLM(config), torch.arange(12)[None]
    with init_empty_weights():
        model = LlamaForCausalLM(config)
    if engine == "fsdp2":
        torch.distributed.fsdp.fully_shard(model.model.layers[0])
        torch.distributed.fsdp.fully_shard(model)
    accelerator.load_from_state_dict(on_main(accelerator, oracle.state_dict()), model)
    if engine == "fsdp2":
        assert_sharded(engine, model)
    tokens_here = tokens.to(accelerator.device)
    loss = model.to(accelerator.device)(tokens_here, labels=tokens_here).loss
    torch.testing.assert_close(loss.cpu(), oracle(tokens, labels=tokens).loss)


class PlacementTest(unittest.TestCase):
    def test_offloaded_weights(self):
        launch(offloaded, 1)

    def test_meta_parameters_are_materialized(self):
        launch(from_meta, 1)

    @slow
    def test_what_a_meta_model_lacks_is_not_made_up(self):
        launch(what_a_meta_model_lacks, 1)

    @slow
    def test_views_and_inference_tensors(self):
        launch(odd_views, 1)

    @tiered(["ddp", "fsdp2"], quick=[])
    @require_transformers
    def test_llama_keeps_its_real_buffers(self, engine):
        launch(llama_from_meta, 2, engine)
