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
"""Runs the examples that hand a sharded model's weights to something else."""

import re
import unittest
from unittest import mock

import pytest
import torch

from accelerate import Accelerator

from .harness import launch, launcher_environment, require_transformers, tiered
from .scripts import run_script


TOKENS = torch.arange(100, 108)[None]


def save_tiny_gpt2(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(tokens), "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)).save_pretrained(folder)


def export(engine, environment, original, folder):
    """Returns the logits of the trained model, as it is when the script saves it."""
    save_model, logits = Accelerator.save_model, []

    def look_and_save(accelerator, model, *args, **kwargs):
        with torch.no_grad():
            model.eval()
            logits.append(model(TOKENS.to(accelerator.device)).logits.cpu())
        save_model(accelerator, model, *args, **kwargs)

    with mock.patch.object(Accelerator, "save_model", look_and_save):
        args = [f"--model={original}", f"--output={folder}", "--steps=10", "--max-shard-size=200KB"]
        run_script("export.py", engine, environment, args)
    return logits[0]


class ExportExamplesTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.folder = tmp_path

    @tiered(["fsdp2", "zero3"], quick=[])
    def test_the_generator_follows_the_trained_model(self, engine):
        environment = launcher_environment(engine, self.folder)
        output = launch(run_script, 2, "sync_generator.py", engine, environment, ["--steps=3"])[0]
        losses = re.findall(r"loss (\S+) generator (\S+)", output)
        assert len(set(losses)) == 3 and all(trained == generator for trained, generator in losses)

    @tiered(["fsdp2", "zero3"], quick=[])
    @require_transformers
    def test_exported_gpt2_opens_with_from_pretrained(self, engine):
        from transformers import AutoModelForCausalLM

        original, exported = self.folder / "original", self.folder / "exported"
        save_tiny_gpt2(original)
        logits = launch(export, 2, engine, launcher_environment(engine, self.folder), original, exported)[0]
        assert len(list(exported.glob("model-*.safetensors"))) > 1
        with torch.no_grad():
            ours, before = (
                AutoModelForCausalLM.from_pretrained(name, dtype=logits.dtype)(TOKENS).logits
                for name in (exported, original)
            )
        torch.testing.assert_close(ours, logits)
        assert (before - logits).abs().max() > 0.1
