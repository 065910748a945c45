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
Builds a `Trainer` or an `SFTTrainer` for a tiny Llama, inside a function that `launch` runs.

Every set-up takes 8 samples for each step, in batches of its own size, so all have the same losses. An epoch has 3 steps,
and a run has 7. It saves after step 4, which is in the middle of the second epoch.
"""

import os

import torch

from accelerate import PartialState
from accelerate.utils import TrainerResumeMixin, set_seed

from ..harness import NUM_GPUS, configure_process


STEPS, SAVED_STEP, GLOBAL_BATCH = 7, 4, 8
# The `optimizer` of a DeepSpeed config has one group, and DeepSpeed then steps the scheduler too.
CONFIG_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
}
WARMUP = {"warmup_min_lr": 0, "warmup_max_lr": 0.02, "warmup_num_steps": 10}
CONFIG_SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": dict.fromkeys(WARMUP, "auto")}}


def samples(count=24):
    tokens = torch.randint(2, 32, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=128):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    set_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0, eos_token_id=1, **options))


def lora_config(**options):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"], **options})


def lora(adapter_name="default", **options):
    from peft import get_peft_model

    return get_peft_model(llama(), lora_config(task_type="CAUSAL_LM", **options), adapter_name)


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w2"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def engine_arguments(engine, deepspeed, state_dict_type):
    if engine.startswith("fsdp"):
        config = {"version": int(engine[4]), "state_dict_type": state_dict_type, "sync_module_states": False}
        return {"fsdp": True, "fsdp_config": config}
    if engine.startswith("zero"):
        # The default buckets take gigabytes.
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 10_000)
        zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 20, **buckets}
        auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        config = {**dict.fromkeys(auto, "auto"), "bf16": {"enabled": "auto"}, "zero_optimization": zero}
        return {"deepspeed": {**config, **(deepspeed or {})}}
    return {}


def make_trainer(
    engine,
    output,
    model=llama,
    library="transformers",
    cls=None,
    mixin=True,
    dataset=None,
    deepspeed=None,
    state_dict_type="FULL_STATE_DICT",
    **options,
):
    """`model` builds the model, `cls` stands in for the library's trainer, and `options` are training arguments."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
    from huggingface_hub import constants
    from transformers import Trainer, TrainingArguments, default_data_collator
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config
    from transformers.trainer_callback import PrinterCallback

    # The Hub's client has read the environment if it was imported before this process was forked.
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_OFFLINE = True
    configure_process(engine)
    unset_hf_deepspeed_config()
    model, dataset = model(), samples() if dataset is None else dataset
    batch_size = 4 if engine in ("single", "fsdp2") else 2
    options = {
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": GLOBAL_BATCH // batch_size // PartialState().num_processes,
        **dict(max_steps=STEPS, save_steps=SAVED_STEP, logging_steps=1, report_to="none", disable_tqdm=True),
        **dict(learning_rate=0.02, warmup_steps=2, weight_decay=0.5, optim="adamw_torch", bf16=False),
        **dict(use_cpu=not NUM_GPUS, accelerator_config={"use_configured_state": True}),
        **engine_arguments(engine, deepspeed, state_dict_type),
        **options,
    }
    if library == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        cls, dataset, extra = SFTTrainer, Dataset.from_list(dataset), {"processing_class": tokenizer()}
        arguments = SFTConfig(str(output), dataset_kwargs={"skip_prepare_dataset": True}, **options)
    else:
        cls, extra = cls or Trainer, {"data_collator": default_data_collator}
        arguments = TrainingArguments(str(output), **options)
    if mixin:
        cls = type("Resuming", (TrainerResumeMixin, cls), {})
    trainer = cls(model=model, args=arguments, train_dataset=dataset, eval_dataset=dataset, **extra)
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(trainer, checkpoint=None):
    """Trains to the end, and returns its `losses`."""
    trainer.train(resume_from_checkpoint=checkpoint if checkpoint in (None, True) else str(checkpoint))
    trainer.accelerator.wait_for_everyone()
    return losses(trainer)


def losses(trainer):
    """The loss of each step after the saved one."""
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry and entry["step"] > SAVED_STEP]


def checkpoint_in(output):
    return output / f"checkpoint-{SAVED_STEP}"
