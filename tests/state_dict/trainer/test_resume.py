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
"""
A `Trainer` with the mixin resumes what a `Trainer` without it has saved on any engine, and goes on with the losses of
the run that was not interrupted.
"""

import os
import unittest
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from accelerate.state_dict.trainer import load
from accelerate.test_utils.testing import require_deepspeed, slow
from accelerate.utils import TrainerResumeMixin, is_bnb_available, read_state_dict, set_seed

from ..harness import assert_same, launch, processes_for, require_peft, require_transformers, temporary_folder, tiered
from .jobs import (
    CONFIG_OPTIMIZER,
    CONFIG_SCHEDULER,
    SAVED_STEP,
    STEPS,
    WARMUP,
    Stream,
    checkpoint_in,
    llama,
    lora,
    lora_config,
    make_trainer,
    samples,
    train,
)


ENGINES = ["single", "ddp", "fsdp2", "zero2", "zero3"]
# The engines' losses differ by 1e-7 of their size. With a fresh optimizer, those of LoRA differ by more than 1e-4.
TOLERANCE = {"rtol": 2e-6}
OTHER_PROCESS_COUNT = "The checkpoint has no RNG state for this number"


def write(engine, root, runs):
    """`runs` has the options of each run, by name."""
    return {
        name: train(make_trainer(engine, root / name, **{"mixin": False, **options})) for name, options in runs.items()
    }


def resume(engine, root, runs, expected_warnings=()):
    logs = {}
    for name, options in runs.items():
        trainer = make_trainer(engine, root / "resumed", save_strategy="no", **options)
        with warnings.catch_warnings(), mock.patch.object(load, "read_trainer", wraps=load.read_trainer) as reader:
            warnings.filterwarnings("error", category=UserWarning, module="accelerate")
            for message in (OTHER_PROCESS_COUNT, *expected_warnings):
                warnings.filterwarnings("ignore", message)
            logs[name] = train(trainer, checkpoint_in(root / name))
        assert reader.call_count == 1
    return logs


def with_two_adapters():
    """Like a model in TRL's `DPOTrainer`, but here the frozen adapter is the one that PEFT saves at the top."""
    model = lora()
    model.add_adapter("policy", lora_config(r=4))
    model.set_adapter("policy")
    return model


def with_a_named_adapter():
    return lora("policy")


def with_a_trained_norm():
    return lora(modules_to_save=["norm"])


def qlora(base):
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtypes = dict.fromkeys(("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"), torch.float32)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **dtypes)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    set_seed(0)
    return get_peft_model(model, lora_config(task_type="CAUSAL_LM"))


def save_base_model(folder):
    llama().save_pretrained(folder)


def with_dropout():
    return llama(attention_dropout=0.5)


def with_deepspeeds_schedule():
    from deepspeed.runtime.lr_schedules import WarmupLR
    from transformers import Trainer

    class Scheduled(Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = WarmupLR(self.optimizer, **WARMUP)

    return Scheduled


def resume_with_deepspeeds_schedule(engine, root):
    trainer = make_trainer(engine, root / "resumed", cls=with_deepspeeds_schedule())
    return train(trainer, checkpoint_in(root / "run"))


def stop_again(engine, root):
    """Resumes from the newest checkpoint in the folder, and saves one more there."""
    trainer = make_trainer(engine, root / "run")
    return train(trainer, True)


def train_for_the_best(engine, output, model, checkpoint):
    """Returns the weights at the end. Step 6 has the best metric but no save, so the first checkpoint stays the best."""
    trainer = make_trainer(
        engine,
        output,
        model,
        **dict(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True),
        **dict(metric_for_best_model="distance", greater_is_better=False),
    )
    trainer.compute_metrics = lambda _: {"distance": {SAVED_STEP: 1, 6: 0}.get(trainer.state.global_step, 2)}
    train(trainer, checkpoint)
    assert trainer.state.global_step == STEPS and trainer.state.best_global_step == 6
    return trainer.accelerator.get_state_dict({"model": trainer.model_wrapped}).get("model")


def resume_a_subclass(engine, root):
    from transformers import Trainer

    class WithState(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.own_state = checkpoint, self.lr_scheduler.last_epoch

    trainer = make_trainer(engine, root / "resumed", cls=WithState)
    return train(trainer, checkpoint_in(root / "run")), trainer.own_state


def resume_own_weights(root):
    from transformers import Trainer

    class WithOwnFile(Trainer):
        def _save(self, output_dir, state_dict=None):
            os.makedirs(output_dir, exist_ok=True)
            torch.save(self.model.state_dict(), f"{output_dir}/net.pt")

        def _load_from_checkpoint(self, checkpoint, model=None):
            self.model.load_state_dict(torch.load(f"{checkpoint}/net.pt", weights_only=True))

    runs = {"run": {"cls": WithOwnFile}}
    assert write("single", root, runs) == resume("single", root, runs)
    with pytest.raises(ValueError, match="the model's weights are missing"):
        resume("single", root, {"run": {}})


def check_order_of_bases():
    from transformers import Trainer
    from trl import GRPOTrainer

    def owners(*bases):
        order = type("Mine", bases, {}).__mro__
        return [base.__name__ for base in order if "_load_optimizer_and_scheduler" in vars(base)]

    base = type("Base", (TrainerResumeMixin, Trainer), {})
    for bases in ((TrainerResumeMixin, GRPOTrainer), (GRPOTrainer, TrainerResumeMixin), (GRPOTrainer, base)):
        assert owners(*bases) == ["GRPOTrainer", "ResumingTrainer", "Trainer"]
    with pytest.raises(TypeError, match="list `GRPOTrainer` before"):
        owners(base, GRPOTrainer)


def loss_scale_at_the_end(engine, output, checkpoint):
    config = {"fp16": {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 3}}
    trainer = make_trainer(engine, output, deepspeed=config, fp16=True)
    train(trainer, checkpoint)
    return trainer.model_wrapped.optimizer.loss_scaler.cur_scale


def draws_of_each_step(engine, output, checkpoint):
    from transformers import TrainerCallback

    trainer, draws = make_trainer(engine, output), []

    class Drawing(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            draws.append(torch.rand(1).item())

    trainer.add_callback(Drawing())
    train(trainer, checkpoint)
    return draws


def train_with_a_scaler(engine, output, checkpoint):
    trainer = make_trainer(engine, output)
    # Accelerate turns fp16 off on a CPU, where torch's scaler does run.
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=4.0, growth_interval=3)
    train(trainer, checkpoint)
    return trainer.accelerator.scaler.state_dict()


def state_at_the_start(engine, root, **options):
    from transformers import TrainerCallback

    trainer, states = make_trainer(engine, root / "resumed", **options), []

    class Getting(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            states.append(trainer.accelerator.get_state_dict({"model": trainer.model_wrapped}).get("model"))

    trainer.add_callback(Getting())
    train(trainer, checkpoint_in(root / "run"))
    return states[0]


@require_transformers
@require_deepspeed
@require_peft
class ResumeTest(unittest.TestCase):
    def setUp(self):
        self.root = temporary_folder(self)

    def run_on(self, engine, function, *args, **kwargs):
        return launch(function, processes_for(engine), engine, *args, **kwargs)[0]

    def assert_moves(self, source, target, runs, expected_warnings=()):
        """Each of `runs` is saved on `source`, and resumed on `target`."""
        expected = self.run_on(source, write, self.root, runs)
        assert all(len(logs) == STEPS - SAVED_STEP for logs in expected.values())
        assert_same(self.run_on(target, resume, self.root, runs, expected_warnings), expected, **TOLERANCE)
        return expected

    def test_lora_moves_from_ddp_to_zero3(self):
        self.assert_moves("ddp", "zero3", {"run": {"model": lora}})

    @tiered([("transformers", llama), ("trl", lora), ("transformers", lora), ("trl", llama)], quick=[])
    def test_between_any_two_engines(self, library, model):
        options = {"library": library, "model": model}
        saved = {engine: self.run_on(engine, write, self.root, {engine: options})[engine] for engine in ENGINES}
        assert len(saved["single"]) == STEPS - SAVED_STEP
        for i, engine in enumerate(ENGINES):
            # The library and the kind of model hardly interact, so for two of the four, one source for each engine will do.
            sources = ENGINES if (library == "trl") == (model is lora) else [ENGINES[i - 2]]
            resumed = self.run_on(engine, resume, self.root, dict.fromkeys(sources, options))
            assert_same(resumed, dict.fromkeys(sources, saved["single"]), **TOLERANCE, path=engine)

    @tiered([("fsdp2", "zero2"), ("fsdp1", "single")], quick=[])
    def test_from_fsdps_sharded_files(self, source, target):
        runs = {model.__name__: {"model": model, "state_dict_type": "SHARDED_STATE_DICT"} for model in (llama, lora)}
        self.assert_moves(source, target, runs)

    @tiered([("ddp", "zero3"), ("zero2", "fsdp2"), ("fsdp2", "single"), ("zero3", "ddp")], quick=[])
    def test_other_kinds_of_adapter(self, source, target):
        models = (with_two_adapters, with_a_named_adapter, with_a_trained_norm)
        self.assert_moves(source, target, {model.__name__: {"model": model} for model in models})

    @slow
    def test_a_frozen_adapter_comes_from_its_own_file(self):
        self.run_on("zero2", write, self.root, {"run": {"model": with_two_adapters}})
        folder = checkpoint_in(self.root / "run")
        saved = {name: weight + 1 for name, weight in load_file(folder / "adapter_model.safetensors").items()}
        save_file(saved, folder / "adapter_model.safetensors")
        loaded = self.run_on("single", state_at_the_start, self.root, model=with_two_adapters)
        assert_same({name.replace(".default", ""): loaded[name] for name in loaded if ".default" in name}, saved)

    @tiered([("single", "fsdp2"), ("zero2", "single")], quick=[])
    @unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
    def test_qlora(self, source, target):
        launch(save_base_model, 1, self.root / "base")
        self.assert_moves(source, target, {"run": {"model": partial(qlora, self.root / "base")}})

    @slow
    def test_a_dataset_without_a_length(self):
        # The save is in the first pass over the stream, at its end, and in the second pass.
        self.assert_moves("zero2", "single", {str(count): {"dataset": Stream(count)} for count in (128, 32, 24)})

    @slow
    def test_other_places_in_the_data(self):
        runs = {
            "end of an epoch": {"dataset": samples(32)},
            # Each epoch's last step has half of the samples.
            "short last step": {"dataset": samples(20)},
        }
        self.assert_moves("single", "ddp", runs)

    @slow
    def test_the_one_group_of_deepspeeds_optimizer_is_split(self):
        # The norms go on with the weight decay that they had in that group.
        warning = "optimizer: This script sets `weight_decay` to 0, but the saved run had 0.5"
        self.assert_moves("zero2", "fsdp2", {"run": {"deepspeed": CONFIG_OPTIMIZER}}, [warning])

    @slow
    def test_numbered_groups_with_equal_options_are_merged(self):
        self.assert_moves("ddp", "zero3", {"run": {"deepspeed": CONFIG_OPTIMIZER, "weight_decay": 0.0}})

    @slow
    def test_the_scheduler_of_a_deepspeed_config(self):
        runs = {"run": {"deepspeed": CONFIG_SCHEDULER, "warmup_steps": WARMUP["warmup_num_steps"]}}
        expected = self.assert_moves("zero2", "zero3", runs)
        # This is what the refusal advises for another engine.
        assert_same(self.run_on("ddp", resume_with_deepspeeds_schedule, self.root), expected["run"], **TOLERANCE)

    @slow
    def test_fp32_masters_are_kept(self):
        self.run_on("zero2", write, self.root, {"run": {"bf16": True}})
        masters = read_state_dict(checkpoint_in(self.root / "run"), form="full")["models"][0]
        assert any(not torch.equal(master, master.bfloat16().float()) for master in masters.values())
        for engine in ("zero3", "single"):
            assert_same(self.run_on(engine, state_at_the_start, self.root, bf16=True), masters)

    @slow
    def test_the_newest_checkpoint_is_found_and_the_next_one_is_right(self):
        expected = self.run_on("single", write, self.root, {"run": {}})["run"]
        last = self.root / f"run/checkpoint-{STEPS}"
        last.rename(self.root / "uninterrupted")
        assert_same(self.run_on("zero2", stop_again, self.root), expected, **TOLERANCE)

        # DeepSpeed's own count of steps has gone on from the saved one, and the batch size is that of the new run.
        assert (last / "latest").read_text() == f"global_step{STEPS}"
        assert read_state_dict(last)["trainer"]["train_batch_size"] == 2

    @tiered([("zero3", "single", llama), ("single", "zero3", lora), ("ddp", "fsdp2", llama)], quick=[])
    def test_the_best_model_may_be_another_engines(self, source, target, model):
        best = self.run_on(source, train_for_the_best, self.root / "run", model, None)
        checkpoint = checkpoint_in(self.root / "run")
        assert_same(self.run_on(target, train_for_the_best, self.root / "resumed", model, checkpoint), best)

    @tiered([("zero2", "ddp"), ("single", "zero2")], quick=[])
    def test_a_subclass_loads_its_own_state_too(self, source, target):
        expected = self.run_on(source, write, self.root, {"run": {}})["run"]
        logs, own_state = self.run_on(target, resume_a_subclass, self.root)
        assert_same(logs, expected, **TOLERANCE)
        assert own_state == (str(checkpoint_in(self.root / "run")), SAVED_STEP)

    @slow
    def test_a_subclass_may_keep_the_weights_in_a_file_of_its_own(self):
        launch(resume_own_weights, 1, self.root)

    @slow
    def test_the_loads_of_trls_subclasses_come_first(self):
        launch(check_order_of_bases, 1)

    @slow
    def test_deepspeeds_loss_scale_is_loaded(self):
        expected = self.run_on("zero2", loss_scale_at_the_end, self.root / "run", None)
        checkpoint = checkpoint_in(self.root / "run")
        assert self.run_on("zero3", loss_scale_at_the_end, self.root / "resumed", checkpoint) == expected == 16

    @slow
    def test_dropout_goes_on_exactly_on_as_many_processes(self):
        self.assert_moves("ddp", "zero2", {"run": {"model": with_dropout}})

    @slow
    def test_another_number_of_processes_does_not_repeat_random_draws(self):
        before = self.run_on("single", draws_of_each_step, self.root / "run", None)
        first, second = launch(draws_of_each_step, 2, "ddp", self.root / "resumed", checkpoint_in(self.root / "run"))
        assert len(first) == STEPS - SAVED_STEP and first == second
        assert set(first).isdisjoint(before)

    @slow
    def test_the_scaler_is_loaded(self):
        expected = self.run_on("single", train_with_a_scaler, self.root / "run", None)
        assert expected["scale"] == 16
        checkpoint = checkpoint_in(self.root / "run")
        assert self.run_on("ddp", train_with_a_scaler, self.root / "resumed", checkpoint) == expected
