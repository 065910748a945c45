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
"""What is usually the same on every process comes back to each as it was, where it is not."""

import dataclasses
import unittest
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from accelerate.state_dict.format.fingerprint import Fingerprint
from accelerate.utils import read_state_dict, write_state_dict

from ..checks import Box, assert_raises_everywhere, trained
from ..harness import FORMS, assert_same, launch, make_accelerator, temporary_folder, tiered


# What two processes got for `stored_targets`, in both forms. It is never regenerated.
STORED = Path(__file__).parents[1] / "format_v1" / "per_process.pt"


class Run:
    """Trains on samples from a replay buffer of its own, through a batch norm, whose statistics an evaluation uses."""

    def __init__(self, engine, seed):
        self.accelerator = accelerator = make_accelerator(engine, fsdp={"auto_wrap_policy": "no_wrap"})
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.replay = Box(samples=[], shared=torch.full((1000,), float(seed)), rank=accelerator.process_index)
        accelerator.register_for_checkpointing(self.replay)
        torch.manual_seed(100 * seed + accelerator.process_index)

    def train(self, steps):
        losses = []
        for _ in range(steps):
            self.replay.state["samples"].append(torch.randn(2 + self.replay.state["rank"], 3))
            batch = torch.cat([each.to(self.accelerator.device) for each in self.replay.state["samples"]])
            self.model.train()
            loss = self.model(batch).square().mean()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.model.eval()
            with torch.no_grad():
                losses += [loss.item(), self.model(batch).sum().item()]
        return losses


def resume(engine, folder):
    run = Run(engine, 0)
    run.train(2)
    states = [run.accelerator.get_state_dict(form=form) for form in FORMS]
    for form, state in zip(FORMS, states):
        write_state_dict(state, folder / form)
    expected = run.train(2)
    if full := states[0]:
        assert full["custom"][0]["rank"] == 0
        # What is the same everywhere is stored once.
        assert not any("shared" in path for path, _ in full["_accelerate"]["per_process"]["process_1"])
    run.accelerator.wait_for_everyone()
    for state in (*states, *(read_state_dict(folder / form) for form in FORMS)):
        run = Run(engine, 1)
        run.accelerator.load_from_state_dict(state)
        assert run.train(2) == expected


def on_one_process(folder):
    run = Run("single", 1)
    for form in FORMS:
        state = read_state_dict(folder / form)
        with pytest.raises(ValueError, match="custom/0: has other tensors at 'samples' on each of 2 processes"):
            run.accelerator.load_from_state_dict(state)
        assert "custom/0" in run.accelerator.load_from_state_dict(state, strict=False).skipped_keys
        assert run.replay.state["samples"] == []
        saved = read_state_dict(folder / form, form="full")["models"][0]
        assert_same(run.accelerator.get_state_dict(run.model, form="full"), saved)
        # A job that lacks the batch norm still gets the rest of the model.
        body = nn.Sequential(nn.Linear(3, 4))
        make_accelerator("single").load_from_state_dict(state, {"models": [body]}, strict=False)
        assert_same(body[0].weight.data, saved["0.weight"])
        run = Run("single", 1)


def copies_of_buffers(engine, folder):
    accelerator = Run(engine, 0).accelerator
    rank = accelerator.process_index
    average = Box(weights={"module.1.running_mean": torch.full((4,), 1.0 + rank)}, count=7 + rank)
    if engine != "single":
        return write_state_dict(accelerator.get_state_dict({"average": average}), folder)
    fresh = Box()
    with pytest.warns(UserWarning, match="average: has other values at 'count' .* gets the main process's"):
        accelerator.load_from_state_dict(read_state_dict(folder), {"average": fresh})
    assert_same(fresh.state, average.state)


@dataclasses.dataclass
class Stats:
    values: torch.Tensor


def mixed_with_dtensors():
    job = trained("fsdp2")
    accelerator, rank = job.accelerator, job.accelerator.process_index
    weight = job.model.embed.weight.detach()
    own = {"local": weight.to_local().clone(), "array": np.full(2, rank), "stats": Stats(torch.full((2,), rank))}
    for form in FORMS:
        for wrap in (lambda box, seen: box, lambda box, seen: {"box": box, "seen": seen}):
            state = accelerator.get_state_dict(wrap(Box(both=[weight, rank], **own), rank), form=form)
            box = Box(both=[torch.zeros_like(weight), None])
            values = accelerator.load_from_state_dict(state, wrap(box, -1)).values
            assert list(box.state) == ["both", *own] and values in ({}, {"seen": rank})
            assert_same([box.state["both"][0].to_local(), box.state["local"]], [weight.to_local()] * 2)
            assert box.state["both"][1] == box.state["array"][0] == box.state["stats"].values[0] == rank

    # The checksum cannot follow a cycle to its end.
    node = Stats(None)
    node.values = [node, rank]
    box = Box()
    accelerator.load_from_state_dict(accelerator.get_state_dict({"box": Box(node=node)}), {"box": box})
    assert box.state["node"].values[1] == rank

    # An edit goes for every process.
    state = accelerator.get_state_dict({"seen": rank, "other": rank})
    edited = state and {**state, "seen": 9}
    assert accelerator.load_from_state_dict(edited, {"seen": 0, "other": 0}).values == {"seen": 9, "other": rank}

    stage = Box(**{f"layer{rank}": weight})
    assert_raises_everywhere(NotImplementedError, "form='sharded'", accelerator.get_state_dict, stage)
    state, stage.state = accelerator.get_state_dict(stage, form="sharded"), {f"layer{rank}": torch.zeros_like(weight)}
    accelerator.load_from_state_dict(state, stage)
    assert_same(stage.state[f"layer{rank}"].to_local(), weight.to_local())


def stored_targets(rank):
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank
    return {"norm": norm, "replay": Box(samples=[torch.full((rank + 1,), rank)], shared=torch.ones(2)), "seen": rank}


def load_stored():
    accelerator = make_accelerator("ddp")
    rank, stored = accelerator.process_index, torch.load(STORED, weights_only=True)
    for state in (stored["full"], stored["sharded"], stored["sharded"][rank]):
        targets = stored_targets(5)
        assert accelerator.load_from_state_dict(state, targets).values == {"seen": rank}
        assert targets["norm"].running_mean.tolist() == [rank, rank]
        assert_same(targets["replay"].state, stored_targets(rank)["replay"].state)


class ReplicasTest(unittest.TestCase):
    @tiered(["ddp", "fsdp1", "fsdp2", "zero2", "zero3"], quick=["fsdp2"])
    def test_each_process_resumes_with_its_own(self, engine):
        folder = temporary_folder(self)
        launch(resume, 2, engine, folder)
        launch(on_one_process, 1, folder)

    def test_plain_values_and_copies_of_buffers_move_to_another_count(self):
        folder = temporary_folder(self)
        launch(copies_of_buffers, 2, "ddp", folder)
        launch(copies_of_buffers, 1, "single", folder)

    def test_stored_state_loads(self):
        launch(load_stored, 2)

    def test_own_values_beside_dtensors(self):
        launch(mixed_with_dtensors, 2)

    def test_a_fingerprint_reads_every_value(self):
        def values(last):
            large = torch.zeros(3 << 20)
            large[-1] = last
            small = torch.tensor([[0.0, last]])
            return large, small.bfloat16().T, small.expand(3, 2)[:1, 1], small.to_sparse(), Stats(small), small.numpy()

        for first, same, other in zip(values(1), values(1), values(2)):
            assert Fingerprint(first).of_everything == Fingerprint(same).of_everything
            assert Fingerprint(first).of_everything != Fingerprint(other).of_everything
            assert Fingerprint(first).of_tensors != Fingerprint(other).of_tensors
