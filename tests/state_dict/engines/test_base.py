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
"""The engine for whole tensors, and the choice of an engine."""

import copy
import unittest
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from accelerate import DistributedType
from accelerate.state_dict import engines
from accelerate.state_dict.engines.base import Engine
from accelerate.state_dict.objects.names import ModelIndex

from ..harness import assert_same, launch, make_accelerator


def test_megatron_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="under Megatron-LM .*save_state"):
        engines.engine_class(SimpleNamespace(distributed_type=DistributedType.MEGATRON_LM))


def wrapped_by_hand():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    accelerator = make_accelerator("ddp")
    device = torch.empty(0, device=accelerator.device).device
    for name, model in [
        ("FSDP1Engine", nn.Sequential(FullyShardedDataParallel(nn.Linear(2, 2), device_id=device))),
        ("DTensorEngine", fully_shard(nn.Linear(2, 2))),
        ("DTensorEngine", accelerator.prepare(nn.Linear(2, 2))),
    ]:
        assert engines.engine_class(accelerator, [model]).__name__ == name


class ChoiceTest(unittest.TestCase):
    def test_a_model_that_was_sharded_by_hand(self):
        launch(wrapped_by_hand, 2)


def test_names_are_those_of_the_bare_model():
    bare = nn.ModuleDict({"module": nn.Linear(2, 2), "inner": nn.BatchNorm1d(2)})
    names = list(bare.state_dict())
    bare["inner"] = nn.DataParallel(bare["inner"])
    model = nn.DataParallel(bare)
    index = ModelIndex(model, Engine(None, [model]))
    assert [index.bare(key) for key in model.state_dict()] == names
    assert [index.own(name) for name in names] == list(model.state_dict())


def test_an_optimizer_takes_the_state_that_was_read_from_another():
    first, second = (torch.optim.Adam([nn.Parameter(torch.ones(3))], lr=lr) for lr in (0.1, 0.5))
    first.param_groups[0]["params"][0].grad = torch.ones(3)
    first.step()
    engine = Engine(None, [])
    engine.optimizer(second).write(copy.deepcopy(engine.optimizer(first).read()))
    assert_same(second.state_dict(), first.state_dict())
