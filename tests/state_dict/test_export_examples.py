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


MODEL = "openai-community/gpt2"
TOKENS = torch.arange(100, 108)[None]


def export(engine, environment, folder):
    """Returns the logits of the trained model, as it is when the script saves it."""
    save_model, logits = Accelerator.save_model, []

    def look_and_save(accelerator, model, *args, **kwargs):
        with torch.no_grad():
            model.eval()
            logits.append(model(TOKENS.to(accelerator.device)).logits.cpu())
        save_model(accelerator, model, *args, **kwargs)

    with mock.patch.object(Accelerator, "save_model", look_and_save):
        run_script("export.py", engine, environment, [f"--model={MODEL}", f"--output={folder}"])
    return logits[0]


class ExportExamplesTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.folder = tmp_path

    @tiered(["fsdp2", "zero3"], quick=["zero3"])
    def test_the_generator_follows_the_trained_model(self, engine):
        environment = launcher_environment(engine, self.folder)
        output = launch(run_script, 2, "sync_generator.py", engine, environment, ["--steps=3"])[0]
        losses = re.findall(r"loss (\S+) generator (\S+)", output)
        assert len(set(losses)) == 3 and all(trained == generator for trained, generator in losses)

    @tiered(["fsdp2", "zero3"], quick=[])
    @require_transformers
    @pytest.mark.time_limit(900)
    def test_exported_gpt2_opens_with_from_pretrained(self, engine):
        from transformers import AutoModelForCausalLM

        exported = self.folder / "exported"
        logits = launch(export, 2, engine, launcher_environment(engine, self.folder), exported, timeout=600)[0]
        assert len(list(exported.glob("model-*.safetensors"))) > 1
        with torch.no_grad():
            ours, before = (
                AutoModelForCausalLM.from_pretrained(name, dtype=logits.dtype)(TOKENS).logits
                for name in (exported, MODEL)
            )
        torch.testing.assert_close(ours, logits)
        assert (before - logits).abs().max() > 0.1
