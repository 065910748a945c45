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
"""Every scheduler of torch and transformers goes on with the same rates."""

import functools
import tempfile
import unittest

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import SWALR

from accelerate.test_utils.testing import slow
from accelerate.utils import is_transformers_available

from ..checks import Box, warnings_of
from ..harness import launch, make_accelerator, require_transformers
from ..resuming import from_bytes, to_bytes


class Warmup(lr_scheduler.LRScheduler):
    """Keeps the scheduler that it hands over to as an attribute, which its `state_dict` then lists."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 12)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


def scheduler_makers():
    s = lr_scheduler
    makers = [
        lambda o: s.LambdaLR(o, lambda step: 0.9**step),
        lambda o: s.LambdaLR(o, lambda step: np.cos(step / 20)),
        lambda o: s.MultiplicativeLR(o, lambda step: 0.9),
        lambda o: s.StepLR(o, 3),
        lambda o: s.MultiStepLR(o, [2, 7, 7]),
        lambda o: s.ConstantLR(o, total_iters=7),
        lambda o: s.LinearLR(o, total_iters=7),
        lambda o: s.ExponentialLR(o, 0.9),
        lambda o: s.PolynomialLR(o, 12, 2.0),
        lambda o: s.CosineAnnealingLR(o, 7),
        lambda o: s.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: s.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
        lambda o: s.OneCycleLR(o, 0.1, total_steps=20),
        lambda o: s.ReduceLROnPlateau(o, patience=2),
        lambda o: s.SequentialLR(o, [s.LinearLR(o, total_iters=3), s.MultiStepLR(o, [4])], [3]),
        lambda o: s.ChainedScheduler([s.ConstantLR(o, total_iters=7), s.ExponentialLR(o, 0.9)], o),
        lambda o: SWALR(o, 0.01, 8),
        Warmup,
    ]
    if is_transformers_available():
        from transformers import SchedulerType, get_scheduler

        extra = {
            "cosine_with_min_lr": {"min_lr": 0.01},
            "cosine_warmup_with_min_lr": {"min_lr": 0.01},
            "warmup_stable_decay": {"num_decay_steps": 5},
        }
        for kind in SchedulerType:
            options = {"num_warmup_steps": 2, "num_training_steps": 12, "scheduler_specific_kwargs": extra.get(kind)}
            makers.append(functools.partial(get_scheduler, kind, **options))
    return makers


def schedulers():
    accelerator = make_accelerator("single")
    seen = set()

    def kind(scheduler):
        # `prepare` returns transformers' `GreedyLR` unwrapped.
        return type(getattr(scheduler, "scheduler", scheduler))

    for make in scheduler_makers():

        def build():
            optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))]} for _ in "ab"], 0.1, momentum=0.9)
            return dict(zip(("optimizer", "scheduler"), accelerator.prepare(optimizer, make(optimizer))))

        def run(optimizer, scheduler):
            watches_loss = "metrics" in kind(scheduler).step.__code__.co_varnames
            rates = []
            for _ in range(5):
                optimizer.step()
                scheduler.step(*[1.0] * watches_loss)
                rates.append([(float(group["lr"]), group["momentum"]) for group in optimizer.param_groups])
            return rates

        first, second = build(), build()
        seen.add(kind(first["scheduler"]).__name__)
        run(**first)
        accelerator.load_from_state_dict(from_bytes(to_bytes(accelerator.get_state_dict(first))), second)
        assert run(**second) == run(**first), kind(first["scheduler"])
    assert set(lr_scheduler.__all__) - seen == {"LRScheduler"}


def unsaved_scheduler():
    def warns(keep, after_prepare=True):
        accelerator = make_accelerator("single")
        first, second = (torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in "ab")
        _, _, prepared = accelerator.prepare(first, lr_scheduler.StepLR(first, 1), second)
        assert warnings_of(accelerator.get_state_dict)[1] == ""
        keep(accelerator, lr_scheduler.StepLR(prepared if after_prepare else second, 1))
        assert warnings_of(accelerator.get_state_dict, {"optimizer": prepared})[1] == ""
        return warnings_of(accelerator.get_state_dict)[1]

    for after_prepare in (True, False):
        assert warns(lambda *_: None, after_prepare).startswith("optimizers/1: This optimizer has a scheduler")
        assert not warns(lambda accelerator, scheduler: accelerator.prepare(scheduler), after_prepare)
    assert not warns(lambda accelerator, scheduler: accelerator.register_for_checkpointing(scheduler))
    assert not warns(lambda accelerator, s: accelerator.register_for_checkpointing(Box(inside=s.state_dict())))
    assert warns(lambda accelerator, _: accelerator.register_for_checkpointing(Box(epoch=1)))


def in_trainer():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    make_accelerator("single")
    config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=2, save_strategy="no", report_to=[])
        samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)
        trainer.train()
    accelerator = trainer.accelerator
    assert "This optimizer has a scheduler" in warnings_of(accelerator.get_state_dict)[1]
    accelerator.register_for_checkpointing(trainer.lr_scheduler)
    state, warned = warnings_of(accelerator.get_state_dict)
    assert "scheduler" not in warned and state["custom"][0]["last_epoch"] == 2


class SchedulerTest(unittest.TestCase):
    @slow
    @require_transformers
    def test_scheduler_of_transformers_trainer_is_noticed(self):
        launch(in_trainer, 1)

    @slow
    def test_scheduler_that_everything_lacks_is_noticed(self):
        launch(unsaved_scheduler, 1)

    def test_every_scheduler(self):
        launch(schedulers, 1)
