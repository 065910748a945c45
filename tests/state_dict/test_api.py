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
"""The two methods' arguments and results, on DDP."""

import subprocess
import sys
import tempfile
import unittest

import numpy as np
import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import LoadResult, PerProcess, RNGState

from .checks import assert_raises_everywhere, snapshot, tensors_of, trained
from .harness import FORMS, Job, assert_same, launch, make_accelerator


def everything():
    job = trained("ddp", mixed_precision="fp16")
    accelerator = job.accelerator
    state = accelerator.get_state_dict()
    if not accelerator.is_main_process:
        assert state == {}
        return None
    names = [
        "models",
        "optimizers",
        "schedulers",
        "dataloaders",
        "custom",
        "scaler",
        "rng",
        "step",
        "_accelerate",
    ]
    assert list(state) == names
    assert state["custom"] == [{"batches": 2}] and state["step"] == 2
    assert state["scaler"] == accelerator.scaler.state_dict()
    assert (state["_accelerate"]["version"], state["_accelerate"]["num_processes"]) == (1, 2)
    assert "_accelerate" not in state["models"][0]
    assert all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors_of(state))
    return state


def each_target_alone():
    job = trained("ddp", mixed_precision="fp16")
    accelerator, expected = job.accelerator, snapshot(job)
    states = {key: accelerator.get_state_dict(target, form="full") for key, target in job.targets.items()}
    assert "_accelerate" not in states["model"] and "_accelerate" not in states["progress"]
    job.train(3)
    for key, target in job.targets.items():
        assert accelerator.load_from_state_dict(states[key], target) == LoadResult()
    assert_same(snapshot(job), expected)

    # The objects inside Accelerate's wrappers are the same targets.
    inner = {"optimizer": job.optimizer.optimizer, "scheduler": job.scheduler.scheduler}
    assert_same(snapshot(job, inner), snapshot(job, {key: job.targets[key] for key in inner}))


def values():
    accelerator = make_accelerator("ddp")
    saved = {"epoch": 3, "done": False, "name": "a", "loss": np.float32(0.5), "scaler": None, "run": {"seen": 7}}
    state = accelerator.get_state_dict(saved)
    if accelerator.is_main_process:
        assert "scaler" not in state and type(state["loss"]) is float
        state["theirs"] = object()
    fresh = {"epoch": 0, "done": True, "name": "", "loss": 0.0, "scaler": None, "run": {"seen": 0}}
    result = accelerator.load_from_state_dict(state, fresh)
    assert result == LoadResult(values={"epoch": 3, "done": False, "name": "a", "loss": 0.5, "run": {"seen": 7}})
    assert fresh["epoch"] == 0


def bad_arguments():
    job = trained("ddp")
    get, load, state = job.accelerator.get_state_dict, job.accelerator.load_from_state_dict, snapshot(job)
    for location in ("cuda", torch.device("cpu"), {"a": "b"}):
        choices = "`None`, `'cpu'` or `'on_device'`"
        assert_raises_everywhere(TypeError, choices, load, state, job.targets, map_location=location)
    assert_raises_everywhere(ValueError, " or ".join(map(repr, FORMS)), get, job.model, form="whole")
    assert_raises_everywhere(ValueError, "cannot go with", get, form="sharded", all_processes=True)
    assert_raises_everywhere(TypeError, "floating-point", get, job.model, dtype=torch.int8)
    assert_raises_everywhere(ValueError, "unwrap=False", get, job.model, False, form="full")
    assert_raises_everywhere(TypeError, "t: A `Tensor` is not a target", get, {"t": torch.ones(1)})
    assert_raises_everywhere(TypeError, "The class `RNGState`", get, {"rng": RNGState})
    assert_raises_everywhere(TypeError, "`NoneType` is not a target", get, None)
    assert_raises_everywhere(ValueError, "reserved", get, {"_accelerate": 1})
    assert_raises_everywhere(TypeError, "not both", get, job.model, model=job.model)
    assert_raises_everywhere(TypeError, "`None` on the main process", load, None, job.model)
    assert_raises_everywhere(TypeError, "`PerProcess` takes", PerProcess, 3)


def inference_mode():
    job = trained("ddp")
    with torch.inference_mode():
        state = job.accelerator.get_state_dict(job.targets)
    expected = job.train(2)
    job = Job(job.accelerator, seed=1)
    with torch.inference_mode():
        job.accelerator.load_from_state_dict(state, job.targets)
    assert job.train(2) == expected


class APITest(unittest.TestCase):
    @slow
    def test_everything_opens_with_torch_alone(self):
        state = launch(everything, 2)[0]
        with tempfile.NamedTemporaryFile() as file:
            torch.save(state, file.name)
            blocked = "import sys; sys.modules['accelerate'] = sys.modules['numpy'] = None"
            code = f"{blocked}; import torch; print(torch.load({file.name!r}, weights_only=True)['step'])"
            assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2\n"

    def test_each_target_alone(self):
        launch(each_target_alone, 2)

    def test_plain_values(self):
        launch(values, 2)

    def test_bad_arguments(self):
        launch(bad_arguments, 2)

    @slow
    def test_inference_mode(self):
        launch(inference_mode, 2)
