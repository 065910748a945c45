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
A user's script, with workers, random augmentation, dropout, accumulation and a scheduler.

    soak_script.py PATH EPOCHS SEED

`{rank}` in the path stands for the process. The script writes `progress` and `weights.pt` into its working directory.
"""

import random
import sys

import numpy as np
import torch

from accelerate import Accelerator, Checkpointer
from accelerate.utils import set_seed


BATCHES = 14


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * 2 * BATCHES

    def __getitem__(self, index):
        point = torch.arange(8.0).mul(index).sin()
        return point + 0.1 * (torch.randn(8) + random.random() + np.random.rand()), point.sum(0, keepdim=True)


def main(path, epochs, seed):
    # After a stop inside an accumulation, the gradients add up in another order. In fp64 that hardly shows.
    torch.set_default_dtype(torch.float64)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    set_seed(int(seed), device_specific=True)
    layers = [torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.997)
    dataloader = torch.utils.data.DataLoader(Points(), batch_size=2, shuffle=True, num_workers=2)
    model, optimizer, scheduler, dataloader = accelerator.prepare(model, optimizer, scheduler, dataloader)

    with Checkpointer(accelerator, path.format(rank=accelerator.process_index), every=2) as checkpoints:
        checkpoints.resume()
        for epoch in range(dataloader.iteration, int(epochs)):
            for inputs, labels in dataloader:
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), labels))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.is_main_process:
                    with open("progress", "a") as progress:
                        print(epoch * BATCHES + dataloader.batches_yielded, file=progress)
                checkpoints.step()
    if accelerator.is_main_process:
        torch.save({"weights": model.state_dict(), "step": checkpoints.global_step}, "weights.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
