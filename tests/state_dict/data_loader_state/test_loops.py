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
"""Loops and samplers that are easy to resume wrongly: each goes on exactly, or says that it does not."""

import itertools
import random
import unittest
import warnings

import numpy as np
import pytest
import torch
from parameterized import parameterized
from torch.utils.data import IterableDataset, WeightedRandomSampler

from accelerate.test_utils.testing import require_torchdata_stateful_dataloader, slow
from accelerate.utils import RNGState

from ..checks import warnings_of
from ..harness import launch, make_accelerator, tiered
from .dataloader_cases import (
    CASES,
    LENGTH,
    PERSISTENT,
    STATEFUL,
    Case,
    Custom,
    Rotating,
    StatefulStream,
    Stream,
    SwappedByEpoch,
    load,
    no_warnings,
    observe,
    run,
    run_and_save,
    samples,
    save,
)


class ShuffledAtTheStart(IterableDataset):
    def __iter__(self):
        return (torch.tensor(number) for _ in range(1) for number in random.sample(range(12), 12))


class ShuffleBuffer(IterableDataset):
    """It shares a generator with the training steps, whose draws a replay does not repeat."""

    def __iter__(self):
        pool = list(range(40))
        while pool:
            yield torch.tensor(pool.pop(random.randrange(len(pool))))


class InPlace(Custom):
    def __init__(self):
        self.order = list(range(LENGTH))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class InPlaceWithState(InPlace):
    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class InPlaceStream(IterableDataset):
    def __init__(self):
        self.files = list(range(LENGTH))

    def __iter__(self):
        random.shuffle(self.files)
        return map(torch.tensor, self.files)


class InPlaceOnFirstUse(InPlace):
    def __init__(self):
        self.order = None

    def __iter__(self):
        self.order = self.order or list(range(LENGTH))
        return super().__iter__()


class CountsItsEpochs(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.tensor(np.random.default_rng(self.epoch).permutation(LENGTH)))


class HardestFirst(Custom):
    """The training loop writes its `weights`."""

    def __init__(self):
        self.weights = torch.ones(LENGTH)

    def __iter__(self):
        return iter(self.weights.argsort(descending=True, stable=True).tolist())

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class WithAnObject(Custom):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(LENGTH), LENGTH))

    def state_dict(self):
        return {"rng": self.rng}

    def load_state_dict(self, state):
        self.rng = state["rng"]


class GoesOnOnce(Custom):
    """Its `load_state_dict` sets a flag that makes the next `iter` go on, which at an epoch's end yields nothing."""

    def __init__(self):
        self.position, self.restored = 0, False

    def __iter__(self):
        self.position, self.restored = self.position * self.restored, False
        while self.position < LENGTH:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.restored = state["position"], True


def resumed(case, state):
    accelerator, dataloader = case.prepare(seed=1)
    load(accelerator, dataloader, state)
    return dataloader


def a_pass_inside_a_step():
    def loop(dataloader, inner_at, save_at, done=0):
        steps, state = [], None
        while done + len(steps) < 21:
            for batch in dataloader:
                steps.append(observe(dataloader, batch)[2:])
                if done + len(steps) == inner_at:
                    list(dataloader)
                if done + len(steps) == save_at:
                    state = save(accelerator, dataloader)
        return steps, state

    case = CASES["seedable"]
    for inner_at, save_at in ((1, 2), (1, 7), (1, 9), (3, 3), (7, 7)):
        accelerator, dataloader = case.prepare(seed=0)
        with warnings.catch_warnings():
            if inner_at == save_at:
                warnings.filterwarnings("ignore", "Another iterator")
            expected, state = loop(dataloader, inner_at, save_at)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*so this loop is empty")
            assert loop(resumed(case, state), None, None, save_at)[0] == expected[save_at:], (inner_at, save_at)


def a_look_that_is_kept_open_is_not_the_position():
    accelerator, dataloader = CASES["shuffled"].prepare(seed=0)
    next(look := iter(dataloader))
    list(dataloader)
    with pytest.warns(UserWarning, match="Another iterator.*batch 0 of epoch 1"):
        save(accelerator, dataloader)
    look.close()


def zipped(seed):
    accelerator, first = CASES["seedable"].prepare(seed)
    return accelerator, {"a": first, "b": CASES["seedable"].prepare(seed + 2, accelerator)[1], "rng": RNGState()}


def zip_of_equal_lengths():
    def loop(accelerator, targets, set_epoch, strict=False):
        steps, states = [], []
        for epoch in range(targets["a"].iteration, 3):
            for name in "ab" * set_epoch:
                targets[name].set_epoch(epoch)
            for pair in zip(targets["a"], targets["b"], strict=strict):
                steps.append(torch.cat(pair).tolist())
                if len(steps) % 7 in (0, 6):
                    states.append((len(steps), accelerator.get_state_dict(targets)))
            states.append((len(steps), accelerator.get_state_dict(targets)))
        return steps, states

    for set_epoch, strict in itertools.product((False, True), repeat=2):
        expected, states = loop(*zipped(0), set_epoch, strict)
        for done, state in states[:6]:
            accelerator, targets = zipped(1)
            accelerator.load_from_state_dict(state, targets)
            assert loop(accelerator, targets, set_epoch, strict)[0] == expected[done:], (set_epoch, strict, done)


def a_loop_that_stops_on_the_last_batch():
    case, steps, states = CASES["seedable"], [], []
    accelerator, dataloader = case.prepare(seed=0)
    for _ in range(3):
        steps.append([batch.tolist() for batch in itertools.islice(dataloader, 7)])
        states.append(save(accelerator, dataloader))
    assert [batch.tolist() for batch in itertools.islice(resumed(case, states[1]), 7)] == steps[2]
    # After one epoch it looks like a `break` at the end of a run.
    dataloader = resumed(case, states[0])
    list(itertools.islice(dataloader, 7))
    with pytest.warns(UserWarning, match="has ended otherwise than the load assumed"):
        next(iter(dataloader))


def a_persistent_worker_that_shuffles():
    case = Case(PERSISTENT, ShuffledAtTheStart)
    expected, states = run_and_save(*case.prepare(seed=0), epochs=3)
    assert len({tuple(samples(expected, epoch)) for epoch in range(3)}) == 3
    for pause in (3, 7, 10):
        done, state = states[pause]
        accelerator, dataloader = case.prepare(seed=1)
        load(accelerator, dataloader, state)
        steps, again = run_and_save(accelerator, dataloader, epochs=3)
        assert steps == expected[done:], pause
    more, state = again[-4]
    assert run(resumed(case, state), epochs=3) == steps[more:]


def a_sampler_that_shuffles_in_place():
    for sampler in (InPlace, InPlaceOnFirstUse):
        case = Case(lambda sampler=sampler: {"sampler": sampler()})
        expected, states = run_and_save(*case.prepare(seed=0))
        assert run(resumed(case, states[3][1])) == expected[3:]
        for pause in (7, 8):
            with pytest.warns(UserWarning, match=rf"other values in {sampler.__name__}\[1\].order"):
                resumed(case, states[pause][1])
        with pytest.warns(UserWarning, match="is not the one that the saved run had read"):
            run(resumed(case, states[10][1]))


def a_stream_that_counts_its_epochs():
    for dataset, name in ((CountsItsEpochs, "epoch"), (lambda: StatefulStream(LENGTH), "laps")):
        case = Case(dataset=dataset)
        with pytest.warns(UserWarning, match=rf"other values in \w+\[0\].{name}"):
            resumed(case, run_and_save(*case.prepare(seed=0))[1][8][1])


def reweigh(accelerator, dataloader):
    """A loop that gives its sampler a loss for each sample. Returns the batches, and the state after each."""
    batches, states = [], []
    for _ in range(dataloader.iteration, 3):
        for batch in dataloader:
            dataloader.get_sampler().weights[batch.long()] += torch.rand(len(batch))
            batches.append(batch.tolist())
            states.append(save(accelerator, dataloader))
    return batches, states


def a_sampler_that_the_loop_changes():
    case = Case(lambda: {"sampler": HardestFirst()})
    expected, states = reweigh(*case.prepare(seed=0))
    for done in (3, 6, 7, 10):
        accelerator, dataloader = case.prepare(seed=1)
        load(accelerator, dataloader, states[done - 1])
        assert reweigh(accelerator, dataloader)[0] == expected[done:], done
    with pytest.warns(UserWarning, match="What the training loop has changed in it since is lost"):
        load(*case.prepare(seed=1, **PERSISTENT), states[2])

    # A change between a load and the next epoch is in the next save.
    accelerator, dataloader = case.prepare(seed=1)
    load(accelerator, dataloader, states[6])
    assert dataloader.iteration == 0 and not list(dataloader)
    dataloader.get_sampler().weights.neg_()
    state = save(accelerator, dataloader)
    steps = run(dataloader)
    assert run(resumed(case, state)) == steps


def weights_that_are_not_saved():
    case = Case(lambda: {"sampler": WeightedRandomSampler([1.0] * LENGTH, LENGTH)})
    _, states = reweigh(*case.prepare(seed=0))
    for done in (3, 7):
        with pytest.warns(UserWarning, match=r"other values in WeightedRandomSampler\[1\].weights"):
            run(resumed(case, states[done - 1]))


def a_samplers_objects_stay_out_of_the_file():
    case = Case(lambda: {"sampler": WithAnObject()})
    with pytest.warns(UserWarning, match="holds objects other than tensors"):
        # `save` opens each file with `weights_only=True`.
        expected, states = run_and_save(*case.prepare(seed=0))
    for done, state in states:
        assert run(resumed(case, state)) == expected[done:], done


def a_stream_that_shuffles_in_place():
    case = Case(dataset=InPlaceStream)
    with pytest.warns(UserWarning, match=r"other values in InPlaceStream\[0\].files"):
        resumed(case, run_and_save(*case.prepare(seed=0))[1][7][1])


def a_samplers_state_dict_needs_no_torchdata():
    for sampler in (InPlaceWithState, Rotating, SwappedByEpoch, GoesOnOnce):
        case = Case(lambda sampler=sampler: {"sampler": sampler()})
        expected, states = run_and_save(*case.prepare(seed=0))
        for done, state in states:
            assert run(resumed(case, state)) == expected[done:], (sampler, done)


def a_stream_whose_order_cannot_be_replayed():
    case = Case(dataset=ShuffleBuffer)
    with pytest.warns(UserWarning, match="order of ShuffleBuffer depends on something that is not saved"):
        run(resumed(case, run_and_save(*case.prepare(seed=0))[1][9][1]))


def cycle_is_refused_and_the_loop_that_it_shows_works():
    def endless(dataloader):
        return (batch for _ in itertools.count() for batch in dataloader)

    case = CASES["shuffled"]
    accelerator, dataloader = case.prepare(seed=0)
    batches = endless(dataloader)
    list(itertools.islice(batches, 4))
    state, expected = save(accelerator, dataloader), torch.cat(list(itertools.islice(batches, 20)))
    assert torch.equal(torch.cat(list(itertools.islice(endless(resumed(case, state)), 20))), expected)
    list(itertools.islice(batches, 4))
    on_last_batch = save(accelerator, dataloader)
    for saved, wrap in itertools.product((on_last_batch, state), (iter, enumerate, zip)):
        dataloader = resumed(case, saved)
        with pytest.raises(RuntimeError, match=r"`itertools.cycle` keeps .* for _ in itertools.count"):
            next(itertools.cycle(wrap(dataloader)))
    # The refusal has not used up the position.
    assert torch.equal(torch.cat(list(itertools.islice(endless(dataloader), 20))), expected)


def a_warning_that_is_an_error_comes_after_the_load():
    accelerator, dataloader = CASES["shuffled"].prepare(seed=0)
    next(iter(dataloader))
    state, expected = save(accelerator, dataloader), torch.rand(())
    accelerator, dataloader = CASES["shuffled"].prepare(seed=1)
    with pytest.raises(UserWarning, match="after its loop was left"):
        load(accelerator, dataloader, state)
    assert (dataloader.batches_yielded, torch.rand(())) == (1, expected)


def registered_without_prepare():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def register():
        accelerator = make_accelerator("single")
        accelerator.register_for_checkpointing(dataloader := StatefulDataLoader(range(12), 2, shuffle=True))
        return accelerator, dataloader

    accelerator, dataloader = register()
    next(batches := iter(dataloader))
    state = accelerator.get_state_dict()
    accelerator, dataloader = register()
    accelerator.load_from_state_dict(state)
    assert torch.equal(torch.cat(list(dataloader)), torch.cat(list(batches)))


def strictly(function):
    with no_warnings():
        function()


class LoopTest(unittest.TestCase):
    @parameterized.expand(
        [
            (a_pass_inside_a_step,),
            (a_look_that_is_kept_open_is_not_the_position,),
            (zip_of_equal_lengths,),
            (a_loop_that_stops_on_the_last_batch,),
            (a_persistent_worker_that_shuffles,),
            (a_sampler_that_shuffles_in_place,),
            (a_stream_that_shuffles_in_place,),
            (a_stream_that_counts_its_epochs,),
            (a_sampler_that_the_loop_changes,),
            (weights_that_are_not_saved,),
            (a_samplers_objects_stay_out_of_the_file,),
            (a_samplers_state_dict_needs_no_torchdata,),
            (a_stream_whose_order_cannot_be_replayed,),
            (cycle_is_refused_and_the_loop_that_it_shows_works,),
            (a_warning_that_is_an_error_comes_after_the_load,),
        ],
        name_func=lambda _, __, case: f"test_{case.args[0].__name__}",
    )
    @slow
    def test_loop(self, function):
        launch(strictly, 1, function)

    @require_torchdata_stateful_dataloader
    def test_a_registered_dataloader_is_a_custom_object(self):
        launch(registered_without_prepare, 1)


STREAMS = {
    "read again": Case(dataset=lambda: Stream(24)),
    "stateful": Case(dataset=lambda: StatefulStream(24), config=STATEFUL),
}


def save_stream(name):
    steps, states = run_and_save(*STREAMS[name].prepare(seed=0), epochs=1)
    return [step[2] for step in steps], states[2][1]["data"]


def resume_stream(name, state, batch_size):
    accelerator, dataloader = STREAMS[name].prepare(seed=1, batch_size=batch_size)
    _, warned = warnings_of(accelerator.load_from_state_dict, state, dataloader)
    assert ("cannot check that" in warned) == accelerator.is_main_process
    return [batch.tolist() for batch in dataloader]


def in_order(per_process):
    return [sample for step in zip(*per_process) for batch in step for sample in batch]


class DispatchedStreamTest(unittest.TestCase):
    @tiered(
        [(name, *change) for name in STREAMS for change in ((2, 1, 2), (2, 1, 4), (1, 2, 2), (1, 2, 1))],
        quick=[],
    )
    @require_torchdata_stateful_dataloader
    def test_it_moves_to_another_number_of_processes(self, name, before, after, batch_size):
        saved = launch(save_stream, before, name)
        rest = launch(resume_stream, after, name, saved[0][1], batch_size)
        assert in_order(rest) == in_order(steps for steps, _ in saved)[4 * before :]
