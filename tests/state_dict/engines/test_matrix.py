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
State from any engine and number of processes goes on under any other.

A load is a `Case` of seven choices. All their combinations would be thousands of loads, so the tests run a few dozen
in which every value of one choice meets every value of each other.
"""

import functools
import itertools
import unittest
from collections import Counter
from typing import NamedTuple

from accelerate.utils import is_deepspeed_available

from ..checks import comparable, on_main, snapshot, trained, warnings_of
from ..harness import FORMS, NUM_GPUS, ROUNDING, Job, PlainJob, assert_same, launch, make_accelerator, tiered
from ..resuming import from_bytes, to_bytes


SHARDING = ["fsdp1", "fsdp1_flat", "fsdp2", *(["zero1", "zero2", "zero3"] if is_deepspeed_available() else [])]
SETUPS = [("single", 1), ("ddp", 2), ("ddp", 3), *((engine, count) for engine in SHARDING for count in (1, 2, 3))]
SETUPS = [(engine, count) for engine, count in SETUPS if not 2 <= NUM_GPUS < count]
# The optimizer that is loaded into has never stepped, has stepped, or has lost its slots to an earlier load.
OPTIMIZERS = ["new", "trained", "emptied"]
GIVEN_TO = ["each process", "main process"]


class Case(NamedTuple):
    saved_by: str
    saved_on: int
    loaded_by: str
    loaded_on: int
    form: str
    optimizer: str
    given_to: str

    @property
    def saver(self):
        return self.saved_by, self.saved_on

    @property
    def loader(self):
        return self.loaded_by, self.loaded_on


def pairs_in(case):
    return set(itertools.combinations(case._asdict().items(), 2))


def one_load_for_each_engine():
    """Each engine loads what the one before it saved. The other choices take their values in rotation."""
    setups = []
    for index, (_, group) in enumerate(itertools.groupby(SETUPS, key=lambda setup: setup[0])):
        largest = list(group)[-2:]
        setups.append(largest[index % len(largest)])
    return [
        Case(*setups[index - 1], *setup, FORMS[index // 2 % 2], OPTIMIZERS[index % 3], GIVEN_TO[index % 2])
        for index, setup in enumerate(setups)
    ]


QUICK = one_load_for_each_engine()


@functools.cache
def remaining_loads():
    """Adds the case with the most pairs that have not met, until all have."""
    choices = itertools.product(SETUPS, SETUPS, FORMS, OPTIMIZERS, GIVEN_TO)
    cases = (Case(*saved, *loaded, *rest) for saved, loaded, *rest in choices)
    pairs = {case: pairs_in(case) for case in cases}
    missing = set().union(*pairs.values()).difference(*map(pairs_in, QUICK))
    chosen, saves, loads = [], Counter(), Counter()
    while missing:
        # A tie goes to the setups that have been used least, or most loads would be on one process.
        best = max(pairs, key=lambda case: (len(pairs[case] & missing), -loads[case.loader], -saves[case.saver]))
        chosen.append(best)
        missing -= pairs[best]
        saves[best.saver] += 1
        loads[best.loader] += 1
    return chosen


# The loads into one setup share a launch.
QUICK_LAUNCHES = [(*case.loader, "quick") for case in QUICK]
LAUNCHES = [*QUICK_LAUNCHES, *((*setup, "remaining") for setup in SETUPS)]


def cases_of(engine, processes, tier):
    cases = QUICK if tier == "quick" else remaining_loads()
    return [case for case in cases if case.loader == (engine, processes)]


def save(engine):
    job = trained(engine, steps=3, job_options={"dropout": 0.0})
    return {form: to_bytes(job.accelerator.get_state_dict(job.targets, form=form)) for form in FORMS}


@functools.cache
def files_of(engine, processes):
    return launch(save, processes, engine)


def load(case, files, expected_losses):
    accelerator = make_accelerator(case.loaded_by)
    job = Job(accelerator, seed=1, dropout=0.0)
    if case.optimizer == "trained":
        job.train(1)
    elif case.optimizer == "emptied":
        blank = accelerator.get_state_dict(job.targets, form="sharded")
        job.train(1)
        accelerator.load_from_state_dict(blank, job.targets)

    full = from_bytes(files[0]["full"])
    state = full if case.form == "full" else [from_bytes(file["sharded"]) for file in files]
    given = state if case.given_to == "each process" else on_main(accelerator, state)
    result, _ = warnings_of(accelerator.load_from_state_dict, given, job.targets)
    assert result.skipped_keys == ["rng"] * (case.saved_on != case.loaded_on)
    assert_same(comparable(snapshot(job)), comparable(full))
    assert_same(job.train(2), expected_losses, path="losses", **ROUNDING)


def load_each(files, expected_losses):
    for case in files:
        # Printed, so that a failure, a hang or a crash names its case.
        print(case)
        load(case, files[case], expected_losses)


class MatrixTest(unittest.TestCase):
    @tiered(LAUNCHES, quick=QUICK_LAUNCHES)
    def test_loads_from_other_setups(self, engine, processes, tier):
        files = {case: files_of(*case.saver) for case in cases_of(engine, processes, tier)}
        assert files
        launch(load_each, processes, files, PlainJob().train(5)[3:])

    @tiered(SETUPS, quick=[case.saver for case in QUICK])
    def test_saves_the_state_of_plain_torch(self, engine, processes):
        oracle = PlainJob()
        oracle.train(3)
        state = comparable(from_bytes(files_of(engine, processes)[0]["full"]))
        assert_same(state["model"], oracle.model_state(), **ROUNDING)
        assert_same(state["optimizer"], oracle.optimizer_state(), **ROUNDING)

    def test_every_pair_of_choices_is_run(self):
        run = [case for arguments in LAUNCHES for case in cases_of(*arguments)]
        engines, counts = map(set, zip(*SETUPS))
        values = Case(engines, counts, engines, counts, FORMS, OPTIMIZERS, GIVEN_TO)._asdict()
        for first, second in itertools.combinations(values, 2):
            # Not every engine runs on every number of processes.
            one_setup = (first, second) in [("saved_by", "saved_on"), ("loaded_by", "loaded_on")]
            expected = SETUPS if one_setup else itertools.product(values[first], values[second])
            assert {(getattr(case, first), getattr(case, second)) for case in run} == set(expected), (first, second)

    def test_the_quick_tier_saves_and_loads_on_every_engine(self):
        engines = {engine for engine, _ in SETUPS}
        assert {case.saved_by for case in QUICK} == {case.loaded_by for case in QUICK} == engines
