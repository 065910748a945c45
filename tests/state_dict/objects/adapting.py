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
"""Models whose own load code adapts a state as it loads, checked against the same models in plain torch."""

import contextlib
import copy
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrizations

from accelerate.utils import gather_object

from ..checks import assert_raises_everywhere, on_main, snapshot, trained
from ..harness import NUM_GPUS, assert_same, make_accelerator


def seeded(seed, build, *args):
    torch.manual_seed(seed)
    return build(*args)


def prepared(accelerator, model):
    if accelerator.state.distributed_type == "DEEPSPEED":
        return accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]
    return accelerator.prepare(model)


class Fused(nn.Linear):
    """Once had two weights and no bias, and keeps things that it works out while loading."""

    def _load_from_state_dict(self, state, prefix, *args):
        if f"{prefix}top" in state:
            state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}top"), state.pop(f"{prefix}bottom")])
            state[f"{prefix}bias"] = torch.full((self.out_features,), 0.5)
        self.kept = state.pop(f"{prefix}note", None)
        super()._load_from_state_dict(state, prefix, *args)
        self.total = whole(self.weight).sum().item()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Net(nn.Sequential):
    _no_split_modules = ["Fused"]

    def __init__(self):
        super().__init__(parametrizations.weight_norm(nn.Linear(3, 7)), Fused(7, 5), nn.Linear(5, 2))
        self.register_load_state_dict_post_hook(Net.halve)

    @staticmethod
    def halve(module, keys):
        module[2].bias.data.mul_(0.5)


def old_file():
    torch.manual_seed(5)
    shapes = {"0.weight_g": (7, 1), "0.weight_v": (7, 3), "0.bias": (7,), "1.top": (2, 7), "1.bottom": (3, 7)}
    return {
        name: torch.randn(shape)
        for name, shape in {**shapes, "1.note": (3,), "2.weight": (2, 5), "2.bias": (2,)}.items()
    }


def adapts(engine):
    accelerator = make_accelerator(engine)
    oracle, x = Net(), torch.ones(2, 3)
    oracle.load_state_dict(old_file())
    for state in (old_file(), on_main(accelerator, old_file())):
        net = seeded(1, Net)
        fused, model = net[1], prepared(accelerator, net)
        before = accelerator.get_state_dict(model, all_processes=True)
        bad = state and {**state, "1.top": torch.ones(4, 7)}
        assert_raises_everywhere(
            ValueError, "size mismatch for .*weight", accelerator.load_from_state_dict, bad, model
        )
        assert_same(accelerator.get_state_dict(model, all_processes=True), before)

        result = accelerator.load_from_state_dict(state, model)
        assert result.missing_keys == result.unexpected_keys == []
        assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())
        assert_same((fused.kept, fused.total), (oracle[1].kept, oracle[1].total), rtol=1e-6 * bool(NUM_GPUS))
        with torch.no_grad():
            torch.testing.assert_close(model(x.to(accelerator.device)).cpu(), oracle(x))

    # Its own pieces, although the load code reads whole tensors.
    own = accelerator.get_state_dict(model, form="sharded")
    oracle.load_state_dict(copy.deepcopy(oracle.state_dict()))
    for state in (own, on_main(accelerator, gather_object([own]))):
        net = seeded(2, Net)
        fused, model = net[1], prepared(accelerator, net)
        accelerator.load_from_state_dict(state, model)
        assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())
        assert_same(fused.total, oracle[1].total, rtol=1e-6 * bool(NUM_GPUS))


def unusual_hooks(engine):
    accelerator = make_accelerator(engine)
    state, seen = seeded(0, nn.Linear, 3, 5).state_dict(), []

    def reads_on_one_process(module, state, prefix, *args):
        if accelerator.process_index == 1:
            seen.append(state[f"{prefix}bias"].tolist())

    def writes_through_numpy(module, state, prefix, *args):
        state[f"{prefix}bias"].numpy()[0] = 7

    def replaces(module, keys):
        module.bias = nn.Parameter(torch.ones(5))

    def assigns_data(module, keys):
        module.bias.data = module.bias * 3

    for hook in (reads_on_one_process, writes_through_numpy, replaces, assigns_data):
        oracle, linear = nn.Linear(3, 5), nn.Linear(3, 5)
        for each in (oracle, linear):
            is_post = hook in (replaces, assigns_data)
            (each.register_load_state_dict_post_hook if is_post else each.register_load_state_dict_pre_hook)(hook)
        model = prepared(accelerator, linear)
        own = accelerator.get_state_dict(prepared(accelerator, seeded(0, nn.Linear, 3, 5)), form="sharded")
        accelerator.load_from_state_dict(own, model)
        oracle.load_state_dict(copy.deepcopy(state))
        assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())
    assert seen == [state["bias"].tolist()] * 2 * accelerator.process_index


def double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 2


def double_in_place(tensor: torch.Tensor) -> None:
    tensor.mul_(2)


def script(function):
    """torch 2.16 has no TorchScript. There the function is hidden from `__torch_function__`, as a script's calls are."""
    if hasattr(torch.jit, "script"):
        return torch.jit.script(function)

    def hidden(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return hidden


def scripted_hook(engine):
    """TorchScript reads a tensor's memory without any call that Python could intercept."""
    accelerator, scripted = make_accelerator(engine), script(double)

    def doubles(module, state, prefix, *args):
        state[f"{prefix}weight"] = scripted(state[f"{prefix}weight"])

    state = seeded(0, nn.Linear, 64, 64).state_dict()
    oracle, linear = nn.Linear(64, 64), nn.Linear(64, 64)
    for each in (oracle, linear):
        each.register_load_state_dict_pre_hook(doubles)
    oracle.load_state_dict(state)
    model = prepared(accelerator, linear)
    accelerator.load_from_state_dict(on_main(accelerator, state), model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())
    assert_same(oracle.weight.detach(), state["weight"] * 2)


def more_than_renaming(engine):
    """Each hook does something that a run on meta tensors must not take for a mere renaming."""
    accelerator, scripted = make_accelerator(engine), script(double_in_place)

    def swaps(module, state, prefix, *args):
        state[f"{prefix}0.bias"], state[f"{prefix}1.bias"] = state[f"{prefix}1.bias"], state[f"{prefix}0.bias"]

    def scripts_in_place(module, state, prefix, *args):
        bias = state[f"{prefix}0.bias"]
        scripted(bias.to_local() if hasattr(bias, "to_local") else bias)

    def writes_through_data(module, state, prefix, *args):
        state[f"{prefix}0.bias"].data.add_(1)

    def skips_meta_tensors(module, state, prefix, *args):
        if not state[f"{prefix}0.bias"].is_meta:
            state[f"{prefix}0.bias"] = -state[f"{prefix}0.bias"]

    def hides_errors(module, state, prefix, *args):
        with contextlib.suppress(Exception):
            state[f"{prefix}0.bias"] = -state[f"{prefix}0.bias"]

    def keeps_a_tensor(module, state, prefix, *args):
        module.kept = state[f"{prefix}0.bias"]

    def keeps_the_old_weight(module, state, prefix, *args):
        state[f"{prefix}0.bias"] = module[0].bias

    def waits_for_a_reader(module, state, prefix, *args):
        if accelerator.process_index == 1:
            state[f"{prefix}0.bias"].clone()
        torch.distributed.barrier()

    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        net.kept = torch.zeros(1)
        return net

    hooks = [swaps, scripts_in_place, writes_through_data, skips_meta_tensors, hides_errors, keeps_a_tensor]
    oracle, net = seeded(0, build), seeded(0, build)
    model = prepared(accelerator, net)
    for seed, hook in enumerate([*hooks, keeps_the_old_weight, waits_for_a_reader], start=1):
        with oracle.register_load_state_dict_pre_hook(hook):
            oracle.load_state_dict(seeded(seed, build).state_dict())
        is_large = mock.patch("accelerate.state_dict.objects.model.plan._SMALL_BYTES", 0)
        with net.register_load_state_dict_pre_hook(hook), is_large:
            accelerator.load_from_state_dict(seeded(seed, build).state_dict(), model)
        assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict(), path=hook.__name__)
        assert_same(whole(net.kept).cpu(), oracle.kept, path=hook.__name__)

    if engine in ("fsdp1", "zero3"):
        with net[0].register_load_state_dict_post_hook(lambda *_: net[1].bias.data.zero_()):
            load = accelerator.load_from_state_dict
            assert_raises_everywhere(
                RuntimeError, "only use the tensors of its own", load, build().state_dict(), model
            )


class Versioned(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        self[2].requires_grad_(self[2].weight.device.type != "meta")


def assert_loads_like_torch(engine, build, state):
    accelerator = make_accelerator(engine)
    oracle, model = seeded(1, build), prepared(accelerator, seeded(1, build))
    oracle.load_state_dict(copy.deepcopy(state))
    accelerator.load_from_state_dict(state, model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), oracle.state_dict())


@mock.patch("accelerate.state_dict.objects.model.plan._SMALL_BYTES", 0)
def large_modules(engine):
    state = {**seeded(0, Versioned).state_dict(), "_extra_state": {"version": 1}}
    renamed = {name.replace("2.bias", "2.shift"): value for name, value in state.items()}

    def swap(state, prefix):
        state[f"{prefix}0.bias"], state[f"{prefix}1.bias"] = state[f"{prefix}1.bias"], state[f"{prefix}0.bias"]

    def scale(state, prefix):
        state[f"{prefix}0.bias"] = state[f"{prefix}0.bias"] * 3

    def upgrading(change):
        def hook(module, state, prefix, *args):
            if state[f"{prefix}_extra_state"].pop("version") == 1:
                change(state, prefix)
                if f"{prefix}2.shift" in state:
                    state[f"{prefix}2.bias"] = state.pop(f"{prefix}2.shift")

        net = Versioned()
        net.register_load_state_dict_pre_hook(hook)
        return net

    def only_once(change):
        to_do = [change]
        return upgrading(lambda *args: to_do and to_do.pop()(*args))

    for change in (swap, scale):
        for given in (state, renamed):
            assert_loads_like_torch(engine, partial(upgrading, change), given)
        if engine == "single":
            assert_loads_like_torch(engine, partial(only_once, change), state)
    for change, kind in [(swap, RuntimeError), (scale, ValueError)]:
        accelerator = make_accelerator(engine)
        model = prepared(accelerator, only_once(change))
        assert_raises_everywhere(kind, "the same each time", accelerator.load_from_state_dict, renamed, model)


def hooks_beyond_their_module(engine):
    accelerator, scripted = make_accelerator(engine), script(double_in_place)
    load, get = accelerator.load_from_state_dict, partial(accelerator.get_state_dict, all_processes=True)
    net, state = seeded(1, Versioned), seeded(0, Versioned).state_dict()
    model = prepared(accelerator, net)
    # With extra state to load, the root would count as hooked, and so would every layer.
    del state["_extra_state"]

    before = get(model)
    lacking = {name: value for name, value in state.items() if name != "0.bias"}
    with net[0].register_load_state_dict_pre_hook(lambda *_: net[1].bias.data.zero_()):
        assert_raises_everywhere(ValueError, "nothing was loaded", load, lacking, model)
    assert_same(get(model), before)

    # In torch the later layer still has its old values when these hooks run, and gets the saved ones afterwards.
    def resets(*args):
        net[1].bias.data.zero_()

    def reads(*args):
        net[0].bias.data.copy_(net[1].bias)

    def scripts(*args):
        scripted(net[1].bias)

    def replaces(*args):
        net[1] = nn.Linear(4, 4)

    for hook in (resets, reads, scripts, replaces) if engine == "single" else (resets, reads):
        with net[0].register_load_state_dict_post_hook(hook):
            assert_raises_everywhere(
                RuntimeError, "hook m(ay only|ust not)", partial(load, strict=False), state, model
            )

    def halves(module, keys):
        module.weight.data.mul_(0.5)

    def tied():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        net[1].weight = net[0].weight
        net[0].register_load_state_dict_post_hook(halves)
        return net

    class Resetting(Versioned):
        def set_extra_state(self, state):
            self[1].bias.data.zero_()

    for build in (tied, Resetting):
        assert_loads_like_torch(engine, build, seeded(0, build).state_dict())


def one_stage_adapts():
    """Only process 1 has a hook to try, and process 0 must still take part in bringing it the values."""
    accelerator = make_accelerator("ddp")
    oracles = {"first": seeded(0, nn.Linear, 2, 3), "second": Net()}
    oracles["second"].load_state_dict(old_file())
    state = {"first": oracles["first"].state_dict(), "second": old_file()}
    for given in (state, on_main(accelerator, state)):
        key, stage = ("second", Net()) if accelerator.process_index else ("first", nn.Linear(2, 3))
        accelerator.load_from_state_dict(given, {key: stage})
        assert_same(stage.state_dict(), oracles[key].state_dict())


def hooks_spare_restored_masters(engine):
    job = trained(engine, mixed_precision="bf16")
    # An optimizer that is taken without its model has the masters in its own state.
    masters, optimizer = snapshot(job, job.model), snapshot(job, job.optimizer)
    rounded = job.accelerator.get_state_dict(job.model, dtype=torch.bfloat16, all_processes=True)
    job.train(1)
    job.model.module.register_load_state_dict_pre_hook(lambda *args: None)
    for state, target in [(rounded, job.model), (optimizer, job.optimizer), (rounded, job.model)]:
        job.accelerator.load_from_state_dict(state, target)
    assert_same(snapshot(job, job.model), masters)
