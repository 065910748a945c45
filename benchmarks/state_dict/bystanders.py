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
"""What a program pays that never calls either method. Each function gives seconds with the fork, and without."""

import gc
import inspect
import random
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import accelerate
from accelerate.data_loader import prepare_data_loader


def import_costs(stock: Path, repeats: int) -> tuple[float, float]:
    """`stock` is a wheel of Accelerate's release."""
    with tempfile.TemporaryDirectory() as folder:
        # From inside a wheel, Python would compile the source each time.
        shutil.unpack_archive(stock, f"{folder}/stock", "zip")
        fork = Path(accelerate.__file__).parents[1]
        script = Path(__file__).with_name("importing.py")
        command = [sys.executable, str(script), f"{folder}/bytecode", str(repeats), f"{folder}/stock", str(fork)]
        theirs, ours = map(float, subprocess.check_output(command, text=True).split()[-2:])
    return ours, theirs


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


def batch_costs(repeats: int) -> dict[str, tuple[float, float]]:
    rows = torch.zeros(2000, 4)
    loaders = {
        "a `TensorDataset`": DataLoader(TensorDataset(rows), batch_size=4),
        "your own `Dataset`": DataLoader(Rows(rows), batch_size=4),
        "a `Dataset` that draws, with 2 workers": DataLoader(NoisyRows(rows), batch_size=4, num_workers=2),
    }
    return {name: _batch_cost(loader, repeats) for name, loader in loaders.items()}


def _batch_cost(loader: DataLoader, repeats: int) -> tuple[float, float]:
    """The best epoch, in turns with Accelerate's own loop, which does not track the position."""
    prepared: Any = prepare_data_loader(loader, torch.device("cpu"))
    untracked = SimpleNamespace(resumes=False, open=lambda loader: iter(loader.base_dataloader))
    own_loop = inspect.unwrap(type(prepared).__iter__)
    loops = (lambda: sum(1 for _ in prepared), lambda: sum(1 for _ in own_loop(prepared, untracked)))
    # `timeit` turns the garbage collector off, unless its set-up turns it on again.
    turns = [[timeit.timeit(loop, gc.enable, number=1) / len(loader) for loop in loops] for _ in range(repeats)]
    ours, theirs = map(min, zip(*turns))
    return ours, theirs
