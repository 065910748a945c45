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
Saves one file for each process, so that none has to hold the whole state, and resumes on another number of processes.

    accelerate launch --use_fsdp --fsdp_version 2 --num_processes 3 examples/state_dict/sharded_save.py --steps 20
    accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 examples/state_dict/sharded_save.py --steps 40

Every process must see the folder.
"""

import argparse
import shutil
from pathlib import Path

import torch
from language_model import ByteModel, get_dataloader, get_loss

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints"), help="a folder")
    parser.add_argument("--steps", type=int, default=20, help="train up to this step")
    args = parser.parse_args()

    # With split batches and a seedable sampler, the number of processes does not change what a step sees. Random
    # streams cannot move to another number of processes, so this model has no dropout.
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True))
    set_seed(0)
    model = ByteModel(dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader(batch_size=24))
    targets = dict(model=model, optimizer=optimizer, data=dataloader, scaler=accelerator.scaler)

    step = 0
    if latest := max(args.checkpoint.glob("step_*"), default=None):
        # With `mmap`, a process reads only the pieces that it needs from each file.
        states = [torch.load(path, weights_only=True, mmap=True) for path in sorted(latest.glob("*.pt"))]
        step = accelerator.load_from_state_dict(states, {**targets, "step": step}).values["step"]
        accelerator.print(f"Resumed on {accelerator.num_processes} processes from the files of {len(states)}")

    while step < args.steps:
        for batch in dataloader:
            loss = get_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"step {step}/{args.steps} loss {accelerator.reduce(loss.detach(), 'mean'):.9g}")
            if step == args.steps:
                state = accelerator.get_state_dict({**targets, "step": step}, form="sharded")
                save(accelerator, state, args.checkpoint / f"step_{step:08}")
                break
    accelerator.wait_for_everyone()
    accelerator.end_training()


def save(accelerator: Accelerator, state: dict, folder: Path) -> None:
    """The folder gets its name only once every process has written its file."""
    partial = folder.with_name("partial")
    if accelerator.is_main_process:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    accelerator.wait_for_everyone()
    torch.save(state, partial / f"process_{accelerator.process_index}.pt")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(folder)


if __name__ == "__main__":
    main()
