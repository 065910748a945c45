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
"""Where a call could do less than a script expects, it does the expected thing or says so."""

import unittest

import pytest
import torch

from accelerate.state_dict.pipeline import stream

from ..checks import assert_raises_everywhere, trained, warnings_of
from ..harness import FORMS, Job, launch, make_accelerator, processes_for, tiered


def plain_values():
    accelerator = make_accelerator("ddp")
    saved = {"best": 0.5, "losses": [3.0, 2.0, 1.0], "log": [{"step": 1}], "metrics": {"f1": 0.1, "em": [0.2]}}
    for form in FORMS:
        state = accelerator.get_state_dict(saved, form=form)
        for fresh in (
            {"best": None, "losses": [], "log": [], "metrics": {}},
            {"best": 0.0, "losses": [9.0] * 5, "log": [{"step": 0}] * 2, "metrics": {"f1": None}},
        ):
            result = accelerator.load_from_state_dict(state, fresh)
            assert result.values == saved and not result.unexpected_keys

    early = {"losses": [], "metrics": {}}
    assert accelerator.load_from_state_dict(accelerator.get_state_dict(early), early).values == early

    state = accelerator.get_state_dict({"models": [torch.nn.Linear(2, 2)]})
    assert_raises_everywhere(
        ValueError, "models/0: is in the", accelerator.load_from_state_dict, state, {"models": []}
    )


def hooks_and_lengths():
    job = trained("single")
    accelerator = job.accelerator
    with accelerator.register_save_state_pre_hook(lambda *_: None):
        assert "`register_save_state_pre_hook`" in warnings_of(accelerator.get_state_dict)[1]
        assert not warnings_of(accelerator.get_state_dict, job.targets)[1]
    assert not warnings_of(accelerator.get_state_dict)[1]

    def schedule(length):
        kinds, optimizer = torch.optim.lr_scheduler, torch.optim.SGD(job.model.parameters())
        phases = [kinds.LinearLR(optimizer), kinds.CosineAnnealingLR(optimizer, length)]
        return kinds.SequentialLR(optimizer, phases, [5])

    state = accelerator.get_state_dict(schedule(100))
    assert not warnings_of(accelerator.load_from_state_dict, state, schedule(100))[1]
    with pytest.warns(
        UserWarning, match="_schedulers/1/T_max: The script sets this to 200, and the saved run had 100"
    ):
        accelerator.load_from_state_dict(state, schedule(200))


def fused_step_in_a_stream(engine):
    stream.BATCH_BYTES = 500
    job = Job(make_accelerator(engine), optimizer=lambda groups: torch.optim.AdamW(groups, fused=True))
    # The backward pass comes first, so that nothing in the loop changes a buffer, whose version torch counts.
    job.accelerator.backward(job.model(job.local_batch(0)))

    def steps_in_the_loop():
        for _ in job.accelerator.iter_state_dict(job.model, all_processes=True):
            job.optimizer.step()

    assert_raises_everywhere(RuntimeError, "model has changed", steps_in_the_loop)


class SurprisesTest(unittest.TestCase):
    def test_plain_values_that_were_none_or_have_grown(self):
        launch(plain_values, 2)

    def test_hooks_that_do_not_run_and_lengths_that_do_not_apply(self):
        launch(hooks_and_lengths, 1)

    @tiered(["single", "fsdp1", "fsdp2"], quick=["fsdp2"])
    def test_a_fused_step_in_a_stream_is_noticed(self, engine):
        launch(fused_step_in_a_stream, processes_for(engine), engine)
