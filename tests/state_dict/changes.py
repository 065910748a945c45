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
The guide's changes at a resume, for `test_docs.py`. Each edits a sharded save, and the run must then follow one in plain
torch to which the same change was made on the live objects.
"""

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR

from accelerate.utils import read_state_dict, write_state_dict

from .checks import warnings_of
from .harness import ROUNDING, Model, assert_same, global_batch, make_accelerator
from .harness.job import VOCABULARY, WIDTH


BEFORE, AFTER = range(3), range(3, 6)


class Run:
    """On `engine`, or in plain torch if that is `None`."""

    def __init__(
        self, engine, model, schedule=lambda optimizer: StepLR(optimizer, 2, 0.8), lr=0.02, weight_decay=0.01
    ):
        self.accelerator = engine and make_accelerator(engine, step_scheduler_with_optimizer=False)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.model, self.optimizer = model, torch.optim.AdamW(trained, lr=lr, weight_decay=weight_decay)
        self.scheduler = schedule(self.optimizer)
        if engine:
            self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
                model, self.optimizer, self.scheduler
            )
        self.targets = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        losses, accelerator = [], self.accelerator
        for batch in map(global_batch, steps):
            if accelerator:
                rows = batch.tensor_split(accelerator.num_processes)[accelerator.process_index]
                accelerator.backward(loss := self.model(rows.to(accelerator.device)))
                loss = accelerator.reduce(loss.detach(), "mean")
            else:
                (loss := self.model(batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            # A loss that never improves makes `ReduceLROnPlateau` lower the rate.
            is_plateau = isinstance(getattr(self.scheduler, "scheduler", self.scheduler), ReduceLROnPlateau)
            self.scheduler.step(*([1.0] if is_plateau else []))
            losses.append(loss.item())
        return losses

    def take_over(self, old, slots, with_schedule=True):
        """In plain torch: give each parameter the `slots(name)`, and go on with the schedule of `old`."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                self.optimizer.state[parameter] = slots(name)
        if with_schedule:
            self.scheduler.load_state_dict(old.scheduler.state_dict())
            self.optimizer.param_groups[0]["lr"] = old.optimizer.param_groups[0]["lr"]

    def slots(self, name):
        return {key: value.clone() for key, value in self.optimizer.state[self.model.get_parameter(name)].items()}


def seeded(seed, kind=Model):
    torch.manual_seed(seed)
    return kind()


def first_run(engine, **options):
    """Saves a run on `engine`, and returns the same run in plain torch."""
    run, plain = Run(engine, seeded(0), **options), Run(None, seeded(0), **options)
    assert_same(run.train(BEFORE), plain.train(BEFORE), **ROUNDING)
    write_state_dict(run.accelerator.get_state_dict(run.targets, form="sharded"), "checkpoint")
    run.accelerator.wait_for_everyone()
    return plain


def resume(run, code, **names):
    """Returns the load's warnings."""
    names |= {"accelerator": run.accelerator, "optimizer": run.optimizer, "targets": run.targets}
    return warnings_of(exec, code, {**names, "torch": torch, "read_state_dict": read_state_dict})[1]


def assert_follows(run, plain):
    assert_same(run.train(AFTER), plain.train(AFTER), **ROUNDING)
    weights = run.accelerator.get_state_dict(run.model, all_processes=True)
    assert_same(dict(weights), dict(plain.model.state_dict()), **ROUNDING)


def new_schedule(engine, code):
    def cosine(optimizer):
        return CosineAnnealingLR(optimizer, 8)

    def plateau(optimizer):
        return ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    # `ReduceLROnPlateau` leaves no `initial_lr`, so the state has the first rate in its header.
    for before, after, entered_at in [(plateau, plateau, 0), (cosine, plateau, 0), (cosine, cosine, len(BEFORE))]:
        old = first_run(engine, schedule=before)
        options = {"schedule": after, "lr": 0.03, "weight_decay": 0.2}
        run, plain = Run(engine, seeded(1), **options), Run(None, old.model, **options)
        for _ in range(entered_at):
            run.scheduler.step()
            plain.scheduler.step()
        plain.take_over(old, old.slots, with_schedule=False)
        assert resume(run, code) == ""
        assert_follows(run, plain)


class LargerVocabulary(Model):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY + 4, WIDTH), nn.Linear(WIDTH, VOCABULARY + 4)
        self.head.weight = self.embed.weight


def larger_vocabulary(engine, code):
    def extended(tensor):
        if tensor.shape[:1] != (VOCABULARY,):
            return tensor
        return torch.stack([*tensor, *[tensor.sum(0) / VOCABULARY] * 4])

    old = first_run(engine)
    run, plain = Run(engine, seeded(1, LargerVocabulary)), Run(None, LargerVocabulary())
    plain.model.load_state_dict({name: extended(tensor) for name, tensor in old.model.state_dict().items()})
    plain.take_over(old, lambda name: {key: extended(value) for key, value in old.slots(name).items()})
    assert resume(run, code, vocab_size=VOCABULARY + 4) == ""
    assert_follows(run, plain)


class NewHead(Model):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCABULARY + 2)


def new_head(engine, code):
    def slots(name):
        if not name.startswith("head."):
            return old.slots(name)
        zeros = torch.zeros_like(plain.model.get_parameter(name))
        return {
            "step": torch.tensor(len(BEFORE) if is_flat else 0.0).float(),
            "exp_avg": zeros,
            "exp_avg_sq": zeros + 0,
        }

    old, is_flat = first_run(engine), engine.startswith("zero")
    run, plain = Run(engine, seeded(1, NewHead)), Run(None, seeded(1, NewHead))
    body = {name: tensor for name, tensor in old.model.state_dict().items() if not name.startswith("head.")}
    plain.model.load_state_dict(body, strict=False)
    plain.take_over(old, slots)
    assert ("with the others' step count" in resume(run, code)) == is_flat
    assert_follows(run, plain)


class Renamed(Model):
    def __init__(self):
        super().__init__()
        self.layers = self._modules.pop("blocks")

    def __getattr__(self, name):
        return super().__getattr__("layers" if name == "blocks" else name)


def renamed_keys(engine, code):
    first_run(engine)
    # This one is never stopped.
    run, plain = Run(engine, seeded(1, Renamed)), Run(None, seeded(0, Renamed))
    plain.train(BEFORE)
    assert resume(run, code) == ""
    assert_follows(run, plain)
