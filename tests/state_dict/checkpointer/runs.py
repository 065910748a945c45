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
"""A small training run with a dataloader, for the launched processes of these tests."""

import contextlib
import logging
import os
import random
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from ..harness import Model, make_accelerator
from ..harness.job import LENGTH, VOCABULARY


class Tokens(Dataset):
    """With `augments`, each sample gets a random token."""

    def __init__(self, size, augments=True):
        self.rows = torch.randint(VOCABULARY, (size, LENGTH + 1), generator=torch.Generator().manual_seed(0))
        self.augments = augments

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        if self.augments:
            row[random.randrange(LENGTH)] = torch.randint(VOCABULARY, ())
        return index, row


class Run:
    """Each process has `batches` batches in an epoch. `losses` has those of this process."""

    def __init__(self, engine, batches=4, accumulation=1, seed=0, loader=None, **options):
        self.accelerator = make_accelerator(engine, gradient_accumulation_steps=accumulation, **options)
        torch.manual_seed(seed)
        random.seed(seed)
        model = Model(dropout=0.1)
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.8)
        data = Tokens(2 * batches * self.accelerator.num_processes)
        dataloader = DataLoader(data, batch_size=2, shuffle=True, **(loader or {}))
        self.model, self.optimizer, self.scheduler, self.dataloader = self.accelerator.prepare(
            model, optimizer, scheduler, dataloader
        )
        self.losses = []

    def batches(self, epochs):
        """Trains on each batch, and then yields how many there have been in the run."""
        for epoch in range(self.dataloader.iteration, epochs):
            for _, tokens in self.dataloader:
                self.train_on(tokens)
                yield epoch * len(self.dataloader) + self.dataloader.batches_yielded

    def train_on(self, tokens, factor=1.0):
        with self.accelerator.accumulate(self.model):
            loss = self.model(tokens)
            self.accelerator.backward(loss * factor)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def train(self, checkpoints, epochs):
        for _ in self.batches(epochs):
            checkpoints.step()


def own_folder(folder):
    """Stands for a disk that the processes do not share."""
    return Path(folder) / f"machine_{os.environ['RANK']}"


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in Path(folder).glob("step_*"))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_a_byte(folder):
    """In the middle of the save's largest file."""
    file = max(Path(folder).glob("*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@contextlib.contextmanager
def log_lines():
    lines, logger, handler = [], logging.getLogger("accelerate.state_dict"), logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def wait_until_ended(pids):
    """A process whose parent has died may stay a zombie, if nothing on the machine collects those."""
    deadline = time.monotonic() + 30
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"Process {pid} has outlived its job."
                time.sleep(0.05)
