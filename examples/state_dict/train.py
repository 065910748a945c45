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
Trains a language model, keeps a checkpoint, and goes on from it when started again.

    accelerate launch examples/state_dict/train.py
    accelerate launch examples/state_dict/train.py --model distilbert/distilgpt2 --checkpoint distilgpt2_run

The same code runs on one process, DDP, FSDP and DeepSpeed. Only the main process touches the folder, so several
machines need no shared disk.
"""

import argparse
from contextlib import suppress
from pathlib import Path

import torch
from language_model import get_dataloader, get_loss, get_model

from accelerate import Accelerator, DistributedType
from accelerate.utils import RNGState, broadcast_object_list, read_state_dict, set_seed, write_state_dict


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model on the Hub or in a folder (default: a built-in one)")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"), help="the folder to save and resume")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps in the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop after this step, before the run is over")
    parser.add_argument("--save-every", type=int, default=25, help="steps between checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    set_seed(args.seed)
    model, dataloader = get_model(args.model), get_dataloader(args.model)
    if accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2:
        # FSDP1 may replace the parameters, so it comes before the optimizer.
        model = accelerator.prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.model else 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    model, optimizer, scheduler, dataloader = accelerator.prepare(model, optimizer, scheduler, dataloader)
    set_seed(args.seed, device_specific=True)

    # What a checkpoint holds, under names of our own choosing.
    targets = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "dataloader": dataloader,
        "scaler": accelerator.scaler,
        "rng": RNGState(),
    }

    step, state = 0, None
    if accelerator.is_main_process:
        with suppress(FileNotFoundError):
            state = read_state_dict(args.checkpoint)
    # The main process decides for everyone, since other machines may not see its folder.
    if broadcast_object_list([state is not None])[0]:
        step = accelerator.load_from_state_dict(state, {**targets, "step": step}).values["step"]
        del state
        accelerator.print(f"Resumed from {args.checkpoint} after step {step}")

    last_step = args.steps if args.stop_at is None else min(args.stop_at, args.steps)
    while step < last_step:
        # After a load, this starts with the batch that was next.
        for batch in dataloader:
            with accelerator.accumulate(model):
                loss = get_loss(model, batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            scheduler.step()
            step += 1
            accelerator.print(f"step {step}/{args.steps} loss {accelerator.reduce(loss.detach(), 'mean'):.9g}")

            if step % args.save_every == 0 or step == last_step:
                # The main process gets the tensors, and the others write nothing. A kill here keeps the previous save.
                write_state_dict(accelerator.get_state_dict({**targets, "step": step}), args.checkpoint)
                accelerator.print(f"Saved {args.checkpoint}")
            if step == last_step:
                break
    # The others wait for the file to be written.
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
