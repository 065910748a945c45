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
"""Loading a dataloader's state into another run, into a running loop, or where it does not fit."""

import copy
import dataclasses
import gc
import pickle
import random
import re
import threading
import unittest
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from accelerate.data_loader_state import checkpoint
from accelerate.data_loader_state.checkpoint import is_dataloader
from accelerate.data_loader_state.structure import Structure
from accelerate.state_dict.errors import ProcessCountError, StateMismatchError
from accelerate.test_utils.testing import require_torchdata_stateful_dataloader, slow

from ..harness import assert_same, launch
from .dataloader_cases import (
    ALL_CASES,
    CASES,
    LENGTH,
    PERSISTENT,
    SHUFFLE,
    STATEFUL,
    Buckets,
    Case,
    Counting,
    Custom,
    Numbers,
    Rotating,
    StatefulStream,
    Stream,
    load,
    no_warnings,
    observe,
    run,
    run_and_save,
    samples,
    save,
)


class ShuffledInPlace(Custom):
    """Its order is in a list, which no state holds."""

    def __init__(self):
        self.order = random.sample(range(LENGTH), LENGTH)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def prepare_for_global_batch(name, seed, global_batch, num_processes):
    case = copy.copy(ALL_CASES[name])
    case.dataset = lambda: Numbers(24)
    # Its seed must be the same on every process.
    case.config = case.config | {"data_seed": seed}
    split = case.config.get("split_batches")
    return case.prepare(seed, batch_size=global_batch if split else global_batch // num_processes)


def save_after_two_steps(names, num_processes):
    saved = {}
    for name in names:
        accelerator, dataloader = prepare_for_global_batch(name, 0, 4, num_processes)
        steps, states = run_and_save(accelerator, dataloader, epochs=1)
        saved[name] = [step[2] for step in steps], states[2][1]["data"], states[-1][1]["data"]
    return saved


def resume_elsewhere(saved, num_processes):
    batches = {}
    for name, (_, state, between_epochs) in saved.items():
        with no_warnings():
            accelerator, dataloader = prepare_for_global_batch(name, 1, 4, num_processes)
            accelerator.load_from_state_dict(between_epochs, dataloader)
            assert (dataloader.iteration, dataloader.batches_yielded) == (1, 0)
            accelerator.load_from_state_dict(state, dataloader)
            steps, states = run_and_save(accelerator, dataloader)
            for done, again in states[:2]:
                accelerator, dataloader = prepare_for_global_batch(name, 2, 4, num_processes)
                load(accelerator, dataloader, again)
                assert run(dataloader) == steps[done:], name
        batches[name] = [step[2] for step in steps if step[0] == 0]
    return batches


def global_batches(per_process):
    return [sum(parts, []) for parts in zip(*per_process)]


def save_stream():
    return run_and_save(*CASES["stream_sharded"].prepare(seed=0))[1][2][1]["data"]


def load_stream(state):
    accelerator, dataloader = CASES["stream_sharded"].prepare(seed=0)
    with pytest.raises(ValueError, match=r"iterable dataset was saved on 2 process\(es\)"):
        accelerator.load_from_state_dict(state, dataloader)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert accelerator.load_from_state_dict(state, dataloader, strict=False).skipped_keys
    assert dataloader.batches_yielded == 0


class OtherProcessCountTest(unittest.TestCase):
    names = ["shuffled", "generator", "seedable", "split", "dispatch_split", "dispatch"]

    def check(self, names, before, after):
        saved = launch(save_after_two_steps, before, names, before)
        resumed = launch(resume_elsewhere, after, saved[0], after)
        for name in names:
            expected = global_batches(process[name][0] for process in saved)
            assert sorted(sum(expected, [])) == list(range(24)), name
            assert global_batches(process[name] for process in resumed) == expected[2:], name

    def test_every_sample_is_seen_once_on_fewer_processes(self):
        self.check(self.names, 2, 1)

    @slow
    @require_torchdata_stateful_dataloader
    def test_every_sample_is_seen_once_on_more_processes(self):
        self.check([*self.names, "stateful", "stateful_samplers"], 1, 2)

    @slow
    def test_an_iterable_dataset_is_refused_unless_not_strict(self):
        launch(load_stream, 1, launch(save_stream, 2)[0])


def in_a_process(test):
    """Runs a test in a launched process, which has an `Accelerator` state of its own."""
    _TESTS[test.__name__] = test

    def launch_test(self):
        launch(_run_test, 1, test.__name__)

    return launch_test


def _run_test(name):
    with no_warnings():
        _TESTS[name](None)


_TESTS = {}


def saved_run(case=CASES["shuffled"], **options):
    return run_and_save(*case.prepare(seed=0), **options)


def loaded(state, case=CASES["shuffled"], **overrides):
    accelerator, dataloader = case.prepare(seed=1, **overrides)
    load(accelerator, dataloader, state)
    return accelerator, dataloader


def capture(dataloader):
    entry = checkpoint.capture(dataloader, notes := [])
    for note in notes:
        warnings.warn(note)
    return entry


def plan_restore(*arguments):
    commit = checkpoint.plan_restore(*arguments, notes := [])
    return lambda: (commit(), *map(warnings.warn, notes))


def entry_after(case, batches):
    _, dataloader = case.prepare(seed=0)
    iterator = iter(dataloader)
    for _ in range(batches):
        next(iterator)
    return capture(dataloader)


def skip_to_the_loaded_position():
    for name in ("augmented", "dispatch", "stream", "stream_sharded", "persistent_noise"):
        expected, states = run_and_save(*ALL_CASES[name].prepare(seed=0))
        length = sum(step[0] == 0 for step in expected)
        # In the middle of the first epoch, and on its last batch.
        for done, state in (states[2], states[length]):
            accelerator, dataloader = ALL_CASES[name].prepare(seed=1)
            structure = Structure(dataloader)
            # With a dispatcher, `skip_first_batches` counts the batches of an indexed dataset for each process.
            count = done * structure.reads_per_step if structure.indexed else done
            made_before = skip_first_batches(dataloader, count)
            load(accelerator, dataloader, state)
            for wrong in (count - 1, count + 1):
                with pytest.raises(ValueError, match=f"at batch {done} .* count of {count}, but it skips {wrong} "):
                    skip_first_batches(dataloader, wrong)
            skipping = made_before if name == "stream" else skip_first_batches(dataloader, count)
            skipping.set_epoch(0)
            if structure.indexed and done < length:
                assert len(skipping) == length - done
            with no_warnings():
                steps = [observe(skipping, batch) for batch in skipping]
                assert skipping.iteration == 1
                assert steps + run(dataloader) == expected[done:], (name, done)


class LoopTest(unittest.TestCase):
    @slow
    @in_a_process
    def test_the_position(self):
        _, states = saved_run()
        positions = []
        for _, state in states[:10]:
            _, dataloader = loaded(state)
            positions.append((dataloader.iteration, dataloader.batches_yielded))
        assert positions == [*((0, done) for done in range(8)), (1, 0), (1, 1)]

    @slow
    @in_a_process
    def test_a_loop_that_keeps_its_own_epoch(self):
        expected, states = saved_run()
        # On the last batch of epoch 0 the user's counter still says 0.
        _, dataloader = loaded(states[7][1])
        dataloader.set_epoch(0)
        assert run(dataloader, set_epoch=True) == expected[7:]

    @in_a_process
    def test_another_epoch_gives_up_the_position_with_a_warning(self):
        _, states = saved_run()
        _, dataloader = loaded(states[10][1])
        dataloader.set_epoch(0)
        with pytest.warns(UserWarning, match="loaded at batch 2 of epoch 1, and then set to epoch 0"):
            assert sorted(samples(run(dataloader, epochs=1), 0)) == list(range(LENGTH))

    @in_a_process
    def test_state_after_a_break(self):
        expected, _ = saved_run()
        accelerator, dataloader = CASES["shuffled"].prepare(seed=0)
        for batch in dataloader:
            if observe(dataloader, batch)[1] == 3:
                break
        state = save(accelerator, dataloader)
        restarted = run(dataloader)

        with pytest.warns(UserWarning, match="after its loop was left at batch 3 of epoch 0"):
            accelerator, dataloader = loaded(state)
            assert run(dataloader) == expected[3:]
            load(accelerator, dataloader, state)
        dataloader.restart_epoch()
        assert run(dataloader) == restarted

    @slow
    @in_a_process
    def test_a_look_at_one_batch_after_a_load(self):
        state = saved_run()[1][4][1]
        accelerator, dataloader = loaded(state)
        next(iter(dataloader))
        with pytest.warns(UserWarning, match="was left at batch 5 of epoch 0, and this one starts from the beginning"):
            assert len(list(dataloader)) == 7
        for move_on in (dataloader.restart_epoch, lambda: dataloader.set_epoch(1)):
            load(accelerator, dataloader, state)
            next(iter(dataloader))
            move_on()
            assert len(list(dataloader)) == 7

    @slow
    @in_a_process
    def test_zipped_dataloaders_of_unequal_length(self):
        accelerator, short = CASES["sequential"].prepare(seed=0)
        targets = {"short": short, "long": accelerator.prepare(DataLoader(range(20), batch_size=2))}
        for _ in zip(*targets.values()):
            state = accelerator.get_state_dict(targets)
        expected = list(zip(*targets.values()))
        accelerator.load_from_state_dict(state, targets)
        assert short.iteration == 0 and not list(zip(*targets.values()))
        assert_same(list(zip(*targets.values())), expected)

    @slow
    @in_a_process
    def test_a_subclass_with_its_own_iter(self):
        class Own(DataLoaderShard):
            def __iter__(self):
                yield from self.base_dataloader

        class Wrapping(DataLoaderShard):
            def __iter__(self):
                yield from super().__iter__()

        CASES["sequential"].prepare(seed=0)
        wrapping, own = Wrapping(range(6), batch_size=2), Own(range(6), batch_size=2)
        iterator = iter(wrapping)
        next(iterator)
        entry = capture(wrapping)
        plan_restore(wrapping, [entry], 0, 1)()
        assert [batch.tolist() for batch in iterator] == [[2, 3], [4, 5]]
        for call in (lambda: capture(own), plan_restore(own, [entry], 0, 1)):
            with pytest.warns(UserWarning, match="Own has its own `__iter__`"):
                call()

    @slow
    @in_a_process
    def test_state_after_a_failed_read(self):
        class Failing(Numbers):
            def __getitem__(self, index):
                if len(self.reads) == 7:
                    raise OSError
                return super().__getitem__(index)

        accelerator, dataloader = Case(SHUFFLE, Failing).prepare(seed=0)
        seen = []
        with pytest.raises(OSError):
            for batch in dataloader:
                seen += batch.tolist()
        with pytest.warns(UserWarning, match="left at batch 2"):
            _, dataloader = loaded(save(accelerator, dataloader))
        assert sorted(seen + samples(run(dataloader), 0)) == list(range(LENGTH))

    @in_a_process
    def test_rolling_back_inside_the_loop(self):
        for name in ("augmented", "stream"):
            expected, states = saved_run(ALL_CASES[name])
            # To an earlier batch, from the last batch, to the same last batch, and to the end of the previous epoch.
            for at, pause in ((5, 2), (7, 2), (7, 7), (10, 8)):
                accelerator, dataloader = ALL_CASES[name].prepare(seed=0)
                done, state = states[pause]
                steps = []
                for _ in range(2):
                    for batch in dataloader:
                        steps.append(observe(dataloader, batch))
                        if len(steps) == at:
                            load(accelerator, dataloader, state)
                assert steps == expected[:at] + expected[done:], (name, at, pause)
                assert not accelerator.gradient_state.in_dataloader

    @slow
    @in_a_process
    def test_rolling_back_into_an_earlier_epoch_warns(self):
        expected, states = saved_run()
        accelerator, dataloader = loaded(states[9][1])
        iterator = iter(dataloader)
        next(iterator)
        load(accelerator, dataloader, states[2][1])
        with pytest.warns(UserWarning, match="state of epoch 0 was loaded inside a loop over epoch 1"):
            assert [observe(dataloader, batch) for batch in iterator] == expected[2:7]
        iterator = iter(dataloader)
        next(iterator)
        load(accelerator, dataloader, states[7][1])
        with pytest.warns(UserWarning, match="state of epoch 0 was loaded inside a loop over epoch 1"):
            assert not list(iterator)
        assert run(dataloader) == expected[7:]

    @slow
    @in_a_process
    def test_a_second_iterator(self):
        accelerator, dataloader = CASES["shuffled"].prepare(seed=0)
        outer = iter(dataloader)
        next(outer), next(outer), next(iter(dataloader))
        with pytest.warns(UserWarning, match="Another iterator"):
            capture(dataloader)
        next(outer)
        assert capture(dataloader)["batches_yielded"] == 3

    @in_a_process
    def test_skip_first_batches(self):
        for name in ("shuffled", "stream", "stream_sharded"):
            accelerator, dataloader = CASES[name].prepare(seed=0)
            skipping = skip_first_batches(dataloader, 2)
            steps, states = [], []
            for batch in skipping:
                steps.append(observe(skipping, batch))
                states.append(save(accelerator, dataloader))
            assert [step[1] for step in steps] == [3, 4, 5, 6, 7]
            after = capture(dataloader)
            assert (after["epoch"], after["batches_yielded"], dataloader.iteration) == (1, 0, 0)

            accelerator, dataloader = CASES[name].prepare(seed=1)
            made_before = skip_first_batches(dataloader, 2)
            load(accelerator, dataloader, states[1])
            with pytest.raises(ValueError, match="already resumes at batch 4"):
                next(iter(made_before))
            with pytest.raises(ValueError, match="already resumes at batch 4"):
                skip_first_batches(dataloader, 3)
            assert run(dataloader, epochs=1) == steps[2:], name
            with pytest.raises(StateMismatchError, match="comes from `skip_first_batches`"):
                plan_restore(skipping, [capture(dataloader)], 0, 1)

    @slow
    def test_skipping_to_the_loaded_position_skips_once(self):
        launch(skip_to_the_loaded_position, 2)

    @slow
    @in_a_process
    def test_copies_and_pickles_hold_nothing_new_and_the_dataloader_is_freed(self):
        accelerator, dataloader = CASES["sequential"].prepare(seed=0)
        load(accelerator, dataloader, saved_run(CASES["sequential"])[1][2][1])
        assert b"accelerate.state_dict" not in pickle.dumps(dataloader)
        for other in (copy.deepcopy(dataloader), pickle.loads(pickle.dumps(dataloader))):
            assert samples(run(other, epochs=1), 0) == list(range(LENGTH))
        iterator = iter(dataloader)
        assert next(iterator).tolist() == [4, 5]

        dataloader.dataset.owner = dataloader
        reference = weakref.ref(dataloader.dataset)
        accelerator.free_memory()
        del dataloader, iterator
        gc.collect()
        assert reference() is None


class FitTest(unittest.TestCase):
    @in_a_process
    def test_another_batch_size_rounds_down(self):
        expected, states = saved_run()
        order = samples(expected, 0)
        assert samples(run(loaded(states[3][1], batch_size=3)[1]), 0) == order[6:]
        with pytest.warns(UserWarning, match="yielded 6 samples.*goes on from 4, so 2 are seen twice"):
            assert samples(run(loaded(states[3][1], batch_size=4)[1]), 0) == order[4:]
        with pytest.warns(UserWarning, match="goes on from 0"):
            assert samples(run(loaded(states[3][1], batch_size=8)[1]), 0) == order
        # What is left is less than a batch, and is dropped.
        steps = run(loaded(states[6][1], batch_size=6, drop_last=True)[1])
        assert [step[:2] for step in steps] == [(1, 1), (1, 2)]

    @slow
    @in_a_process
    def test_other_workers_keep_the_order(self):
        for before, after in (({}, PERSISTENT), (PERSISTENT, {})):
            expected, states = saved_run(Case(SHUFFLE | before))
            done, state = states[10]
            assert run(loaded(state, Case(SHUFFLE | after))[1]) == expected[done:]

    @in_a_process
    def test_what_cannot_be_exact_is_named(self):
        case = Case(lambda: {"sampler": ShuffledInPlace()})
        _, states = saved_run(case)
        with pytest.warns(UserWarning, match="batch 2 of epoch 0, but .* order of ShuffledInPlace"):
            run(loaded(states[2][1], case)[1])
        with pytest.warns(UserWarning, match="cannot check that ShuffledInPlace gives the same order"):
            loaded(states[2][1], case, batch_size=4)

        case = Case(SHUFFLE | {"num_workers": 1, "in_order": False})
        _, dataloader = case.prepare(seed=1)
        with pytest.warns(UserWarning, match="in_order=False"):
            plan_restore(dataloader, [entry_after(case, 2)], 0, 1)()

    @slow
    @in_a_process
    def test_a_batch_counts_as_checked_only_if_it_could_be_read(self):
        @dataclasses.dataclass
        class Batch:
            samples: list

        def resume(collate_fn):
            case = Case(lambda: {"sampler": ShuffledInPlace(), "collate_fn": collate_fn})
            entry, (_, dataloader) = entry_after(case, 2), case.prepare(seed=1)
            plan_restore(dataloader, [entry], 0, 1)()
            list(dataloader)

        with pytest.warns(UserWarning, match="is not the one that the saved run had read"):
            resume(Batch)
        for unreadable in (lambda samples: object(), lambda samples: {"x": [torch.stack(samples).to_sparse()]}):
            with (
                pytest.warns(UserWarning, match="had other values in ShuffledInPlace"),
                pytest.warns(UserWarning, match="cannot check that ShuffledInPlace"),
            ):
                resume(unreadable)

    @slow
    @require_torchdata_stateful_dataloader
    @in_a_process
    def test_numpy_values_come_back_as_they_were(self):
        values = [
            np.arange(6, dtype=">u4").reshape(2, 3).T,
            np.array(["a.tar", "bc.tar"]),
            np.array([(1, 2.0)], dtype=[("shard", "i8"), ("weight", "f4")]),
            np.array([[None, np.int8(1)], ["a", [2]]], dtype=object),
            np.zeros((0, 2)),
            np.array(3),
            np.float32(0.5),
            torch.arange(2),
        ]

        class WithValues(StatefulStream):
            def state_dict(self):
                return super().state_dict() | {"values": values}

            def load_state_dict(self, state):
                super().load_state_dict(state)
                self.values = state["values"]

        case = Case(dataset=WithValues, config=STATEFUL)
        _, dataloader = loaded(saved_run(case)[1][2][1], case)
        next(iter(dataloader))
        assert repr(dataloader.dataset.values) == repr(values)

    @slow
    @in_a_process
    def test_a_stream_that_ends_too_soon(self):
        _, states = saved_run(CASES["stream"])
        _, dataloader = loaded(states[4][1], Case(dataset=lambda: Stream(6)))
        with pytest.raises(RuntimeError, match="cannot resume at batch 4 of epoch 0: its dataset, Stream, now ends"):
            run(dataloader)

    @in_a_process
    def test_a_state_that_does_not_fit_changes_nothing(self):
        def buckets(size):
            return Case(lambda: {"batch_sampler": type("Sized", (Buckets,), {"batch_size": size})()})

        shuffled, stream = CASES["shuffled"], CASES["stream"]
        for saved, case, message in (
            (shuffled, Case(SHUFFLE, lambda: Numbers(14)), "of 13 samples, and this one has 14"),
            (shuffled, CASES["sequential"], "'RandomSampler(13)'], and this one uses"),
            (shuffled, CASES["seedable"], "SeedableRandomSampler(13)"),
            (shuffled, stream, "an indexed dataset, and this is an iterable one"),
            (stream, Case({"batch_size": 3}, Stream), "needs the batch size"),
            (stream, CASES["stream_sharded"], "`dispatch_batches`"),
            (stream, Case({"num_workers": 1}, Stream), "`num_workers`, which has changed from 0 to 1"),
            (buckets(2), buckets(3), "batches of Sized, whose size has changed from 2 to 3"),
        ):
            entry = entry_after(saved, 2)
            _, dataloader = case.prepare(seed=1)
            before = capture(dataloader)
            with pytest.raises(StateMismatchError, match=re.escape(message)):
                plan_restore(dataloader, [entry], 0, 1)
            assert_same(capture(dataloader), before)
        stream = CASES["stream_sharded"]
        with pytest.raises(ProcessCountError):
            plan_restore(stream.prepare(seed=1)[1], [entry_after(stream, 2)] * 2, 0, 1)

    @slow
    @in_a_process
    def test_planning_changes_nothing(self):
        entry = entry_after(CASES["lazy_from_own"], 2)
        _, dataloader = CASES["lazy_from_own"].prepare(seed=1)
        before = capture(dataloader), torch.get_rng_state()
        plan_restore(dataloader, [entry], 0, 1)
        assert_same((capture(dataloader), torch.get_rng_state()), before)

    @in_a_process
    def test_a_damaged_entry(self):
        entry = entry_after(CASES["generator"], 2)
        _, dataloader = CASES["generator"].prepare(seed=1)
        generators = ("progress", "epoch_start", "rng", "generators")
        for path, value, message in (
            (("epoch",), "1", "`entry.epoch` is of type str, not int"),
            (("batches_yielded",), -1, "`entry.batches_yielded` is negative"),
            (("progress",), None, "`entry.progress` is missing"),
            (("setup",), {}, "`entry.setup.indexed` is missing"),
            (("setup", "batch_size"), 0, "empty batches"),
            (("on_last_batch",), True, "contradicts"),
            (("open_loop_length",), 7, "contradicts"),
            (("version",), 3, "has version 3, and this Accelerate reads up to 2"),
            (("workers",), {"seed": 0, "at_start": [], "current": [], "next_worker": 0}, "state of each worker"),
            (("micro_batches",), [0], "`entry.micro_batches[0]` is of type int, not dict"),
            ((*generators, "python", "state"), "[", "`entry.progress.epoch_start.rng` does not hold generator states"),
            ((*generators, "numpy", "state"), "{}", "generators cannot be loaded"),
            ((*generators, "torch", "state"), torch.zeros(3, dtype=torch.uint8), "generators cannot be loaded"),
        ):
            damaged = parent = copy.deepcopy(entry)
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = value
            with pytest.raises(StateMismatchError, match=re.escape(message)):
                plan_restore(dataloader, [damaged], 0, 1)

    @slow
    def test_an_unprepared_dataloader(self):
        dataloader = DataLoader(range(4))
        assert is_dataloader(dataloader) and not is_dataloader([1, 2])
        with pytest.raises(TypeError, match="DataLoader is not prepared"):
            capture(dataloader)


class Noisy(Numbers):
    def __init__(self, rng):
        super().__init__(2)
        self.rng = rng

    def __getitem__(self, index):
        return torch.tensor(self.rng.random())


class CountedRandom(random.Random):
    reads = 0

    def getstate(self):
        CountedRandom.reads += 1
        return super().getstate()


class NeverSavingTest(unittest.TestCase):
    """A program that does not take state works as without it, and pays a bounded cost."""

    @slow
    @in_a_process
    def test_an_attribute_of_the_same_name(self):
        for name in ("sequential", "dispatch"):
            _, dataloader = CASES[name].prepare(seed=0)
            for start in (0, 10):
                dataloader.batches_yielded = start
                for _ in dataloader:
                    dataloader.batches_yielded += 1
                assert dataloader.batches_yielded == start + 7

        class Plain(DataLoader):
            batches_yielded = 0

        assert list(skip_first_batches(Plain(range(4)), 2)) == [2, 3]

    @slow
    @in_a_process
    def test_two_threads_start_at_once(self):
        barrier = threading.Barrier(2, timeout=30)

        class Waiting(Numbers):
            def set_epoch(self, epoch):
                barrier.wait()

        _, dataloader = Case(dataset=Waiting).prepare(seed=0)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lambda _: len(list(dataloader)), range(2))) == [7, 7]

    @slow
    @in_a_process
    def test_dead_weak_proxies(self):
        dataset, sampler, dead = Numbers(), Counting(), weakref.proxy(Numbers())
        for owner in (dataset, sampler):
            vars(owner).update(owner=dead, dataset=dead, datasets=[dead], sampler=dead, seed=dead)
        assert sorted(samples(saved_run(Case({"sampler": sampler}, lambda: dataset))[0], 0)) == list(range(LENGTH))

    @slow
    @in_a_process
    def test_many_generators_are_read_once_an_epoch(self):
        case = Case(dataset=lambda: ConcatDataset([Noisy(CountedRandom(random.random())) for _ in range(20)]))
        _, dataloader = case.prepare(seed=0)
        list(dataloader)
        assert CountedRandom.reads == 20
        with pytest.warns(UserWarning, match="more than 16 generators|is not the one"):
            expected, states = saved_run(case)
            assert run(loaded(states[2][1], case)[1])[1:] == expected[3:]
        with pytest.warns(UserWarning, match="more than 16 generators"):
            entry_after(case, 2)

        shared = Case(dataset=lambda: ConcatDataset(map(Noisy, [random.Random(random.random())] * 20)))
        expected, states = saved_run(shared)
        assert run(loaded(states[2][1], shared)[1]) == expected[2:]

    @slow
    @in_a_process
    def test_the_search_for_datasets_is_bounded(self):
        dataset = Numbers()
        dataset.datasets = [("file", 0), {"x": 1}, torch.zeros(1), "text", inner := Numbers()]
        accelerator, dataloader = Case(dataset=lambda: dataset).prepare(seed=0)
        assert Structure(dataloader).datasets == [dataset, inner]

        dataset.datasets = [Numbers() for _ in range(2000)]
        assert len(Structure(dataloader).datasets) == 1024
        capture(dataloader)
        dataset.datasets.append(Noisy(random.Random()))
        with pytest.warns(UserWarning, match="only the first 1024"):
            capture(dataloader)

    @require_torchdata_stateful_dataloader
    @in_a_process
    def test_a_dataset_is_asked_for_its_state_once_a_batch(self):
        class Asked(StatefulStream):
            calls = 0

            def state_dict(self):
                self.calls += 1
                return super().state_dict()

        _, dataloader = Case(dataset=Asked, config=STATEFUL).prepare(seed=0)
        # Also when it is prepared, and before and after the read that finds its end.
        assert len(list(dataloader)) + 3 == dataloader.dataset.calls

    @slow
    @require_torchdata_stateful_dataloader
    @in_a_process
    def test_a_state_dict_that_torchdata_never_calls_may_fail(self):
        class Failing(Rotating):
            def state_dict(self):
                raise NotImplementedError

        case = Case(lambda: {"sampler": Failing()}, config=STATEFUL)
        assert len(list(case.prepare(seed=0)[1])) == 7
        with pytest.warns(UserWarning, match="failed when the epoch started"):
            entry_after(case, 2)
