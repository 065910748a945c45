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
"""The ways in which transformers, PEFT and diffusers save a model, with their own loaders as the oracle."""

import copy
import importlib.util
import unittest

import pytest
import torch
from safetensors.torch import load_file, save_file

from accelerate import init_empty_weights
from accelerate.test_utils.testing import slow
from accelerate.utils import read_state_dict, save_fsdp_model

from ..checks import assert_raises_everywhere, warnings_of
from ..harness import ROUNDING, assert_same, change_files, launch, make_accelerator, require_peft, temporary_folder
from .other_tools import without_offloading
from .saves import refused
from .test_pretrained import TEXT, TOKENS, build, logits, prepare


def llama(seed, head="LlamaForCausalLM", **options):
    import transformers

    make_accelerator("ddp")
    torch.manual_seed(seed)
    return getattr(transformers, head)(transformers.LlamaConfig(**TEXT, pad_token_id=0, **options))


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **options})


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    return model


def load(folder, model, **options):
    """Returns the result and the warnings."""
    return warnings_of(make_accelerator("ddp").load_from_state_dict, read_state_dict(folder), model, **options)


def save_t5_with_its_own_head(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(32, 8))
    model.save_pretrained(folder)


def untie(folder):
    from transformers import T5ForConditionalGeneration as T5

    accelerator = make_accelerator("ddp")
    oracle = T5.from_pretrained(folder)
    assert oracle.lm_head.weight is not oracle.shared.weight

    def step(model):
        optimizer = torch.optim.SGD(model.eval().parameters(), lr=0.1)
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        return model.state_dict()

    expected = step(copy.deepcopy(oracle))
    for is_empty in (False, True):
        with init_empty_weights():
            empty = T5(oracle.config)
        model = empty if is_empty else T5(oracle.config)
        model.tie_weights()
        state = read_state_dict(folder) if accelerator.is_main_process or is_empty else None
        with pytest.warns(UserWarning, match="lm_head.weight: was untied from 'shared.weight'"):
            accelerator.load_from_state_dict(state, model, map_location="cpu")
        # As `prepare` may do.
        model.tie_weights()
        assert model.encoder.embed_tokens.weight is model.shared.weight
        assert_same(step(model), expected)


def refuse_to_untie(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    def assert_stays_tied(accelerator, model, state, message):
        before = accelerator.get_state_dict(model, all_processes=True)
        assert_raises_everywhere(ValueError, message, accelerator.load_from_state_dict, state, model)
        after = accelerator.get_state_dict(model, all_processes=True)
        assert after["lm_head.weight"] is after["shared.weight"]
        assert_same(after, before)

    def new_model():
        make_accelerator("ddp")
        return T5ForConditionalGeneration(T5Config.from_pretrained(folder))

    model, state, advice = new_model(), read_state_dict(folder), "before you make the optimizer and call `prepare`"
    damaged = read_state_dict(folder)
    del damaged["decoder.final_layer_norm.weight"]
    assert_stays_tied(make_accelerator("ddp"), model, damaged, "final_layer_norm.weight: is missing")
    optimizer = torch.optim.SGD(model.parameters())
    assert_stays_tied(make_accelerator("ddp"), model, state, advice)
    del optimizer
    for engine in ("ddp", "fsdp2", "zero3"):
        assert_stays_tied(*prepare(engine, new_model()), state, advice)
    # Once that advice has been followed, the files load again at any time.
    for engine in ("ddp", "zero3"):
        load(folder, model := new_model())
        accelerator, model = prepare(engine, model)
        accelerator.load_from_state_dict(state, model)
        loaded = accelerator.get_state_dict(model, all_processes=True)
        assert_same({name: loaded[name] for name in state}, state)


def untie_a_small_t5(folder):
    make_accelerator("ddp")
    change_files(save_t5_with_its_own_head, folder)
    untie(folder)
    refuse_to_untie(folder)


def base_model_under_adapters(folder):
    from peft import get_peft_model

    def wrapped(model, is_injected=False, **options):
        torch.manual_seed(5)
        config = lora(init_lora_weights=False, modules_to_save=["lm_head"]) if not options else lora(**options)
        if not is_injected:
            return get_peft_model(model, config)
        model.add_adapter(config)
        return model

    # FSDP2 cannot run a model whose tied head is among the `modules_to_save`.
    for engine, is_injected, is_tied in [("fsdp2", False, False), ("zero3", True, True)]:
        change_files((base := llama(0, tie_word_embeddings=is_tied)).save_pretrained, folder / "base")
        expected = logits(wrapped(type(base).from_pretrained(folder / "base"), is_injected))
        accelerator, model = prepare(engine, wrapped(llama(1, tie_word_embeddings=is_tied), is_injected))
        state = read_state_dict(folder / "base") if accelerator.is_main_process or is_injected else None
        result, _ = warnings_of(accelerator.load_from_state_dict, state, model)
        assert len(result.skipped_keys) == 8 and all(".lora_" in key for key in result.skipped_keys)
        assert_same(logits(model, accelerator.device), expected, **ROUNDING)

    # With anything that looks like a resume, the adapter is missing.
    base, model = llama(0, tie_word_embeddings=True), wrapped(llama(1, tie_word_embeddings=True))
    accelerator = make_accelerator("ddp")
    accelerator.prepare(base)
    accelerator.save_state(folder / "run")
    accelerator.wait_for_everyone()
    state, message = read_state_dict(folder / "base"), "(?s)lora_A.default.weight: is missing.*no adapter"
    for arguments, options in [
        (({"model": state, "step": 3}, {"model": model, "step": 0}), {}),
        ((state, model), {"trainable_only": True}),
        ((read_state_dict(folder / "run")["models"][0], model), {}),
    ]:
        assert_raises_everywhere(ValueError, message, accelerator.load_from_state_dict, *arguments, **options)
    with pytest.raises(ValueError, match="would replace .*modules_to_save.* has been trained or loaded"):
        load(folder / "base", randomized(model))
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1]}):
        with pytest.raises(ValueError, match="Load the base model first"):
            load(folder / "base", wrapped(llama(1), **options), strict=False)


def base_model_after_an_adapter(folder):
    from peft import PeftModel, get_peft_model

    def fresh(seed):
        return get_peft_model(llama(seed), lora(modules_to_save=["lm_head", "norm"]))

    change_files(llama(0).save_pretrained, folder / "base")
    change_files((trained := randomized(fresh(0))).save_pretrained, folder / "adapter")
    base, adapter, expected = read_state_dict(folder / "base"), read_state_dict(folder / "adapter"), logits(trained)
    of_base = logits(llama(0))
    message = "would replace .*lm_head.modules_to_save.* has been trained or loaded"
    for engine in ("fsdp1", "fsdp2", "zero2", "zero3"):
        # Each process builds other random weights, as in a script that sets no seed.
        accelerator, model = prepare(engine, fresh(1 + torch.distributed.get_rank()))
        warned = warnings_of(accelerator.load_from_state_dict, base, model)
        if accelerator.is_main_process:
            assert ("differed from its original" in str(warned)) == (engine == "fsdp1"), warned
        assert_same(logits(model, accelerator.device), of_base, **ROUNDING)
        for state in (base, adapter):
            warnings_of(accelerator.load_from_state_dict, state, model)
        for state in (base, base if accelerator.is_main_process else None):
            assert_raises_everywhere(ValueError, message, accelerator.load_from_state_dict, state, model, strict=False)
        assert_same(logits(model, accelerator.device), expected, **ROUNDING)

    # PEFT has loaded this one, and it differs from the original in a single element.
    model = PeftModel.from_pretrained(llama(1), folder / "adapter", is_trainable=True)
    head = model.base_model.model.lm_head
    head.modules_to_save.default.weight.data.copy_(head.original_module.weight)[-1, -1] += 1e-6
    accelerator, model = prepare("fsdp1", model)
    assert_raises_everywhere(ValueError, message, accelerator.load_from_state_dict, base, model)


def adapters_of_each_kind(folder):
    from peft import PeftModel, get_peft_model

    def adapted(seed, is_injected, **options):
        model = llama(0, "LlamaForSequenceClassification")
        torch.manual_seed(seed)
        if not is_injected:
            return randomized(get_peft_model(model, lora(modules_to_save=["score"], **options)))
        model.add_adapter(lora(modules_to_save=["score"], **options))
        return randomized(model)

    for name, saved, options in [
        ("injected", adapted(1, True), {}),
        ("no prefix", adapted(1, True), {"save_peft_format": False}),
        ("pickle", adapted(1, False), {"safe_serialization": False}),
    ]:
        saved.save_pretrained(folder / name, **options)
        for is_injected in (True, False):
            for trainable_only in (True, False):
                load(folder / name, model := adapted(2, is_injected), trainable_only=trainable_only)
                assert_same(logits(model), logits(saved))
    with pytest.raises(ValueError, match="o_proj.lora_A.default.weight: is missing"):
        load(folder / "pickle", adapted(2, False, target_modules=["q_proj", "v_proj", "o_proj"]).requires_grad_(False))

    with pytest.raises(ValueError, match="`init_lora_weights=True`, and this one has pissa"):
        load(folder / "pickle", adapted(2, False, init_lora_weights="pissa"))

    saved = adapted(1, False)
    saved.get_input_embeddings().weight.data.normal_()
    saved.save_pretrained(folder / "embeddings", save_embedding_layers=True)
    oracle = PeftModel.from_pretrained(llama(0, "LlamaForSequenceClassification"), folder / "embeddings")
    load(folder / "embeddings", model := adapted(2, False))
    assert_same(logits(model), logits(oracle))
    with pytest.raises(ValueError, match="Load it without `trainable_only=True`"):
        load(folder / "embeddings", model, trainable_only=True)

    # PEFT converts the names of this model's modules too.
    injected = build("llava")
    saved = get_peft_model(copy.deepcopy(injected), lora(init_lora_weights=False))
    injected.add_adapter(lora())
    saved.save_pretrained(folder / "llava")
    load(folder / "llava", injected)
    assert_same(logits(injected), logits(saved))


def adapters_of_fsdp(folder):
    from peft import get_peft_model

    def adapted(seed):
        model = llama(0)
        torch.manual_seed(seed)
        return randomized(get_peft_model(model, lora(modules_to_save=["lm_head"])))

    expected = logits(adapted(1))
    for engine, kind in [("fsdp2", "FULL"), ("fsdp2", "SHARDED"), ("fsdp1", "FULL"), ("fsdp1", "SHARDED")]:
        model = adapted(1)
        accelerator = make_accelerator(engine, fsdp={"state_dict_type": f"{kind}_STATE_DICT"})
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        with without_offloading():
            save_fsdp_model(
                accelerator.state.fsdp_plugin, accelerator, model, folder / engine / kind, adapter_only=True
            )
        accelerator.wait_for_everyone()
        model, state = adapted(2), read_state_dict(folder / engine / kind)
        warnings_of(make_accelerator("ddp").load_from_state_dict, state["models"][0], model)
        assert_same(logits(model), expected)


def distributed_checkpoint(folder):
    from transformers.distributed import DistributedConfig

    change_files((saved := llama(0)).save_pretrained, folder / "whole")
    sharded = type(saved).from_pretrained(folder / "whole", distributed_config=DistributedConfig(tp_size=2))
    sharded.save_pretrained(folder / "shards", distributed_checkpoint=True)
    assert len(list(folder.glob("shards/shard-*"))) == 2
    load(folder / "shards", model := llama(1))
    assert_same(model.state_dict(), saved.state_dict())
    for path in sorted(folder.glob("shards/shard-*")):
        change_files(path.rename, folder / "lost")
        refused(folder / "shards", "shard-* files is missing")
        change_files((folder / "lost").rename, path)


def unet(seed, adapter=None):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = dict(block_out_channels=[4], norm_num_groups=2, cross_attention_dim=4, attention_head_dim=2)
    model = UNet2DConditionModel(**blocks, **sizes, layers_per_block=1)
    if adapter is not None:
        model.add_adapter(lora(target_modules=["to_q", "to_out.0"], **adapter))
        torch.seed()
        randomized(model)
    return model


def vae(seed):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    return AutoencoderKL(block_out_channels=[4], norm_num_groups=2)


def folders_of_diffusers(folder):
    from diffusers import DDPMPipeline, DDPMScheduler

    for i, options in enumerate(
        [{}, {"max_shard_size": "8KB"}, {"max_shard_size": "8KB", "safe_serialization": False}]
    ):
        unet(0).half().save_pretrained(path := folder / str(i), variant="fp16", **options)
        load(path, model := unet(1))
        oracle = type(model).from_pretrained(path, variant="fp16", use_safetensors=i < 2)
        assert_same(model.state_dict(), oracle.state_dict())

    DDPMPipeline(unet(0), DDPMScheduler()).save_pretrained(folder / "pipeline")
    load(folder / "pipeline", {"unet": (model := unet(1))})
    assert_same(model.state_dict(), unet(0).state_dict())

    vae(0).save_pretrained(folder / "vae")
    weights = load_file(file := folder / "vae" / "diffusion_pytorch_model.safetensors")
    weights = {k.replace("to_q", "query").replace("to_out.0", "proj_attn"): v.clone() for k, v in weights.items()}
    save_file(weights, file)
    load(folder / "vae", model := vae(1))
    assert_same(model.state_dict(), type(model).from_pretrained(folder / "vae").state_dict())


def hooks_of_diffusers(folder):
    from diffusers import StableDiffusionPipeline
    from diffusers.training_utils import EMAModel
    from diffusers.utils import convert_state_dict_to_diffusers
    from peft.utils import get_peft_model_state_dict

    def job(*models):
        accelerator = make_accelerator("single")
        trained = [parameter for model in models for parameter in model.parameters() if parameter.requires_grad]
        *_, optimizer = accelerator.prepare(*models, torch.optim.Adam(trained))
        sum(parameter.square().sum() for parameter in trained).backward()
        optimizer.step()
        return accelerator

    def saved(name, save, *models):
        accelerator = job(*models)
        accelerator.register_save_state_pre_hook(lambda _, weights, path: (save(folder / name), weights.clear()))
        accelerator.save_state(folder / name)
        return read_state_dict(folder / name), accelerator.get_state_dict()

    def assert_resumes(state, expected, *models):
        accelerator = job(*models)
        warnings_of(accelerator.load_from_state_dict, state)
        assert_same(accelerator.get_state_dict(), expected)

    model, other = unet(0), vae(0)
    assert_resumes(*saved("one", lambda path: model.save_pretrained(path / "unet"), model), unet(1))

    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    average.save_pretrained(folder / "ema" / "unet_ema")
    # Here the model's own file stays, and the other folder is only an export.
    accelerator = job(model)
    accelerator.save_state(folder / "ema")
    model.save_pretrained(folder / "ema" / "unet")
    with pytest.raises(ValueError, match="unet_ema: is in the state, but not here"):
        accelerator.load_from_state_dict(state := read_state_dict(folder / "ema"))
    del state["unet_ema"]
    assert warnings_of(accelerator.load_from_state_dict, state)[0].skipped_keys == ["unet"]
    (folder / "ema" / "model.safetensors").unlink()
    state, expected = saved("ema", lambda path: model.save_pretrained(path / "unet"), model)
    with pytest.raises(ValueError, match="unet_ema: is in the state, but not here"):
        job(unet(1)).load_from_state_dict(state)
    assert_same(state.pop("unet_ema")["conv_in.weight"], average.shadow_params[0])
    assert_resumes(state, expected, unet(1))

    state, expected = saved(
        "two", lambda path: [other.save_pretrained(path / "vae"), model.save_pretrained(path / "unet")], other, model
    )
    with pytest.raises(ValueError, match=r"state\['models'\] = \[state.pop\('unet'\), state.pop\('vae'\)\]"):
        job(vae(1), unet(1)).load_from_state_dict(state, strict=False)
    state["models"] = [state.pop("vae"), state.pop("unet")]
    assert_resumes(state, expected, vae(1), unet(1))

    def save_lora(path):
        layers = convert_state_dict_to_diffusers(get_peft_model_state_dict(model))
        options = model.peft_config["default"].to_dict()
        StableDiffusionPipeline.save_lora_weights(path, unet_lora_layers=layers, unet_lora_adapter_metadata=options)

    for name, save in {"lora": save_lora, "adapter": lambda path: model.save_lora_adapter(path)}.items():
        state, expected = saved(name, save, model := unet(0, {}))
        assert_resumes(state, expected, unet(0, {}))
        with pytest.raises(ValueError, match="saved with `lora_alpha=8`"):
            job(unet(0, {"lora_alpha": 2})).load_from_state_dict(state)


def all_of_diffusers(folder):
    """In one launch, since the import takes most of the time."""
    folders_of_diffusers(folder)
    hooks_of_diffusers(folder)


@require_peft
class LibraryOptionsTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    def test_a_base_model_under_adapters(self):
        launch(base_model_under_adapters, 2, self.folder)

    @slow
    def test_a_base_model_does_not_reset_a_trained_module(self):
        launch(base_model_after_an_adapter, 2, self.folder)

    @slow
    def test_a_head_that_the_config_ties_and_the_files_do_not(self):
        launch(untie_a_small_t5, 2, self.folder)

    @slow
    def test_adapters_of_each_kind(self):
        launch(adapters_of_each_kind, 1, self.folder)

    @slow
    def test_adapters_that_fsdp_has_saved(self):
        launch(adapters_of_fsdp, 2, self.folder)

    @slow
    def test_a_distributed_checkpoint_of_transformers(self):
        launch(distributed_checkpoint, 2, self.folder)

    @slow
    @unittest.skipUnless(importlib.util.find_spec("diffusers"), "test requires diffusers")
    def test_diffusers(self):
        launch(all_of_diffusers, 1, self.folder)
