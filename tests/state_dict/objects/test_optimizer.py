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
"""What real training loops hold, on engines that keep tensors whole, in DTensors and in flat partitions."""

import copy
import functools
import unittest

import numpy as np
import torch
from parameterized import parameterized
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn

from accelerate.utils import PerProcess, is_deepspeed_available, is_transformers_available

from ..checks import assert_raises_everywhere, assert_refused, on_main, snapshot, trained, warnings_of
from ..harness import Job, Model, PlainJob, assert_same, launch, make_accelerator, require_peft
from ..resuming import from_bytes, to_bytes


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", *(["zero2", "zero3"] if is_deepspeed_available() else [])]
ELEMENTWISE = {
    **{name: {} for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


def assert_resumes(build, steps=3):
    """`build(seed)` makes a job. Another one that is given its saved state goes on exactly as it does."""
    job = build(0)
    job.train(steps)
    file = to_bytes(job.accelerator.get_state_dict(job.targets))
    expected = job.train(3), snapshot(job)
    job = build(1)
    job.accelerator.load_from_state_dict(from_bytes(file), job.targets)
    assert_same((job.train(3), snapshot(job)), expected)


def with_tensor_rates(groups):
    return torch.optim.AdamW([{**group, "lr": torch.tensor(group["lr"])} for group in groups], foreach=False)


def muon(groups):
    # It takes only matrices, and under FSDP2 not those of one row.
    return torch.optim.Muon(
        [{**group, "params": [p for p in group["params"] if p.ndim == 2 and len(p) > 1]} for group in groups]
    )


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

        try:
            assert_resumes(build)
        except Exception as error:
            error.add_note(f"With the optimizer {name}")
            raise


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


class Warmup(lr_scheduler.LRScheduler):
    """Keeps the scheduler that it hands over to as an attribute, which its `state_dict` then lists."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 12)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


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


def overflow(engine):
    def build(seed):
        job = Job(make_accelerator(engine, mixed_precision="fp16"), seed=seed)
        train = job.train

        def train_with_overflow(steps):
            losses = train(steps - 1)
            handle = job.model.register_forward_hook(lambda module, args, loss: loss * 1e30)
            train(1)
            handle.remove()
            assert job.optimizer.step_was_skipped
            return losses

        job.train = train_with_overflow
        return job

    assert_resumes(build)


def middle_of_accumulation():
    job = trained("fsdp2", steps=3, gradient_accumulation_steps=2)
    get = job.accelerator.get_state_dict
    assert "accelerator.sync_gradients" in warnings_of(get, job.optimizer)[1]
    assert warnings_of(get, job.model, form="full")[1] == ""
    job.train(1)
    assert warnings_of(get, job.optimizer)[1] == ""


def rollback(engine):
    job = trained(engine)
    state = job.accelerator.get_state_dict()
    pristine = copy.deepcopy(state)
    expected = job.train(3)
    for _ in range(3):
        job.accelerator.load_from_state_dict(state)
        assert job.train(3) == expected
    assert_same(state, pristine)


def export(engine):
    job = trained(engine)
    full = snapshot(job)
    state = job.accelerator.get_state_dict(job.targets, dtype=torch.bfloat16, all_processes=True)
    cast = {name: value.bfloat16() if value.is_floating_point() else value for name, value in full["model"].items()}
    assert_same(state["model"], cast)
    assert_same(state["optimizer"], full["optimizer"])
    assert state["model"]["head.weight"] is state["model"]["embed.weight"]


def lora(engine):
    from peft import LoraConfig, get_peft_model

    def build(seed):
        accelerator = make_accelerator(engine)
        torch.manual_seed(0)
        base = Model(dropout=0.1)
        torch.manual_seed(seed)
        model = get_peft_model(base, LoraConfig(r=2, target_modules=["mlp.0"], init_lora_weights=False))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
        job = Job(accelerator)
        job.model, job.optimizer = accelerator.prepare(model, optimizer)
        return job

    job = build(0)
    job.train(2)
    state = job.accelerator.get_state_dict(job.targets, trainable_only=True, all_processes=True)
    adapters = [f"blocks.{i}.mlp.0.lora_{half}.default.weight" for i in "01" for half in "AB"]
    assert set(state["model"]) == {f"base_model.model.{name}" for name in [*adapters, "offset", "batches_seen"]}
    expected = job.train(3)

    job = build(1)
    assert_refused(job, state, job.targets, "load it with the same option")
    job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets, trainable_only=True)
    assert job.train(3) == expected


class ListAverage:
    def __init__(self, parameters):
        self.tensors = [parameter.detach().clone() for parameter in parameters]

    def update_parameters(self, model):
        for average, parameter in zip(self.tensors, model.parameters()):
            average.lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        self.tensors = state["tensors"]


def averages(engine):
    def build(seed):
        job = Job(make_accelerator(engine), seed=seed)
        module = AveragedModel(Model(), job.accelerator.device, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        if engine == "fsdp2":
            torch.distributed.fsdp.fully_shard(module.module, mesh=job.model.embed.weight.device_mesh)
        return job, {"module": module, "list": ListAverage(job.model.parameters())}

    def train(job, averages):
        for _ in range(2):
            job.train(1)
            for average in averages.values():
                average.update_parameters(job.model)
        tensors = [*averages["module"].parameters(), *averages["list"].tensors]
        return [tensor.full_tensor() if engine == "fsdp2" else tensor.detach().clone() for tensor in tensors]

    job, first = build(0)
    expected = train(job, first)
    state = job.accelerator.get_state_dict({**job.targets, **first})
    if state:
        assert_same(state["list"]["tensors"], expected[len(expected) // 2 :])
        assert_same(state["module"]["module.embed.weight"], expected[0])
    expected = train(job, first)
    job, second = build(1)
    job.accelerator.load_from_state_dict(state, {**job.targets, **second})
    assert_same(train(job, second), expected)


def average_of_flat_slices(engine):
    job = trained(engine)
    average = ListAverage(getattr(parameter, "ds_tensor", parameter) for parameter in job.model.parameters())
    assert "Wrap it in `PerProcess`" in warnings_of(job.accelerator.get_state_dict, average)[1]
    state, warned = warnings_of(job.accelerator.get_state_dict, PerProcess(average))
    expected, average.tensors = average.tensors, []
    job.accelerator.load_from_state_dict(state, PerProcess(average))
    assert not warned
    assert_same(average.tensors, expected)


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


def pending_gradients():
    state = snapshot(trained("fsdp2"))
    job = Job(make_accelerator("fsdp2"), seed=1)
    job.accelerator.backward(job.model(job.local_batch(0)))
    job.accelerator.load_from_state_dict(state, job.targets)
    assert_same(snapshot(job), state)


def before_prepare(engine):
    job = trained(engine)
    plain = PlainJob()
    state = snapshot(job, job.optimizer)
    assert_refused(job, state, plain.optimizer, "Call `accelerator.prepare` first")


class LoopsTest(unittest.TestCase):
    @parameterized.expand(ENGINES)
    def test_every_optimizer(self, engine):
        launch(optimizers, 2, engine, timeout=180)

    def test_optimizers_that_need_one_process(self):
        launch(unusual_optimizers, 1)

    def test_tensor_rate_keeps_its_identity(self):
        launch(tensor_rate_keeps_its_identity, 2)

    def test_every_scheduler(self):
        launch(schedulers, 1)

    @parameterized.expand(["ddp", "fsdp2"])
    def test_step_that_overflowed(self, engine):
        launch(overflow, 2, engine)

    def test_middle_of_accumulation_warns(self):
        launch(middle_of_accumulation, 2)

    @parameterized.expand(ENGINES)
    def test_rollback(self, engine):
        launch(rollback, 2, engine)

    @parameterized.expand(ENGINES)
    def test_export_in_another_dtype(self, engine):
        launch(export, 2, engine)

    @parameterized.expand(["ddp", "fsdp2", "fsdp1"])
    @require_peft
    def test_lora(self, engine):
        launch(lora, 2, engine)

    @parameterized.expand([engine for engine in ENGINES if engine in ("ddp", "fsdp2", "zero2")])
    def test_moving_averages(self, engine):
        launch(averages, 2, engine)

    @parameterized.expand([engine for engine in ENGINES if engine in ("fsdp1", "zero3")])
    def test_average_of_flat_slices_is_noticed(self, engine):
        launch(average_of_flat_slices, 2, engine)

    @parameterized.expand(["ddp", "fsdp2", "fsdp1"])
    def test_two_models_with_two_optimizers(self, engine):
        launch(two_jobs, 2, engine)

    @parameterized.expand(["ddp", "fsdp2"])
    def test_one_optimizer_over_two_models_and_a_loose_parameter(self, engine):
        launch(one_optimizer_over_two_models, 2, engine)

    @parameterized.expand(ENGINES)
    def test_low_bit_optimizer_resumes_or_is_refused(self, engine):
        launch(low_bit, 2, engine)

    def test_fresh_optimizer_with_pending_gradients(self):
        launch(pending_gradients, 2)

    @parameterized.expand(["fsdp2", "fsdp1"])
    def test_unprepared_optimizer_is_refused(self, engine):
        launch(before_prepare, 2, engine)
