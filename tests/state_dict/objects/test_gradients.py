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
A state from the middle of gradient accumulation resumes as the run that never stopped.

The jobs use SGD, whose update is proportional to the gradient. Adam would hide a wrong scale.
"""

import copy
import unittest

import pytest
import torch
from torch import nn

from accelerate.test_utils.testing import slow
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    read_state_dict,
    write_state_dict,
)

from ..checks import assert_refused, on_main, snapshot, warnings_of
from ..engines.deepspeed import parallel_jobs
from ..engines.deepspeed.setups import FP32_GRADIENTS, KEEP_TORCH_OPTIMIZER, OFFLOAD
from ..harness import (
    ROUNDING,
    Job,
    PlainJob,
    assert_same,
    launch,
    make_accelerator,
    on_emulated_device,
    processes_for,
    require_deepspeed,
    temporary_folder,
    tiered,
)
from ..resuming import from_bytes, to_bytes


GRADIENTS = "pending_gradients"
# Each accumulation has 4 batches. The state is taken after 2 batches of the second, and the runs end with the third.
LENGTH, SAVED_AT, END = 4, 6, 12
OFFLOADED = {"zero_optimization": OFFLOAD, **KEEP_TORCH_OPTIMIZER}
REDUCE_IN_FP32 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
# The engine, the precision and further arguments of `make_accelerator`.
CASES = {
    "single": ("single", "no", {}),
    "ddp": ("ddp", "no", {}),
    "ddp_fp16": ("ddp", "fp16", {}),
    "fsdp1": ("fsdp1", "no", {}),
    "fsdp1_flat_fp16": ("fsdp1_flat", "fp16", {}),
    "fsdp1_unsharded": ("fsdp1", "no", {"fsdp": {"sharding_strategy": "NO_SHARD"}}),
    "fsdp1_grad_op": ("fsdp1", "bf16", {"fsdp": {"sharding_strategy": "SHARD_GRAD_OP"}}),
    "fsdp1_each_batch": ("fsdp1", "no", {"sync_each_batch": True}),
    "fsdp2": ("fsdp2", "no", {}),
    "fsdp2_fp16": ("fsdp2", "fp16", {}),
    "fsdp2_each_batch": ("fsdp2", "bf16", {"sync_each_batch": True}),
    "hsdp": ("hsdp", "no", {}),
    "zero0": ("zero0", "no", {}),
    "zero0_fp16": ("zero0", "fp16", {}),
    "zero1": ("zero1", "no", {}),
    "zero1_fp16": ("zero1", "fp16", {}),
    "zero1_in_fp32": ("zero1", "bf16", {"deepspeed": FP32_GRADIENTS}),
    "zero1_fp16_in_fp32": ("zero1", "fp16", {"deepspeed": FP32_GRADIENTS}),
    "zero2": ("zero2", "no", {"deepspeed": {"zero_optimization": {"round_robin_gradients": True}}}),
    "zero2_fp16": ("zero2", "fp16", {}),
    "zero2_in_fp32": ("zero2", "bf16", {"deepspeed": FP32_GRADIENTS}),
    "zero2_offload": ("zero2", "no", {"deepspeed": OFFLOADED}),
    "zero2_offload_in_fp32": ("zero2", "bf16", {"deepspeed": {**OFFLOADED, **FP32_GRADIENTS}}),
    "zero3_fp16": ("zero3", "fp16", {}),
    "zero3_offload": ("zero3", "no", {"deepspeed": OFFLOADED}),
    "fsdp2_in_fp32": ("fsdp2", "bf16", {"fsdp": {"mixed_precision_policy": REDUCE_IN_FP32}}),
}
OFFLOADED_FSDP = {
    "fsdp1_offload": ("fsdp1", "no", {"fsdp": {"cpu_offload": True}}),
    "fsdp2_offload": ("fsdp2", "no", {"fsdp": {"cpu_offload": True}}),
}
SETUPS = {**CASES, **OFFLOADED_FSDP}


def accumulating(case, seed=0, length=LENGTH, optimizer="sgd_momentum"):
    engine, precision, options = copy.deepcopy(SETUPS[case])
    plugin = GradientAccumulationPlugin(num_steps=length, sync_each_batch=options.pop("sync_each_batch", False))
    accelerator = make_accelerator(engine, precision, gradient_accumulation_plugin=plugin, **options)
    return Job(accelerator, seed, optimizer, dropout=0.0)


def weights(job):
    return job.accelerator.get_state_dict(job.model, all_processes=True, trainable_only=True)


def assert_near(actual, expected, tolerance, origin=None):
    """Compares two dicts of tensors as vectors that start at `origin`. In 16 bits, single elements differ by much more."""
    assert actual.keys() == expected.keys()
    error = torch.cat([(actual[key] - value).flatten() for key, value in expected.items()]).norm()
    size = torch.cat([(value - origin[key] if origin else value).flatten() for key, value in expected.items()]).norm()
    assert error <= tolerance * size, f"The relative error is {error / size}."


def tolerance_of(*cases):
    # Losing the saved gradients would give an error of about a quarter.
    return max({"no": 1e-4, "fp16": 5e-3, "bf16": 4e-2}[SETUPS[case][1]] for case in cases)


def plain_run():
    """The weights and the gradients at `SAVED_AT`, and the final weights."""
    plain = PlainJob(optimizer="sgd_momentum", gradient_accumulation_steps=LENGTH)
    plain.train(SAVED_AT)
    gradients = {name: p.grad.clone() for name, p in plain.model.named_parameters() if p.requires_grad}
    middle = plain.model_state()
    plain.train(END - SAVED_AT)
    return middle, gradients, plain.model_state()


def resume(case):
    uninterrupted = accumulating(case)
    losses, final = uninterrupted.train(END), weights(uninterrupted)

    job = accumulating(case)
    job.train(LENGTH)
    at_step = job.accelerator.get_state_dict(job.targets)
    job.train(SAVED_AT - LENGTH)
    full = from_bytes(to_bytes(snapshot(job)))
    sharded = from_bytes(to_bytes(job.accelerator.get_state_dict(job.targets, form="sharded")))
    assert_same(job.train(END - SAVED_AT), losses[SAVED_AT:])
    # At stage 0, DeepSpeed 0.20.3 divides by a loss scale that it never multiplied by, so it does not follow plain torch.
    if case != "zero0_fp16":
        _, gradients, _ = plain_run()
        assert_near(full["optimizer"][GRADIENTS], gradients, tolerance_of(case))

    def assert_goes_on(job):
        done = job.progress.batches
        assert_same(job.train(END - done), losses[done:], rtol=tolerance_of(case) / 10)
        assert_near(weights(job), final, tolerance_of(case), origin=full["model"])

    # A rollback replaces the live gradients, or clears them.
    for state in (sharded, at_step):
        job.train(3)
        job.accelerator.load_from_state_dict(state, job.targets)
        assert_goes_on(job)

    fresh = accumulating(case, seed=1)
    fresh.accelerator.load_from_state_dict(on_main(fresh.accelerator, full), fresh.targets)
    assert_near(snapshot(fresh)["optimizer"][GRADIENTS], full["optimizer"][GRADIENTS], tolerance_of(case))
    # Under FSDP the gradient now has two terms: the loaded one, and this batch's, which has not been reduced.
    fresh.train(1)
    fresh.accelerator.load_from_state_dict(snapshot(fresh), fresh.targets)
    assert_goes_on(fresh)


def save(case, form, folder):
    job = accumulating(case)
    job.train(SAVED_AT)
    write_state_dict(job.accelerator.get_state_dict(form=form), folder)


def finish_from(case, folder, tolerance):
    job = accumulating(case, seed=1)
    warnings_of(job.accelerator.load_from_state_dict, read_state_dict(folder), strict=False)
    job.train(END - SAVED_AT)
    middle, _, final = plain_run()
    ours = weights(job)
    assert_near(ours, {key: final[key] for key in ours}, tolerance, origin=middle)


def by_hand(job, batches, zeroing, backward):
    """Accumulates with no help from Accelerate."""
    for _ in range(batches):
        if zeroing == "first" and job.progress.batches % LENGTH == 0:
            job.optimizer.zero_grad()
        loss = job.model(job.local_batch(job.progress.batches)) / LENGTH
        job.progress.batches += 1
        is_last = job.progress.batches % LENGTH == 0
        if backward == "accelerator" or (backward == "both" and is_last):
            job.accelerator.backward(loss)
        else:
            loss.backward()
        if is_last:
            job.optimizer.step()
            job.scheduler.step()
            if zeroing != "first":
                job.optimizer.zero_grad(set_to_none=zeroing != "in_place")


def accumulate_by_hand(case):
    middle, gradients, final = plain_run()
    for style in [("first", "accelerator"), ("first", "own"), ("in_place", "both"), ("last", "both")]:
        job = accumulating(case, length=1)
        by_hand(job, LENGTH, *style)
        assert snapshot(job)["optimizer"].keys() == {"state", "param_groups"}
        by_hand(job, SAVED_AT - LENGTH, *style)
        state = snapshot(job)
        assert_near(state["optimizer"][GRADIENTS], gradients, 1e-4)

        job = accumulating(case, seed=1, length=1)
        assert "its own count has to go on" in warnings_of(job.accelerator.load_from_state_dict, state, job.targets)[1]
        by_hand(job, END - SAVED_AT, *style)
        ours = weights(job)
        assert_near(ours, {key: final[key] for key in ours}, 1e-4, origin=middle)

    job.optimizer.step(lambda: job.accelerator.backward(job.model(job.local_batch(0))))
    assert GRADIENTS not in snapshot(job)["optimizer"]


def batches_until_a_step(job):
    return next(count for count in range(1, 10) if job.train(1) and job.accelerator.sync_gradients)


def another_length():
    job = accumulating("ddp", length=1)
    job.train(2)
    between_steps = job.accelerator.get_state_dict()
    job = accumulating("ddp")
    job.train(SAVED_AT)
    pending = job.accelerator.get_state_dict(all_processes=True)

    job = accumulating("ddp", length=3)
    assert "comes after 3 more" in warnings_of(job.accelerator.load_from_state_dict, between_steps)[1]
    assert batches_until_a_step(job) == 3

    job.train(1)
    into = {"optimizers": [job.optimizer]}
    assert_refused(job, pending, into, "`gradient_accumulation_steps` of 4, and this job has 3")
    result, warning = warnings_of(job.accelerator.load_from_state_dict, pending, strict=False)
    assert result.skipped_keys == [f"optimizers/0/{GRADIENTS}"] and "were dropped" in warning
    assert all(parameter.grad is None for parameter in job.model.parameters())
    assert batches_until_a_step(job) == 3


def damaged():
    job = accumulating("single")
    job.train(SAVED_AT)
    for change, pattern in [
        (lambda state: state[GRADIENTS].update({"head.bias": torch.zeros(3)}), r"head.bias: has shape \(3,\)"),
        (lambda state: state[GRADIENTS].update({"head.bias": [1.0]}), "head.bias: should be a tensor"),
        (lambda state: state[GRADIENTS].update(ghost=torch.zeros(3)), "ghost: is in the state, but not here"),
        (lambda state: state["_accelerate"]["accumulation"].update(batches=4), "is missing or damaged"),
        (lambda state: state.pop("_accelerate"), "is missing or damaged"),
    ]:
        state = snapshot(job)
        change(state["optimizer"])
        assert_refused(job, state, job.targets, pattern)


def scaler_comes_later():
    job = accumulating("ddp_fp16")
    # The loss scale has doubled by then.
    job.train(3 * LENGTH + 2)
    state = snapshot(job)
    job.train(2)
    final = weights(job)

    job = accumulating("ddp_fp16", seed=1)
    assert job.accelerator.scaler.get_scale() != state["scaler"]["scale"]
    for key, target in job.targets.items():
        job.accelerator.load_from_state_dict(state[key], target)
    job.train(2)
    assert_near(weights(job), final, 1e-4, origin=state["model"])


class Branches(nn.Module):
    """Only process 0 uses `rare`, and only in the first batch. `table` has sparse gradients, and `large` fills buckets."""

    def __init__(self):
        super().__init__()
        self.rare, self.table = nn.Parameter(torch.tensor(1.0)), nn.Embedding(9, 2, sparse=True)
        self.large = nn.Parameter(torch.ones(1500, 1501))

    def forward(self, batch, rank):
        loss = self.table(torch.tensor([batch + rank], device=self.rare.device)).sum()
        loss = loss + (self.large * torch.arange(1501, device=self.rare.device)).sum() * (rank + batch)
        return loss + self.rare * 3 if batch == rank == 0 else loss


def unusual_gradients():
    def build():
        handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
        accelerator = make_accelerator("ddp", gradient_accumulation_steps=2, kwargs_handlers=handlers)
        torch.manual_seed(0)
        model = Branches()
        dense, sparse = torch.optim.SGD([model.rare, model.large], 1.0), torch.optim.SparseAdam([model.table.weight])
        return accelerator, *accelerator.prepare(model, dense, sparse)

    def train(batch, accelerator, model, *optimizers):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, accelerator.process_index))
            for optimizer in optimizers:
                optimizer.step()
        return accelerator.get_state_dict(form="sharded"), accelerator.get_state_dict(all_processes=True)

    job = build()
    sharded, full = train(0, *job)
    expected = {"rare": torch.tensor(3 / 2 / 2), "large": torch.arange(1501.0).expand(1500, -1) / 2 / 2}
    assert_same(full["optimizers"][0][GRADIENTS], expected)
    _, uninterrupted = train(1, *job)
    job = build()
    job[0].load_from_state_dict(sharded)
    assert_same(train(1, *job)[1], uninterrupted, **ROUNDING)


def two_optimizers_in_one_flat_parameter():
    def build():
        accelerator = make_accelerator("fsdp1", gradient_accumulation_steps=2, fsdp={"auto_wrap_policy": "no_wrap"})
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
        return accelerator, *accelerator.prepare(model, *(torch.optim.SGD(layer.parameters(), 0.1) for layer in model))

    def train(batch, accelerator, model, *optimizers):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.full((3,), batch + accelerator.process_index + 1.0)).square().sum())
            for optimizer in optimizers:
                optimizer.step()
        return accelerator.get_state_dict(all_processes=True)

    job = build()
    state, uninterrupted = train(0, *job), train(1, *job)
    job = build()
    job[0].load_from_state_dict(state)
    assert_same(train(1, *job)["models"], uninterrupted["models"], **ROUNDING)


def not_reshardable(case):
    job = accumulating(case, optimizer=torch.optim.Adafactor)
    job.train(SAVED_AT)
    state = from_bytes(to_bytes(job.accelerator.get_state_dict(job.targets, form="sharded")))
    middle, _, final = weights(job), job.train(END - SAVED_AT), weights(job)
    with pytest.raises(NotImplementedError, match="form='sharded'"):
        snapshot(job)
    job = accumulating(case, seed=1, optimizer=torch.optim.Adafactor)
    job.accelerator.load_from_state_dict(state, job.targets)
    job.train(END - SAVED_AT)
    assert_near(weights(job), final, 1e-4, origin=middle)


def split_model(kind, engine):
    """Each process's gradients are slices or experts, and the state has those of the unsplit model."""

    def build():
        if kind == "experts":
            plain, split = parallel_jobs.mixture(0), parallel_jobs.moe(parallel_jobs.mixture(0), engine, 2)
        else:
            plain, split = parallel_jobs.UNEVEN(0), parallel_jobs.auto_tp(parallel_jobs.UNEVEN(0), engine)
        split.accelerator.gradient_accumulation_steps = 2
        return plain, split

    def train(run, batch):
        with run.accelerator.accumulate(run.model):
            run.accelerator.backward(run.loss(run.model, batch, run.accelerator.device))
        return run.accelerator.get_state_dict(all_processes=True)

    plain, split = build()
    state, uninterrupted = train(split, 0), train(split, 1)
    plain.loss(plain.model, 0, "cpu").backward()
    assert_near(state["optimizers"][0][GRADIENTS], {name: p.grad for name, p in plain.model.named_parameters()}, 1e-4)
    _, split = build()
    split.accelerator.load_from_state_dict(state)
    assert_same(train(split, 1)["optimizers"], uninterrupted["optimizers"], **ROUNDING)


def sequence_parallel(replicas):
    """The norm's gradient is a `Partial` DTensor, and the other gradients are slices. Under FSDP2 none is reduced yet."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh, parallel

    accelerator = make_accelerator("fsdp2")
    mesh = init_device_mesh(accelerator.device.type, (replicas, 2), mesh_dim_names=("dp", "tp"))
    batches = torch.randn(2, 2 * accelerator.num_processes, 4, generator=torch.Generator().manual_seed(0))

    def build(split):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        if split:
            plan = {
                "0": parallel.SequenceParallel(sequence_dim=0),
                "1": parallel.ColwiseParallel(input_layouts=Shard(0)),
                "3": parallel.RowwiseParallel(output_layouts=Shard(0)),
            }
            parallel.parallelize_module(model.to(accelerator.device), mesh["tp"], plan)
            if replicas > 1:
                fully_shard(model, mesh=mesh["dp"]).set_requires_gradient_sync(False)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}

    plain, state = build(split=False), None
    for batch in batches:
        (plain["model"](batch).square().sum() / replicas).backward()
        job = build(split=True)
        if state:
            accelerator.load_from_state_dict(state, job)
        rows = batch.chunk(accelerator.num_processes)[accelerator.process_index]
        accelerator.backward(job["model"](rows.to(accelerator.device)).square().sum())
        state = accelerator.get_state_dict(job, all_processes=True)
        assert_near(state["optimizer"][GRADIENTS], {n: p.grad for n, p in plain["model"].named_parameters()}, 1e-4)


class GradientsTest(unittest.TestCase):
    @tiered(CASES, quick=["fsdp2_fp16"])
    def test_resume_and_rollback(self, case):
        launch(resume, processes_for(CASES[case][0]), case)

    @tiered([*OFFLOADED_FSDP, "ddp"], quick=[])
    @on_emulated_device
    def test_on_a_device(self, case):
        launch(resume, 2, case)

    @tiered(
        [
            ("ddp_fp16", "sharded", "zero3_fp16", 3),
            ("zero2_fp16", "sharded", "single", 1),
            ("single", "full", "fsdp1_flat_fp16", 3),
            ("fsdp1", "sharded", "zero1_fp16", 2),
            ("zero3_fp16", "full", "fsdp2", 3),
            ("fsdp2", "sharded", "zero2", 3),
        ],
        quick=[],
    )
    def test_between_engines(self, source, form, destination, processes):
        folder = temporary_folder(self)
        launch(save, processes_for(CASES[source][0]), source, form, folder)
        launch(finish_from, processes, destination, folder, tolerance_of(source, destination))

    @tiered(["ddp", "fsdp1", "fsdp2"], quick=["ddp"])
    def test_accumulation_by_hand(self, case):
        launch(accumulate_by_hand, 2, case)

    def test_another_accumulation_length(self):
        launch(another_length, 2)

    @slow
    def test_damaged_gradients_are_refused(self):
        launch(damaged, 1)

    @slow
    def test_scaler_may_be_loaded_after_the_optimizer(self):
        launch(scaler_comes_later, 2)

    @slow
    def test_unused_sparse_and_large_parameters(self):
        launch(unusual_gradients, 2)

    @slow
    def test_two_optimizers_in_one_flat_parameter(self):
        launch(two_optimizers_in_one_flat_parameter, 2)

    @tiered(["zero1", "zero2", "fsdp1"], quick=[])
    def test_optimizer_that_is_not_reshardable(self, case):
        launch(not_reshardable, 2, case)

    @tiered([1, 2], quick=[])
    def test_sequence_parallelism(self, replicas):
        launch(sequence_parallel, 2 * replicas, replicas)

    @tiered([("experts", "zero0"), ("experts", "zero1"), ("experts", "zero2"), ("slices", "zero1")], quick=[])
    @require_deepspeed
    def test_model_parallelism(self, kind, engine):
        launch(split_model, 2, kind, engine)
