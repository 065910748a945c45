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
"""Exports of small states, in the test's own process. `test_pretrained.py` has those that a library then opens."""

import json

import pytest
import torch
from safetensors.torch import load_file

from accelerate.state_dict.files.storage import LocalPath
from accelerate.state_dict.geometry.composite import Composite
from accelerate.utils import read_state_dict, write_state_dict

from ..files.saves import files_in, flip, steps, write_all
from ..harness import Model, assert_same, launch, make_accelerator
from .running import checkpoint, error_of


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exported(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def test_a_sharded_save_becomes_files_with_an_index(tmp_path):
    write_all(steps()[0], run := tmp_path / "run")
    weights, out = dict(steps()[0].full["model"]), tmp_path / "out"
    del weights["head.weight"]
    result = checkpoint("export", run, out, "--max-shard-size", "1KB")
    assert "'head.weight' is tied to 'embed.weight'" in result.out and "has no config.json" in result.err
    assert_same(exported(out), dict(weights))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights.values())
    assert index["weight_map"] == {name: file.name for file in out.glob("model-*") for name in load_file(file)}
    checkpoint("diff", run, out)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_one_dtype_in_the_weights_and_the_config(dtype, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    floats = {"master": torch.rand(4, 4), "frozen": torch.rand(4, 4).bfloat16()}
    others = {"ids": torch.arange(1000, 1003), "mask": torch.tensor([True, False])}
    write_state_dict({"models": [{"old": torch.ones(1)}]}, run / "step_1")
    write_state_dict({"models": [floats | others], "custom": [{"average": torch.ones(2)}]}, run / "step_2")

    def config(name):
        return {"model_type": "a", "torch_dtype": name, "text_config": {"model_type": "b", "dtype": name}, "size": 4}

    (run / "config.json").write_text(json.dumps(config("float16")))
    for name in ("tokenizer.json", "train.py", "arguments.json"):
        (run / name).write_text(name)
    assert not checkpoint("export", run, out, *(["--dtype", dtype] if dtype else [])).err
    dtype = dtype or "float32"
    assert_same(exported(out), {name: tensor.to(getattr(torch, dtype)) for name, tensor in floats.items()} | others)
    assert json.loads((out / "config.json").read_text()) == {**config(dtype), "dtype": dtype}
    assert contents(out).keys() == {"config.json", "tokenizer.json", "model.safetensors"}


def test_vectors_that_a_model_keeps_in_fp32(tmp_path):
    router = {"gate.e_score_correction_bias": torch.tensor([8.01, 8.02])}
    weights = {"gate.weight": torch.rand(2, 2), "norm.weight": torch.rand(2)}
    expected = {name: tensor.bfloat16() for name, tensor in weights.items()} | router
    write_state_dict({"model": weights | router, "last_epoch": 3}, tmp_path / "run")
    checkpoint("export", tmp_path / "run", tmp_path / "a", "--dtype=bfloat16")
    checkpoint("export", tmp_path / "a", tmp_path / "b")
    write_state_dict(expected, tmp_path / "run")
    checkpoint("export", tmp_path / "run", tmp_path / "c")
    for name in "abc":
        assert_same(exported(tmp_path / name), expected)


def test_a_cast_may_not_overflow(tmp_path):
    write_state_dict({"mask.weight": torch.tensor([-torch.inf, torch.nan])}, run := tmp_path / "run")
    checkpoint("export", run, tmp_path / "a", "--dtype=float16")
    write_state_dict({"weight": torch.tensor([1e5, torch.nan])}, run)
    assert "'weight' has values that are too large" in error_of("export", run, tmp_path / "b", "--dtype=float16")
    assert not contents(tmp_path / "b")


def test_the_config_of_another_folder_and_the_code_that_it_names(tmp_path):
    run, base, out = tmp_path / "run", tmp_path / "base", tmp_path / "out"
    weights = {"embed.weight": torch.rand(2, 2), "lm_head.weight": torch.rand(2, 2)}
    write_state_dict({"models": [{"w": torch.ones(1)}, weights]}, run)
    (run / "config.json").write_text("{}")
    assert "several models and one config.json" in checkpoint("export", run, tmp_path / "a", "--key=models/1").err
    config = {"tie_word_embeddings": True, "auto_map": {"AutoModel": "net.Net"}}
    wanted = {"config.json": json.dumps(config), "net.py": "from .layers import Layer", "layers.py": ""}
    wanted["additional_chat_templates/tools.jinja"] = "template"
    (base / "additional_chat_templates").mkdir(parents=True)
    for name, text in {**wanted, "train.py": ""}.items():
        (base / name).write_text(text)
    assert not checkpoint("export", run, out, "--key=models/1", "--config", base).err
    assert {name: (out / name).read_text() for name in wanted} == wanted and not (out / "train.py").exists()
    # The config asks for a tie, but the head is a weight of its own.
    assert_same(exported(out), weights)


def test_a_component_of_a_diffusers_pipeline(tmp_path):
    (unet := tmp_path / "pipeline" / "unet").mkdir(parents=True)
    (unet.parent / "model_index.json").write_text("{}")
    (unet / "config.json").write_text('{"_diffusers_version": "0.44.0"}')
    torch.save({"weight": torch.ones(2)}, unet / "diffusion_pytorch_model.bin")
    checkpoint("export", unet.parent, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"config.json", "diffusion_pytorch_model.safetensors"}


def test_quantized_weights_are_not_cast(tmp_path):
    weights = {
        "weight": torch.rand(4).to(torch.float8_e4m3fn),
        "scale": torch.rand(1),
        "bias": torch.rand(4).bfloat16(),
    }
    write_state_dict(weights, tmp_path / "run")
    assert "quantized" in error_of("export", tmp_path / "run", tmp_path / "out", "--dtype=bfloat16")
    checkpoint("export", tmp_path / "run", tmp_path / "out")
    checkpoint("diff", tmp_path / "run", tmp_path / "out")


def test_choosing_the_model(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    write_state_dict({"models": [{"g": torch.ones(1)}, {"_orig_mod.d": torch.zeros(1)}], "step": 1}, run)
    assert "several models: 'models/0', 'models/1'" in error_of("export", run, out)
    assert "It has 'models/0', 'models/1', 'step'" in error_of("export", run, out, "--key=model")
    assert "'step' is not a model's weights" in error_of("export", run, out, "--key=step")
    checkpoint("export", run, out, "--key=models/1")
    assert_same(exported(out), {"d": torch.zeros(1)})
    write_state_dict({"w": torch.ones(1), "_extra_state": {"calls": 3}}, run)
    assert "'_extra_state' is not a plain tensor" in error_of("export", run, tmp_path / "other")


def test_from_a_url_to_a_url(url):
    weights = {"weight": torch.rand(20, 30), "bias": torch.rand(300)}
    write_state_dict({"model": weights}, f"{url}/run/step_7")
    checkpoint("export", f"{url}/run", f"{url}/out", "--max-shard-size=1500", "--dtype=float16")
    assert_same(
        dict(read_state_dict(f"{url}/out", form="full")), {name: each.half() for name, each in weights.items()}
    )


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00001-of-00009.safetensors", "pytorch_model.bin", "adapter_config.json"]
)
def test_nothing_is_replaced(name, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    write_state_dict({"w": torch.ones(1)}, run)
    (run / "config.json").write_text("{}")
    out.mkdir()
    (out / name).write_text("mine")
    assert f"already has {name}" in error_of("export", run, out)
    assert "is not a folder" in error_of("export", run, out / name)
    assert "saves of a training run" in error_of("export", run, run)
    assert contents(out) == {name: b"mine"}


def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "out"
    write_state_dict({name: torch.rand(1 << 18) for name in "abc"}, run)
    (run / "config.json").write_text("{}")
    out.mkdir()
    (out / "README.md").write_text("mine")
    args = ("export", run, out, "--max-shard-size=1MB")

    flip(files_in(run)[0], 5 << 19)
    assert "checksum" in error_of(*args, status=1)
    assert contents(out) == {"README.md": b"mine"}
    flip(files_in(run)[0], 5 << 19)

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(LocalPath, "sync", interrupt)
        checkpoint(*args, status=130)
    assert contents(out) == {"README.md": b"mine"}
    checkpoint(*args)
    assert len(contents(out)) == 6


def save_without_frozen(folder):
    accelerator = make_accelerator("single")
    targets = {"model": Model(), "all_trained": torch.nn.Linear(1, 1)}
    for form in ("full", "sharded"):
        together = accelerator.get_state_dict(targets, form=form, trainable_only=True)
        alone = accelerator.get_state_dict(targets["model"], form=form, trainable_only=True)
        states = {"together": together, "alone": alone, "beside": {"model": alone, "epoch": 1}}
        for name, state in states.items():
            write_state_dict(state, run := folder / f"{name}_{form}")
            (run / "config.json").write_text("{}")
    return {
        name: weight.detach().cpu() for name, weight in targets["model"].named_parameters() if weight.requires_grad
    }


def test_a_model_without_its_frozen_weights_gets_no_config(tmp_path):
    (trained,) = launch(save_without_frozen, 1, tmp_path)
    for run in list(tmp_path.iterdir()):
        assert "trainable_only" in checkpoint("export", run, out := run.with_suffix(".out")).err
        assert contents(out).keys() == {"model.safetensors"}
        assert_same({name: exported(out)[name] for name in trained}, trained)
    assert not checkpoint("export", tmp_path / "together_sharded", tmp_path / "whole", "--key=all_trained").err


def test_a_tensor_subclass_of_a_library_that_is_not_imported(tmp_path):
    run, parts = tmp_path / "run", {"codes": torch.ones(4, dtype=torch.uint8), "scale": torch.ones(1)}
    moment = Composite("low_bit_library:Moment", (4,), (1,), torch.float32, None, parts)
    optimizer = {"state": {"w": {"exp_avg": moment}}, "param_groups": [{"params": ["w"]}]}
    write_state_dict({"model": {"w": torch.ones(4)}, "optimizer": optimizer, "packed": {"w": moment}}, run)
    assert "optimizer optimizer 2 5 8 B float32, uint8" in checkpoint("inspect", run).rows()
    checkpoint("verify", run)
    checkpoint("diff", run, run)
    assert "'w' is not a plain tensor" in error_of("export", run, tmp_path / "out", "--key=packed")
    checkpoint("export", run, tmp_path / "out")
    with pytest.raises(ValueError, match="Import `low_bit_library` first"):
        read_state_dict(run, form="full")
