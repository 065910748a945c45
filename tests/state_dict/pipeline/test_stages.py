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
"""Processes that hold different layers, as pipeline stages do."""

import unittest

import torch
from torch import nn

from accelerate.test_utils.testing import slow
from accelerate.utils import PerProcess

from ..checks import Box, assert_raises_everywhere, on_main, warnings_of
from ..harness import assert_same, launch, make_accelerator


def layer(index, seed):
    torch.manual_seed(10 * seed + index)
    return nn.Linear(3, 3 + index)


def stage(indexes, seed=0, steps=0):
    model = nn.ModuleDict({f"layer{i}": layer(i, seed) for i in indexes})
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        sum(each(torch.ones(3)).square().sum() for each in model.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def plain(targets):
    names = {parameter: name for name, parameter in targets["model"].named_parameters()}
    slots = {names[parameter]: each for parameter, each in targets["optimizer"].state.items()}
    return targets["model"].state_dict(), slots, list(names.values())


def names_differ():
    accelerator = make_accelerator("ddp")
    get, load, rank = accelerator.get_state_dict, accelerator.load_from_state_dict, accelerator.process_index
    own, moved = [[0], [1, 2], [3]][rank], [[0, 1], [2], [3]][rank]
    targets = stage(own, steps=2)
    state, warned = warnings_of(get, targets, all_processes=True)
    assert not warned
    optimizer = state["optimizer"]
    assert_same(
        (state["model"], optimizer["state"], optimizer["param_groups"][0]["params"]), plain(stage(range(4), steps=2))
    )

    cases = [(state, moved), (on_main(accelerator, state), moved)]
    sharded = get(targets, form="sharded")
    cases += [(sharded, own), (accelerator.gather_for_metrics([sharded], use_gather_object=True), moved)]
    for given, layers in cases:
        fresh = stage(layers, seed=1)
        result = load(given, fresh)
        assert result.missing_keys == result.unexpected_keys == []
        assert_same(plain(fresh), plain(stage(layers, steps=2)))

    weights = {**state["model"], "layer9.bias": torch.ones(1)}
    del weights["layer3.bias"]
    message = assert_raises_everywhere(ValueError, "nothing was loaded", load, weights, fresh["model"])
    assert message.count("  - ") == 2 and "layer3.bias: is missing" in message and "layer9.bias: is in the" in message
    result = load(weights, fresh["model"], strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["layer3.bias"], ["layer9.bias"])


def targets_differ():
    accelerator = make_accelerator("ddp")
    get, load, rank = accelerator.get_state_dict, accelerator.load_from_state_dict, accelerator.process_index

    def targets(seed, steps):
        return {f"stage{rank}": stage([rank], seed, steps), "epoch": steps}

    state = get(targets(0, 2), all_processes=True)
    for i in range(accelerator.num_processes):
        assert_same(
            (state[f"stage{i}"]["model"], state[f"stage{i}"]["optimizer"]["state"]), plain(stage([i], 0, 2))[:2]
        )
    states = [state, on_main(accelerator, state)]
    sharded = get(targets(0, 2), form="sharded")
    states += [sharded, accelerator.gather_for_metrics([sharded], use_gather_object=True)]
    for given in states:
        fresh = targets(1, 0)
        assert load(given, fresh).values == {"epoch": 2}
        assert_same(plain(fresh[f"stage{rank}"]), plain(stage([rank], 0, 2)))
    del state["stage1"]
    assert_raises_everywhere(ValueError, "stage1: is missing", load, state, fresh)

    # One replica of a DDP model is no stage.
    replica = accelerator.prepare(nn.Linear(2, 2))
    assert_raises_everywhere(ValueError, "different calls", get, {f"stage{rank}": replica})


def names_clash():
    accelerator = make_accelerator("ddp")
    get, rank = accelerator.get_state_dict, accelerator.process_index
    for model in (
        layer(0, rank),
        layer(rank, 0),
        nn.ModuleDict({"shared": layer(0, rank), f"own{rank}": layer(0, 0)}),
    ):
        assert "`PerProcess`" in warnings_of(get, {"model": model})[1]
    box = Box()
    accelerator.load_from_state_dict(get(Box(**{f"stage{rank}": torch.ones(1)})), box)
    assert_same(box.state, {f"stage{rank}": torch.ones(1)})
    same = stage([0])
    assert not warnings_of(get, same)[1]
    same["optimizer"].param_groups[0]["lr"] = rank
    assert "optimizer/param_groups" in warnings_of(get, same)[1]

    state, warned = warnings_of(get, PerProcess(layer(0, rank)))
    fresh = layer(0, 7)
    accelerator.load_from_state_dict(state, PerProcess(fresh))
    assert not warned
    assert_same(fresh.state_dict(), layer(0, rank).state_dict())


class StagesTest(unittest.TestCase):
    def test_the_state_is_the_union_of_the_names(self):
        launch(names_differ, 3)

    def test_each_stage_under_a_key_of_its_own(self):
        launch(targets_differ, 3)

    @slow
    def test_one_name_for_different_values_warns(self):
        launch(names_clash, 2)
