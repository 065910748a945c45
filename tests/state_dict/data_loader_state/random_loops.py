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

    @classmethod
    def draw(cls, seed, events=("inner pass", "look", "break")):
        rng = random.Random(seed)
        workers = [name for name in ALL_CASES if "workers" in name or "persistent" in name]
        name = rng.choice(workers if rng.random() < 0.08 else [*CASES, *STATEFUL_CASES])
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
        return cls(name, cases, rng.random() < 0.4 and name != "stateful_sampler_by_epoch", chosen, steps=16)

    def run(self, dataloaders, step=0, epoch=0, after_step=lambda step, epoch: None):
        """What each step sees and draws, and the warnings. The loop keeps its own counts, as a program would."""
        seen = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            while step < self.steps:
                for dataloader in dataloaders if self.set_epoch else ():
                    dataloader.set_epoch(epoch)
                for batches in zip(*dataloaders):
                    step += 1
                    event = self.events.get(step)
                    extra = list(islice(dataloaders[0], {"inner pass": None, "look": 1}.get(event, 0)))
                    draws = torch.rand(()).item(), np.random.rand(), random.random()
                    seen.append(([batch.flatten().tolist() for batch in (*batches, *extra)], draws))
                    if event == "break" or step == self.steps:
                        break
                    after_step(step, epoch)
                epoch += 1
        return seen, [str(warning.message) for warning in caught if warning.category is UserWarning]
