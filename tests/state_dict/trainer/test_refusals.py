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
"""Where a `Trainer` with the mixin cannot continue the saved run, every process raises."""

import math
import subprocess
import sys
import unittest
from functools import partial
from unittest.mock import patch

import pytest

from accelerate.test_utils.testing import require_deepspeed, slow
from accelerate.utils import TrainerResumeMixin

from ..harness import launch, require_peft, require_transformers, temporary_folder
from .jobs import (
    CONFIG_OPTIMIZER,
    CONFIG_SCHEDULER,
    SAVED_STEP,
    STEPS,
    Stream,
    checkpoint_in,
    lora,
    lora_config,
    make_trainer,
    samples,
    train,
)


SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def with_adapters(*names):
    model = lora()
    for name in names:
        model.add_adapter(name, lora_config())
    return model


def refusals(engine, root):
    def refuses(message, name, **options):
        with pytest.raises(ValueError, match=message):
            train(make_trainer(engine, root / "resumed", **options), checkpoint_in(root / name))

    def save(name, **options):
        train(make_trainer(engine, root / name, mixin=False, **options))

    save("run")
    if engine == "ddp":
        refuses("are 2 x 1 x 2, and were 2 x 2 x 2", "run", gradient_accumulation_steps=1)
        refuses("under the sampling strategy 'random' with the seed 42, .* the seed 7", "run", data_seed=7)
        refuses("finish it under the sampling strategy 'sequential'", "run", train_sampling_strategy="sequential")
        save("grouped", train_sampling_strategy="group_by_length")
        split = {"use_configured_state": True, "split_batches": True}
        same_batch = {"accelerator_config": split, "per_device_train_batch_size": 4}
        refuses(
            "4 samples a step .* 8 samples a step", "grouped", train_sampling_strategy="group_by_length", **same_batch
        )
        refuses("was at epoch 1.33333 after 4 .* would go on at epoch 0.8", "run", dataset=samples(40))
        trainer = make_trainer(engine, root / "resumed", gradient_accumulation_steps=1, ignore_data_skip=True)
        assert len(train(trainer, checkpoint_in(root / "run"))) == STEPS - SAVED_STEP
        save("stream", dataset=Stream())
        refuses("took 8 samples .* takes 16", "stream", dataset=Stream(), per_device_train_batch_size=4)
        save("weights", save_only_model=True)
        refuses("has no optimizer .* `save_only_model=True`", "weights")
        save("adapters", model=partial(with_adapters, "ref"))
        refuses("saved as 'ref', and the model has", "adapters", model=lora)
        save("lora", model=lora)
        refuses("saved with `lora_alpha=16`", "lora", model=partial(lora, lora_alpha=8))
        refuses("k_proj", "lora", model=partial(lora, target_modules=["q_proj", "k_proj", "v_proj"]))
    elif engine == "fsdp2":
        # These folders have no `training_args.bin`.
        save("sharded", **SHARDED)
        refuses("was at epoch 1.33333 after 4 .* would go on at epoch 2", "sharded", gradient_accumulation_steps=2)
        save("stream", dataset=Stream(), **SHARDED)
        with pytest.warns(UserWarning, match="does not record its global batch size"):
            train(make_trainer(engine, root / "resumed", dataset=Stream()), checkpoint_in(root / "stream"))
    else:
        refuses("`weight_decay=0.5` for some parameters and `0.0` for others", "run", deepspeed=CONFIG_OPTIMIZER)
        refuses("Remove the entry from the config", "run", deepspeed=CONFIG_SCHEDULER)
        save("scheduled", deepspeed=CONFIG_SCHEDULER)
        refuses("followed the `scheduler` of its DeepSpeed config", "scheduled")


def resume_where_one_process_lacks_the_folder(root):
    trainer = make_trainer("ddp", root / "run")
    train(trainer)
    folder = checkpoint_in(root / "run") if trainer.accelerator.is_main_process else root / "absent"
    with pytest.raises(RuntimeError, match="On process 1: FileNotFoundError"):
        train(make_trainer("ddp", root / "resumed"), folder)


def subclass_other_releases():
    import transformers
    from transformers import Trainer

    message = f"does not support transformers {transformers.__version__}, whose `Trainer` has no `_load_scaler"
    with patch.object(Trainer, "_load_scaler", lambda self, checkpoint, strict: None):
        with pytest.raises(ImportError, match=message):
            type("Changed", (TrainerResumeMixin, Trainer), {})
    del Trainer._load_scaler
    with pytest.raises(ImportError, match=message):
        type("Removed", (TrainerResumeMixin, Trainer), {})


def check_places():
    from accelerate.state_dict.trainer.position import _is_at

    for accumulation in (1, 3, 8):
        for batches in (*range(1, 30), 8_000_001):
            per_epoch = math.ceil(batches / accumulation)
            for step in (*range(1, 70), 3 * per_epoch + 1):
                # This is how `Trainer` computes the `epoch` that it saves.
                whole, steps = divmod(step - 1, per_epoch)
                epoch = whole + min((steps + 1) * accumulation, batches) / batches
                candidates = range(max(per_epoch - 2, 1), per_epoch + 3)
                assert [count for count in candidates if _is_at(epoch, step, count)] == [per_epoch]


@require_transformers
class RefusalTest(unittest.TestCase):
    @slow
    @require_peft
    def test_other_data_and_other_adapters(self):
        launch(refusals, 2, "ddp", temporary_folder(self))

    @slow
    def test_another_global_batch_where_none_is_recorded(self):
        launch(refusals, 2, "fsdp2", temporary_folder(self))

    @slow
    @require_deepspeed
    def test_a_deepspeed_config_that_changes_the_run(self):
        launch(refusals, 2, "zero2", temporary_folder(self))

    @slow
    def test_an_error_on_one_process_is_raised_on_all(self):
        launch(resume_where_one_process_lacks_the_folder, 2, temporary_folder(self))

    def test_a_release_without_the_private_methods(self):
        launch(subclass_other_releases, 1)

    def test_the_saved_epoch_tells_the_steps_in_an_epoch(self):
        launch(check_places, 1)

    @slow
    def test_the_mixin_does_not_import_transformers(self):
        code = "import sys; from accelerate.utils import TrainerResumeMixin; sys.exit('transformers' in sys.modules)"
        subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
