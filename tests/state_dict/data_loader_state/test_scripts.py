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
"""Whole training scripts, with code after the inner loop, their own count of epochs, and an evaluation."""

import itertools
import unittest

import pytest
import torch
from parameterized import parameterized
from torch.utils.data import DataLoader

from accelerate import skip_first_batches
from accelerate.test_utils.testing import slow
from accelerate.utils import set_seed

from ..harness import launch, make_accelerator, tiered
from .dataloader_cases import SHUFFLE, Augmented, Case, Numbers, no_warnings
from .random_loops import Training, draws


EPOCHS = 3


class Script:
    """`records` has what it has done, and `states` a state with the script's own counts for each place that it can save."""

    def __init__(self, state=None):
        self.accelerator = accelerator = make_accelerator("ddp")
        _, self.dataloader = Case(SHUFFLE, Augmented).prepare(0 if state is None else 1, accelerator)
        self.validation = accelerator.prepare(DataLoader(Numbers(), batch_size=2, shuffle=True))
        self.training, self.records, self.states = Training(accelerator, 1), [], []
        if state is not None:
            accelerator.load_from_state_dict(state)

    def save(self, epoch):
        self.states.append((len(self.records), epoch, self.accelerator.get_state_dict(all_processes=True)))

    def run(self, first_epoch=None, set_epoch=False, breaks=False, evaluates=False):
        for epoch in range(self.dataloader.iteration if first_epoch is None else first_epoch, EPOCHS):
            if set_epoch:
                self.dataloader.set_epoch(epoch)
            for batch in self.dataloader:
                self.records.append((epoch, batch.tolist(), self.training.step([batch])))
                if self.dataloader.end_of_dataloader and breaks:
                    break
                if self.dataloader.end_of_dataloader or self.dataloader.batches_yielded == 2:
                    self.save(epoch)
            evaluated = [batch.tolist() for batch in itertools.islice(self.validation, 2)] if evaluates else None
            self.records.append((epoch, self.training.end_epoch(), evaluated, draws()))
            self.save(epoch + 1)
        return self.records


def uninterrupted(**options):
    script = Script()
    return script.run(**options), script.states


def the_code_after_the_loop_runs_once():
    expected, states = uninterrupted()
    for done, epoch, state in states:
        assert (script := Script(state)).dataloader.iteration == epoch
        assert script.run() == expected[done:], done
    # A save right after the load, and one after the empty loop, keep their places too.
    done, epoch, state = states[1]
    (script := Script(state)).save(epoch)
    script.run()
    for more, _, state in script.states[:2]:
        assert Script(state).run() == expected[done + more :], more


def a_break_on_the_last_batch_ends_the_epoch():
    expected, states = uninterrupted(breaks=True, set_epoch=True)
    for done, epoch, state in states:
        assert (script := Script(state)).dataloader.iteration == epoch
        assert script.run(breaks=True, set_epoch=True) == expected[done:], done


def a_script_that_counts_the_epoch_that_it_is_in():
    expected, states = uninterrupted()
    for done, epoch, state in states[:3]:
        assert Script(state).run(epoch, set_epoch=True) == expected[done:], done
    done, epoch, state = states[1]
    with pytest.warns(UserWarning, match="last batch of epoch 0, so this loop is empty"):
        assert Script(state).run(epoch) == expected[done:]


def a_script_that_counts_an_epoch_as_done_on_its_last_batch():
    expected, states = uninterrupted()
    _, epoch, state = states[1]
    records = Script(state).run(epoch + 1, set_epoch=True)
    assert [record[0] for record in records] == [record[0] for record in expected if record[0] > 0]
    with pytest.warns(UserWarning, match="counts this loop as epoch 1 loses an epoch"):
        Script(state).run(epoch + 1)
    with pytest.raises(ValueError, match="already resumes at batch 7"):
        skip_first_batches(Script(state).dataloader, 0)


def an_evaluation_of_a_few_batches_starts_anew():
    expected, states = uninterrupted(evaluates=True)
    for done, _, state in states[2:5]:
        assert Script(state).run(evaluates=True) == expected[done:], done


def a_look_at_one_batch_after_the_load():
    expected, states = uninterrupted()
    done, _, state = states[3]
    script = Script(state)
    assert next(iter(script.dataloader)).tolist() == expected[done][1]
    assert script.run() == expected[done:]


def a_loop_of_a_fixed_number_of_batches():
    def epochs(script, count):
        return [[script.training.step([b]) for b in itertools.islice(script.dataloader, 3)] for _ in range(count)]

    epochs(script := Script(), 2)
    script.save(2)
    expected = epochs(script, 2)
    assert epochs(Script(script.states[0][2]), 2) == expected


def a_zip_that_is_kept_in_a_variable():
    def run(seed, state=None):
        accelerator = make_accelerator("ddp")
        set_seed(seed)
        a, b = accelerator.prepare(*(DataLoader(range(6), batch_size=2, shuffle=True) for _ in range(2)))
        if state is not None:
            accelerator.load_from_state_dict(state)
        steps, states = [], []
        for _ in range(a.iteration, EPOCHS):
            pairs = zip(a, b)
            for pair in pairs:
                steps.append(torch.cat(pair).tolist())
                if a.end_of_dataloader:
                    states.append((len(steps), accelerator.get_state_dict()))
            states.append((len(steps), accelerator.get_state_dict()))
        return steps, states

    expected, states = run(0)
    for done, state in states[:2]:
        steps, again = run(1, state)
        assert steps == expected[done:]
        more, state = again[0]
        assert run(2, state)[0] == expected[done + more :]


def a_zip_of_unequal_lengths():
    def run(order, state=None):
        script = Script()
        short = script.accelerator.prepare(DataLoader(Numbers(6), batch_size=2, shuffle=True))
        if state is not None:
            script.accelerator.load_from_state_dict(state)
        for epoch in range(short.iteration, EPOCHS):
            for batches in zip(*[short, script.dataloader][::order]):
                script.records.append(script.training.step(batches))
                script.save(epoch)
            script.save(epoch + 1)
        return script.records, script.states

    for order in (1, -1):
        expected, states = run(order)
        # In the middle, on the last step, and after the loop.
        for done, _, state in states[1:4]:
            records, again = run(order, state)
            assert records == expected[done:], (order, done)
            more, _, state = again[0]
            assert run(order, state)[0] == expected[done + more :], (order, done)


def a_second_stream_that_ends_in_the_last_step():
    def run(state=None):
        script = Script()
        second = script.accelerator.prepare(DataLoader(Numbers(12), batch_size=2, shuffle=True))
        if state is not None:
            script.accelerator.load_from_state_dict(state)
        stream = (batch for _ in itertools.count(second.iteration) for batch in second)
        for epoch in range(script.dataloader.iteration, 2):
            for batch in script.dataloader:
                script.records.append(script.training.step([batch, next(stream)]))
                script.save(epoch)
            script.records.append(script.training.end_epoch())
        return script.records, script.states

    expected, states = run()
    for done, _, state in states[4:8]:
        assert run(state)[0] == expected[done:], done


def a_break_while_the_iterator_is_held():
    script = Script()
    bar = (pair for pair in enumerate(script.dataloader))
    for index, _ in bar:
        if index == 6:
            try:
                raise OSError
            except OSError:
                script.save(0)
            break
    script.save(1)
    assert [Script(state).dataloader.iteration for _, _, state in script.states] == [0, 1]


def an_iterator_that_is_never_asked():
    expected, states = uninterrupted()
    done, _, state = states[1]
    script = Script(state)
    spare = iter(script.dataloader)
    assert script.run() == expected[done:] and spare
    script = Script(state)
    assert not list(itertools.islice(script.dataloader, 0))
    with pytest.warns(UserWarning, match="dropped unread"):
        assert len(list(script.dataloader)) == 7


def a_break_in_a_loop_with_a_backward_pass_of_its_own():
    script = Script()
    script.training.step([next(iter(script.dataloader))])
    list(itertools.islice(script.dataloader, 3))
    script.save(0)
    with pytest.warns(UserWarning, match="left at batch 3"):
        assert Script(script.states[0][2]).dataloader.batches_yielded == 3


def strictly(function):
    with no_warnings():
        function()


class ScriptTest(unittest.TestCase):
    @tiered([1, 2], quick=[2])
    def test_the_code_after_the_loop_runs_once(self, num_processes):
        launch(strictly, num_processes, the_code_after_the_loop_runs_once)

    @parameterized.expand(
        [
            (a_break_on_the_last_batch_ends_the_epoch,),
            (a_script_that_counts_the_epoch_that_it_is_in,),
            (a_script_that_counts_an_epoch_as_done_on_its_last_batch,),
            (an_evaluation_of_a_few_batches_starts_anew,),
            (a_look_at_one_batch_after_the_load,),
            (a_loop_of_a_fixed_number_of_batches,),
            (a_zip_that_is_kept_in_a_variable,),
            (a_zip_of_unequal_lengths,),
            (a_second_stream_that_ends_in_the_last_step,),
            (a_break_while_the_iterator_is_held,),
            (an_iterator_that_is_never_asked,),
            (a_break_in_a_loop_with_a_backward_pass_of_its_own,),
        ],
        name_func=lambda _, __, case: f"test_{case.args[0].__name__}",
    )
    @slow
    def test_script(self, function):
        launch(strictly, 1, function)
