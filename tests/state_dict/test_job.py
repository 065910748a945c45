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
"""The standard job must run on the real engines, and follow its oracle there."""

import unittest

from accelerate.test_utils.testing import slow

from .harness import (
    ENGINES,
    ROUNDING,
    Job,
    PlainJob,
    assert_same,
    assert_sharded,
    launch,
    make_accelerator,
    processes_for,
    tiered,
)


def train(engine, **options):
    job = Job(make_accelerator(engine, **options), dropout=0)
    losses = job.train(6)
    if engine not in ("single", "ddp", "zero0"):
        assert_sharded(engine, job.model)
    if options.get("mixed_precision") != "fp16":
        return losses, None
    scaler = job.accelerator.scaler
    return losses, scaler.get_scale() if scaler else job.model.optimizer.cur_scale


def train_in_turn(engines):
    return [train(engine)[0] for engine in engines]


class EngineTest(unittest.TestCase):
    @tiered([(engine, processes_for(engine)) for engine in ENGINES], quick=[])
    def test_follows_plain_torch(self, engine, num_processes):
        for losses, _ in launch(train, num_processes, engine):
            assert_same(losses, PlainJob().train(6), **ROUNDING)

    @tiered(["ddp", "fsdp1", "fsdp2", "zero2"], quick=[])
    def test_fp16_scale_grows(self, engine):
        losses, scale = launch(train, 2, engine, mixed_precision="fp16")[0]
        assert scale > 256
        assert_same(losses, PlainJob().train(6), rtol=1e-2)

    @slow
    def test_engines_can_follow_each_other_in_one_process(self):
        engines = ["fsdp2", "zero3", "ddp", "zero1", "fsdp1"]
        assert_same(launch(train_in_turn, 2, engines)[0], [PlainJob().train(6)] * len(engines), **ROUNDING)
