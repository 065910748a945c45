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
"""Training loops of random shapes over random dataloaders. A seed gives the same program in every run."""

import dataclasses
import random
import warnings
from itertools import islice

import numpy as np
import torch

from .dataloader_cases import ALL_CASES, CASES, STATEFUL_CASES, Case


@dataclasses.dataclass
class Program:
    name: str
    cases: list[Case]
    set_epoch: bool
    # By step: `"inner pass"`, `"look"` at one batch, or `"break"`.
    events: dict[int, str]
    steps: int
    accumulation: int

    @classmethod
    def draw(cls, seed, events=("inner pass", "look", "break")):
        rng = random.Random(seed)
        workers = [name for name in ALL_CASES if "workers" in name or "persistent" in name]
        name = rng.choice(workers if rng.random() < 0.25 else [*CASES, *STATEFUL_CASES])
        case = ALL_CASES[name]
        if name in ("shuffled", "generator", "seedable", "augmented", "dispatch", "stateful"):
            options = {"batch_size": rng.randint(1, 5), "drop_last": rng.random() < 0.3}
            given = case.options
            case = dataclasses.replace(case, options=lambda: (given() if callable(given) else given) | options)
        # A second dataloader of the same kind is zipped with the first.
        cases = [case] * rng.choice([1, 1, 1, 2])
        # A second pass would take over the workers, the dispatcher's flag or the dataset's position of the first.
        nests = not any(word in name for word in ("persistent", "stream", "dispatch", "arrays"))
        kinds = [event for event in events if (nests or event == "break") and len(cases) == 1]
        if name.startswith("stateful") and ("stream" in name or "arrays" in name):
            # After a `break` such a dataset may have nothing left, and a dispatcher fails on an empty epoch.
            kinds = []
        chosen = {rng.randint(2, 12): rng.choice(kinds) for _ in range(rng.choice([0, 1, 2]) if kinds else 0)}
        # A resumed loop calls `set_epoch` once more, and one sampler changes with every call.
        set_epoch = rng.random() < 0.4 and name != "stateful_sampler_by_epoch"
        return cls(name, cases, set_epoch, chosen, steps=16, accumulation=rng.choice([1, 1, 2, 3, 4]))

    def run(self, dataloaders, step=0, epoch=0, training=None, pause=lambda step, epoch, done: None):
        """
        What each step and the code after each loop see and draw, and the warnings. The loop keeps its own counts, as a
        program would. `pause` is called where it could save, with those counts and the number of records so far.
        """
        seen = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            while step < self.steps:
                for dataloader in dataloaders if self.set_epoch else ():
                    dataloader.set_epoch(epoch)
                for batches in zip(*dataloaders):
                    step += 1
                    event = self.events.get(step)
                    loss = training and training.step(batches)
                    extra = list(islice(dataloaders[0], {"inner pass": None, "look": 1}.get(event, 0)))
                    seen.append(([batch.flatten().tolist() for batch in (*batches, *extra)], draws(), loss))
                    if event == "break" or step == self.steps:
                        break
                    pause(step, epoch, len(seen))
                if step < self.steps:
                    seen.append((f"end of epoch {epoch}", draws(), training and training.end_epoch()))
                    epoch += 1
                    # A resumed run counts an epoch that was left on its last batch, and `iteration` itself does not.
                    if self.set_epoch or self.events.get(step) != "break":
                        pause(step, epoch, len(seen))
        return seen, [str(warning.message) for warning in caught if warning.category is UserWarning]


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Training:
    """A model that learns from the batches, with a learning rate that falls after each epoch."""

    def __init__(self, accelerator, accumulation):
        self.accelerator, accelerator.gradient_accumulation_steps = accelerator, accumulation
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
        self.model, self.optimizer, self.scheduler = accelerator.prepare(model, optimizer, scheduler)

    def step(self, batches):
        inputs = torch.cat([batch.flatten() for batch in batches]).sin()[:, None]
        with self.accelerator.accumulate(self.model):
            loss = (self.model(inputs) - inputs.square()).square().mean()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()

    def end_epoch(self):
        self.scheduler.step()
        return self.optimizer.param_groups[0]["lr"]
