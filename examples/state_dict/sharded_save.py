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
from contextlib import suppress
from pathlib import Path

import torch
from language_model import ByteModel, get_dataloader, get_loss

from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import read_state_dict, set_seed, write_state_dict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"), help="a folder")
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
    with suppress(FileNotFoundError):
        # This maps all the files, and the load reads only the pieces that this process needs.
        state = read_state_dict(args.checkpoint)
        step = accelerator.load_from_state_dict(state, {**targets, "step": step}).values["step"]
        accelerator.print(f"Resumed on {accelerator.num_processes} processes from the files of {len(state)}")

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
                write_state_dict(state, args.checkpoint)
                break
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
