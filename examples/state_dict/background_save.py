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
Takes a snapshot of the whole training state, which a thread writes while training goes on.

    accelerate launch examples/state_dict/background_save.py --steps 20
    accelerate launch examples/state_dict/background_save.py --steps 40
"""

import argparse
from contextlib import suppress
from pathlib import Path

import torch
from language_model import get_dataloader, get_loss, get_model

from accelerate import Accelerator
from accelerate.utils import RNGState, read_state_dict, set_seed, write_state_dict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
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
    with suppress(FileNotFoundError):
        result = accelerator.load_from_state_dict(read_state_dict(args.checkpoint), {**targets, "step": step})
        step = result.values["step"]

    state, writing = None, None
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
                    # The last write must end before its tensors are reused. This raises if it failed.
                    writing.result()
                state = accelerator.get_state_dict({**targets, "step": step}, form="sharded", out=state)
                writing = write_state_dict(state, args.checkpoint, blocking=False)
            if step == args.steps:
                break
    if writing:
        writing.result()
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
