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
"""torch_xla: one device, SPMD over several, and several processes as far as they can run without a TPU."""

import importlib.util
import time
import types
import unittest
import warnings

import pytest
import torch
from parameterized import parameterized
from torch import nn

from accelerate import PartialState
from accelerate.utils import LoadResult, PerProcess, RNGState, set_seed

from ..checks import Box
from ..harness import FORMS, ROUNDING, Job, Model, PlainJob, assert_same, global_batch, launch, make_accelerator
from ..harness.xla import launch_xla, on_xla, xla_accelerator
from ..resuming import from_bytes, to_bytes


if importlib.util.find_spec("torch_xla") is None:
    pytest.skip("test requires torch_xla", allow_module_level=True)

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


FOUR_DEVICES = {"CPU_NUM_DEVICES": "4"}
# More than one bucket, in fp32.
LARGE = (1500, 1501)


def xla_job(seed, tie=True, dropout=0.1, **options):
    job = Job(xla_accelerator(**options), seed=seed, dropout=dropout)
    assert job.model.head.weight is not job.model.embed.weight, "`prepare` unties weights on XLA"
    if tie:
        job.model.head.weight = job.model.embed.weight
    set_seed(seed)
    return job


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def is_lazy(tensors):
    return any(torch_xla._XLAC._check_tensor_need_materialization(list(tensors)))


def sharding(tensor):
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def _stop(options):
    job = xla_job(0, **options)
    job.train(2)
    files = {form: job.accelerator.get_state_dict(form=form) for form in FORMS}
    # Saved only after more training, which must not reach into a snapshot.
    return job.train(2), {form: to_bytes(state) for form, state in files.items()}


def _uninterrupted(options):
    job = xla_job(0, **options)
    return job.train(4)[2:], job.accelerator.get_state_dict()


def _go_on(files, options):
    job = xla_job(1, **options)
    outcomes = []
    # The first load makes the optimizer's slots, and the second overwrites them.
    for file in (files[FORMS[0]], files[FORMS[-1]]):
        state = from_bytes(file)
        assert job.accelerator.load_from_state_dict(state) == LoadResult()
        outcomes.append((job.train(2), job.accelerator.get_state_dict()))
        assert_same(state, from_bytes(file))
    return outcomes


def _draws_around_a_snapshot():
    accelerator = xla_accelerator()

    def later_draws():
        in_this_step = torch.rand(3, device=accelerator.device)
        torch_xla.sync()
        return [in_this_step.cpu(), torch.rand(3, device=accelerator.device).cpu()]

    closures = []
    for earlier in (0, 3):
        outcomes = []
        for takes_state in (False, True):
            xm.set_rng_state(2**64 - 5)
            for _ in range(earlier):
                torch.rand(2, device=accelerator.device)
            if takes_state:
                xm.add_step_closure(closures.append, [earlier])
                state = accelerator.get_state_dict(RNGState())
                assert earlier not in closures
            outcomes.append(later_draws())
        accelerator.load_from_state_dict(state, RNGState())
        assert_same(outcomes[1], outcomes[0])
        assert_same(later_draws(), outcomes[0])

    state["process_0"]["devices"][0][2] = -1
    with pytest.raises(ValueError, match="XLA's generator is out of range"):
        accelerator.load_from_state_dict(state, RNGState())


def resume_in_an_accumulation():
    def build(seed):
        job = Job(xla_accelerator(gradient_accumulation_steps=4), seed, "sgd_momentum", dropout=0.0)
        job.model.head.weight = job.model.embed.weight
        return job

    job = build(0)
    job.train(6)
    file = to_bytes(job.accelerator.get_state_dict(job.targets))
    uninterrupted = job.train(4)
    job = build(1)
    job.accelerator.load_from_state_dict(from_bytes(file), job.targets)
    assert_same(job.train(4), uninterrupted, rtol=1e-6)
    return file


class ResumeTest(unittest.TestCase):
    def test_in_the_middle_of_an_accumulation(self):
        gradients = from_bytes(on_xla(resume_in_an_accumulation))["optimizer"]["pending_gradients"]
        plain = PlainJob(optimizer="sgd_momentum", gradient_accumulation_steps=4)
        plain.train(6)
        assert_same(gradients, {n: p.grad for n, p in plain.model.named_parameters() if p.requires_grad}, **ROUNDING)

    @parameterized.expand(
        [
            ("fp32", {}, {}),
            # Accelerate sets this variable on a TPU. Tensors then say fp32 and hold bf16.
            ("bf16", {"mixed_precision": "bf16", "tie": False}, {"XLA_USE_BF16": "1"}),
        ]
    )
    def test_later_losses_are_identical(self, _, options, environment):
        expected = on_xla(_uninterrupted, options, environment=environment)
        losses, files = on_xla(_stop, options, environment=environment)
        assert losses == expected[0], "Taking the state changed the run"
        assert_same(on_xla(_go_on, files, options, environment=environment), [expected, expected])

    def test_generator_is_exact_in_the_middle_of_a_step(self):
        on_xla(_draws_around_a_snapshot)


def _continue(job, file):
    skipped = []
    if file is not None:
        with warnings.catch_warnings(record=True):
            skipped = job.accelerator.load_from_state_dict(from_bytes(file), job.targets).skipped_keys
        loaded = job.accelerator.get_state_dict(job.targets)
        for key in ("model", "optimizer", "scheduler"):
            assert_same(loaded[key], from_bytes(file)[key])
    job.train(2)
    return to_bytes(job.accelerator.get_state_dict(job.targets)), skipped


def _continue_on_xla(file):
    return _continue(xla_job(1, dropout=0.0), file)


def _continue_on_cpu(file):
    return _continue(Job(make_accelerator("single"), seed=0 if file is None else 2, dropout=0.0), file)


def _untied():
    job = xla_job(0, tie=False)
    accelerator, model = job.accelerator, job.model
    tied = PlainJob(seed=3).model_state()
    accelerator.load_from_state_dict(tied, model)
    assert_same(accelerator.get_state_dict(model, form="full"), tied)
    job.train(1)
    state = accelerator.get_state_dict(model, form="full")
    assert_same(state["head.weight"], tied["head.weight"])
    assert not torch.equal(state["embed.weight"], tied["embed.weight"])

    model.head.weight = model.embed.weight
    with pytest.raises(ValueError, match="is tied to 'embed.weight' here"):
        accelerator.load_from_state_dict(state, model)


def _model_call():
    accelerator = xla_accelerator()
    host = Model()
    expected = {name: tensor.clone() for name, tensor in host.state_dict().items()}
    model, other = accelerator.prepare(host, Model())
    live = accelerator.get_state_dict(model)
    assert type(live) is type(model.state_dict()) and all(tensor.device.type == "xla" for tensor in live.values())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2)
    expected.update({name: expected[name] * 2 for name, _ in model.named_parameters()})

    accelerator.load_from_state_dict(live, other)
    with torch.no_grad():
        model.embed.weight.zero_()
    torch_xla.sync()
    assert_same(other.state_dict(), expected)
    assert not live["embed.weight"].any(), "These are the live tensors"


def _options_and_custom_objects():
    accelerator = xla_accelerator()
    device = accelerator.device
    model = accelerator.prepare(nn.Linear(3, 2))
    weight = model.weight.detach().cpu()
    base = torch.arange(6.0).to(device)
    values = {
        "half": torch.tensor([1.5, -0.0], dtype=torch.bfloat16),
        "flags": torch.tensor([True, False]),
        "one": torch.tensor(1),
        "empty": torch.empty(0, 3),
    }
    holder = Box(view=base[2:4], host=torch.ones(2), **{key: value.to(device) for key, value in values.items()})
    opaque = Box(inside=types.SimpleNamespace(tensor=base))
    targets = {"model": model, "holder": holder, "opaque": opaque}

    first = accelerator.get_state_dict(targets)
    base += 1
    with torch.no_grad():
        model.weight.neg_()
    assert_same(first["model"]["weight"], weight)
    assert first["opaque"]["inside"].tensor.is_cpu
    assert_same(first["opaque"]["inside"].tensor, torch.arange(6.0))
    second = accelerator.get_state_dict(targets, out=first)
    assert second["model"]["weight"] is first["model"]["weight"] and second["model"]["weight"].is_cpu
    assert_same(second["model"]["weight"], -weight)
    expected = {**values, "view": torch.tensor([3.0, 4.0]), "host": torch.ones(2)}
    assert_same(second["holder"], expected)
    assert_same(accelerator.get_state_dict(model, dtype=torch.bfloat16)["weight"], -weight.bfloat16())

    fresh = Box(host=torch.zeros(2), **{key: torch.zeros_like(value).to(device) for key, value in values.items()})
    accelerator.load_from_state_dict(second["holder"], fresh)
    assert {key for key, value in fresh.state.items() if value.is_cpu} == {"host", "view"}
    assert not is_lazy(fresh.state.values())
    assert_same(fresh.state, expected)


class LayoutTest(unittest.TestCase):
    def test_state_moves_between_xla_and_plain_torch(self):
        oracle, file = PlainJob(), None
        for run in (
            lambda file: launch(_continue_on_cpu, 1, file)[0],
            lambda file: on_xla(_continue_on_xla, file),
            lambda file: launch(_continue_on_cpu, 1, file)[0],
        ):
            expected_skips = [] if file is None else ["rng/devices"]
            file, skipped = run(file)
            oracle.train(2)
            state = from_bytes(file)
            assert skipped == expected_skips
            assert_same(state["model"], oracle.model_state(), **ROUNDING)
            assert_same(state["optimizer"], oracle.optimizer_state(), **ROUNDING)
            assert state["model"]["head.weight"] is state["model"]["embed.weight"]

    def test_weights_that_prepare_unties(self):
        on_xla(_untied)

    def test_model_call_is_unchanged_and_loads(self):
        on_xla(_model_call)

    def test_options_and_custom_objects(self):
        on_xla(_options_and_custom_objects)


def _count_graphs():
    from accelerate.state_dict.transport.xla import mover

    accelerator = xla_accelerator()
    host = nn.ParameterList([torch.randn(LARGE), *(torch.randn(size) for size in range(2, 12))])
    oracle = torch.optim.Adam(host.parameters())
    sum(parameter.sum() for parameter in host).backward()
    oracle.step()
    model = accelerator.prepare(nn.ParameterList(torch.zeros_like(parameter) for parameter in host))
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters()))
    targets = {"model": model, "optimizer": optimizer, "rng": RNGState()}
    saved = {"model": host.state_dict(), "optimizer": oracle.state_dict()}

    metrics.clear_all()
    accelerator.load_from_state_dict(saved, {key: targets[key] for key in saved})
    slots = [slots[name] for slots in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    assert all(slot.device.type == "xla" for slot in slots) and not is_lazy([*model, *slots])
    state = accelerator.get_state_dict(targets)
    assert (count("CompileTime"), count("ExecuteTime"), count("TransferFromDeviceTime")) == (0, 0, 1)
    assert_same(state["model"], saved["model"])
    assert_same(list(state["optimizer"]["state"].values()), list(saved["optimizer"]["state"].values()))

    # The entries that a hook computes are lazy, and a large model's are fetched in many batches.
    mover.BATCH_BYTES = 1
    model.register_state_dict_post_hook(lambda _, entries, *__: entries.update({k: -v for k, v in entries.items()}))
    metrics.clear_all()
    state = accelerator.get_state_dict(model, form="full")
    assert count("CompileTime") == 1
    assert_same(state, {name: -tensor for name, tensor in saved["model"].items()})


class CostTest(unittest.TestCase):
    def test_no_graph_for_each_tensor(self):
        on_xla(_count_graphs)


def _spmd(seed, file):
    xr.use_spmd()
    accelerator = xla_accelerator()
    set_seed(seed)
    mesh = xs.Mesh(list(range(4)), (2, 2), ("x", "y"))
    model = accelerator.prepare(nn.Sequential(nn.Linear(6, 7), nn.Dropout(0.5), nn.Linear(7, 1)))
    # Tiled unevenly, partly replicated, with an empty tile, and replicated.
    specs = [("y", "x"), ("x",), ("x", "y"), (None,)]
    for parameter, spec in zip(model.parameters(), specs, strict=True):
        xs.mark_sharding(parameter, mesh, spec)
    shardings = [sharding(parameter) for parameter in model.parameters()]
    assert all("devices=" in text for text in shardings[:3])
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=0.1))
    average = Box(weight=xs.mark_sharding(torch.randn(7, 6).to(accelerator.device), mesh, specs[0]))
    accelerator.register_for_checkpointing(average)

    def train():
        losses = []
        for index in range(2):
            loss = model(global_batch(index).float().to(accelerator.device)).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            losses.append(loss.item())
        return losses

    def by_torch_xla():
        state = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
        return [dict(model.named_parameters()), state, average.state["weight"]]

    if file is None:
        train()
        metrics.clear_all()
        state = accelerator.get_state_dict()
        assert count("CompileTime") == 0
        average.state["weight"] = average.state["weight"].global_tensor
    else:
        state = from_bytes(file)
        metrics.clear_all()
        accelerator.load_from_state_dict(state)
        assert count("CompileTime") <= 2
        assert [sharding(parameter) for parameter in model.parameters()] == shardings
        for slot in ("exp_avg", "exp_avg_sq"):
            assert [sharding(optimizer.state[parameter][slot]) for parameter in model.parameters()][:3] == shardings[
                :3
            ]
        assert sharding(average.state["weight"]) == shardings[0]
        assert not is_lazy([*model.parameters(), average.state["weight"]])
    assert_same([state["models"][0], state["optimizers"][0]["state"], state["custom"][0]["weight"]], by_torch_xla())

    losses = train()
    accelerator.load_from_state_dict(state)
    assert train() == losses
    # A write through a view starts from the tensor that the view was made of.
    accelerator.load_from_state_dict(state)
    with torch.no_grad():
        model[0].weight[0] = 0
    assert_same(model[0].weight.cpu()[1:], state["models"][0]["0.weight"][1:])
    return losses, to_bytes(state)


def _spmd_fsdp():
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    xr.use_spmd()
    accelerator = xla_accelerator()
    mesh = xs.Mesh(list(range(4)), (4,), ("fsdp",))
    inner = nn.Sequential(SpmdFullyShardedDataParallel(nn.Linear(8, 4), mesh=mesh), nn.Linear(4, 8))
    model = SpmdFullyShardedDataParallel(inner, mesh=mesh)
    shardings = [sharding(parameter) for parameter in model.parameters()]
    expected = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8)).state_dict()
    accelerator.load_from_state_dict(expected, model)
    assert_same(list(model.parameters()), list(expected.values()))
    assert_same(accelerator.get_state_dict(model, form="full"), expected)
    assert [sharding(parameter) for parameter in model.parameters()] == shardings

    manual = xs.enable_manual_sharding(torch.ones(8).to(accelerator.device), ("fsdp",), mesh=mesh)
    with pytest.raises(NotImplementedError, match="piece: is sharded manually"):
        accelerator.get_state_dict(Box(piece=manual))


class SPMDTest(unittest.TestCase):
    def test_resume_keeps_the_sharding(self):
        losses, file = on_xla(_spmd, 0, None, environment=FOUR_DEVICES)
        assert on_xla(_spmd, 1, file, environment=FOUR_DEVICES)[0] == losses

    def test_fsdp_wrapper_has_bare_names(self):
        on_xla(_spmd_fsdp, environment=FOUR_DEVICES)


def _refusals():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
    from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

    accelerator = xla_accelerator()
    wrapped = XlaFullyShardedDataParallel(nn.Linear(3, 2).to(accelerator.device))
    zero = ZeroRedundancyOptimizer(nn.Linear(3, 2).to(accelerator.device).parameters(), torch.optim.Adam, lr=0.1)
    for target, name in [
        (wrapped, "XlaFullyShardedDataParallel"),
        (wrapped.module, "XlaFullyShardedDataParallel"),
        (torch.optim.Adam(wrapped.parameters()), "XlaFullyShardedDataParallel"),
        (zero, "ZeroRedundancyOptimizer"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            accelerator.get_state_dict(target, form="full")
        with pytest.raises(NotImplementedError, match=name):
            accelerator.load_from_state_dict({"weight": torch.ones(2, 3)}, target)


class RefusalTest(unittest.TestCase):
    def test_wrappers_that_keep_slices(self):
        on_xla(_refusals)


def _join_over_gloo(accelerator):
    """
    XLA's CPU runtime cannot connect processes. So each runs XLA's all-reduce over its one replica, and gloo adds up the
    results. All else is what runs on a TPU. Returns the list to which each bucket's size is added.
    """
    from accelerate.state_dict.transport.xla.comm import XLAComm

    torch.distributed.init_process_group("gloo")
    for state in (PartialState(), accelerator.state):
        state.num_processes, state.process_index = torch.distributed.get_world_size(), torch.distributed.get_rank()
    over_own_replica, sizes = XLAComm.all_reduce, []

    def all_reduce(comm, words):
        total = over_own_replica(comm, words)
        torch.distributed.all_reduce(total)
        sizes.append(total.nbytes)
        return total

    XLAComm.all_reduce = all_reduce
    return sizes


def _process_state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"odd": torch.randint(256, (3 + seed,), generator=generator).byte(), "sum": torch.tensor([-0.0, seed])}


def _several_processes():
    accelerator = xla_accelerator()
    sizes = _join_over_gloo(accelerator)
    rank, device = accelerator.process_index, accelerator.device

    def build(seed):
        torch.manual_seed(seed)
        return nn.ParameterList([torch.randn(LARGE), torch.randn(3).bfloat16()])

    def make_targets(seed):
        model = build(seed).to(device)
        own = Box(**{key: value.to(device) for key, value in _process_state(seed + rank).items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        return {"model": model, "optimizer": optimizer, "own": PerProcess(own), "rng": RNGState()}

    targets = make_targets(0)
    for parameter in targets["model"]:
        parameter.grad = parameter.detach() * 2
    targets["optimizer"].step()
    targets["optimizer"].zero_grad()
    weights = build(0).state_dict()
    xm.set_rng_state(rank)
    full = accelerator.get_state_dict(targets)
    everywhere = accelerator.get_state_dict(targets, all_processes=True)
    others = [accelerator.get_state_dict(targets, form=form) for form in FORMS if form != "full"]
    draw = torch.rand(3, device=device).cpu()
    assert_same(full, {} if rank else everywhere)
    assert_same(everywhere["model"], weights)
    for other in range(accelerator.num_processes):
        assert_same(everywhere["own"][f"process_{other}"], _process_state(other))

    for state in (full, everywhere, *others):
        targets = make_targets(7)
        assert accelerator.load_from_state_dict(state, targets) == LoadResult()
        model = targets["model"]
        momenta = [targets["optimizer"].state[parameter]["momentum_buffer"] for parameter in model]
        on_device = [*model, *momenta, *targets["own"].obj.state.values()]
        assert all(tensor.device == device for tensor in on_device) and not is_lazy(on_device)
        assert_same(model.state_dict(), weights)
        assert_same(momenta, [weight * 2 for weight in weights.values()])
        assert_same(targets["own"].obj.state, _process_state(rank))
        assert_same(torch.rand(3, device=device), draw)
    assert max(sizes) == 8 << 20 and len(set(sizes)) <= 4

    with pytest.raises(ValueError, match="made different calls"):
        accelerator.get_state_dict(model, all_processes=rank == 1)
    with pytest.raises(ValueError, match="(?s)On process 2: .*has shape"):
        accelerator.load_from_state_dict({**weights, "1": torch.ones(4)} if rank == 2 else weights, model)
    assert_same(model.state_dict(), weights)

    compiled = count("CompileTime")
    accelerator.load_from_state_dict(None if rank else weights, model)
    assert count("CompileTime") == compiled


def _gradients_of_several_processes():
    accelerator = xla_accelerator()
    _join_over_gloo(accelerator)
    model = nn.Linear(3, 1, bias=False).to(accelerator.device)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1.0))
    accelerator.backward(model(torch.full((3,), accelerator.process_index + 1.0, device=accelerator.device)).sum())
    state = accelerator.get_state_dict({"model": model, "optimizer": optimizer}, all_processes=True)
    assert_same(state["optimizer"]["pending_gradients"], {"weight": torch.full((1, 3), 1.5)})
    assert_same(model.weight.grad, torch.full((1, 3), accelerator.process_index + 1.0))


def _late_process():
    from accelerate.state_dict.transport import rendezvous

    accelerator = xla_accelerator()
    _join_over_gloo(accelerator)
    rendezvous.PATIENCE = 0.2
    if accelerator.process_index == 0:
        time.sleep(1)
        return accelerator.get_state_dict({"epoch": 3})["epoch"]
    with unittest.TestCase().assertLogs("accelerate.state_dict") as logs:
        accelerator.get_state_dict({"epoch": 3})
    return logs.output[0]


def _failure_within_a_relay():
    from accelerate.state_dict.engines import runtime_for
    from accelerate.state_dict.transport.xla.comm import Route

    accelerator = xla_accelerator()
    _join_over_gloo(accelerator)
    comm = runtime_for(accelerator).comm
    comm.arrive("load_from_state_dict", None)

    def outgoing():
        yield torch.ones(5, dtype=torch.uint8)
        raise MemoryError

    nbytes, error = 9 << 20, None
    try:
        comm.relay([Route(0, 1, nbytes)], [] if comm.rank else outgoing(), [torch.empty(nbytes * comm.rank).byte()])
    except MemoryError as caught:
        error = caught
    return comm.all_gather(b"failed" if error else b"")


class SeveralProcessesTest(unittest.TestCase):
    def test_both_forms_and_errors(self):
        launch_xla(_several_processes, processes=3, environment={"XLA_ALWAYS_ALLREDUCE": "1"})

    def test_pending_gradients_are_averaged(self):
        launch_xla(_gradients_of_several_processes, processes=2)

    def test_waiting_process_says_so_and_goes_on(self):
        epoch, warning = launch_xla(_late_process, processes=2)
        assert epoch == 3 and "Process 1 has waited" in warning and "Every process must make this call" in warning

    def test_process_that_fails_stays_in_step(self):
        assert launch_xla(_failure_within_a_relay, processes=2) == [[b"failed", b""]] * 2
