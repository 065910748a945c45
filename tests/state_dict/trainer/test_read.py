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
"""`read_state_dict` on the folders of a `Trainer` that does not have the mixin."""

import json
import shutil
import unittest

import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import DamagedCheckpointError, read_state_dict, set_seed

from ..harness import (
    assert_same,
    launch,
    make_accelerator,
    processes_for,
    require_transformers,
    temporary_folder,
    tiered,
)
from .jobs import SAVED_STEP, STEPS, checkpoint_in, llama, make_trainer, train


def save(engine, output, **options):
    """Returns what a get gives at the moment of the save."""
    from transformers import TrainerCallback

    trainer, states = make_trainer(engine, output, mixin=False, **options), []

    class Getting(TrainerCallback):
        def on_save(self, *args, **kwargs):
            targets = {
                "model": trainer.model_wrapped,
                "optimizer": trainer.optimizer,
                "scheduler": trainer.lr_scheduler,
            }
            states.append({**trainer.accelerator.get_state_dict(targets), "draw": torch.rand(1)})

    trainer.add_callback(Getting())
    train(trainer)
    return states[0]


def load_into_a_plain_loop(folder):
    from transformers import get_linear_schedule_with_warmup

    model, accelerator = llama(), make_accelerator("ddp", step_scheduler_with_optimizer=False)
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    )
    set_seed(1)
    accelerator.load_from_state_dict(read_state_dict(folder))
    draw = torch.rand(1)
    return {
        **accelerator.get_state_dict({"model": model, "optimizer": optimizer, "scheduler": scheduler}),
        "draw": draw,
    }


@require_transformers
class ReadTest(unittest.TestCase):
    def saved(self, engine, **options):
        output = temporary_folder(self)
        return checkpoint_in(output), launch(save, processes_for(engine), engine, output, **options)[0]

    @tiered(
        [
            ("ddp", {}),
            ("fsdp2", {}),
            ("fsdp2", {"state_dict_type": "SHARDED_STATE_DICT"}),
            ("zero2", {}),
            ("zero3", {}),
        ],
        quick=[("zero2", {})],
    )
    def test_a_folder_has_all_of_the_state(self, engine, options):
        folder, expected = self.saved(engine, **options)
        counters = read_state_dict(folder, form="full")["trainer"]
        assert counters == json.loads((folder / "trainer_state.json").read_text())
        assert counters["global_step"] == SAVED_STEP

        loaded = launch(load_into_a_plain_loop, 2, folder)[0]
        assert_same(loaded["optimizer"]["state"], expected["optimizer"]["state"])
        for key in ("model", "scheduler", "draw"):
            assert_same(loaded[key], expected[key])

    @slow
    def test_folders_that_lack_files_or_have_too_many(self):
        folder, expected = self.saved("ddp")

        def changed(remove=(), add=()):
            copy = shutil.copytree(folder, temporary_folder(self) / "copy")
            for name in remove:
                (copy / name).unlink()
            for name in add:
                (copy / name).write_text("[]")
            return copy

        # This is what `save_only_model` leaves, and the end of most scripts.
        weights = read_state_dict(changed(remove=["optimizer.pt", "scheduler.pt"]))
        assert_same(weights["model.norm.weight"], expected["model"]["model.norm.weight"])
        # The second machine's disk has only that machine's generators.
        assert "rng" not in read_state_dict(changed(remove=["rng_state_0.pth"]))
        assert (
            "the model's weights are missing"
            in read_state_dict(changed(remove=["model.safetensors"]))["models"][0].reason
        )
        with self.assertRaisesRegex(DamagedCheckpointError, "optimizer.pt and optimizer.bin, so different engines"):
            read_state_dict(changed(add=["optimizer.bin"]))
        with self.assertRaisesRegex(DamagedCheckpointError, "trainer_state.json: It is damaged"):
            read_state_dict(changed(add=["trainer_state.json"]))
