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
"""A get into the tensors of an earlier one."""

import copy
import unittest

from parameterized import parameterized

from ..checks import tensors_of, trained
from ..harness import FORMS, assert_same, launch


def reuse(form):
    job = trained("ddp")
    accelerator = job.accelerator
    first = accelerator.get_state_dict(job.targets, form=form)
    addresses = [tensor.data_ptr() for tensor in tensors_of(first)]
    job.train(1)
    expected = accelerator.get_state_dict(job.targets, form=form)
    second = accelerator.get_state_dict(job.targets, form=form, out=first)
    assert [tensor.data_ptr() for tensor in tensors_of(second)] == addresses
    assert_same(tensors_of(second), tensors_of(expected))

    # The live tensors are no place for a snapshot.
    state = accelerator.get_state_dict(job.model, form=form, out=accelerator.get_state_dict(job.model))
    before = copy.deepcopy(state)
    job.train(1)
    assert_same(state, before)


class OutTest(unittest.TestCase):
    @parameterized.expand(FORMS)
    def test_out_is_overwritten(self, form):
        launch(reuse, 2, form)
