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
"""Scripts that count their own batches and resume with `skip_first_batches`. Each is exact, or raises and says how."""

import pytest
from torch.utils.data import DataLoader

from accelerate import DataLoaderConfiguration, skip_first_batches
from accelerate.test_utils.testing import slow
from accelerate.utils import set_seed

from ..harness import launch, make_accelerator


LENGTH, EPOCHS = 4, 3
WITHOUT_SKIPPING = "without `skip_first_batches`, and call its `set_epoch`"


class Script:
    """`records` has the batches, and `states[n]` the state after `n` of them."""

    def __init__(self, seedable, state=None):
        set_seed(0 if state is None else 1)
        config = DataLoaderConfiguration(use_seedable_sampler=seedable, data_seed=0)
        self.accelerator = make_accelerator("ddp", dataloader_config=config)
        samples = range(2 * LENGTH * self.accelerator.num_processes)
        self.dataloader = self.accelerator.prepare(DataLoader(samples, batch_size=2, shuffle=True))
        self.records, self.states = [], [None]
        if state is not None:
            self.accelerator.load_from_state_dict(state)

    def run(self, loop_for, first_epoch=0, set_epoch=False):
        """`loop_for` is given the dataloader and the epoch, and returns what the script iterates over."""
        for epoch in range(first_epoch, EPOCHS):
            if set_epoch:
                self.dataloader.set_epoch(epoch)
            for batch in loop_for(self.dataloader, epoch):
                self.records.append(batch.tolist())
                self.states.append(self.accelerator.get_state_dict(all_processes=True))
        return self.records


def plain(dataloader, epoch):
    return dataloader


def skip_in_each_epoch(done):
    return lambda dataloader, epoch: skip_first_batches(dataloader, max(done - epoch * LENGTH, 0))


def a_skip_that_is_repeated_in_the_next_epoch():
    expected = (first := Script(seedable=False)).run(plain)
    for done in (2, LENGTH):
        for is_kept in (True, False):
            script = Script(False, first.states[done])
            kept = skip_first_batches(script.dataloader, done)
            with pytest.raises(ValueError, match=f"leave out {done} batches again.*{WITHOUT_SKIPPING}"):
                script.run(lambda dataloader, _: kept if is_kept else skip_first_batches(dataloader, done))
            assert script.records == expected[done:LENGTH]
        assert Script(False, first.states[done]).run(plain, set_epoch=True) == expected[done:]
        assert Script(False, first.states[done]).run(skip_in_each_epoch(done)) == expected[done:]


def an_order_that_depends_on_the_epoch():
    expected = (first := Script(seedable=True)).run(skip_in_each_epoch(0), set_epoch=True)
    with pytest.raises(ValueError, match=r"call `dataloader.set_epoch\(epoch\)` in each epoch"):
        Script(True, first.states[2]).run(skip_in_each_epoch(2))
    (script := Script(True, first.states[2])).dataloader.set_epoch(0)
    with pytest.raises(ValueError, match=r"call `dataloader.set_epoch\(epoch\)` in each epoch"):
        script.run(skip_in_each_epoch(2))
    assert script.records == expected[2:LENGTH]
    for done in (2, LENGTH, LENGTH + 2):
        script = Script(True, first.states[done])
        assert script.run(skip_in_each_epoch(done), done // LENGTH, set_epoch=True) == expected[done:], done


def a_skip_in_another_epoch_than_the_loaded_one():
    expected = (first := Script(seedable=False)).run(plain)
    script = Script(seedable=False)
    made_before = skip_first_batches(script.dataloader, 2)
    script.accelerator.load_from_state_dict(first.states[LENGTH + 2])
    with pytest.raises(ValueError, match=f"batch 2 of epoch 1.*skips 2 batches of epoch 0.*{WITHOUT_SKIPPING}"):
        iter(made_before)
    assert script.run(plain, 1, set_epoch=True) == expected[LENGTH + 2 :]

    # Accelerate's examples count an epoch as done on its last batch.
    script = Script(False, first.states[LENGTH])
    with pytest.raises(ValueError, match=WITHOUT_SKIPPING):
        script.run(skip_in_each_epoch(LENGTH), 1)
    assert script.run(plain, 1, set_epoch=True) == expected[LENGTH:]


def all_scripts():
    a_skip_that_is_repeated_in_the_next_epoch()
    an_order_that_depends_on_the_epoch()
    a_skip_in_another_epoch_than_the_loaded_one()


@slow
def test_a_script_that_skips_is_exact_or_raises():
    launch(all_scripts, 2)
