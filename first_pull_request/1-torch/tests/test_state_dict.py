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

import copy
import io
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from accelerate import Accelerator, debug_launcher
from accelerate.state import AcceleratorState, GradientState
from accelerate.test_utils import (
    execute_subprocess_async,
    get_launch_command,
    require_cpu,
    require_multi_device,
    require_non_torch_xla,
    run_first,
)
from accelerate.test_utils.testing import AccelerateTestCase
from accelerate.utils import RNGState, gather_object, patch_environment, set_seed


class Block(nn.Sequential):
    def __init__(self):
        # No size divides evenly between processes, and the weights are large enough to be sent one by one.
        super().__init__(nn.Linear(7, 1201), nn.Dropout(0.1), nn.Linear(1201, 7))


class Model(nn.Module):
    _no_split_modules = ["Block"]

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.block = Block()
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.block(self.embed(tokens))).float().logsumexp(-1).mean()


class History:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Run:
    def __init__(self, accelerator, seed):
        set_seed(seed)
        model = Model()
        self.accelerator, self.history = accelerator, History()
        accelerator.register_for_checkpointing(self.history)
        # Without `use_orig_params`, the optimizer has to be built on the flat parameters of the prepared model.
        is_flat = getattr(getattr(accelerator.state, "fsdp_plugin", None), "use_orig_params", None) is False
        model = accelerator.prepare(model) if is_flat else model
        groups = [
            {"params": [p for name, p in model.named_parameters() if "block" in name], "lr": 0.002},
            {"params": [p for name, p in model.named_parameters() if "block" not in name], "lr": 0.01},
        ]
        optimizer = torch.optim.AdamW(groups)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
        self.model, self.optimizer, self.scheduler = accelerator.prepare(model, optimizer, scheduler)
        set_seed(seed, device_specific=True)

    def train(self, steps):
        for _ in range(steps):
            tokens = torch.randint(11, (2, random.randint(2, 4), np.random.randint(2, 4)))
            with self.accelerator.accumulate(self.model):
                loss = self.model(tokens.to(self.accelerator.device))
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.history.losses.append(self.accelerator.gather(loss.detach().reshape(1)).sum().cpu())
        return [loss.item() for loss in self.history.losses]

    def snapshot(self):
        return self.accelerator.get_state_dict({"model": self.model, "optimizer": self.optimizer})


def new_accelerator(**kwargs):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(**kwargs)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_tensors(actual, expected):
    if expected:
        torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
        torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)


def check_resume(make_accelerator):
    """A new run, and one that has gone further, continue from a state as the run that it was taken from did."""
    for steps in (0, 2):
        run = Run(make_accelerator(), seed=0)
        run.train(steps)
        state = through_a_file(run.accelerator.get_state_dict())
        assert bool(state) == run.accelerator.is_main_process
        losses, final = run.train(3), run.snapshot()

        for is_new in (False, True):
            run = Run(make_accelerator(), seed=1) if is_new else run
            with torch.no_grad():
                # This leaves gathered parameters behind under FSDP.
                run.model(torch.zeros(1, 2, dtype=torch.long, device=run.accelerator.device))
            run.accelerator.load_from_state_dict(state)
            assert run.train(3) == losses
            assert_same_tensors(run.snapshot(), final)


def check_layout(make_accelerator):
    """The state is that of the unwrapped model and its optimizer in plain torch."""
    model = Model()
    named = dict(model.named_parameters())
    groups = [[name for name in named if "block" in name], [name for name in named if "block" not in name]]
    optimizer = torch.optim.AdamW([{"params": [named[name] for name in group]} for group in groups])
    model(torch.arange(11)).backward()
    optimizer.step()
    plain = optimizer.state_dict()
    plain["state"] = dict(zip(itertools.chain(*groups), (plain["state"][i] for i in range(len(named)))))
    plain["param_groups"] = [{**group, "params": names} for group, names in zip(plain["param_groups"], groups)]
    expected = {"model": model.state_dict(), "optimizer": plain}

    run = Run(make_accelerator(), seed=1)
    is_main = run.accelerator.is_main_process
    run.accelerator.load_from_state_dict(
        expected if is_main else None, {"model": run.model, "optimizer": run.optimizer}
    )
    state = run.snapshot()
    if is_main:
        assert_same_tensors(state, expected)
        assert [group["params"] for group in state["optimizer"]["param_groups"]] == groups


def check_errors(make_accelerator):
    """A state that does not fit raises on all processes, and changes nothing."""
    run = Run(make_accelerator(), seed=0)
    run.train(1)
    saved = gather_object([run.snapshot()])[0]
    run.train(1)
    before = run.snapshot()
    damages = {
        "head.bias": lambda state: state["model"].pop("head.bias"),
        "extra": lambda state: state["model"].update(extra=torch.ones(1)),
        "block.2.weight": lambda state: state["model"].update({"block.2.weight": torch.ones(7, 1)}),
        "exp_avg": lambda state: state["optimizer"]["state"]["head.bias"].update(exp_avg=torch.ones(1)),
        "exp_avg_sq": lambda state: state["optimizer"]["state"]["head.bias"].pop("exp_avg_sq"),
        "betas": lambda state: state["optimizer"]["param_groups"][1].pop("betas"),
        "version 99": lambda state: state["_accelerate"].update(version=99),
    }
    for message, damage in damages.items():
        state = copy.deepcopy(saved)
        damage(state)
        with pytest.raises(ValueError, match=message):
            run.accelerator.load_from_state_dict(
                state if run.accelerator.is_main_process else None, {"model": run.model, "optimizer": run.optimizer}
            )
        assert_same_tensors(run.snapshot(), before)

    # The other processes do not wait for one that has failed.
    with pytest.raises(TypeError):
        run.accelerator.get_state_dict({"object": object() if run.accelerator.is_last_process else run.history})


def check_all(make_accelerator=new_accelerator):
    check_resume(make_accelerator)
    check_layout(make_accelerator)
    check_errors(make_accelerator)


def check_all_in_fork():
    # A forked process would wait for the threads that earlier tests have started in its parent.
    torch.set_num_threads(1)
    check_all()


@require_non_torch_xla
class StateDictTester(AccelerateTestCase):
    def test_one_process(self):
        check_all()

    def test_one_model_is_not_copied(self):
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(2, 2))
        for state in (accelerator.get_state_dict(model), accelerator.get_state_dict(model=model)):
            assert state["weight"].data_ptr() == model.weight.data_ptr()

    def test_single_objects(self):
        old, new = Run(Accelerator(), seed=0), Run(Accelerator(), seed=1)
        old.train(4)
        for name in ("model", "optimizer", "scheduler", "history"):
            state = old.accelerator.get_state_dict(getattr(old, name))
            new.accelerator.load_from_state_dict(state, getattr(new, name))
        state = old.accelerator.get_state_dict(RNGState())
        losses = old.train(3)
        new.accelerator.load_from_state_dict(state, RNGState())
        assert new.train(3) == losses

    def test_scaler_and_values(self):
        accelerator = Accelerator()
        objects = {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0), "epoch": 3, "absent": None}
        state = accelerator.get_state_dict(objects)
        objects = {"scaler": torch.amp.GradScaler("cpu"), "epoch": 0, "absent": None}
        assert accelerator.load_from_state_dict(state, objects).values == {"epoch": 3}
        assert objects["scaler"].get_scale() == 8.0

    def test_optimizer_of_several_models(self):
        accelerator = Accelerator()
        models = accelerator.prepare(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        params = [models[0].weight, models[1].weight, nn.Parameter(torch.ones(1))]
        state = accelerator.get_state_dict(accelerator.prepare(torch.optim.SGD(params)))
        assert state["param_groups"][0]["params"] == ["0.weight", "1.weight", "_loose.0"]

    def test_parameters_without_state(self):
        accelerator, model = Accelerator(), nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        model[0].bias.requires_grad_(False)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        model[0].weight.sum().backward()
        optimizer.step()
        state = accelerator.get_state_dict(optimizer)
        assert list(state["state"]) == ["0.weight"]

        model[1].weight.sum().backward()
        optimizer.step()
        accelerator.load_from_state_dict(state, optimizer)
        assert [slots["step"] for slots in optimizer.state.values()] == [1]

    def test_optimizer_with_slots_of_another_shape(self):
        class RowwiseSGD(torch.optim.SGD):
            def step(self, closure=None):
                self.state[weight]["row_sums"] = weight.detach().sum(dim=1)

        accelerator, weight = Accelerator(), nn.Parameter(torch.ones(2, 3))
        old, new = RowwiseSGD([weight]), RowwiseSGD([weight])
        old.step()
        accelerator.load_from_state_dict(accelerator.get_state_dict(old), new)
        assert new.state[weight]["row_sums"].tolist() == [3, 3]

    def test_compiled_model(self):
        accelerator, model = Accelerator(), nn.Sequential(nn.Linear(2, 2))
        compiled = torch.compile(nn.Sequential(torch.compile(nn.Linear(2, 2))))
        accelerator.load_from_state_dict(model.state_dict(), compiled)
        torch.testing.assert_close(accelerator.get_state_dict({"model": compiled})["model"], dict(model.state_dict()))

    def test_not_strict(self):
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(2, 2))
        state = {"model": {"weight": torch.ones(2, 2), "extra": torch.ones(1)}}
        result = accelerator.load_from_state_dict(state, {"model": model}, strict=False)
        assert (result.missing_keys, result.unexpected_keys) == (["model/bias"], ["model/extra"])
        assert model.weight.eq(1).all()

    def test_map_location(self):
        accelerator, history = Accelerator(), History()
        for map_location, device in ((None, "cpu"), ("cpu", "cpu"), ("on_device", accelerator.device.type)):
            history.losses = []
            accelerator.load_from_state_dict({"losses": [torch.ones(1)]}, history, map_location=map_location)
            assert history.losses[0].device.type == device
        with pytest.raises(TypeError, match="map_location"):
            accelerator.load_from_state_dict({"losses": []}, history, map_location="disk")


@require_non_torch_xla
class DistributedStateDictTester(AccelerateTestCase):
    def launch(self, **kwargs):
        with patch_environment(omp_num_threads=1):
            execute_subprocess_async(get_launch_command(num_processes=2, **kwargs) + [__file__])

    @require_cpu
    def test_ddp_on_cpu(self):
        with patch_environment(omp_num_threads=1):
            debug_launcher(check_all_in_fork)

    @run_first
    @require_multi_device
    def test_ddp(self):
        self.launch()

    @run_first
    @require_multi_device
    def test_fsdp(self):
        options = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        self.launch(**options, fsdp_version=1, fsdp_use_orig_params="true")
        self.launch(**options, fsdp_version=1, fsdp_use_orig_params="false")
        self.launch(**options, fsdp_version=2, fsdp_reshard_after_forward="true")


if __name__ == "__main__":
    check_all()
