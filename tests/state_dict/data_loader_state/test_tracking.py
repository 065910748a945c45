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
"""The tracking counts batches, and does no harm to a program that never saves."""

import sys
import threading
import unittest
import weakref

import numpy as np
import torch
from parameterized import parameterized
from torch.utils.data import Subset, TensorDataset

from ..harness import launch
from .dataloader_cases import CASES, LENGTH, SHUFFLE, Case, Custom, Numbers, strictly


def the_position_follows_the_loop():
    _, dataloader = CASES["shuffled"].prepare(seed=0)
    positions = [(dataloader.iteration, dataloader.batches_yielded) for _ in dataloader]
    assert positions[:-1] == [(0, count) for count in range(1, 7)]
    next(iter(dataloader))
    assert (dataloader.iteration, dataloader.batches_yielded) == (1, 1)
    dataloader.restart_epoch()
    assert dataloader.batches_yielded == 0


def a_break_frees_the_batch_that_was_read_ahead():
    made = []

    def collate(samples):
        made.append(weakref.ref(batch := torch.stack(samples)))
        return batch

    _, dataloader = Case({"collate_fn": collate}).prepare(seed=0)
    next(iter(dataloader))
    assert [reference() for reference in made] == [None, None]


def a_thread_that_changes_the_attributes():
    dataset, stop = Numbers(2), threading.Event()
    vars(dataset).update((f"cached_{index}", index) for index in range(2000))

    def churn():
        while not stop.is_set():
            if vars(dataset).pop("latest", None) is None:
                dataset.latest = 1

    _, dataloader = Case(dataset=lambda: dataset).prepare(seed=0)
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=churn)).start()
    try:
        assert all(len(list(dataloader)) == 1 for _ in range(50))
    finally:
        stop.set()
        thread.join()


class Uncopied(Numbers):
    copies = 0

    def __deepcopy__(self, memo):
        Uncopied.copies += 1
        return self


class AllAttributes(Custom):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(range(LENGTH))

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def a_samplers_state_dict_does_not_copy_the_data():
    dataset = Uncopied()
    _, dataloader = Case({"sampler": AllAttributes(dataset)}, lambda: dataset).prepare(seed=0)
    assert (len(list(dataloader)), Uncopied.copies) == (7, 0)


def generators_are_read_once_an_epoch_where_no_read_can_draw():
    calls, get_state = [], np.random.get_state
    np.random.get_state = lambda **options: calls.append(1) or get_state(**options)
    tensors = TensorDataset(torch.arange(LENGTH))
    for dataset, expected in ((tensors, 1), (Subset(tensors, range(9)), 1), (Subset(Numbers(), range(LENGTH)), 8)):
        calls.clear()
        list(Case(SHUFFLE, lambda dataset=dataset: dataset).prepare(seed=0)[1])
        assert len(calls) == expected


class TrackingTest(unittest.TestCase):
    @parameterized.expand(
        [
            (the_position_follows_the_loop,),
            (a_break_frees_the_batch_that_was_read_ahead,),
            (a_thread_that_changes_the_attributes,),
            (a_samplers_state_dict_does_not_copy_the_data,),
            (generators_are_read_once_an_epoch_where_no_read_can_draw,),
        ],
        name_func=lambda _, __, case: f"test_{case.args[0].__name__}",
    )
    def test_program(self, function):
        launch(strictly, 1, function)
