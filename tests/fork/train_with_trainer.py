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
"""Trains, saves and resumes with transformers' `Trainer` in the current folder, on whichever Accelerate it imports."""

import json
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import accelerate


def train(folder, seed, checkpoint=None):
    tokens = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
    set_seed(seed)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=9,
        save_steps=4,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to="none",
    )
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    # The second run resumes in the middle of an epoch, and goes on into the next.
    losses = {"whole": train("whole", seed=0), "resumed": train("resumed", seed=1, checkpoint="whole/checkpoint-4")}
    Path("result.json").write_text(json.dumps({"accelerate": accelerate.__file__, "losses": losses}))
