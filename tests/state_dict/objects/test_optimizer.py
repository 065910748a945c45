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
"""Optimizers of every kind, and the ways in which training loops spread them over models."""

import functools
import unittest

import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ..checks import assert_raises_everywhere, assert_refused, snapshot, trained, warnings_of
from ..harness import Job, PlainJob, assert_same, launch, make_accelerator, tiered
from ..resuming import assert_resumes, from_bytes, to_bytes


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]
ELEMENTWISE = {
    **{name: {} for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


def with_tensor_rates(groups):
    return torch.optim.AdamW([{**group, "lr": torch.tensor(group["lr"])} for group in groups], foreach=False)


def muon(groups):
    # It takes only matrices, and under FSDP2 not those of one row.
    return torch.optim.Muon(
        [{**group, "params": [p for p in group["params"] if p.ndim == 2 and len(p) > 1]} for group in groups]
    )


class Wrapping(torch.optim.Optimizer):
    """Shares its groups and state with the optimizer that steps, as Lookahead and SAM do."""

    def __init__(self, groups):
        super().__init__(groups, {})
        self.base = torch.optim.AdamW(self.param_groups)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def step(self, closure=None):
        self.base.step()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups, self.state = self.base.param_groups, self.base.state


class PythonNumbers(torch.optim.Optimizer):
    """Keeps an int and a float, under names for which torch's optimizers keep tensors."""

    def __init__(self, groups, with_size):
        super().__init__(groups, {"lr": 0.1})
        self.with_size = with_size

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                slots = self.state[parameter]
                slots["step"] = slots.get("step", 0) + 1
                assert type(slots["step"]) is int
                slots.setdefault("exp_avg", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.1)
                if self.with_size:
                    slots["step_size"] = slots.get("step_size", 1.0) * 0.9
                parameter.sub_(slots["exp_avg"] * (group["lr"] * slots.get("step_size", 1) / slots["step"]))


def optimizers(engine):
    makers = {name: functools.partial(getattr(torch.optim, name), **options) for name, options in ELEMENTWISE.items()}
    makers["foreach"] = functools.partial(torch.optim.NAdam, foreach=True)
    makers["fused"] = functools.partial(torch.optim.AdamW, fused=True)
    makers["tensor lr"] = with_tensor_rates
    makers["numbers"] = functools.partial(PythonNumbers, with_size=engine in ("ddp", "fsdp2"))
    if engine in ("ddp", "fsdp1_flat"):
        makers["wrapping"] = Wrapping
    if engine == "fsdp2":
        # DTensors lack its masked assignment.
        del makers["Rprop"]
    if engine == "fsdp1":
        # It makes its slots before FSDP slices the parameters, and cannot step.
        del makers["Adagrad"]
    if engine == "ddp":
        makers["Adafactor"] = torch.optim.Adafactor
    if engine in ("ddp", "fsdp2") and hasattr(torch.optim, "Muon"):
        makers["Muon"] = muon
    for name, make in makers.items():

        def build(seed):
            job = Job(make_accelerator(engine), seed=seed, optimizer=make)
            # Muon steps only some parameters, so it does not clear the others' gradients.
            if name == "Muon":
                job.optimizer.optimizer.zero_grad = job.model.zero_grad
            return job

        # Printed, so that a failure names its optimizer.
        print(name)
        assert_resumes(build)


def unusual_optimizers():
    """LBFGS needs a closure, and the other two take sparse gradients."""
    accelerator = make_accelerator("single")
    makers = [
        (functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2), False),
        (torch.optim.SparseAdam, True),
        (functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), True),
    ]
    for make, sparse in makers:

        def build(seed):
            torch.manual_seed(seed)
            model = nn.Embedding(5, 3, sparse=sparse)
            return dict(zip(("model", "optimizer"), accelerator.prepare(model, make(list(model.parameters())))))

        def train(model, optimizer):
            def closure():
                optimizer.zero_grad()
                loss = model(torch.tensor([0, 2, 2], device=accelerator.device)).pow(4).sum()
                loss.backward()
                return loss

            for _ in range(2):
                optimizer.step(closure)
            return model.weight.detach().clone()

        first, second = build(0), build(1)
        train(**first)
        accelerator.load_from_state_dict(from_bytes(to_bytes(accelerator.get_state_dict(first))), second)
        assert_same(train(**second), train(**first))


def tensor_rate_keeps_its_identity():
    job = trained("ddp", job_options={"optimizer": with_tensor_rates})
    state, rate = snapshot(job), job.optimizer.param_groups[0]["lr"]
    expected = rate.clone()
    job.train(3)
    job.accelerator.load_from_state_dict(state, job.targets)
    assert job.optimizer.param_groups[0]["lr"] is rate
    assert_same(rate, expected)


class LowBit(torch.optim.Optimizer):
    """Momentum in 8 bits with a scale for each tensor, as low-bit optimizers keep it."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                local = (lambda t: t.to_local()) if hasattr(parameter, "to_local") else (lambda t: t)
                slots, momentum = self.state[parameter], local(parameter.grad)
                if slots:
                    momentum = momentum + 0.9 * slots["codes"] * slots["scale"]
                slots["scale"] = momentum.norm() / 127 + 1e-12
                slots["codes"] = (momentum / slots["scale"]).round().to(torch.int8)
                local(parameter).sub_(group["lr"] * momentum)


def low_bit(engine):
    if engine == "ddp":
        return assert_resumes(lambda seed: Job(make_accelerator(engine), seed=seed, optimizer=LowBit))
    job = trained(engine, job_options={"optimizer": LowBit})
    assert_raises_everywhere(NotImplementedError, "`LowBit` keeps", job.accelerator.get_state_dict, job.optimizer)


def exact_slots():
    job = Job(make_accelerator("ddp"))
    fresh = snapshot(job, job.optimizer)
    assert fresh["state"] == {} and not job.optimizer.state
    job.train(1)
    job.accelerator.load_from_state_dict(fresh, job.optimizer)
    assert not job.optimizer.state


def changed_options():
    def build(schedule, lr=0.1, weight_decay=0.01):
        accelerator, model = make_accelerator("single"), nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay)
        scheduler = schedule and schedule(optimizer, 2)
        _, optimizer = accelerator.prepare(model, optimizer)
        return accelerator, optimizer, scheduler

    def load(state, *args, **options):
        accelerator, optimizer, _ = build(*args, **options)
        _, warning = warnings_of(accelerator.load_from_state_dict, state, optimizer)
        assert optimizer.param_groups[0]["lr"] == 0.03
        return warning

    # A scheduler notes the first rate in the group. Under a schedule by hand, nothing does.
    for schedule in (torch.optim.lr_scheduler.StepLR, None):
        accelerator, optimizer, _ = build(schedule)
        optimizer.param_groups[0]["lr"] = 0.03
        state = accelerator.get_state_dict(optimizer)
        assert load(state, schedule) == ""
        assert "`weight_decay` to 0, but the saved run had 0.01" in load(state, schedule, weight_decay=0.0)
        assert "`lr` to 0.5, but the saved run had 0.1," in load(state, schedule, lr=0.5)
    # torch's own state does not tell what the rate was at first.
    assert load(optimizer.state_dict(), None) == ""


def two_jobs(engine):
    accelerator = make_accelerator(engine)
    jobs = [Job(accelerator, seed=seed) for seed in (0, 1)]
    jobs[0].train(1), jobs[1].train(2)
    state = accelerator.get_state_dict()
    expected = [job.train(2) for job in jobs]
    accelerator = make_accelerator(engine)
    jobs = [Job(accelerator, seed=seed) for seed in (2, 3)]
    accelerator.load_from_state_dict(state)
    assert [job.train(2) for job in jobs] == expected


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.unused = nn.Parameter(torch.randn(5))


def one_optimizer_over_two_models(engine):
    def build(seed):
        accelerator = make_accelerator(engine)
        torch.manual_seed(seed)
        # DDP would wait for the unused parameter's gradient, so that engine runs the models unwrapped.
        first, second = (accelerator.prepare(Scaled()) if engine != "ddp" else Scaled() for _ in "ab")
        loose = nn.Parameter(torch.randn(3))
        groups = [{"params": [*second.parameters(), *first.parameters()]}, {"params": [loose]}]
        optimizer = accelerator.prepare_optimizer(torch.optim.AdamW(groups, lr=0.1, foreach=False), False)
        return accelerator, {"a": first, "b": second, "optimizer": optimizer, "loose": nn.ParameterList([loose])}

    def train(a, b, optimizer, loose):
        losses = []
        for _ in range(2):
            output = b(a(torch.ones(3, device=a.bias.device)))
            loss = (output.cpu() * loose[0]).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def without_loose(targets):
        return {key: target for key, target in targets.items() if key != "loose"}

    accelerator, targets = build(0)
    train(**targets)
    state = accelerator.get_state_dict(without_loose(targets), all_processes=True)
    loose = accelerator.get_state_dict(targets["loose"], form="full")
    names = [f"{owner}.{name}" for owner in "01" for name in ("weight", "bias", "unused")]
    assert [group["params"] for group in state["optimizer"]["param_groups"]] == [names, ["_loose.0"]]
    assert set(state["optimizer"]["state"]) == {*names, "_loose.0"} - {"0.unused", "1.unused"}
    expected = train(**targets)

    accelerator, targets = build(1)
    accelerator.load_from_state_dict(state, without_loose(targets))
    accelerator.load_from_state_dict(loose, targets["loose"])
    assert train(**targets) == expected


def before_prepare(engine):
    job = trained(engine)
    plain = PlainJob()
    state = snapshot(job, job.optimizer)
    assert_refused(job, state, plain.optimizer, "Call `accelerator.prepare` first")


class OptimizerTest(unittest.TestCase):
    @tiered(ENGINES, quick=["ddp"])
    def test_every_optimizer(self, engine):
        launch(optimizers, 2, engine)

    @slow
    def test_optimizers_that_need_one_process(self):
        launch(unusual_optimizers, 1)

    @slow
    def test_tensor_rate_keeps_its_identity(self):
        launch(tensor_rate_keeps_its_identity, 2)

    @tiered(ENGINES, quick=[])
    def test_low_bit_optimizer_resumes_or_is_refused(self, engine):
        launch(low_bit, 2, engine)

    def test_optimizer_ends_with_the_saved_slots(self):
        launch(exact_slots, 2)

    def test_options_that_the_script_has_changed_warn(self):
        launch(changed_options, 1)

    @tiered(["ddp", "fsdp2", "fsdp1"], quick=["fsdp1"])
    def test_two_models_with_two_optimizers(self, engine):
        launch(two_jobs, 2, engine)

    @tiered(["ddp", "fsdp2"], quick=[])
    def test_one_optimizer_over_two_models_and_a_loose_parameter(self, engine):
        launch(one_optimizer_over_two_models, 2, engine)

    @tiered(["fsdp2", "fsdp1"], quick=[])
    def test_unprepared_optimizer_is_refused(self, engine):
        launch(before_prepare, 2, engine)
