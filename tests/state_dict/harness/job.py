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
The standard training job, and the same job in plain torch as an oracle.

    job = Job(make_accelerator("fsdp2"), seed=0, optimizer="adamw", dropout=0.1)
    losses = job.train(3)
    state = job.accelerator.get_state_dict(job.targets)

    oracle = PlainJob(seed=0, optimizer="adamw")
    oracle.train(3), oracle.model_state(), oracle.optimizer_state()

Batch `i` is the same on any number of processes that divides 24, and so is the schedule. With `dropout=0` a `Job`
therefore follows `PlainJob` to within `ROUNDING`. The seed decides the weights, a buffer and the dropout masks, but
not the data. The position in the data is one of the `targets`, so loading them resumes the job.
"""

import copy
import functools

import torch
from torch import nn

from accelerate.utils import RNGState


# None divides by 2 or 3.
VOCABULARY, WIDTH, HIDDEN, LENGTH = 11, 7, 13, 5
GLOBAL_BATCH_SIZE = 24

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "sgd_momentum": functools.partial(torch.optim.SGD, momentum=0.9),
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Dropout(dropout), nn.Linear(HIDDEN, WIDTH))
        # One row, which leaves empty shards.
        self.gate = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return x + self.mlp(x) * self.gate(x).sigmoid()


class Frozen(nn.Linear):
    """A class of its own for FSDP to wrap, since a flat parameter is frozen as a whole or not at all."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.requires_grad_(False)


class Model(nn.Module):
    """A tiny language model. Calling it on a batch of tokens gives the loss."""

    _no_split_modules = ["Block", "Frozen"]

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])
        self.frozen = Frozen()
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        # Exact in 16 bits, because some engines cast buffers.
        self.register_buffer("offset", torch.randint(-8, 8, (WIDTH,)) / 16)
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, tokens):
        if self.training:
            self.batches_seen += 1
        x = self.embed(tokens[:, :-1])
        x = x + self.offset.to(x.dtype)
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.frozen(x))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def global_batch(index):
    """The tokens of batch `index` for all processes together. It does not draw from the global generator."""
    generator = torch.Generator().manual_seed(index)
    return torch.randint(VOCABULARY, (GLOBAL_BATCH_SIZE, LENGTH + 1), generator=generator)


def _in_blocks(name):
    return "blocks." in name


def _param_groups(model, first_group):
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return [
        {"params": [param for name, param in trained if first_group(name)], "lr": 0.02, "weight_decay": 0.1},
        {"params": [param for name, param in trained if not first_group(name)], "lr": 0.01, "weight_decay": 0.0},
    ]


def _make_optimizer_and_scheduler(model, optimizer, first_group):
    optimizer = OPTIMIZERS.get(optimizer, optimizer)(_param_groups(model, first_group))
    # Its next rate depends on both its own state and the optimizer's.
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.8)


class Progress:
    """The number of batches done, as a custom object."""

    def __init__(self):
        self.batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Job:
    """
    The job under an `Accelerator`. `optimizer` is a key of `OPTIMIZERS`, or a callable that takes parameter groups.
    `first_group(name)` says which parameters form the first of the two groups; by default those of the blocks, as
    `fsdp1_flat` needs groups made of whole FSDP units.
    """

    def __init__(self, accelerator, seed=0, optimizer="adamw", dropout=0.1, first_group=_in_blocks):
        self.accelerator = accelerator
        torch.manual_seed(seed)
        model = Model(dropout)
        fsdp_plugin = getattr(accelerator.state, "fsdp_plugin", None)
        if fsdp_plugin is not None and fsdp_plugin.use_orig_params is False:
            # Flat parameters only exist once the model is wrapped.
            self.model = accelerator.prepare(model)
            rest = _make_optimizer_and_scheduler(self.model, optimizer, first_group)
            self.optimizer, self.scheduler = accelerator.prepare(*rest)
        else:
            rest = _make_optimizer_and_scheduler(model, optimizer, first_group)
            self.model, self.optimizer, self.scheduler = accelerator.prepare(model, *rest)
        # The processes split one global batch, so the schedule ticks once a step however many there are.
        self.scheduler.split_batches = True
        self.progress = Progress()
        accelerator.register_for_checkpointing(self.progress)
        torch.manual_seed(1000 * (seed + 1) + accelerator.process_index)

    @property
    def targets(self):
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.accelerator.scaler,
            "rng": RNGState(),
            "progress": self.progress,
        }

    def local_batch(self, index):
        rows = global_batch(index).tensor_split(self.accelerator.num_processes)[self.accelerator.process_index]
        return rows.to(self.accelerator.device)

    def train(self, steps):
        """Trains on the next `steps` batches, and returns their losses averaged over the processes."""
        losses = []
        for _ in range(steps):
            with self.accelerator.accumulate(self.model):
                loss = self.model(self.local_batch(self.progress.batches))
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.progress.batches += 1
            losses.append(self.accelerator.gather(loss.detach().reshape(1)).double().mean().item())
        return losses


class PlainJob:
    """The job in fp32 on the CPU of the calling process, with no dropout and no Accelerate."""

    def __init__(self, seed=0, optimizer="adamw", first_group=_in_blocks, gradient_accumulation_steps=1):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = Model()
        self.optimizer, self.scheduler = _make_optimizer_and_scheduler(self.model, optimizer, first_group)
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.batches = 0

    def train(self, steps):
        losses = []
        for _ in range(steps):
            loss = self.model(global_batch(self.batches))
            (loss / self.gradient_accumulation_steps).backward()
            self.batches += 1
            if self.batches % self.gradient_accumulation_steps == 0:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def model_state(self):
        return copy.deepcopy(dict(self.model.state_dict()))

    def optimizer_state(self):
        """A copy of the optimizer's state, keyed by parameter name."""
        name_of = {param: name for name, param in self.model.named_parameters()}
        state = {name_of[param]: slots for param, slots in self.optimizer.state.items()}
        groups = [{**group, "params": [name_of[p] for p in group["params"]]} for group in self.optimizer.param_groups]
        return copy.deepcopy({"state": state, "param_groups": groups})
