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
A run that survives pre-emption. Stop it with `kill`, or with `kill -9`, and start it again with the same command.

    accelerate launch examples/state_dict/preemptible.py
    accelerate launch examples/state_dict/preemptible.py --checkpoint s3://bucket/run

It saves in the background, and keeps the two newest saves and the one with the lowest loss.
"""

import argparse
import itertools
import logging

import torch
from language_model import get_dataloader, get_loss, get_model

from accelerate import Accelerator, Checkpointer
from accelerate.logging import set_verbosity_info
from accelerate.utils import set_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", default="checkpoint", help="a folder or a URL")
    parser.add_argument("--steps", type=int, default=2000, help="train up to this step")
    parser.add_argument("--save-every", type=int, default=200)
    args = parser.parse_args()
    # Shows a line for each save and resume.
    logging.basicConfig()
    set_verbosity_info()

    accelerator = Accelerator()
    set_seed(0)
    model = get_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, get_dataloader())

    with Checkpointer(accelerator, args.checkpoint, every=args.save_every, keep_best=1) as checkpoints:
        checkpoints.resume()
        batches = (batch for _ in itertools.count(dataloader.iteration) for batch in dataloader)
        while checkpoints.global_step < args.steps:
            loss = get_loss(model, next(batches))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            loss = accelerator.reduce(loss.detach(), "mean")
            accelerator.print(f"step {checkpoints.global_step}/{args.steps} loss {loss:.9g}")
            checkpoints.step(metric=loss)
    accelerator.end_training()


if __name__ == "__main__":
    main()
