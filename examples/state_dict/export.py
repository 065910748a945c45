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
Trains a transformers model for a few steps, and exports it to a folder that `from_pretrained` opens. Under FSDP and
DeepSpeed no process holds more than one file's worth of the weights.

    accelerate launch --use_fsdp examples/state_dict/export.py --model openai-community/gpt2
"""

import argparse
from itertools import islice

import torch
from language_model import get_dataloader, get_loss, get_model

from accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--max-shard-size", default="200MB")
    parser.add_argument("--output", default="exported")
    args = parser.parse_args()

    accelerator = Accelerator()
    model = get_model(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader(args.model))
    for step, batch in enumerate(islice(dataloader, args.steps), 1):
        loss = get_loss(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}/{args.steps} loss {loss.item()}")

    accelerator.save_model(model, args.output, max_shard_size=args.max_shard_size)  # on every process
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).config.save_pretrained(args.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
