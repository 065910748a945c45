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
"""A state with one value changed is refused with nothing changed, or it trains."""

import contextlib
import copy
import functools
import itertools
import random
import time
import unittest

import torch
from torch import nn
from torch.optim import lr_scheduler

from accelerate.test_utils.testing import slow
from accelerate.utils import gather_object

from ..checks import assert_refused, on_main, snapshot, trained, warnings_of
from ..harness import assert_same, launch, make_accelerator, processes_for, tiered


DELETED = object()
VALUES = [
    *(DELETED, None, "x", -1, 0, 2, 0.5, True, float("nan"), 1j, [], [None], {}, {"x": 1}),
    *(torch.tensor(-1.0), torch.ones(2, 3), torch.ones(2, dtype=torch.long)),
]


def changed(tree, path, value):
    """`tree` with `value` at `path`. The containers on the way are copies."""
    if not path:
        return value
    items = copy.copy(tree) if isinstance(tree, dict) else list(tree)
    items[path[0]] = changed(tree[path[0]], path[1:], value)
    if items[path[0]] is DELETED:
        del items[path[0]]
    return items if isinstance(tree, dict) else type(tree)(items)


def paths_in(tree, path=()):
    if isinstance(tree, (dict, list, tuple)):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield (*path, key)
            yield from paths_in(item, (*path, key))


@contextlib.contextmanager
def noting(path, value):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"With {'nothing' if value is DELETED else repr(value)} at {path}") from error


def any_change(engine, form, count):
    options = {
        "mixed_precision": "fp16",
        "job_options": {"optimizer": functools.partial(torch.optim.AdamW, amsgrad=True)},
    }
    job = trained(engine, **options)
    accelerator = job.accelerator
    # A custom object is the only judge of its own state.
    targets = {key: target for key, target in job.targets.items() if key != "progress"}
    good = (
        snapshot(job, targets) if form == "full" else gather_object([accelerator.get_state_dict(targets, form=form)])
    )
    job.train(2)
    before = snapshot(job, targets)
    # Most paths are alike but for a parameter's name or a position in a long list. Each kind gets the same chance.
    kinds = {}
    for path in paths_in(good):
        kind = tuple("*" if "." in str(key) or (type(key) is int and key > 5) else key for key in path)
        kinds.setdefault(kind, []).append(path)

    chance, refused = random.Random(0), 0
    for i in range(count):
        path, value = chance.choice(chance.choice(list(kinds.values()))), chance.choice(VALUES)
        state = changed(good, path, value)
        with noting(path, value):
            try:
                accelerator.load_from_state_dict(on_main(accelerator, state) if i % 2 else state, targets)
            except ValueError:
                refused += 1
                assert_same(snapshot(job, targets), before)
            else:
                job.train(2), random.gauss(0, 1)
                accelerator.load_from_state_dict(before, targets)
    assert 0 < refused < count


OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
SCHEDULERS = [
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 3),
    lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
]


def every_change():
    def build(optimizer, scheduler):
        model = nn.Linear(3, 2, bias=False)
        optimizer = optimizer(model.parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler and scheduler(optimizer)}

    def train(model, optimizer, scheduler):
        for _ in range(2):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))

    accelerator = make_accelerator("single")
    fused = functools.partial(torch.optim.AdamW, fused=True)
    cases = [(getattr(torch.optim, name), None) for name in OPTIMIZERS] + [(fused, each) for each in SCHEDULERS]
    for case in [*cases, (fused, None)]:
        targets, key = build(*case), "scheduler" if case[1] else "optimizer"
        train(**targets)
        good = accelerator.get_state_dict(targets)
        for path, value in itertools.product(paths_in(good[key], (key,)), VALUES):
            # With a small number here, the state is the sound one of a schedule that has ended.
            if path[-1] == "total_steps" and type(value) in (int, float, bool) and value > 0:
                continue
            targets = build(*case)
            weight = targets["model"].weight.clone()
            with noting(path, value):
                try:
                    accelerator.load_from_state_dict(changed(good, path, value), targets)
                except ValueError:
                    assert torch.equal(targets["model"].weight, weight)
                else:
                    train(**targets)


def known_damage():
    job = trained("fsdp2", mixed_precision="fp16")
    accelerator, rank, good = job.accelerator, job.accelerator.process_index, snapshot(job)
    slots, group = ("optimizer", "state", "head.bias"), ("optimizer", "param_groups", 1)
    for path, value, message in [
        ((*slots, "exp_avg"), None, "exp_avg: should be a tensor"),
        ((*slots, "step"), -1, "step: should be a count"),
        ((*group, "lr"), "x", "param_groups/1/lr: should be a number, and is a string"),
        ((*group, "lr"), DELETED, "param_groups/1/lr: is missing"),
        ((*group, "eps"), DELETED, "param_groups/1/eps: is missing"),
        ((*group, "betas"), (0.9,), "betas: has 1 items"),
        ((*group, "betas", 0), 1.0, "betas/0: should be at least 0 and below 1"),
        (("scheduler", "last_epoch"), None, "last_epoch: should be a number"),
        (("scaler", "growth_interval"), 0.5, "should be an integer"),
        (("rng", f"process_{rank}", "numpy", "state", "pos"), 10**6, "NumPy's position"),
        (("rng", f"process_{rank}", "python", 2), "x", "is not valid RNG state"),
        ((*group, "lr"), 0.5 + rank, "different learning rates"),
    ]:
        assert_refused(job, changed(good, path, value), job.targets, message)

    sharded = accelerator.get_state_dict(job.targets, form="sharded")
    offset = (f"process_{rank}", "tree", 0, "model", "head.bias", 3, 0, 0, 0)
    for value in ("x", 0.5, -1, 11):
        assert_refused(job, changed(sharded, offset, value), job.targets, "head.bias: The sharded dict is damaged")

    load = accelerator.load_from_state_dict
    for path in ((*group, "weight_decay"), ("scheduler", "gamma")):
        assert "different values" in warnings_of(load, changed(good, path, 0.5 + rank), job.targets)[1]
    assert warnings_of(load, good, job.targets)[1] == ""
    result = load(changed(good, (*group, "lr"), DELETED), job.targets, strict=False)
    assert result.missing_keys == ["optimizer/param_groups/1/lr"]


def own_rates():
    accelerator = make_accelerator("ddp")
    stage, rate = nn.Linear(2, 2), 1.0 + accelerator.process_index
    targets = {"model": stage, "optimizer": torch.optim.SGD(stage.parameters())}
    state = {"model": stage.state_dict(), "optimizer": torch.optim.SGD(stage.parameters(), lr=rate).state_dict()}
    assert "different values" in warnings_of(accelerator.load_from_state_dict, state, targets)[1]
    assert targets["optimizer"].param_groups[0]["lr"] == rate


def unusual_but_sound():
    accelerator, optimizer = make_accelerator("single"), torch.optim.SGD([nn.Parameter(torch.ones(1))], nesterov=0)
    phases = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.CosineAnnealingLR(optimizer, T_max=0)]
    # Only older releases of torch take this as an argument.
    phases[0].step_size = float("inf")
    targets = {"optimizer": optimizer, "scheduler": lr_scheduler.SequentialLR(optimizer, phases, [100])}
    state = accelerator.get_state_dict(targets)
    optimizer.step(), targets["scheduler"].step()
    accelerator.load_from_state_dict(state, targets)
    assert_same(accelerator.get_state_dict(targets), state)


def damaged_factors():
    job = trained("single", job_options={"optimizer": torch.optim.Adafactor})
    path = ("optimizer", "state", "embed.weight", "row_var")
    for value, message in [(DELETED, "is missing"), (None, "should be a tensor"), (torch.ones(1, 7), "has shape")]:
        assert_refused(job, changed(snapshot(job), path, value), job.targets, f"row_var: {message}")


def seconds_for_groups(accelerator, count):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    # `add_param_group` is itself quadratic.
    optimizer.param_groups += [{**optimizer.defaults, "params": [nn.Parameter(torch.ones(1))]} for _ in range(count)]
    state, start = accelerator.get_state_dict(optimizer), time.process_time()
    accelerator.load_from_state_dict(state, optimizer)
    return time.process_time() - start


def one_group_for_each_parameter():
    accelerator = make_accelerator("single")
    # 16 times the groups took 70 times as long while matching them was quadratic.
    assert seconds_for_groups(accelerator, 32_000) < 32 * seconds_for_groups(accelerator, 2_000)


CHANGES = [
    ("single", "full", 80),
    ("single", "sharded", 100),
    ("fsdp2", "sharded", 100),
    ("fsdp1", "full", 60),
    ("zero2", "full", 100),
    ("zero3", "sharded", 60),
]


class DamageTest(unittest.TestCase):
    def test_known_damage_is_explained(self):
        launch(known_damage, 2)

    @slow
    def test_stages_keep_their_own_learning_rates(self):
        launch(own_rates, 2)

    def test_values_that_the_job_was_built_with_are_no_damage(self):
        launch(unusual_but_sound, 1)

    @slow
    def test_damaged_factors_are_explained(self):
        launch(damaged_factors, 1)

    @tiered(CHANGES, quick=CHANGES[:1])
    def test_any_change_is_refused_or_trains(self, engine, form, count):
        launch(any_change, processes_for(engine), engine, form, count)

    @slow
    def test_every_change_to_torchs_optimizers_and_schedulers(self):
        launch(every_change, 1)

    @slow
    def test_one_group_for_each_parameter_takes_linear_time(self):
        launch(one_group_for_each_parameter, 1)
