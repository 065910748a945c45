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
"""Sharded state that an object makes at its first step, loaded before that step."""

import tempfile
import unittest
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from accelerate import init_empty_weights
from accelerate.test_utils.testing import slow
from accelerate.utils import flatten_state_dict, gather_object, unflatten_state_dict

from ..checks import Box, assert_raises_everywhere, on_main, warnings_of
from ..harness import ROUNDING, Model, assert_same, global_batch, launch, make_accelerator
from ..resuming import from_bytes, to_bytes


class OneForEach:
    """An optimizer for each parameter, as for stepping inside the backward pass."""

    def __init__(self, model):
        self.optimizers = [torch.optim.Adam([p], lr=0.01) for p in model.parameters() if p.requires_grad]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self):
        return {"all": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state):
        for optimizer, saved in zip(self.optimizers, state["all"]):
            optimizer.load_state_dict(saved)


class LazyAverage(Box):
    def update(self, model):
        for i, parameter in enumerate(model.parameters()):
            self.state.setdefault(str(i), parameter.detach().clone()).lerp_(parameter.detach(), 0.5)
        # It has the shape of a sharded bias, and must stay whole.
        self.state["plain"] = self.state.get("plain", torch.zeros(7)).cpu() + torch.ones(7)


def build(engine, seed):
    accelerator = engine and make_accelerator(engine)
    torch.manual_seed(seed)
    model = Model()
    if accelerator:
        # FSDP2 prepares a model only together with an optimizer.
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    return accelerator, {"model": model, "optimizers": OneForEach(model), "average": LazyAverage()}


def train(model, optimizers, average, steps=2):
    for i in range(steps):
        model(global_batch(i).to(next(model.parameters()).device)).backward()
        optimizers.step()
        average.update(model)
    return {key: t.full_tensor() if isinstance(t, DTensor) else t.clone() for key, t in average.state.items()}


def in_plain_torch():
    targets = build(None, 0)[1]
    train(**targets)
    return train(**targets)


def through_flattening(state):
    return unflatten_state_dict(*flatten_state_dict(state))


def resume():
    accelerator, targets = build("fsdp2", 0)
    train(**targets)
    get = accelerator.get_state_dict
    sharded = get(targets, form="sharded")
    states = {
        "full": through_flattening(get(targets)),
        "full on all": get(targets, all_processes=True),
        "sharded": through_flattening(sharded),
        "list on the main process": on_main(accelerator, gather_object([sharded])),
    }
    alone = [{key: get(target, form=form) for key, target in targets.items()} for form in ("full", "sharded")]
    assert all(key.isdigit() or key == "plain" for key in alone[0]["average"])
    expected = train(**targets)
    assert_same(expected, in_plain_torch(), **ROUNDING)

    for name, state in states.items():
        accelerator, targets = build("fsdp2", 1)
        assert warnings_of(accelerator.load_from_state_dict, from_bytes(to_bytes(state)), targets)[1] == ""
        assert_same(train(**targets), expected, path=name)
    for state in alone:
        accelerator, targets = build("fsdp2", 1)
        for key, target in targets.items():
            accelerator.load_from_state_dict(from_bytes(to_bytes(state[key])), target)
        assert_same(train(**targets), expected)

    # Plain torch's state, like one from an earlier release, does not say how anything was sharded.
    plain = build(None, 0)[1]
    train(**plain)
    accelerator, targets = build("fsdp2", 1)
    targets["average"].update(targets["model"])
    accelerator.load_from_state_dict({key: target.state_dict() for key, target in plain.items()}, targets)
    assert_same(train(**targets), train(**plain), **ROUNDING)


def own_mesh():
    accelerator = make_accelerator("ddp")
    mesh = init_device_mesh(accelerator.device.type, (2,), mesh_dim_names=("rows",))
    whole = torch.arange(15.0).view(3, 5)
    tensors = [distribute_tensor(whole, mesh, [placement]) for placement in (Shard(0), Shard(1), Replicate())]
    state = accelerator.get_state_dict({"box": Box(tensors=tensors)}, all_processes=True)

    box = Box(tensors=[torch.empty(0)])
    box.mesh = mesh
    accelerator.load_from_state_dict(state, {"box": box})
    for loaded, saved in zip(box.state["tensors"], tensors, strict=True):
        assert (loaded.device_mesh, loaded.placements) == (mesh, saved.placements)
        assert_same(loaded.to_local(), saved.to_local())

    for other in (None, init_device_mesh(accelerator.device.type, (2,), mesh_dim_names=("other",))):
        box = Box()
        box.mesh = other
        _, warned = warnings_of(accelerator.load_from_state_dict, state, {"box": box})
        assert ("were loaded whole" in warned) == (other is not None)
        assert all(type(tensor) is torch.Tensor for tensor in box.state["tensors"])
        assert_same(box.state["tensors"], [whole] * 3)

    for splits in (((2, 1),), ("x",), ()):
        state["_accelerate"]["placements"] = (((("rows",), (2,), splits), (("box", "tensors", 0),)),)
        load = accelerator.load_from_state_dict
        assert_raises_everywhere(ValueError, "placements: is damaged", load, state, {"box": box})


def into_meta_model():
    accelerator, plain = make_accelerator("fsdp2"), build(None, 0)[1]
    train(**plain)
    with init_empty_weights():
        model = Model()
    model.head.weight = model.embed.weight
    fully_shard(model, mesh=init_device_mesh(accelerator.device.type, (2,)))
    targets = {"model": model, "optimizers": OneForEach(model)}
    accelerator.load_from_state_dict({key: plain[key].state_dict() for key in targets}, targets)
    assert_same(train(**targets, average=LazyAverage()), train(**{**plain, "average": LazyAverage()}), **ROUNDING)


def save(folder):
    accelerator, targets = build("fsdp2", 0)
    train(**targets)
    states = [
        accelerator.get_state_dict(targets),
        gather_object([accelerator.get_state_dict(targets, form="sharded")]),
    ]
    if accelerator.is_main_process:
        torch.save(states, Path(folder, "states.pt"))


def load(folder, engines):
    for engine in engines:
        for state in torch.load(Path(folder, "states.pt"), weights_only=True):
            accelerator, targets = build(engine, 1)
            accelerator.load_from_state_dict(state, targets)
            assert_same(train(**targets), in_plain_torch(), **ROUNDING)


def two_axes():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    accelerator = make_accelerator("ddp")
    mesh = init_device_mesh(accelerator.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(parallelize_module(torch.nn.Linear(3, 8), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    saved = {"weight": model.weight.detach(), "row": distribute_tensor(torch.arange(5.0), mesh["tp"], [Shard(0)])}
    for form in ("full", "sharded"):
        targets = {"model": model, "box": Box()}
        accelerator.load_from_state_dict(
            accelerator.get_state_dict({**targets, "box": Box(**saved)}, form=form), targets
        )
        for key, loaded in targets["box"].state.items():
            assert_same((loaded - saved[key]).to_local(), torch.zeros_like(saved[key].to_local()))
            assert (loaded.device_mesh, loaded.placements) == (saved[key].device_mesh, saved[key].placements)


def on_two_processes():
    resume()
    own_mesh()
    into_meta_model()


class LazyStateTest(unittest.TestCase):
    def test_comes_back_sharded(self):
        launch(on_two_processes, 2)

    @slow
    def test_another_number_of_processes_or_engine(self):
        with tempfile.TemporaryDirectory() as folder:
            launch(save, 2, folder)
            launch(load, 4, folder, ["fsdp2", "hsdp", "ddp"])

    @slow
    def test_tensor_parallelism_under_fsdp2(self):
        launch(two_axes, 4)
