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
"""A resumed dataloader does exactly what the uninterrupted one did."""

import copy
import unittest

import torch
from parameterized import parameterized
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accelerate import ParallelismConfig
from accelerate.test_utils.testing import require_torchdata_stateful_dataloader, slow
from accelerate.utils import DataLoaderConfiguration, RNGState, set_seed

from ..harness import assert_same, launch, make_accelerator
from .dataloader_cases import (
    ALL_CASES,
    CASES,
    LENGTH,
    NO_DISPATCH,
    PERSISTENT,
    SHUFFLE,
    STATEFUL,
    STATEFUL_CASES,
    Case,
    StatefulStream,
    load,
    no_warnings,
    observe,
    run,
    run_and_save,
    save,
)


# One process resumes everywhere. Two, with four batches an epoch: before the last batch, before and after the first,
# on the last, and in the second epoch.
PAUSES = {1: None, 2: [3, 0, 1, 4, -4]}


def resume(names, pauses):
    """Resume at each of `pauses`, by default all. From every other one, stop again and roll back to there."""
    for name in names:
        case = ALL_CASES[name]
        with no_warnings():
            accelerator, dataloader = case.prepare(seed=0)
            expected, states = run_and_save(accelerator, dataloader, set_epoch=case.set_epoch)
            assert {step[0] for step in expected} == {0, 1}, name
            if not dataloader.num_workers:
                unsaved = run(case.prepare(0, accelerator)[1], set_epoch=case.set_epoch)
                assert unsaved == expected, f"{name}: saving had an effect"

            for turn, pause in enumerate(pauses or range(len(states))):
                done, state = states[pause]
                _, resumed = case.prepare(1, accelerator)
                load(accelerator, resumed, state)
                # The second stop is one batch later, or right after the load.
                second_stop = {0: 1, 2: 0}.get(turn % 4, -1)
                steps, second = run_and_save(accelerator, resumed, only=second_stop, set_epoch=case.set_epoch)
                assert steps == expected[done:], f"{name} at pause {pause}: {steps} is not {expected[done:]}"
                for more, state in second:
                    load(accelerator, resumed, state)
                    steps = run(resumed, set_epoch=case.set_epoch)
                    assert steps == expected[done + more :], f"{name} at pause {pause}, and {more} later: {steps}"


def resume_at(cases):
    for name, pauses in cases.items():
        resume([name], pauses)


def make_training(seed, accumulation_steps):
    accelerator = make_accelerator("ddp", gradient_accumulation_steps=accumulation_steps)
    data = torch.randn(19, 4, generator=torch.Generator().manual_seed(0))
    set_seed(seed, device_specific=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    dataloader = DataLoader(TensorDataset(data, torch.arange(19)), batch_size=2, shuffle=True)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()), dataloader)


def train(accelerator, model, optimizer, dataloader, states=None):
    steps = []
    for _ in range(dataloader.iteration, 2):
        for inputs, indices in dataloader:
            with accelerator.accumulate(model):
                loss = model(inputs).square().mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            steps.append((accelerator.gather_for_metrics(indices), loss.detach(), accelerator.sync_gradients))
            if states is not None and accelerator.sync_gradients:
                states[len(steps)] = accelerator.get_state_dict()
    return steps


def resume_training(accumulation_steps):
    states = {}
    expected = train(*make_training(0, accumulation_steps), states)
    for done, state in states.items():
        accelerator, *rest = make_training(1, accumulation_steps)
        accelerator.load_from_state_dict(state)
        assert_same(train(accelerator, *rest), expected[done:], path=f"after {done} steps")
    return list(states), [torch.cat([step[0] for step in epoch]).tolist() for epoch in (expected[:5], expected[5:])]


def load_in_either_order():
    case = CASES["augmented"]
    accelerator, dataloader = case.prepare(seed=0)
    expected, states = run_and_save(accelerator, dataloader)
    done, state = states[2]
    for order in (("rng", "data"), ("data", "rng")):
        accelerator, dataloader = case.prepare(seed=1)
        for key in order:
            accelerator.load_from_state_dict(state, {key: dataloader if key == "data" else RNGState()})
        assert run(dataloader) == expected[done:], order


def count_reads(names):
    reads = {}
    for name in names:
        accelerator, dataloader = ALL_CASES[name].prepare(seed=0)
        _, states = run_and_save(accelerator, dataloader, epochs=1)
        first_reads = dataloader.dataset.reads
        accelerator, dataloader = ALL_CASES[name].prepare(seed=1)
        load(accelerator, dataloader, states[2][1])
        run(dataloader, epochs=1)
        reads[name] = first_reads, dataloader.dataset.reads
    return reads


def resume_uneven_batches():
    # Five batches: the second process is done with an epoch when the first has one to go.
    case = Case(SHUFFLE | {"batch_size": 3}, config={"even_batches": False})
    accelerator, dataloader = case.prepare(seed=0)
    expected, states = [], []
    for _ in range(2):
        for batch in dataloader:
            expected.append(observe(dataloader, batch))
            if dataloader.batches_yielded <= 2:
                states.append((len(expected), save(accelerator, dataloader)))
    epochs = []
    for done, state in states:
        accelerator, dataloader = case.prepare(seed=1)
        load(accelerator, dataloader, state)
        epochs.append(dataloader.iteration)
        assert run(dataloader) == expected[done:], done
    return len(expected), epochs


def resume_on_a_mesh():
    def prepare(seed):
        config = ParallelismConfig(dp_shard_size=2, tp_size=2)
        return CASES["shuffled"].prepare(seed, make_accelerator("fsdp2", parallelism_config=config))

    expected, states = run_and_save(*prepare(seed=0))
    for done, state in states[1:4]:
        accelerator, dataloader = prepare(seed=1)
        load(accelerator, dataloader, state)
        assert run(dataloader) == expected[done:], done
    return [step[2] for step in expected]


def mix_with_torchdata_state():
    for name in ("stateful_dispatch", "stateful_workers"):
        case = copy.copy(ALL_CASES[name])
        case.options = {"num_workers": case.options.get("num_workers", 0)}
        expected, states = run_and_save(*case.prepare(seed=0), epochs=1)

        accelerator, dataloader = case.prepare(seed=1)
        load(accelerator, dataloader, states[2][1])
        next(iter(dataloader))
        own_state = dataloader.state_dict()

        accelerator, dataloader = case.prepare(seed=2)
        dataloader.load_state_dict(own_state)
        steps, states = run_and_save(accelerator, dataloader, only=1, epochs=1)
        assert [step[:3] for step in steps] == [step[:3] for step in expected[3:]], name

        accelerator, dataloader = case.prepare(seed=3)
        load(accelerator, dataloader, states[0][1])
        assert run(dataloader, epochs=1) == steps[1:], name


def resume_with_other_padding():
    case = copy.copy(ALL_CASES["stateful_stream"])
    case.dataset = lambda make=case.dataset: make(LENGTH)
    expected, states = run_and_save(*case.prepare(seed=0), epochs=1)
    accelerator, dataloader = case.prepare(seed=1)
    load(accelerator, dataloader, states[1][1])
    with unittest.TestCase().assertWarnsRegex(UserWarning, "last batch of this epoch is filled up"):
        assert run(dataloader, epochs=1)[:-1] == expected[1:-1]


def save_what_workers_hide():
    case = Case(PERSISTENT, StatefulStream, STATEFUL | NO_DISPATCH)
    with unittest.TestCase().assertWarnsRegex(UserWarning, "StatefulStream is in this dataloader's persistent"):
        save(*case.prepare(seed=0))


def resume_behind_the_shard():
    resume(["stateful_stream_sharded", "stateful_bookmarked"], None)
    save_what_workers_hide()


def compare_with_torch():
    for name, case in CASES.items():
        if case.config or case.set_epoch or name == "sampler_of_batches":
            continue
        results = []
        for prepared in (True, False):
            accelerator = make_accelerator("single", dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
            if not prepared:
                accelerator.prepare = lambda dataloader: dataloader
            _, dataloader = case.prepare(seed=0, accelerator=accelerator)
            results.append(([list(dataloader) for _ in range(2)], torch.get_rng_state()))
        assert_same(*results, path=name)


class ExactResumeTest(unittest.TestCase):
    def check_losses(self, accumulation_steps, expected_stops):
        stops, epochs = launch(resume_training, 2, accumulation_steps)[0]
        assert stops == expected_stops
        assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(19))

    @slow
    def test_stopping_at_every_batch_gives_the_same_losses(self):
        self.check_losses(1, list(range(1, 11)))

    def test_stopping_between_accumulations_gives_the_same_losses(self):
        self.check_losses(2, [2, 4, 5, 7, 9, 10])

    def test_every_kind_of_dataloader_once(self):
        launch(resume_at, 1, dict.fromkeys(CASES, [-4]) | {"workers": [-4], "persistent": [-4]})
        launch(resume_at, 2, dict.fromkeys(["augmented", "dispatch", "stream_sharded"], [-4]))

    @require_torchdata_stateful_dataloader
    def test_every_kind_of_stateful_dataloader_once(self):
        launch(resume_at, 1, dict.fromkeys(STATEFUL_CASES, [-4]) | {"stateful_persistent_stream": [4]})

    @parameterized.expand([(1,), (2,)])
    @slow
    def test_samplers_and_datasets(self, num_processes):
        launch(resume, num_processes, list(CASES), PAUSES[num_processes])

    @parameterized.expand([(1,), (2,)])
    @slow
    @require_torchdata_stateful_dataloader
    def test_stateful_dataloader(self, num_processes):
        launch(resume, num_processes, list(STATEFUL_CASES), PAUSES[num_processes])

    # Workers are slow to start, so these cases resume only where they differ from those above. Pause 0 is before the
    # first batch, 1 after it, and -4 two batches before the end.

    @slow
    def test_workers(self):
        cases = {"workers": [-4], "workers_buckets": [-4], "workers_lazy": [-7], "workers_stream": [-4]}
        launch(resume_at, 1, cases | {"persistent": [2, 7, -4], "persistent_stream": [-4]})
        launch(resume_at, 2, {"persistent_dispatch": [-4, 4]})

    @slow
    @require_torchdata_stateful_dataloader
    def test_stateful_dataloader_with_workers(self):
        cases = {
            "stateful_workers": [-4, 0],
            "stateful_workers_stream": [-4],
            "stateful_workers_sampler": [0, 8, -4],
            "stateful_persistent": [2, 7],
            "stateful_persistent_stream": [4, 1],
        }
        launch(resume_at, 1, cases)
        launch(resume_at, 2, {"stateful_workers_seedable": [-4, 1]})

    @slow
    @require_torchdata_stateful_dataloader
    def test_a_dataset_with_state_that_each_process_reads(self):
        launch(resume_behind_the_shard, 2)

    @slow
    def test_generators_load_before_or_after_the_dataloader(self):
        launch(load_in_either_order, 2)

    @slow
    def test_skipped_samples_are_not_read(self):
        main, other = launch(count_reads, 2, ["shuffled", "dispatch_drop_last", "dispatch"])
        for first, resumed in (main["shuffled"], other["shuffled"]):
            assert resumed == first[4:]
        first, resumed = main["dispatch_drop_last"]
        assert resumed == first[8:]
        # The dispatcher fills up an uneven last batch from the first one.
        first, resumed = main["dispatch"]
        assert resumed == first[:4] + first[8:]

    def test_uneven_batches_keep_the_processes_in_one_epoch(self):
        assert launch(resume_uneven_batches, 2) == [(6, [0, 0, 1, 1]), (4, [0, 0, 1, 1])]

    @slow
    def test_processes_that_share_batches(self):
        batches = launch(resume_on_a_mesh, 4)
        assert batches[0] == batches[1] != batches[2] == batches[3]

    @slow
    @require_torchdata_stateful_dataloader
    def test_a_dataset_with_state_is_not_read_again(self):
        first, resumed = launch(count_reads, 1, ["stateful_stream"])[0]["stateful_stream"]
        assert resumed == first[4:]

    @slow
    @require_torchdata_stateful_dataloader
    def test_a_dataset_with_state_warns_about_the_padding(self):
        launch(resume_with_other_padding, 2)

    @slow
    @require_torchdata_stateful_dataloader
    def test_the_stateful_dataloaders_own_state_stays_right(self):
        launch(mix_with_torchdata_state, 1)

    def test_batches_and_draws_are_those_of_plain_torch(self):
        launch(compare_with_torch, 1)
