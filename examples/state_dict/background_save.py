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
Keeps the whole training state in one safetensors file, which a thread writes while training goes on.

    accelerate launch examples/state_dict/background_save.py --steps 20
    accelerate launch examples/state_dict/background_save.py --steps 40
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from language_model import get_dataloader, get_loss, get_model
from safetensors import safe_open
from safetensors.torch import save_file

from accelerate import Accelerator
from accelerate.utils import RNGState, broadcast_object_list, flatten_state_dict, set_seed, unflatten_state_dict


def write(state: dict[str, Any], path: Path) -> None:
    """Whenever this is interrupted, `path` holds either the old checkpoint or the new one."""
    partial = Path(f"{path}.partial")
    tensors, metadata = flatten_state_dict(state)
    save_file(tensors, partial, metadata)
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def read(path: Path) -> dict[str, Any]:
    with safe_open(path, framework="pt") as file:
        return unflatten_state_dict({name: file.get_tensor(name) for name in file.keys()}, file.metadata())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.safetensors"))
    parser.add_argument("--steps", type=int, default=20, help="train up to this step")
    parser.add_argument("--save-every", type=int, default=5)
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    model = get_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader())
    targets = dict(model=model, optimizer=optimizer, data=dataloader, scaler=accelerator.scaler, rng=RNGState())

    step = 0
    if broadcast_object_list([args.checkpoint.exists()])[0]:
        state = read(args.checkpoint) if accelerator.is_main_process else None
        step = accelerator.load_from_state_dict(state, {**targets, "step": step}).values["step"]

    writer, writing = ThreadPoolExecutor(max_workers=1), None
    while step < args.steps:
        for batch in dataloader:
            loss = get_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"step {step}/{args.steps} loss {accelerator.reduce(loss.detach(), 'mean'):.9g}")

            if step % args.save_every == 0 or step == args.steps:
                if writing:
                    # Raises if the last write failed, and keeps snapshots from piling up behind a slow disk.
                    writing.result()
                # A snapshot: later steps do not change it.
                state = accelerator.get_state_dict({**targets, "step": step})
                if accelerator.is_main_process:
                    writing = writer.submit(write, state, args.checkpoint)
            if step == args.steps:
                break
    if writing:
        writing.result()
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
