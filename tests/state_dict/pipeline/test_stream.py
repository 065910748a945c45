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
"""`iter_state_dict`: its items, its memory, and loops that end early."""

import unittest
import warnings
import weakref

import pytest
import torch
from torch import nn

from accelerate.state_dict.pipeline import stream
from accelerate.test_utils.testing import slow

from ..checks import assert_raises_everywhere, trained, warnings_of
from ..harness import (
    ENGINES,
    ROUNDING,
    HostPeak,
    PlainJob,
    assert_same,
    launch,
    make_accelerator,
    on_accelerator,
    processes_for,
    require_peak_memory,
    tiered,
)
from .models import Large


def small_batches():
    """The standard model then takes several."""
    stream.BATCH_BYTES = 500


def items(engine):
    small_batches()
    job, oracle = trained(engine, 2, job_options={"dropout": 0.0}), PlainJob()
    accelerator = job.accelerator
    oracle.train(2)
    expected = oracle.model_state()
    del expected["head.weight"]

    with accelerator.iter_state_dict(job.model) as weights:
        assert weights.aliases == {"head.weight": "embed.weight"}
        assert [(n, t.shape, t.dtype, t.is_meta) for n, t in weights.metadata.items()] == [
            (n, t.shape, t.dtype, True) for n, t in expected.items()
        ]
        kept = dict(weights)
    with pytest.raises(RuntimeError, match="has been used"):
        iter(weights)

    options = {"all_processes": True, "trainable_only": True, "dtype": torch.bfloat16}
    whole, cast = accelerator.get_state_dict(job.model, **options), {}
    del whole["head.weight"]
    for name, tensor in accelerator.iter_state_dict(job.model, map_location="on_device", **options):
        assert tensor.device.type == accelerator.device.type and not tensor.requires_grad
        assert accelerator.reduce(torch.ones(1, device=accelerator.device), "sum") == accelerator.num_processes
        cast[name] = tensor.cpu()
    assert list(cast) == list(whole) and "frozen.weight" not in cast
    assert_same(cast, whole)

    assert_same(job.train(1), oracle.train(1), **ROUNDING)
    assert list(kept) == (list(expected) if accelerator.is_main_process else [])
    assert_same(kept, expected if accelerator.is_main_process else {}, **ROUNDING)


def leaves_early(engine):
    small_batches()
    job, oracle = trained(engine, 0, job_options={"dropout": 0.0}), PlainJob()
    accelerator, rank = job.accelerator, job.accelerator.process_index
    total = len(oracle.model_state()) - 1

    def loop(leavers, at, raises, **options):
        count = 0
        try:
            for count, _ in enumerate(accelerator.iter_state_dict(job.model, **options), 1):
                if rank in leavers and count == at:
                    if raises:
                        raise KeyError
                    break
        except KeyError:
            pass
        return count

    for raises in (False, True):
        for leavers in ([0], [1], [0, 1]):
            count, warned = warnings_of(loop, leavers, 2, raises, all_processes=True)
            assert count < total and ("not got all the weights" in warned) == (rank not in leavers)
        assert warnings_of(loop, [0], 2, raises) == (0 if rank else 2, "")
        assert warnings_of(loop, [1], total, raises, all_processes=True) == (total, "")
        assert_same(job.train(1), oracle.train(1), **ROUNDING)

    with pytest.raises(KeyError), accelerator.iter_state_dict(job.model) as weights:
        if rank == 0:
            assert warnings_of(list, weights)[1].startswith("Another process has left")
        raise KeyError
    with accelerator.iter_state_dict(job.model) as weights:
        if rank == 0:
            assert len(list(weights)) == total
    with accelerator.iter_state_dict(job.model) as weights:
        assert len(weights.metadata) == total
    assert_same(job.train(1), oracle.train(1), **ROUNDING)

    def trains_in_the_loop():
        for _ in accelerator.iter_state_dict(job.model, all_processes=True):
            job.train(1)

    assert_raises_everywhere(RuntimeError, "model has changed", trains_in_the_loop)
    assert_raises_everywhere(TypeError, "takes a model", accelerator.iter_state_dict, job.optimizer)
    assert_raises_everywhere(TypeError, "map_location", accelerator.iter_state_dict, job.model, map_location="gpu")


def only_the_main_process_loops():
    job = trained("fsdp2", 0)
    accelerator = job.accelerator
    weights = accelerator.iter_state_dict(job.model)
    if accelerator.is_main_process:
        weights._call.comm.timeout = 1
        with pytest.raises(RuntimeError, match="`for name, tensor in weights` has not been called on process 1"):
            list(weights)
    assert accelerator.reduce(torch.ones(1, device=accelerator.device), "sum") == 2
    assert len(dict(accelerator.iter_state_dict(job.model, all_processes=True))) > 1


class Counting(nn.Linear):
    def get_extra_state(self):
        return {"seen": 3}


def stages():
    small_batches()
    accelerator = make_accelerator("ddp")
    torch.manual_seed(0)
    whole = nn.ModuleDict({"stage0": nn.Linear(20, 9), "stage1": Counting(9, 20)})
    own = nn.ModuleDict([list(whole.items())[accelerator.process_index]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with accelerator.iter_state_dict(own, all_processes=True) as weights:
            assert list(weights.metadata) == list(whole.state_dict())[:-1]
            assert_same(dict(weights), dict(whole.state_dict()))


def peak(engine):
    accelerator, model = make_accelerator(engine), Large()
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    meter, last = HostPeak(), lambda: None
    for _, tensor in accelerator.iter_state_dict(model, all_processes=True):
        assert last() is None
        last = weakref.ref(tensor)
    return meter.rise()


class StreamTest(unittest.TestCase):
    @tiered(ENGINES, quick=["zero3"])
    def test_items(self, engine):
        launch(items, processes_for(engine), engine)

    @tiered(["single", "ddp", "fsdp2", "zero3"], quick=["fsdp2"])
    @on_accelerator
    def test_items_on_an_accelerator(self, engine):
        launch(items, processes_for(engine), engine)

    @tiered(["ddp", "fsdp2", "fsdp1", "zero2", "zero3"], quick=["fsdp2"])
    def test_loops_that_end_early(self, engine):
        launch(leaves_early, 2, engine)

    @slow
    def test_a_process_that_skips_the_loop_is_named(self):
        launch(only_the_main_process_loops, 2)

    @slow
    def test_stages_and_extra_state(self):
        launch(stages, 2)

    @tiered(["fsdp2", "zero3"], quick=[])
    @require_peak_memory
    def test_memory_is_bounded(self, engine):
        assert max(launch(peak, 2, engine)) < (128 + 4) << 20
