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
"""Exports what real engines have saved, with the library that opens the result as the oracle."""

import json
import re
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file

from accelerate.test_utils.testing import slow
from accelerate.utils import write_state_dict

from ..harness import (
    AnonymousPeak,
    assert_same,
    configure_process,
    launch,
    make_accelerator,
    require_deepspeed,
    require_peak_memory,
    require_peft,
    require_transformers,
    temporary_folder,
    tiered,
)
from .running import checkpoint, error_of


TOKENS = torch.arange(16).view(2, 8)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True))


def logits_of(model):
    model.eval()
    with torch.no_grad():
        return model(TOKENS.to(next(model.parameters()).device)).logits.cpu()


def train_one_step(engine, model, folder, tokenizer=None):
    """Saves `checkpoint-1`, and returns the logits of the model at that step."""
    from transformers import Trainer, TrainingArguments

    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_allow_untested_optimizer": True}
    arguments = TrainingArguments(
        folder,
        deepspeed={**config, "zero_optimization": zero},
        accelerator_config={"use_configured_state": True},
        **dict(max_steps=1, per_device_train_batch_size=1, optim="sgd", learning_rate=0.01),
        **dict(report_to="none", disable_tqdm=True),
    )
    dataset = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    return logits_of(trainer.model_wrapped)


def train_distilgpt2(original, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    configure_process("zero3")
    tokenizer = AutoTokenizer.from_pretrained(original, pad_token="<|endoftext|>")
    return train_one_step("zero3", AutoModelForCausalLM.from_pretrained(original), folder, tokenizer)


def open_distilgpt2(original, saved, out, expected):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    checkpoint("export", saved, out, "--max-shard-size=100MB")
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(logits_of(model), expected, rtol=1e-4, atol=1e-3)
    assert (logits_of(AutoModelForCausalLM.from_pretrained(original)) - expected).abs().max() > 0.1
    assert "lm_head.weight" not in json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert AutoTokenizer.from_pretrained(out)("Hello world").input_ids == [15496, 995]
    assert "_states.pt" not in checkpoint("verify", saved).out
    checkpoint("diff", saved, out)


def save_state_of_llama(engine, folder):
    """In bf16, where ZeRO has masters of all but the frozen norm. FSDP's sharded files have the tied weight twice."""
    model = tiny_llama()
    accelerator = make_accelerator(engine, mixed_precision="bf16", fsdp={"state_dict_type": "SHARDED_STATE_DICT"})
    if accelerator.is_main_process:
        model.config.dtype = torch.bfloat16
        model.config.save_pretrained(folder)
    model.model.norm.requires_grad_(False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    accelerator.backward(model(TOKENS.to(accelerator.device), labels=TOKENS.to(accelerator.device)).loss)
    optimizer.step()
    accelerator.save_state(folder)
    return accelerator.get_state_dict(model, dtype=torch.float32)


def open_llama(saved, out, expected):
    from transformers import AutoModelForCausalLM

    checkpoint("export", saved, out)
    assert not torch.distributed.is_initialized()
    assert_same(dict(AutoModelForCausalLM.from_pretrained(out).state_dict()), dict(expected))
    assert load_file(out / "model.safetensors").keys() == expected.keys() - {"lm_head.weight"}


def export_without_a_note(folder):
    """Files that do not say whether they have all of their model. `from_pretrained` tells which weights they lack."""
    model = tiny_llama()
    model.save_pretrained(folder / "base")
    whole = dict(model.named_parameters())
    torch.save({name: weight for name, weight in whole.items() if "norm" not in name}, folder / "part.pt")
    model.config.save_pretrained(folder)
    assert "No config is written" in checkpoint("export", folder / "part.pt", folder / "bare").err
    assert not (folder / "bare" / "config.json").exists()
    warning = checkpoint("export", folder / "part.pt", folder / "part", "--config", folder / "base").err
    _, info = type(model).from_pretrained(folder / "part", output_loading_info=True)
    assert f"lacks {len(info['missing_keys'])} weights" in warning and repr(min(info["missing_keys"])) in warning

    # The config of a base model also goes with another head.
    for name, weights in {"whole": whole, "other head": {**whole, "score.weight": torch.ones(2, 16)}}.items():
        torch.save(weights, folder / "weights.pt")
        assert not checkpoint("export", folder / "weights.pt", folder / name, "--config", folder / "base").err
        torch.testing.assert_close(logits_of(type(model).from_pretrained(folder / name)), logits_of(model))


def export_what_only_seems_partial(folder):
    from transformers import AutoModel

    model = tiny_llama()
    model.config.tie_word_embeddings = False
    model = type(model)(model.config)
    model.save_pretrained(folder)
    torch.save(model.model.state_dict(), folder / "body.pt")
    assert not checkpoint("export", folder / "body.pt", folder / "body").err
    assert_same(dict(AutoModel.from_pretrained(folder / "body").state_dict()), dict(model.model.state_dict()))

    model.lm_head.requires_grad_(False)
    state = make_accelerator("single").get_state_dict(model, trainable_only=True)
    write_state_dict(state, folder / "marked")
    assert "No config is written" in checkpoint("export", folder / "marked", folder / "part", "--config", folder).err
    state["lm_head.weight"] = model.lm_head.weight.detach()
    write_state_dict(state, folder / "completed")
    assert not checkpoint("export", folder / "completed", folder / "whole", "--config", folder).err
    assert_same(dict(type(model).from_pretrained(folder / "whole").state_dict()), dict(model.state_dict()))


def build_no_model_that_needs_other_code():
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    from accelerate.state_dict.commands.architecture import find_gaps

    # A new release of transformers may add to these.
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    kinds = {
        path.parent.name for path in sources if re.search(rb"(get|load)_kernel\(|timm\.create", path.read_bytes())
    }
    assert kinds
    for name in [*(MODEL_MAPPING_NAMES[kind] for kind in kinds), "DetrModel", "LlavaModel"]:
        assert find_gaps({}, {"architectures": [name]}) is None, name
    llama = {**tiny_llama().config.to_dict(), "architectures": ["LlamaModel"]}
    assert "norm.weight" in find_gaps({}, llama).missing
    assert find_gaps({}, {**llama, "part": {"model_type": "rwkv"}}) is None


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, n_positions=8))


def save_shards(folder):
    """As transformers' `distributed_checkpoint=True` does. The embeddings stay whole, as under tensor parallelism."""
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, save
    from torch.distributed.fsdp import fully_shard

    accelerator, model = make_accelerator("ddp"), tiny_gpt2()
    model.config.architectures = [type(model).__name__]
    if accelerator.is_main_process:
        model.config.save_pretrained(folder)
    for block in model.transformer.h:
        fully_shard(block)
    save(model.state_dict(), storage_writer=HuggingFaceStorageWriter(str(folder), save_distributed=True))


def open_shards(shards, out):
    model = tiny_gpt2()
    assert "last of its files" not in checkpoint("verify", shards).out
    assert not checkpoint("export", shards, out / "whole").err
    assert_same(type(model).from_pretrained(out / "whole").state_dict(), model.state_dict())

    max(shards.glob("shard-*")).unlink()
    assert "shard-* files is missing" in checkpoint("verify", shards, status=1).out
    assert "shard-* files is missing" in error_of("export", shards, out / "short", status=1)

    model.config.architectures = ["NotOfTransformers"]
    model.config.save_pretrained(shards)
    assert "is the last of its files" in checkpoint("verify", shards).out
    assert "is the last of its files" in checkpoint("export", shards, out / "short").err


def base_with_more_tokens(seed, folder):
    """The new rows of its embeddings depend on `seed`. PEFT sees from the config in `folder` that they are new."""
    base = tiny_llama()
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        base.config.save_pretrained(folder)
    base.name_or_path = str(folder)
    torch.manual_seed(seed)
    base.resize_token_embeddings(40, mean_resizing=False)
    return base


def check_adapter(out, by_peft, expected, folder, is_exact):
    from peft import PeftModel

    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (out, by_peft))
    assert_same(ours if is_exact else {name: ours[name] for name in theirs}, theirs)
    assert not any("mlp.up_proj" in name and name.endswith("weight") for name in ours)
    model = PeftModel.from_pretrained(base_with_more_tokens(2, folder / "base"), out)
    torch.testing.assert_close(logits_of(model), expected)


def export_adapters(folder):
    from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model

    accelerator = make_accelerator("single")
    configs = [
        LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]),
        LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True),
        LoraConfig(target_modules=["q_proj", "lm_head"]),
        LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]),
        LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 2]),
        IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ]
    for i, config in enumerate(configs):
        model = get_peft_model(base_with_more_tokens(1, folder / "base"), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.rand_like(parameter) / 4
        expected = logits_of(model)
        model.save_pretrained(by_peft := folder / f"peft{i}")
        if i == 0:
            model.add_adapter("other", LoraConfig(target_modules=["v_proj"]))
        write_state_dict(accelerator.get_state_dict({"model": model}), run := folder / f"run{i}")
        config.save_pretrained(run)
        for source in (by_peft, run):
            checkpoint("export", source, out := source.with_suffix(".out"), "--max-shard-size=100")
            check_adapter(out, by_peft, expected, folder, is_exact=source == by_peft)
            checkpoint("diff", source, out)

    write_state_dict(get_peft_model(tiny_llama(), LoHaConfig(target_modules=["q_proj"])).state_dict(), folder / "loha")
    assert "only PEFT can write" in error_of("export", folder / "loha", folder / "out")


def export_trained_parts(folder):
    """Of a model that has its adapter from transformers, and in which more than the adapter is trained."""
    from peft import LoraConfig, PeftModel

    accelerator, model = make_accelerator("single"), tiny_llama()
    model.add_adapter(config := LoraConfig(target_modules=["q_proj"]))
    model.model.norm.requires_grad_(True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    accelerator.backward(model(TOKENS.to(accelerator.device), labels=TOKENS.to(accelerator.device)).loss)
    optimizer.step()
    accelerator.save_state(folder / "numbered")
    write_state_dict(accelerator.get_state_dict(), folder / "named")
    write_state_dict(accelerator.get_state_dict(model, trainable_only=True), folder / "trained")
    checkpoint("diff", folder / "named", folder / "numbered")
    config.save_pretrained(folder / "config")
    # The five that were trained; those and the embeddings; and all, since no file names the trained ones.
    for name, count in [("trained", 5), ("named", 7), ("numbered", len(model.state_dict()) - 1)]:
        checkpoint("export", folder / name, out := folder / f"{name}.out", "--config", folder / "config")
        assert len(load_file(out / "adapter_model.safetensors")) == count
        torch.testing.assert_close(logits_of(PeftModel.from_pretrained(tiny_llama(), out)), logits_of(model))


def train_lora(engine, folder):
    from peft import LoraConfig, get_peft_model

    configure_process(engine)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return train_one_step(engine, get_peft_model(base_with_more_tokens(1, folder / "base"), config), folder)


def open_lora(folder, out, expected):
    checkpoint("export", folder / "checkpoint-1", out)
    check_adapter(out, folder / "checkpoint-1", expected, folder, is_exact=True)


def save_large(engine, folder):
    accelerator = make_accelerator(engine)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(40)))
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    if engine == "zero3":
        accelerator.save_state(folder)
    else:
        write_state_dict(accelerator.get_state_dict(form="sharded"), folder)


def peak_of_export(saved, out):
    meter = AnonymousPeak()
    checkpoint("export", saved, out, "--max-shard-size=16MiB")
    return meter.rise()


class PretrainedTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)
        self.saved, self.out = self.folder / "saved", self.folder / "out"

    @slow
    @require_deepspeed
    @require_transformers
    def test_distilgpt2_from_a_trainer_under_zero3(self):
        from huggingface_hub import snapshot_download

        names = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        original = snapshot_download("distilbert/distilgpt2", allow_patterns=names)
        logits = launch(train_distilgpt2, 2, original, self.saved)[0]
        launch(open_distilgpt2, 1, original, self.saved / "checkpoint-1", self.out, logits)

    @tiered(["fsdp2", "zero2", "zero3"], quick=[])
    @require_transformers
    def test_save_state_opens_with_from_pretrained(self, engine):
        launch(open_llama, 1, self.saved, self.out, launch(save_state_of_llama, 2, engine, self.saved)[0])

    @slow
    @require_transformers
    def test_the_config_shows_that_weights_are_missing(self):
        launch(export_without_a_note, 1, self.folder)

    @slow
    @require_transformers
    def test_a_whole_model_keeps_its_config(self):
        launch(export_what_only_seems_partial, 1, self.folder)

    @slow
    @require_transformers
    def test_a_config_fetches_no_code(self):
        launch(build_no_model_that_needs_other_code, 1)

    @slow
    @require_transformers
    def test_the_last_shard_file_is_lost(self):
        launch(save_shards, 2, self.saved)
        launch(open_shards, 1, self.saved, self.out)

    @slow
    @require_peft
    def test_adapters_open_with_peft(self):
        launch(export_adapters, 1, self.folder)
        launch(export_trained_parts, 1, self.folder)

    @slow
    @require_deepspeed
    @require_peft
    def test_lora_from_a_trainer_under_zero2(self):
        launch(open_lora, 1, self.saved, self.out, launch(train_lora, 2, "zero2", self.saved)[0])

    @tiered(["fsdp2", "zero3"], quick=[])
    @require_peak_memory
    def test_memory_is_at_most_a_file_and_a_tensor(self, engine):
        launch(save_large, 2, engine, self.saved)
        (rise,) = launch(peak_of_export, 1, self.saved, self.out)
        assert len(list(self.out.glob("*.safetensors"))) == 10
        assert rise <= (16 + 4) << 20
