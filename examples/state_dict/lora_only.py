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
Trains LoRA adapters with peft, and leaves the frozen base model out of the checkpoint.

    accelerate launch examples/state_dict/lora_only.py --steps 20
    accelerate launch examples/state_dict/lora_only.py --steps 40
"""

import argparse
from contextlib import suppress
from pathlib import Path

import torch
from language_model import get_dataloader, get_loss, get_model
from peft import LoraConfig, get_peft_model

from accelerate import Accelerator
from accelerate.utils import RNGState, read_state_dict, set_seed, write_state_dict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("lora"))
    parser.add_argument("--steps", type=int, default=20, help="train up to this step")
    args = parser.parse_args()

    accelerator = Accelerator()
    # The base model must be the same in every run. The seed does here what `from_pretrained` does for a real one.
    set_seed(0)
    model = get_peft_model(get_model(), LoraConfig(r=4, lora_dropout=0.1, target_modules=["up", "down"]))
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=3e-3)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader())
    targets = dict(model=model, optimizer=optimizer, data=dataloader, scaler=accelerator.scaler, rng=RNGState())

    step = 0
    with suppress(FileNotFoundError):
        state = read_state_dict(args.checkpoint)
        # Still strict: a missing adapter weight is an error.
        step = accelerator.load_from_state_dict(state, {**targets, "step": step}, trainable_only=True).values["step"]

    while step < args.steps:
        for batch in dataloader:
            loss = get_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"step {step}/{args.steps} loss {accelerator.reduce(loss.detach(), 'mean'):.9g}")
            if step == args.steps:
                break

    state = accelerator.get_state_dict({**targets, "step": step}, trainable_only=True)
    write_state_dict(state, args.checkpoint)
    if accelerator.is_main_process:
        print(f"Saved {sum(weight.numel() for weight in state['model'].values()):,} weights to {args.checkpoint}")
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
