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
"""Odd batches, datasets and loops harm neither the tracking nor a save."""

import random
import sys
import unittest
from collections.abc import Mapping

import pytest
import torch
from parameterized import parameterized
from torch.utils.data import DataLoader, Sampler, Subset

from accelerate.data_loader_state.structure import MAX_SEARCHED
from accelerate.test_utils.testing import slow
from accelerate.utils import DataLoaderConfiguration

from ..harness import launch, make_accelerator
from .dataloader_cases import CASES, LENGTH, SHUFFLE, Case, load, run, run_and_save, save, strictly


def compiled_loops():
    def whole(dataloader):
        return [batch * 2 for batch in dataloader]

    def step(batches):
        return next(batches) * 2

    def both(dataloader, wrap):
        batches = iter(dataloader)
        return torch.cat([*(wrap(step)(batches) for _ in range(7)), *wrap(whole)(dataloader)]).tolist()

    for case in (CASES["shuffled"], Case(SHUFFLE, config={"dispatch_batches": True})):
        # The compiler cannot follow a dispatcher's broadcasts, so there is no process group.
        accelerator = make_accelerator("single", dataloader_config=DataLoaderConfiguration(**case.config))
        expected = both(case.prepare(0, accelerator)[1], lambda function: function), torch.rand(())
        assert (both(case.prepare(0, accelerator)[1], torch.compile(backend="eager")), torch.rand(())) == expected

        accelerator, dataloader = case.prepare(0, accelerator)
        steps, states = run_and_save(accelerator, dataloader, only=2)
        load(accelerator, dataloader, states[0][1])
        rest = torch.compile(whole, backend="eager")(dataloader)
        assert [(batch / 2).tolist() for batch in rest] == [step[2] for step in steps[2:7]]


class Lazy(Mapping):
    touched = 0

    def __getitem__(self, key):
        Lazy.touched += 1
        return torch.rand(())

    def __iter__(self):
        return iter("x")

    def __len__(self):
        return 1


def odd_batches():
    # A copy of the mask would take a terabyte.
    makers = [Lazy, lambda: torch.ones(1, 1, dtype=torch.bool).expand(2**20, 2**20)]
    if hasattr(torch, "float4_e2m1fn_x2"):
        makers.append(lambda: torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    sys.unraisablehook = (errors := []).append
    accelerator, _ = CASES["sequential"].prepare(seed=0)
    for make in makers:
        dataloader = DataLoader(range(6), collate_fn=lambda _, make=make: make())
        dataloader = accelerator.prepare_data_loader(dataloader, device_placement=False)
        for _ in dataloader:
            save(accelerator, dataloader)
            break
    assert (Lazy.touched, errors) == (0, [])


class Proxy:
    __slots__ = ("fields",)

    def __init__(self):
        self.fields = {}

    def __getattr__(self, name):
        if name.startswith("__getitems") or name == "set_epoch":
            raise AttributeError(name)
        return self.fields[name]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return torch.tensor(float(index))


class Stateless(random.Random):
    def getstate(self):
        raise NotImplementedError


def objects_that_refuse_to_be_searched():
    dataset = Subset(Proxy(), range(LENGTH))
    dataset.rng = Stateless()
    case = Case(SHUFFLE, lambda: dataset)
    expected, states = run_and_save(*case.prepare(seed=0))
    accelerator, dataloader = case.prepare(seed=1)
    load(accelerator, dataloader, states[2][1])
    assert run(dataloader) == expected[2:]


class Part(Sampler):
    visited = set()

    def __init__(self):
        self.rng = random.Random(0)

    def __getattribute__(self, name):
        Part.visited.add(id(self))
        return super().__getattribute__(name)


class Many(Sampler):
    def __init__(self):
        self.parts = [Part() for _ in range(2 * MAX_SEARCHED)]

    def __iter__(self):
        return iter(range(LENGTH))


def the_search_for_samplers_is_bounded():
    accelerator, dataloader = Case(lambda: {"sampler": Many()}).prepare(seed=0)
    list(dataloader)
    assert len(Part.visited) <= MAX_SEARCHED
    with pytest.warns(UserWarning, match="only the first 1024"):
        save(accelerator, dataloader)


class BystanderTest(unittest.TestCase):
    @parameterized.expand(
        [
            (compiled_loops,),
            (odd_batches,),
            (objects_that_refuse_to_be_searched,),
            (the_search_for_samplers_is_bounded,),
        ],
        name_func=lambda _, __, case: f"test_{case.args[0].__name__}",
    )
    @slow
    def test_program(self, function):
        launch(strictly, 1, function)
