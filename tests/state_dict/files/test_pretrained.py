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
"""The folders of transformers and PEFT, with their own loaders as the oracle."""

import unittest

import pytest
import torch
from safetensors.torch import load_file, save_file

from accelerate import init_empty_weights
from accelerate.test_utils.testing import slow
from accelerate.utils import read_state_dict
from accelerate.utils.imports import is_bnb_available

from ..harness import (
    ROUNDING,
    AnonymousPeak,
    assert_same,
    assert_sharded,
    change_files,
    launch,
    make_accelerator,
    require_peak_memory,
    require_peft,
    require_transformers,
    temporary_folder,
    tiered,
)


TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(**SIZES, num_key_value_heads=2)


def build(name):
    import transformers as T

    if name == "mixtral":
        # More than ten, which sort otherwise as strings.
        return T.MixtralForCausalLM(T.MixtralConfig(**TEXT, num_local_experts=11))
    if name == "qwen3_moe":
        config = T.Qwen3MoeConfig(**TEXT, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8)
        return T.Qwen3MoeForCausalLM(config)
    if name == "llava":
        vision = T.CLIPVisionConfig(**SIZES, image_size=8, patch_size=8)
        config = T.LlavaConfig(vision_config=vision, text_config=T.LlamaConfig(**TEXT), image_token_index=9)
        config.image_seq_length = 1
        return T.LlavaForConditionalGeneration(config)
    if name == "nomic_bert":
        # Its conversion splits one saved tensor into three.
        return T.NomicBertForMaskedLM(T.NomicBertConfig(**SIZES))
    return T.GPT2LMHeadModel(T.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, n_positions=8))


def export(name, folder):
    torch.manual_seed(0)
    build(name).save_pretrained(folder, max_shard_size="1GB" if name == "gpt2" else "20KB")
    if name == "gpt2":
        # As the Hub has it: the base model's names, and masks that are no longer buffers.
        weights = {k.removeprefix("transformer."): v for k, v in load_file(folder / "model.safetensors").items()}
        save_file({**weights, "h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "model.safetensors")


def logits(model, device="cpu"):
    is_llava = getattr(model, "module", model).config.model_type == "llava"
    images = {"pixel_values": torch.linspace(0, 1, 192, device=device).view(1, 3, 8, 8)} if is_llava else {}
    model.eval()
    with torch.no_grad():
        return model(input_ids=TOKENS.to(device), **images).logits


def prepare(engine, model):
    accelerator = make_accelerator(engine)
    model, _ = accelerator.prepare(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad]))
    if engine != "ddp":
        assert_sharded(engine, model)
    return accelerator, model


def assert_loads(engines, cls, folder):
    # Under ZeRO-3 `from_pretrained` would partition the model, so this goes first.
    make_accelerator("ddp")
    oracle = cls.from_pretrained(folder, dtype=torch.float32)
    expected = logits(oracle)
    for engine in engines:
        for only_main in (False, True):
            make_accelerator("ddp")
            if engine == "fsdp2":
                with init_empty_weights():
                    model = cls(oracle.config)
                model.tie_weights()
            else:
                model = cls(oracle.config)
            accelerator, model = prepare(engine, model)
            state = read_state_dict(folder) if accelerator.is_main_process or not only_main else None
            result = accelerator.load_from_state_dict(state, model)
            assert all(key.endswith("attn.bias") for key in result.skipped_keys)
            assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())
            assert_same(logits(model, accelerator.device), expected, **ROUNDING)


def load_models(engines, names, folder):
    for name in names:
        make_accelerator("ddp")
        change_files(export, name, folder / name)
        model = build(name)
        assert read_state_dict(folder / name).keys() - model.state_dict().keys(), f"{name} needs no conversion"
        assert_loads(engines, type(model), folder / name)


def load_distilgpt2(folder):
    from transformers import GPT2LMHeadModel

    assert_loads(["fsdp2", "zero3"], GPT2LMHeadModel, folder)


def refusals(folder):
    accelerator = make_accelerator("single")
    model = build("mixtral")
    model.save_pretrained(folder)
    weights, expert = load_file(folder / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.3"
    weights = {key: tensor.clone() for key, tensor in weights.items()}
    model = build("mixtral")
    before = accelerator.get_state_dict(model, form="full")
    for damaged, message in [
        ({k: v for k, v in weights.items() if expert not in k}, r"gate_up_proj: has shape \(10,"),
        ({k: v for k, v in weights.items() if k != f"{expert}.w1.weight"}, "cannot be joined"),
        ({k: v for k, v in weights.items() if k != "lm_head.weight"}, "lm_head.weight: is missing"),
        ({**weights, "stray": torch.ones(1)}, "stray: is in the state, but not here"),
        ({**weights, "model.layers.0.mlp.gate.weight": torch.ones(11, 16)}, "both stand for"),
    ]:
        save_file(damaged, folder / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            accelerator.load_from_state_dict(read_state_dict(folder), model)
        assert_same(model.state_dict(), before)

    save_file({k: v for k, v in weights.items() if k != "lm_head.weight"}, folder / "model.safetensors")
    model._keys_to_ignore_on_load_missing = {"lm_head"}
    with pytest.warns(UserWarning, match="does not save them"):
        assert accelerator.load_from_state_dict(read_state_dict(folder), model).skipped_keys == ["lm_head.weight"]


def load_adapters(engines, names, folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    def base(name):
        make_accelerator("ddp")
        torch.manual_seed(0)
        return build(name)

    def adapted(name, seed, **others):
        model = base(name)
        torch.manual_seed(seed)
        options = dict(r=2, lora_alpha=4, init_lora_weights=False, modules_to_save=["lm_head"], use_dora=True)
        options.update(others)
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], **options), "mine")
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data.normal_(std=0.2)
        return model

    for name in names:
        change_files(adapted(name, 1).save_pretrained, folder / name)
        path = folder / name / "mine"
        expected = logits(PeftModel.from_pretrained(base(name), path))
        for engine in engines:
            accelerator, model = prepare(engine, adapted(name, 2))
            state = read_state_dict(path) if accelerator.is_main_process or engine == "fsdp2" else None
            accelerator.load_from_state_dict(state, model, trainable_only=True)
            assert_same(logits(model, accelerator.device), expected, **ROUNDING)
    for option, value in {"lora_alpha": 8, "alpha_pattern": {"q_proj": 8}}.items():
        model = adapted(name, 2, **{option: value})
        with pytest.raises(ValueError, match=f"saved with `{option}="):
            make_accelerator("ddp").load_from_state_dict(read_state_dict(path), model, trainable_only=True)


def load_saved_by_a_hook(folder):
    accelerator = make_accelerator("single")
    accelerator.register_save_state_pre_hook(
        lambda models, weights, path: (models[0].save_pretrained(path), weights.clear())
    )
    saved = accelerator.prepare(build("mixtral"))
    accelerator.save_state(folder)
    accelerator = make_accelerator("single")
    model = accelerator.prepare(build("mixtral"))
    accelerator.load_from_state_dict(read_state_dict(folder))
    assert_same(model.state_dict(), saved.state_dict())


def load_quantized(folder):
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    def quantized(seed, options):
        torch.manual_seed(seed)
        LlamaForCausalLM(config).save_pretrained(folder / f"plain{seed}")
        quantization = BitsAndBytesConfig(**options)
        return LlamaForCausalLM.from_pretrained(folder / f"plain{seed}", quantization_config=quantization)

    config = LlamaConfig(**{**TEXT, "hidden_size": 64, "intermediate_size": 64})
    load = make_accelerator("single").load_from_state_dict
    nf4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    for options in (nf4, dict(load_in_8bit=True)):
        quantized(0, options).save_pretrained(path := folder / "quantized")
        model = quantized(1, options)
        load(read_state_dict(path), model)
        assert_same(logits(model), logits(LlamaForCausalLM.from_pretrained(path)))
        for source, target in [(path, LlamaForCausalLM(config)), (folder / "plain0", model)]:
            with pytest.raises(ValueError, match="q_proj.weight"):
                load(read_state_dict(source), target, strict=False)


def load_large_and_empty(folder):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**{**TEXT, "hidden_size": 512, "intermediate_size": 4096})
    make_accelerator("ddp")
    change_files(lambda: MixtralForCausalLM(config).save_pretrained(folder))
    with init_empty_weights():
        model = MixtralForCausalLM(config)
    total = sum(parameter.nbytes for parameter in model.parameters())
    accelerator, model = prepare("fsdp2", model)
    peak = AnonymousPeak()
    accelerator.load_from_state_dict(read_state_dict(folder), model)
    assert total > 384 << 20 and peak.rise() < total // 2 + (96 << 20)
    last = read_state_dict(folder)["model.layers.1.block_sparse_moe.experts.7.w3.weight"]
    assert torch.equal(model.model.layers[1].mlp.experts.gate_up_proj.full_tensor()[7, 4096:].cpu(), last)


@require_transformers
class PretrainedTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    def test_fused_experts(self):
        launch(load_models, 2, ["fsdp2"], ["mixtral"], self.folder)

    @slow
    def test_models(self):
        names = ["mixtral", "qwen3_moe", "llava", "gpt2"]
        launch(load_models, 2, ["fsdp2", "zero3"], names, self.folder)
        # `prepare` fails on this one under FSDP2.
        launch(load_models, 2, ["zero3"], ["nomic_bert"], self.folder)

    @slow
    def test_distilgpt2(self):
        from huggingface_hub import snapshot_download

        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
        launch(load_distilgpt2, 2, folder)

    @slow
    def test_what_does_not_fit(self):
        launch(refusals, 1, self.folder)

    @slow
    def test_a_model_that_a_hook_of_save_state_has_saved(self):
        launch(load_saved_by_a_hook, 1, self.folder)

    @slow
    @unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
    def test_quantized_folders(self):
        launch(load_quantized, 1, self.folder)

    @tiered([("zero3", "llava"), ("fsdp2", "mixtral")], quick=[("zero3", "llava")])
    @require_peft
    def test_adapter(self, engine, name):
        launch(load_adapters, 2, [engine], [name], self.folder)

    @slow
    @require_peak_memory
    def test_no_process_holds_the_whole(self):
        launch(load_large_and_empty, 2, self.folder)
