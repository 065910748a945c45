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
"""Runs the code blocks of the guide, and checks that a run resumed by them goes on as if it had not stopped."""

import contextlib
import functools
import os
import re
import shutil
import unittest
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch.utils.data import DataLoader

from accelerate.test_utils.testing import slow
from accelerate.utils import is_bnb_available, read_state_dict, set_seed, write_state_dict

from . import changes
from .harness import (
    ROUNDING,
    Model,
    PlainJob,
    assert_same,
    assert_sharded,
    change_files,
    configure_process,
    global_batch,
    launch,
    launcher_environment,
    make_accelerator,
    require_peft,
    require_transformers,
    temporary_folder,
    tiered,
)
from .harness.job import WIDTH
from .trainer import jobs as trainer_jobs


GUIDE = Path(__file__).parents[2] / "docs" / "source" / "usage_guides" / "state_dict.md"
OWN_KEYS = "Choose what is saved"
LORA = "Save only LoRA or QLoRA adapters"
TRAINER = "Use the `Trainer` of transformers"
OTHER_SETUP = "Change the engine or the number of processes"


def code_blocks(page):
    """The Python blocks of a Markdown page, by the heading that they are under."""
    blocks, title = defaultdict(list), None
    pattern = r"^```(\w*)\n(.*?)^```|^#+ ([^\n]+)"
    for language, code, heading in re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
        title = heading or title
        if language == "python":
            blocks[title].append(code)
    return dict(blocks)


BLOCKS = code_blocks(GUIDE)


class Script:
    """The script around the guide's code. On two processes an epoch has four batches."""

    def __init__(self, engine, seed, accelerator=None, model=None, batch_size=3, prepare=True):
        set_seed(seed)
        model = model or Model(dropout=0.1)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.accelerator = accelerator or make_accelerator(engine)
        self.losses = []
        objects = {
            "model": model,
            "optimizer": torch.optim.AdamW(trained, lr=0.02),
            "dataloader": DataLoader(global_batch(0), batch_size=batch_size, shuffle=True),
        }
        self.names = {"accelerator": self.accelerator, "train_step": self.step, **objects}
        self.names |= {each.__name__: each for each in (contextlib, torch, read_state_dict, write_state_dict)}
        if prepare:
            self.names.update(zip(objects, self.accelerator.prepare(*objects.values())))
            if engine not in ("single", "ddp"):
                assert_sharded(engine, self["model"])
            self.run(BLOCKS[OWN_KEYS][0], scheduler=None)
        set_seed(seed, device_specific=True)

    def __getitem__(self, name):
        return self.names[name]

    def run(self, code, **names):
        self.names.update(names)
        exec(compile(code, GUIDE.name, "exec"), self.names)
        self.accelerator.wait_for_everyone()
        return self

    def step(self, batch):
        loss = self["model"](batch)
        self.accelerator.backward(loss)
        self["optimizer"].step()
        self["optimizer"].zero_grad()
        if "ema" in self.names:
            self["ema"].update(self["model"])
        self.losses.append(self.accelerator.reduce(loss.detach(), "mean").item())

    def finish_epoch(self):
        """Returns the losses of the rest of this epoch."""
        self.losses = []
        for batch in self["dataloader"]:
            self.step(batch)
        return self.losses

    def save_in_mid_epoch(self, code, **names):
        """Runs `code` after the second batch, and returns the losses of the later ones."""
        for batch in self["dataloader"]:
            self.step(batch)
            if len(self.losses) == 2:
                self.run(code, **names)
        assert len(self.losses) == 4
        return self.losses[2:]


def ten_lines(engine, code):
    def losses(seed, num_epochs, save_every):
        return Script(engine, seed, prepare=False).run(code, num_epochs=num_epochs, save_every=save_every).losses

    expected = losses(seed=0, num_epochs=2, save_every=100)
    assert len(expected) == 8 and not os.path.exists("checkpoint")
    # Its last save is one batch before the end of the epoch.
    assert losses(seed=0, num_epochs=1, save_every=3) == expected[:4]
    assert losses(seed=1, num_epochs=2, save_every=100) == expected[3:]
    # The count goes on across epochs.
    assert losses(seed=1, num_epochs=2, save_every=6) == expected[3:]
    assert losses(seed=2, num_epochs=2, save_every=100) == expected[6:]


def checkpointer(engine, code):
    # `prepare` draws the seed of the shuffle, so here too it comes after the script's own seeding.
    whole = Script(engine, 0, prepare=False)
    whole.run("model, optimizer, dataloader = accelerator.prepare(model, optimizer, dataloader)")
    expected = whole.finish_epoch() + whole.finish_epoch()

    def fail_in_the_eighth(batch):
        script.step(batch)
        assert len(script.losses) < 8, "Pre-empted"

    script = Script(engine, 0, prepare=False)
    with pytest.raises(AssertionError, match="Pre-empted"):
        script.run(code, num_epochs=2, save_every=3, train_step=fail_in_the_eighth)
    assert Script(engine, 1, prepare=False).run(code, num_epochs=2, save_every=3).losses == expected[6:]


def own_keys(engine, _targets, save, load):
    assert Script(engine, 0).run(load)["step"] == 0
    expected = Script(engine, 0).save_in_mid_epoch(save, step=2)
    script = Script(engine, 1).run(load)
    assert (script["step"], script.finish_epoch()) == (2, expected)


def save_and_load(engine, save, *loads):
    expected = Script(engine, 0).save_in_mid_epoch(save)
    for load in loads:
        assert Script(engine, 1).run(load).finish_epoch() == expected


def pretrained(engine, load):
    script = Script(engine, 1)
    set_seed(0)
    model = Model()
    if script.accelerator.is_main_process:
        os.mkdir("pretrained")
        save_model(model, "pretrained/model.safetensors")
    script.accelerator.wait_for_everyone()
    assert_same(script.run(load).accelerator.get_state_dict(script["model"], all_processes=True), model.state_dict())


def background(engine, code):
    # The state of the second save is written over that of the first.
    script = Script(engine, 0).run(code, save_every=2)
    expected = script.finish_epoch()
    script = Script(engine, 1)
    script.accelerator.load_from_state_dict(read_state_dict("checkpoint"), script["targets"])
    # That save was made on an epoch's last batch, so that epoch has nothing left.
    assert script.finish_epoch() == []
    assert script.finish_epoch() == expected


def lora(engine, quantized, save, load):
    from peft import LoraConfig, get_peft_model

    def script(seed):
        set_seed(0)
        base = Model(dropout=0.1)
        for block in base.blocks if quantized else ():
            from bitsandbytes.nn import Linear4bit

            # Moving a layer is what quantizes it.
            block.mlp[0] = Linear4bit(WIDTH, 16, quant_type="nf4", quant_storage=torch.float32).to("cpu")
            block.mlp[3], base.is_loaded_in_4bit = torch.nn.Linear(16, WIDTH), True
        set_seed(seed)
        return Script(engine, seed, model=get_peft_model(base, LoraConfig(r=2, target_modules=["mlp.0"])))

    expected = script(0).save_in_mid_epoch(save)
    assert script(1).run(load).finish_epoch() == expected
    weights = [name for name in read_state_dict("adapters")["model"] if name.endswith("weight")]
    assert len(weights) == 4 and all(".lora_" in name for name in weights)


def export(engine, code):
    Script(engine, 0).run(code)
    set_seed(0)
    assert_same(torch.load("weights.pt", weights_only=True), Model().bfloat16().state_dict())


def stream(engine, save, follow):
    set_seed(0)
    expected, generator = Model().state_dict(), Model()
    Script(engine, 0).run(save + follow, generator=generator)
    assert_same(generator.state_dict(), expected)
    assert_same(load_file("exported/model.safetensors")["embed.weight"], expected["embed.weight"])


def ema(engine, define, swap):
    def weights(script):
        return script.accelerator.get_state_dict(script["model"], all_processes=True, trainable_only=True)

    _, save, load = BLOCKS[OWN_KEYS]
    first = Script(engine, 0).run(define)
    # The oracle is plain arithmetic on a snapshot of the weights after each step.
    history = [weights(first)]
    for batch in first["dataloader"]:
        first.step(batch)
        history.append(weights(first))
        if len(first.losses) == 2:
            first.run(save, step=2)
    averages = first["ema"].averages
    for name in ("embed.weight", "head.weight", "blocks.1.gate.bias"):
        expected = functools.reduce(lambda average, now: 0.99 * average + 0.01 * now, (each[name] for each in history))
        assert_same(averages[name], expected, **ROUNDING)
        assert not torch.equal(averages[name], history[0][name])

    second = Script(engine, 1).run(define).run(load)
    second.finish_epoch()
    assert_same(second["ema"].averages, averages)
    expected = second.finish_epoch()
    first = Script(engine, 0).run(define)
    first.finish_epoch()
    assert first.run(swap, evaluate=lambda _: assert_same(weights(first), averages)).finish_epoch() == expected

    moved = Script("fsdp2" if engine == "ddp" else "ddp", 1).run(define).run(load)
    moved.finish_epoch()
    assert_same(moved["ema"].averages, averages, **ROUNDING)


def with_trainer(code):
    stopped = trainer_jobs.make_trainer("ddp", "output", mixin=False)
    expected = trainer_jobs.train(stopped)
    change_files(shutil.rmtree, f"output/checkpoint-{trainer_jobs.STEPS}")
    names = {"model": trainer_jobs.llama(), "arguments": stopped.args, "dataset": trainer_jobs.samples()}
    exec(code, names)
    assert trainer_jobs.losses(names["trainer"]) == expected


def from_save_state(engine, load):
    script = Script(engine, 0)
    script.finish_epoch()
    script.accelerator.save_state("old_checkpoint")
    expected = script.accelerator.get_state_dict(all_processes=True)
    script = Script(engine, 1).run(load)
    assert script["result"].skipped_keys == ["dataloaders/0"]
    loaded = script.accelerator.get_state_dict(all_processes=True)
    for key in ("models", "optimizers", "rng"):
        assert_same(loaded[key], expected[key])


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    set_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True))


def from_hand_written_code(engine, load):
    old = PlainJob()
    old.optimizer = torch.optim.AdamW([parameter for parameter in old.model.parameters() if parameter.requires_grad])
    old.scheduler = torch.optim.lr_scheduler.StepLR(old.optimizer, 1)
    old.train(2)
    script = Script(engine, 1)
    if script.accelerator.is_main_process:
        weights = {f"module.{name}": tensor for name, tensor in old.model_state().items()}
        torch.save({"model": weights, "optimizer": old.optimizer.state_dict()}, "old.pt")
    state = script.run(load).accelerator.get_state_dict(script["targets"], all_processes=True)
    assert_same(state["model"], old.model_state())
    assert_same(state["optimizer"]["state"], old.optimizer_state()["state"])


def other_setup(engine, create, resume):
    configure_process(engine)
    os.environ.update(launcher_environment(engine, Path.cwd()))
    exec(create, names := {})
    set_seed(int(resume))
    script = Script(engine, int(resume), names["accelerator"], Model(dropout=0.0), batch_size=6)
    _, save, load = BLOCKS[OWN_KEYS]
    if not resume:
        return script.save_in_mid_epoch(save, step=2)
    with pytest.warns(UserWarning, match="RNG state was skipped"):
        return script.run(load).finish_epoch()


# For each heading: the function that takes its blocks, and the engines to run it on beside DDP and FSDP2.
RECIPES = {
    "Survive pre-emption": (checkpointer, []),
    "Resume in ten lines": (ten_lines, ["zero3"]),
    "Get and load the state": (save_and_load, []),
    OWN_KEYS: (own_keys, []),
    "Use a format of your own": (save_and_load, []),
    "Start from pretrained weights": (pretrained, []),
    "Save in the background": (background, []),
    "Export weights": (export, []),
    "Stream the weights of a large model": (stream, []),
    "Keep an EMA": (ema, ["fsdp1", "zero2", "zero3"]),
    "Save a model that is too large for one host": (save_and_load, []),
    "Change the learning rate or the schedule": (changes.new_schedule, ["fsdp1", "zero2", "zero3"]),
    "Grow the vocabulary": (changes.larger_vocabulary, ["fsdp1", "zero2", "zero3"]),
    "Replace the head": (changes.new_head, ["fsdp1", "zero2", "zero3"]),
    "Rename keys": (changes.renamed_keys, ["zero3"]),
    "Move from `save_state`": (from_save_state, []),
    "Move from hand-written FSDP or DeepSpeed code": (from_hand_written_code, []),
}


def in_folder(folder, function, *args):
    os.chdir(folder)
    return function(*args)


class GuideTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    def test_every_section_with_code_is_run(self):
        assert set(BLOCKS) == {*RECIPES, LORA, TRAINER, OTHER_SETUP}

    @tiered(
        [(title, engine) for title, (_, more) in RECIPES.items() for engine in ("ddp", "fsdp2", *more)],
        quick=[
            ("Resume in ten lines", "fsdp2"),
            ("Save in the background", "fsdp2"),
            ("Grow the vocabulary", "fsdp2"),
        ],
    )
    def test_recipe(self, title, engine):
        launch(in_folder, 2, self.folder, RECIPES[title][0], engine, *BLOCKS[title])

    @tiered(["ddp", "fsdp2"], quick=[])
    @require_peft
    def test_lora(self, engine):
        launch(in_folder, 2, self.folder, lora, engine, False, *BLOCKS[LORA])

    @slow
    @require_peft
    @unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
    def test_qlora(self):
        launch(in_folder, 2, self.folder, lora, "fsdp2", True, *BLOCKS[LORA])

    @slow
    @require_transformers
    def test_trainer(self):
        launch(in_folder, 2, self.folder, with_trainer, *BLOCKS[TRAINER])

    @slow
    def test_fsdp2_on_two_processes_goes_on_alone(self):
        expected = launch(in_folder, 2, self.folder, other_setup, "fsdp2", *BLOCKS[OTHER_SETUP], False)[0]
        losses = launch(in_folder, 1, self.folder, other_setup, "single", *BLOCKS[OTHER_SETUP], True)[0]
        assert_same(losses, expected, **ROUNDING)


def test_the_links_between_our_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / f"{path}.md" if path else page, anchor)
        for page in GUIDE.parents[1].glob("*/state_dict*.md")
        for path, anchor in re.findall(r"\]\((\.\./\w+/state_dict\w*|)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in {"", *anchors(page)}] == []
