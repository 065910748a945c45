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
"""FSDP2, HSDP and tensor parallelism."""

import copy
import unittest

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from accelerate.test_utils.testing import slow
from accelerate.utils import is_torch_version

from ..checks import assert_raises_everywhere, assert_refused, on_main, snapshot, trained
from ..harness import (
    FORMS,
    ROUNDING,
    Job,
    Model,
    PlainJob,
    assert_same,
    global_batch,
    launch,
    make_accelerator,
    tiered,
)
from ..resuming import CASES, check_follows_plain_torch, check_model_call_is_stock, check_resumes, from_bytes, to_bytes


def compare_with_torch():
    job = trained("fsdp2", steps=3)
    ours = job.accelerator.get_state_dict({"model": job.model, "optimizer": job.optimizer})
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    model, optimizer = dcp.get_state_dict(job.model, job.optimizer.optimizer, options=options)
    if job.accelerator.is_main_process:
        assert_same(ours["model"], model)
        assert_same(ours["optimizer"], optimizer)


def take():
    job = trained("fsdp2", steps=3, job_options={"dropout": 0.0})
    return job.accelerator.get_state_dict(job.targets)


def go_on(engine, state):
    job = Job(make_accelerator(engine), seed=1, dropout=0.0)
    result = job.accelerator.load_from_state_dict(on_main(job.accelerator, state), job.targets)
    assert result.skipped_keys == ["rng"]
    return snapshot(job), job.train(3)


def after_evaluation(options):
    job = trained("fsdp2", fsdp=options)
    state = snapshot(job)
    expected = job.train(2)
    for target in (job.optimizer, job.targets):
        with torch.no_grad():
            job.model(job.local_batch(0))
        taken = snapshot(job, target)
    assert not any(name.startswith("_loose") for name in taken["optimizer"]["state"])
    with torch.no_grad():
        job.model(job.local_batch(0))
    assert not any(name.startswith("_loose") for name in snapshot(job, job.optimizer)["state"])
    with torch.no_grad():
        job.model(job.local_batch(0))
    job.accelerator.load_from_state_dict(state, job.targets)
    assert job.train(2) == expected


def from_meta():
    accelerator = make_accelerator("fsdp2")
    oracle = PlainJob()
    with torch.device("meta"):
        model = Model()
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    weights = on_main(accelerator, oracle.model_state())
    accelerator.load_from_state_dict(weights, model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.model_state())
    assert_same(model(global_batch(0).to(accelerator.device)).item(), oracle.train(1)[0], **ROUNDING)


class Wide(nn.Sequential):
    def __init__(self, seed, hidden):
        torch.manual_seed(seed)
        super().__init__(nn.Linear(7, hidden), nn.Tanh(), nn.Linear(hidden, 5))


def steps(model, optimizer, first, count, device):
    losses = []
    for index in range(first, first + count):
        batch = torch.randn(6, 7, generator=torch.Generator().manual_seed(index)).to(device)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def tensor_parallel(seed, hidden, states=None):
    """Tensor parallel over two processes, and FSDP2 over any further ones."""
    accelerator = make_accelerator("fsdp2")
    shape = (accelerator.num_processes // 2, 2)
    mesh = init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("dp", "tp"))
    model = Wide(seed, hidden).to(accelerator.device)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    if shape[0] > 1:
        fully_shard(model, mesh=mesh["dp"])
        assert isinstance(model[0].weight.placements[0], _StridedShard)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    targets = {"model": model, "optimizer": optimizer}
    if states is None:
        steps(model, optimizer, 0, 3, accelerator.device)
        states = [accelerator.get_state_dict(targets, form=form) for form in FORMS]
        return states, steps(model, optimizer, 3, 3, accelerator.device)
    losses = []
    given = list(states[accelerator.process_index])
    given.append([sharded for _, sharded in states])
    for state in given:
        accelerator.load_from_state_dict(state, targets)
        losses.append(steps(model, optimizer, 3, 3, accelerator.device))
    return losses


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def placements():
    accelerator = make_accelerator("fsdp2")
    mesh = init_device_mesh(accelerator.device.type, (2, 2))
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    # An older torch cannot split an empty shard again.
    uneven = (5, 1, 3) if is_torch_version(">=", "2.13") else (5, 3, 7)
    cases = [(shape, [a, b]) for shape in [uneven, (8, 4, 2)] for a in choices for b in choices]
    for shape, chosen in cases:
        whole = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)
        holder = Holder(distribute_tensor(whole.to(accelerator.device), mesh, chosen))
        assert_same(accelerator.get_state_dict(holder, all_processes=True), {"value": whole})
        accelerator.load_from_state_dict(on_main(accelerator, {"value": -whole}), holder)
        assert holder.value.placements == tuple(chosen)
        assert_same(holder.value.full_tensor(), -whole)

    # Rows that are not contiguous: this process has the second of each pair.
    line = init_device_mesh(accelerator.device.type, (4,))
    whole = torch.arange(48.0).reshape(16, 3)
    local = whole.reshape(2, 4, 2, 3)[:, accelerator.process_index].reshape(4, 3).to(accelerator.device)
    strided = [_StridedShard(0, split_factor=2)]
    holder = Holder(DTensor.from_local(local, line, strided, shape=whole.shape, stride=whole.stride()))
    assert_same(accelerator.get_state_dict(holder, all_processes=True), {"value": whole})
    accelerator.load_from_state_dict(on_main(accelerator, {"value": -whole}), holder)
    assert_same(holder.value.to_local(), -local)

    holder = Holder(DTensor.from_local(local, line, [Partial()]))
    assert_raises_everywhere(NotImplementedError, "value: .*Partial", accelerator.get_state_dict, holder)


def dtensor_inputs():
    job = trained("fsdp2")
    accelerator, state = job.accelerator, snapshot(job)
    model, optimizer = copy.deepcopy(dcp.get_state_dict(job.model, job.optimizer.optimizer))
    main_files = [to_bytes(job.optimizer.state_dict()), to_bytes(job.model.state_dict())]
    torch.distributed.broadcast_object_list(main_files)
    raw_optimizer, raw_model = map(from_bytes, main_files)
    job.train(1)

    assert_refused(job, raw_optimizer, job.optimizer, "one process's own `optimizer.state_dict\\(\\)` from FSDP")
    assert_refused(job, raw_model, job.model, "only a slice")
    assert_refused(job, on_main(accelerator, raw_model), job.model, "only its own slice")
    accelerator.load_from_state_dict(model, job.model)
    accelerator.load_from_state_dict(optimizer, job.optimizer)
    for key in ("model", "optimizer"):
        assert_same(snapshot(job)[key], state[key])


def plain_slices():
    """As some releases of transformers leave a model that they split for tensor parallelism."""
    accelerator = make_accelerator("ddp")
    model = nn.Linear(6, 3)
    model.tp_size = 2
    state, targets = model.state_dict(), {"optimizer": torch.optim.AdamW(model.parameters()), "model": model}
    refusal = "split for tensor parallelism into plain tensors"
    assert_raises_everywhere(NotImplementedError, refusal, accelerator.get_state_dict, targets)
    assert_raises_everywhere(NotImplementedError, refusal, accelerator.load_from_state_dict, state, model)


def load_after_an_unused_prefetch():
    job = Job(make_accelerator("fsdp2"), dropout=0.0)
    first, second = job.model.blocks
    first.set_modules_to_forward_prefetch([second])
    job.train(1)
    state = job.accelerator.get_state_dict(job.targets)
    expected = job.train(2)
    # An evaluation that stops early leaves the second block's weights on their way.
    job.model.blocks = nn.ModuleList([first])
    with torch.no_grad():
        job.model(job.local_batch(0))
    job.model.blocks.append(second)
    job.accelerator.load_from_state_dict(state, job.targets)
    assert_same(job.train(2), expected)


class FSDP2Test(unittest.TestCase):
    @tiered(CASES, quick=["bf16"])
    def test_later_losses_are_identical(self, case):
        check_resumes("fsdp2", **CASES[case])

    @tiered(FORMS, quick=FORMS[-1:])
    def test_hsdp_resumes(self, form):
        check_resumes("hsdp", form=form)

    @tiered([("fsdp2", 3), ("hsdp", 4)], quick=[])
    def test_state_is_that_of_plain_torch(self, engine, processes):
        check_follows_plain_torch(engine, processes)

    def test_state_is_that_of_distributed_checkpoint(self):
        launch(compare_with_torch, "all")

    @tiered([False, True], quick=[False])
    def test_model_call_is_unchanged(self, compile):
        check_model_call_is_stock("fsdp2", compile)

    @slow
    def test_three_processes_go_on_under_ddp_and_alone(self):
        state = launch(take, 3)[0]
        expected = PlainJob().train(6)[3:]
        for engine, processes in [("ddp", 2), ("single", 1)]:
            read_back, losses = launch(go_on, processes, engine, state)[0]
            for key in ("model", "optimizer", "scheduler"):
                assert_same(read_back[key], state[key])
            assert_same(losses, expected, **ROUNDING)

    @tiered([True, False], quick=[False])
    def test_gathered_parameters_hide_nothing(self, reshard):
        launch(after_evaluation, 2, {"reshard_after_forward": reshard})

    @slow
    def test_activation_checkpointing(self):
        check_follows_plain_torch("fsdp2", fsdp={"activation_checkpointing": True})

    def test_prefetched_parameters_hide_nothing(self):
        launch(load_after_an_unused_prefetch, 2)

    def test_model_built_on_meta_is_filled_from_the_main_process(self):
        launch(from_meta, 3)

    @tiered([("alone", 2, 13), ("with_fsdp2", 4, 10)], quick=[("with_fsdp2", 4, 10)])
    def test_tensor_parallel(self, _, processes, hidden):
        states, expected = zip(*launch(tensor_parallel, processes, 0, hidden))
        assert set(map(tuple, launch(tensor_parallel, processes, 1, hidden, states)[0])) == {tuple(expected[0])}

        model = Wide(0, hidden)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        steps(model, optimizer, 0, 3, "cpu")
        assert_same(states[0][0]["model"], model.state_dict(), **ROUNDING)
        slots = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
        assert_same(states[0][0]["optimizer"]["state"], slots, **ROUNDING)

    @slow
    def test_tensor_parallel_slices_that_look_whole_are_refused(self):
        launch(plain_slices, 2)

    @slow
    def test_placements(self):
        launch(placements, 4)

    def test_dicts_of_dtensors(self):
        launch(dtensor_inputs, 2)
