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
"""Models of transformers and PEFT, saved as their users save them."""

import tempfile
import unittest

import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import RNGState, set_seed

from ...harness import (
    assert_same,
    global_batch,
    launch,
    make_accelerator,
    require_deepspeed,
    require_peft,
    require_transformers,
    tiered,
)
from .setups import GATHER_ON_SAVE


def language_model(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    set_seed(seed)
    config = GPT2Config(vocab_size=11, n_positions=8, n_embd=6, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def train_language_model(accelerator, model, scheduler, steps):
    model.train()
    losses = []
    for step in steps:
        tokens = global_batch(step).tensor_split(2)[accelerator.process_index].to(accelerator.device)
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        scheduler.step()
        losses.append(loss.item())
    return losses


def prepare_language_model(accelerator, model):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))
    rest = {"optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler, "rng": RNGState()}
    return model, {**rest, "epoch": 0, "step": 0}


def save_pretrained(engine, directory):
    accelerator = make_accelerator(engine, "fp16", deepspeed={"zero_optimization": GATHER_ON_SAVE})
    model, rest = prepare_language_model(accelerator, language_model(0))
    train_language_model(accelerator, model, rest["scheduler"], range(4))
    weights = accelerator.get_state_dict(model)
    state = accelerator.get_state_dict({**rest, "epoch": 1, "step": 4})
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(directory, state_dict=weights)
        torch.save(state, f"{directory}/rest.pt")
    losses = train_language_model(accelerator, model, rest["scheduler"], range(4, 9))
    return losses, accelerator.get_state_dict(model, form="full")


def resume_pretrained(engine, directory, order):
    from safetensors.torch import load_file

    accelerator = make_accelerator(engine, "fp16")
    model = language_model(1)
    if order != "model, optimizer":
        model = type(model).from_pretrained(directory)
    model, rest = prepare_language_model(accelerator, model)
    weights = {name: tensor.half() for name, tensor in load_file(f"{directory}/model.safetensors").items()}
    for part in order.split(", "):
        if part == "model":
            accelerator.load_from_state_dict(weights, model)
        elif part == "optimizer":
            result = accelerator.load_from_state_dict(torch.load(f"{directory}/rest.pt", weights_only=True), rest)
            assert result.values == {"epoch": 1, "step": 4} and not result.skipped_keys
    losses = train_language_model(accelerator, model, rest["scheduler"], range(4, 9))
    return losses, accelerator.get_state_dict(model, form="full")


def lora(state=None):
    from peft import LoraConfig, get_peft_model

    accelerator = make_accelerator("zero3", "bf16")
    base = language_model(0)
    torch.manual_seed(state is None)
    model = get_peft_model(base, LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
    adapters = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    model, rest = prepare_language_model(accelerator, model)
    targets = {"model": model, **rest}
    if state is None:
        train_language_model(accelerator, model, rest["scheduler"], range(3))
        state = accelerator.get_state_dict(targets, trainable_only=True, all_processes=True)
        assert list(state["model"]) == adapters == list(state["optimizer"]["state"])
    else:
        accelerator.load_from_state_dict(state, targets, trainable_only=True)
    return state, train_language_model(accelerator, model, rest["scheduler"], range(3, 6))


@require_deepspeed
@require_transformers
class TransformersTest(unittest.TestCase):
    @tiered(["zero2", "zero3"], quick=[])
    def test_fp16_with_save_pretrained_and_a_file_of_ones_own(self, engine):
        with tempfile.TemporaryDirectory() as directory:
            expected = launch(save_pretrained, 2, engine, directory)
            for order in ("from_pretrained, optimizer", "model, optimizer", "from_pretrained, optimizer, model"):
                assert_same(launch(resume_pretrained, 2, engine, directory, order), expected, path=order)

    @slow
    @require_peft
    def test_lora_adapters_alone_resume_on_zero3(self):
        expected = launch(lora, 2)
        assert_same(launch(lora, 2, expected[0][0]), expected)
