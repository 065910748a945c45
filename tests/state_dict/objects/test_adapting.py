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
"""Modules that rename, resize or supply entries while they load. Plain torch says what the result must be."""

import copy
import gc
import unittest
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.ao import quantization

from accelerate.test_utils.testing import slow

from ..checks import assert_raises_everywhere, on_main
from ..harness import HostPeak, assert_same, launch, make_accelerator, processes_for, require_peak_memory, tiered
from ..resuming import from_bytes, to_bytes
from .adapting import (
    adapts,
    hooks_beyond_their_module,
    hooks_spare_restored_masters,
    large_modules,
    more_than_renaming,
    one_stage_adapts,
    prepared,
    scripted_hook,
    seeded,
    unusual_hooks,
    whole,
)


ENGINES = ["ddp", "fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]


def qat():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 5), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Dropout(0.5))


def step(model, optimizer):
    model(torch.randn(4, 3, device=next(model.parameters()).device)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def resumes_like_torch():
    accelerator = make_accelerator("single")
    for build in (qat, lazy):
        for form in ("full", "sharded"):
            model, fresh = seeded(0, build), seeded(1, build)
            optimizer, fresh_optimizer = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(fresh.parameters())
            step(model, optimizer)
            file = to_bytes(accelerator.get_state_dict({"optimizer": optimizer, "model": model}, form=form))
            accelerator.load_from_state_dict(from_bytes(file), {"optimizer": fresh_optimizer, "model": fresh})
            assert_same(fresh.state_dict(), model.state_dict())
            seeded(2, step, model, optimizer), seeded(2, step, fresh, fresh_optimizer)
            assert_same(fresh.state_dict(), model.state_dict())

    unused = lazy()
    accelerator.load_from_state_dict(accelerator.get_state_dict(lazy(), form="full"), unused)
    assert unused[0].has_uninitialized_params()

    trained = qat()
    trained(torch.randn(4, 3))
    converted, fresh, x = quantization.convert(trained), quantization.convert(qat()), torch.randn(4, 3)
    accelerator.load_from_state_dict(accelerator.get_state_dict(converted, form="full"), fresh)
    assert_same(fresh(x), converted(x))


def module_versions():
    accelerator = make_accelerator("single")
    # As in files from before batch norm counted its batches. Only a dict that says it is newer must have the count.
    newer = nn.BatchNorm1d(3).state_dict()
    del newer["num_batches_tracked"]
    newer["weight"].fill_(2)
    model, oracle = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    with pytest.raises(RuntimeError):
        oracle.load_state_dict(newer)
    with pytest.raises(ValueError, match="num_batches_tracked: is missing"):
        accelerator.load_from_state_dict(newer, model)
    oracle.load_state_dict(dict(newer)), accelerator.load_from_state_dict(dict(newer), model)
    assert_same(model.state_dict(), oracle.state_dict())


def refusal_undoes_the_dry_run():
    accelerator = make_accelerator("single")
    for build in (qat, lazy):
        source = seeded(0, build)
        source(torch.randn(4, 3))
        model = seeded(1, build)
        model.log = []

        def noisy(module, *args):
            module.log.append(torch.rand(1))
            module.touched = True
            handle.remove()

        handle = model.register_load_state_dict_pre_hook(noisy)
        before, tensors, rng = (
            repr(model.state_dict()),
            list(model.state_dict(keep_vars=True).values()),
            torch.get_rng_state(),
        )
        state = source.state_dict()
        last = [name for name in state if name.endswith("bias")][-1]
        for bad in ({**state, "extra": torch.ones(1)}, {k: v for k, v in state.items() if k != last}):
            with pytest.raises(ValueError, match="nothing was loaded"):
                accelerator.load_from_state_dict(bad, model)
        with pytest.raises(ValueError, match="epoch: should be a"):
            accelerator.load_from_state_dict({"model": state, "epoch": []}, {"model": model, "epoch": 0})
        assert repr(model.state_dict()) == before and torch.equal(torch.get_rng_state(), rng)
        assert all(a is b for a, b in zip(model.state_dict(keep_vars=True).values(), tensors, strict=True))
        assert model.log == [] and not hasattr(model, "touched")
        accelerator.load_from_state_dict(state, model)
        assert len(model.log) == 1


class Large(nn.Sequential):
    _no_split_modules = ["Linear"]

    def __init__(self, post_hook):
        super().__init__(*(nn.Linear(1024, 1024) for _ in range(48)))
        self.register_load_state_dict_pre_hook(Large.rename)
        self.register_load_state_dict_post_hook(post_hook)

    @staticmethod
    def rename(module, state, prefix, *args):
        for key in [key for key in state if key.endswith(".w")]:
            state[f"{key}eight"] = state.pop(key)

    @staticmethod
    def measure(module, keys):
        module.largest = max(whole(layer.weight).max().item() for layer in module)

    @staticmethod
    def count(module, keys):
        module.loads += 1


def renames_in_bounded_memory(engine):
    accelerator = make_accelerator(engine)
    expected, large = seeded(0, Large, Large.count).state_dict(), seeded(1, Large, Large.count)
    model, large.loads = prepared(accelerator, large), 0
    old = {name.replace("weight", "w"): value for name, value in expected.items()}
    lacking = {name: value for name, value in old.items() if name != "3.w"}
    peak = HostPeak()
    assert_raises_everywhere(ValueError, "3.weight: is missing", accelerator.load_from_state_dict, lacking, model)
    accelerator.load_from_state_dict(on_main(accelerator, old), model)
    rise = peak.rise()
    assert large.loads == 1
    assert_same(accelerator.get_state_dict(model, all_processes=True), expected)
    return rise


def bounded_memory(engine):
    accelerator = make_accelerator(engine)
    large = seeded(0, Large, Large.measure)
    largest = max(layer.weight.max().item() for layer in large)
    model = prepared(accelerator, large)
    own, full = accelerator.get_state_dict(model, form="sharded"), accelerator.get_state_dict(model, form="full")
    rises = []
    for state in (own, {name.replace("weight", "w"): value for name, value in full.items()}):
        large.largest, peak = None, HostPeak()
        accelerator.load_from_state_dict(state, model)
        rises.append(peak.rise())
        assert large.largest == largest
    return max(rises)


def module_samples():
    from torch.testing._internal.common_modules import module_db

    accelerator, count = make_accelerator("single"), 0
    warnings.simplefilter("ignore")
    for info in module_db:
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=False, training=True)
        for sample in (sample for sample in samples if sample.forward_input is not None):

            def build():
                arguments = copy.deepcopy(sample.constructor_input)
                return info.module_cls(*arguments.args, **arguments.kwargs).double()

            def forward(module):
                return seeded(
                    3, lambda: module(*copy.deepcopy(sample.forward_input.args), **sample.forward_input.kwargs)
                )

            source = seeded(0, build)
            forward(source)
            for form in ("full", "sharded"):
                ours, oracle = seeded(1, build), seeded(1, build)
                oracle.load_state_dict(source.state_dict())
                accelerator.load_from_state_dict(
                    from_bytes(to_bytes(accelerator.get_state_dict(source, form=form))), ours
                )
                assert_same(ours.state_dict(), oracle.state_dict(), path=info.name)
                assert_same(forward(ours), forward(oracle), path=info.name)
            count += 1
    return len(module_db), count


def state_is_freed_at_once():
    def scales(module, state, *args):
        state["weight"] = state["weight"] * 3

    accelerator, model = make_accelerator("single"), nn.Linear(2, 2)
    model.register_load_state_dict_pre_hook(scales)
    # The missing bias calls for dry runs, of which the one on placeholders ends in an error.
    state = {"weight": torch.ones(2, 2)}
    storage = weakref.ref(state["weight"].untyped_storage())
    gc.disable()
    try:
        with mock.patch("accelerate.state_dict.objects.model.plan._SMALL_BYTES", 0):
            accelerator.load_from_state_dict(state, model, strict=False)
        del state
        assert storage() is None
    finally:
        gc.enable()


def on_one_process():
    warnings.simplefilter("ignore")
    resumes_like_torch()
    module_versions()
    refusal_undoes_the_dry_run()
    state_is_freed_at_once()


class AdaptingTest(unittest.TestCase):
    def test_observers_lazy_modules_and_older_versions(self):
        launch(on_one_process, 1)

    @tiered(ENGINES, quick=["zero3"])
    def test_load_code_sees_whole_tensors(self, engine):
        launch(adapts, 2, engine)

    @tiered(["fsdp1", "zero2", "zero3"], quick=[])
    def test_unusual_hooks_on_partitioned_parameters(self, engine):
        launch(unusual_hooks, 2, engine)

    @tiered(ENGINES, quick=[])
    @require_peak_memory
    def test_hooks_on_the_root_take_bounded_memory(self, engine):
        # Where the weights are partitioned, the post-hook that reads them needs one whole copy of the model.
        whole_copy = 0 if engine in ("ddp", "fsdp2") else 192
        assert max(launch(bounded_memory, 2, engine)) < (128 + whole_copy) << 20

    @tiered(ENGINES, quick=["fsdp1"])
    @require_peak_memory
    def test_hooks_that_only_rename_need_no_copy_of_the_model(self, engine):
        assert max(launch(renames_in_bounded_memory, 2, engine)) < 128 << 20

    @tiered(["single", "fsdp2", "zero3"], quick=["single", "zero3"])
    def test_hook_that_calls_torchscript(self, engine):
        launch(scripted_hook, processes_for(engine), engine)

    @tiered(["ddp", "fsdp2", "fsdp1", "zero3"], quick=["zero3"])
    def test_large_modules_get_real_tensors_unless_their_hooks_only_rename(self, engine):
        launch(more_than_renaming, 2, engine)

    @tiered(["single", "fsdp2", "zero3"], quick=["single"])
    def test_run_on_placeholders_does_not_change_the_result(self, engine):
        launch(large_modules, processes_for(engine), engine)

    @tiered(["single", "fsdp2", "zero3"], quick=["single"])
    def test_hooks_that_reach_beyond_their_module(self, engine):
        launch(hooks_beyond_their_module, processes_for(engine), engine)

    def test_hooks_on_one_pipeline_stage(self):
        launch(one_stage_adapts, 2)

    @tiered(["zero2", "zero3"], quick=[])
    def test_hooks_do_not_round_restored_masters(self, engine):
        launch(hooks_spare_restored_masters, 2, engine)

    @slow
    def test_torchs_own_module_samples(self):
        kinds, samples = launch(module_samples, 1)[0]
        assert samples > kinds > 100
