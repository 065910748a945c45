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
"""What a program pays that never calls either method. Each function gives seconds in all, and our share."""

import inspect
import random
import re
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, Sampler, TensorDataset

from accelerate.data_loader import prepare_data_loader


def import_share() -> tuple[float, float]:
    # The first run fills the bytecode cache, as installing does.
    with tempfile.TemporaryDirectory() as cache:
        code = "import sys; sys.dont_write_bytecode = False; import accelerate"
        command = [sys.executable, "-X", "importtime", "-X", f"pycache_prefix={cache}", "-c", code]
        log = [subprocess.run(command, capture_output=True, text=True, check=True).stderr for _ in range(2)][-1]
    modules = re.findall(r"(\d+) \|\s+(\d+) \|\s+(\S+)", log)
    total = next(int(cumulative) for _, cumulative, name in modules if name == "accelerate")
    ours = ("accelerate.state_dict", "accelerate.data_loader_state")
    return total / 1e6, sum(int(own) for own, _, name in modules if name.startswith(ours)) / 1e6


class Rows(Dataset):
    """A dataset of the user's own, which for all that the tracking knows may draw random numbers."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self.rows[index],)


class NoisyRows(Rows):
    """It moves all three global generators, so a worker has to send each of their states with every batch."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self.rows[index] + torch.rand(()) + np.random.rand() + random.random(),)


class Mixture(Sampler):
    def __init__(self, parts: int) -> None:
        self.parts = [RandomSampler(range(4), generator=torch.Generator()) for _ in range(parts)]

    def __iter__(self) -> Iterator[int]:
        return iter(self.parts[0])


def tracking_costs() -> dict[str, tuple[float, float]]:
    rows = torch.zeros(2000, 4)
    costs = {}
    for name, loader in (
        ("a `TensorDataset`", DataLoader(TensorDataset(rows), batch_size=4)),
        ("your own `Dataset`", DataLoader(Rows(rows), batch_size=4)),
        ("a `Dataset` that draws, with 2 workers", DataLoader(NoisyRows(rows), batch_size=4, num_workers=2)),
    ):
        total, ours = _epoch_cost(loader)
        costs[f"A batch of {name}"] = total / len(loader), ours / len(loader)
    costs["An epoch of one batch, with 20,000 sub-samplers"] = _epoch_cost(
        DataLoader(Rows(rows), 4, sampler=Mixture(20_000))
    )
    return costs


def _epoch_cost(loader: DataLoader) -> tuple[float, float]:
    """Our share is the difference to Accelerate's own loop, which is run in turns with it and no tracking."""
    prepared: Any = prepare_data_loader(loader, torch.device("cpu"))
    untracked = SimpleNamespace(resumes=False, open=lambda loader: iter(loader.base_dataloader))
    own_loop = inspect.unwrap(type(prepared).__iter__)
    loops = (lambda: sum(1 for _ in prepared), lambda: sum(1 for _ in own_loop(prepared, untracked)))
    total, without = map(min, zip(*([timeit.timeit(loop, number=1) for loop in loops] for _ in range(20))))
    return total, total - without
