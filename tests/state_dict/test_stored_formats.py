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
Checkpoints that a release wrote must open in every later one. The files in `format_v*` are never written again.

Each holds `targets()` after two steps on two processes: `full.pt` from FSDP2, `sharded_<i>.pt` from ZeRO-3, and
`flattened.safetensors` from DDP. `stacked_<i>.pt` is the state of `sharded_<i>.pt` in the sharded form's version 2.
The folder `written_sharded` is `stacked_<i>.pt` from `write_state_dict`, and `written_full` is `full.pt`. Those in
`format_v2` are the same in version 2 of the files, and `written_replicas` is `full.pt` as a sharded save from DDP.

`accumulating.pt` is from DDP and `accumulating_<i>.pt` from ZeRO-2. Each holds `accumulating()` on two processes, after
the first batch of an accumulation, which makes the optimizer's state one of version 2.
"""

import json
import random
import unittest
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from accelerate.utils import PerProcess, RNGState, is_deepspeed_available, read_state_dict, unflatten_state_dict

from .checks import Box, on_main, warnings_of
from .harness import ROUNDING, assert_same, launch, make_accelerator, tiered


FOLDER = Path(__file__).with_name("format_v1")
FILES = ["full", "sharded", "stacked", "flattened", "written_full", "written_sharded"]
FILES += ["written_full_2", "written_sharded_2", "written_replicas_2"]
ENGINES = ["ddp", "fsdp2", *(["zero2"] if is_deepspeed_available() else [])]
# Each is its parameter's first value and, at every step, its gradient.
START = {"weight": torch.arange(1.0, 16).view(5, 3), "bias": torch.arange(16.0, 21)}


class Linear(nn.Linear):
    def __init__(self):
        super().__init__(3, 5)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self):
        self.calls += 1
        return sum((getattr(self, name) * start.to(self.calls.device)).sum() for name, start in START.items())


def targets(accelerator):
    model = Linear()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0, betas=(0.5, 0.75), weight_decay=0.0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5], gamma=0.5)
    dataloader = torch.utils.data.DataLoader(range(16), batch_size=2, shuffle=True)
    prepared = accelerator.prepare(model, optimizer, scheduler, dataloader)
    return {
        **dict(zip(("model", "optimizer", "scheduler", "dataloader"), prepared)),
        "scaler": torch.amp.GradScaler("cpu"),
        "rng": RNGState(),
        "generator": torch.Generator(),
        "custom": Box(),
        "own": PerProcess(Box()),
        "epoch": 0,
    }


def what_follows(into):
    """`what_follows.json` has this for each process of the runs that wrote the files, which were not interrupted."""
    draws = [
        random.random(),
        np.random.rand(),
        torch.rand(1).item(),
        torch.rand(1, generator=into["generator"]).item(),
    ]
    return {"draws": draws, "batches": [batch.tolist() for batch in into["dataloader"]]}


def read(name):
    if name.startswith("written"):
        return read_state_dict(FOLDER.with_name("format_v2") / name[:-2] if name.endswith("_2") else FOLDER / name)
    if name == "flattened":
        with safe_open(FOLDER / "flattened.safetensors", "pt") as file:
            return unflatten_state_dict({key: file.get_tensor(key) for key in file.keys()}, file.metadata())
    states = [torch.load(path, weights_only=True) for path in sorted(FOLDER.parent.glob(f"format_v*/{name}*.pt"))]
    return states[0] if name == "full" else states


def load_and_check(name, engine):
    accelerator = make_accelerator(engine, step_scheduler_with_optimizer=False)
    into, rank = targets(accelerator), accelerator.process_index
    result, _ = warnings_of(accelerator.load_from_state_dict, on_main(accelerator, read(name)), into)
    assert set(result.skipped_keys) <= {"rng/devices"} and result.values == {"epoch": 7}
    run = name.removeprefix("written_").removesuffix("_2")
    run = {"stacked": "sharded", "replicas": "full"}.get(run, run)
    assert what_follows(into) == json.loads((FOLDER / "what_follows.json").read_text())[run][rank]

    state = accelerator.get_state_dict({key: into[key] for key in ("model", "optimizer")}, all_processes=True)
    # With a constant gradient, each of Adam's steps is its learning rate: 1, then 0.5.
    assert_same(state["model"], {**{k: v - 1.5 for k, v in START.items()}, "calls": torch.tensor(2)}, **ROUNDING)
    for key, gradient in START.items():
        slots = {"step": torch.tensor(2.0), "exp_avg": gradient * 0.75, "exp_avg_sq": gradient**2 * 0.4375}
        assert_same(state["optimizer"]["state"][key], slots)
    assert (into["optimizer"].param_groups[0]["lr"], into["scheduler"].state_dict()["last_epoch"]) == (0.5, 2)
    assert into["scaler"].get_scale() == 512
    custom = {"table": {3: (torch.arange(3), None)}, "best": float("inf"), "tag": b"\x00\xff"}
    assert_same(into["custom"].state, custom)
    assert_same(into["own"].obj.state, {"seen": torch.full((rank + 1,), rank)})
    if run == "sharded" and engine == "zero2":
        assert into["model"].global_steps == 2


def accumulating(engine):
    accelerator, model = make_accelerator(engine, gradient_accumulation_steps=2), Linear()
    model.load_state_dict(START, strict=False)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))


def train_batch(accelerator, model, optimizer, factor):
    with accelerator.accumulate(model):
        accelerator.backward(model() * factor)
        optimizer.step()


def finish_accumulation(pattern, engine):
    accelerator, model, optimizer = accumulating(engine)
    states = [torch.load(path, weights_only=True) for path in sorted(FOLDER.with_name("format_v2").glob(pattern))]
    accelerator.load_from_state_dict(states if len(states) > 1 else states[0])
    train_batch(accelerator, model, optimizer, factor=4)
    # In the stored batch the processes' factors were 1 and 3, so the mean of the whole accumulation is 3.
    weights = accelerator.get_state_dict(model, all_processes=True, trainable_only=True)
    assert_same({key: weights[key] for key in START}, {key: value - 3 * value for key, value in START.items()})


class StoredFormatsTest(unittest.TestCase):
    @tiered(
        [(name, engine) for name in FILES for engine in ENGINES],
        quick=[(name, ENGINES[index % len(ENGINES)]) for index, name in enumerate(FILES)],
    )
    def test_opens_whole(self, name, engine):
        launch(load_and_check, 2, name, engine)

    @tiered([("accumulating.pt", "fsdp2"), ("accumulating_*.pt", "ddp")], quick=[("accumulating_*.pt", "ddp")])
    def test_pending_gradients_open(self, pattern, engine):
        launch(finish_accumulation, 2, pattern, engine)
