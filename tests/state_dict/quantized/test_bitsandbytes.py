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
"""The 4-bit and 8-bit weights of bitsandbytes, and its optimizers where their state can be named."""

import unittest
from functools import partial

import torch

from accelerate.test_utils.testing import slow
from accelerate.utils import is_bnb_available

from ..checks import assert_raises_everywhere, on_main
from ..harness import (
    HostPeak,
    assert_same,
    launch,
    make_accelerator,
    processes_for,
    require_deepspeed,
    require_peak_memory,
    require_peft,
    temporary_folder,
    tiered,
)
from .jobs import Net, QuantizedJob, adamw_8bit, eight_bit, four_bit
from .resuming import check_resume


# An engine can only shard bytes that look like the other weights.
SHARDABLE = partial(four_bit, torch.float32)
MODELS = {"nf4": four_bit, "nf4_shardable": SHARDABLE, "int8": eight_bit, "plain": Net}


def resume(engine, models, folder):
    for name in models:
        optimizer = adamw_8bit if name == "plain" else torch.optim.AdamW
        job = check_resume(partial(QuantizedJob, engine, MODELS[name], optimizer), folder / name)
        torch.manual_seed(0)
        base = {key: value for key, value in MODELS[name]().state_dict().items() if key.startswith("base.")}
        for dtype in (None, torch.bfloat16) if name != "plain" else ():
            state = job.get(all_processes=True, dtype=dtype)["model"]
            assert_same({key: value for key, value in state.items() if key.startswith("base.")}, base)


def qlora():
    from peft import LoraConfig, get_peft_model

    model = SHARDABLE()
    model.is_loaded_in_4bit = True
    return get_peft_model(model, LoraConfig(r=2, target_modules=["base.0", "base.2"]))


def resume_qlora(folder):
    make_job = partial(QuantizedJob, "fsdp2", qlora)
    job = check_resume(make_job, folder)
    assert type(job.model.base[0]).__name__ == "Linear4bit"

    job, same_base = make_job(), make_job()
    job.train(range(2))
    state = job.get(all_processes=True, trainable_only=True)
    assert all("lora_" in key for key in state["model"])
    same_base.load(state, trainable_only=True)
    assert_same(same_base.train(range(2, 4)), job.train(range(2, 4)))


def bad_states(engine):
    job = QuantizedJob(engine, SHARDABLE)
    before = job.get(all_processes=True)["model"]
    other, settings = SHARDABLE().state_dict(), "base.0.weight.quant_state.bitsandbytes__nf4"
    load = partial(job.accelerator.load_from_state_dict, into=job.model, strict=False)

    def without(state, part):
        return {key: value for key, value in state.items() if part not in key}

    for state, message in [
        (without(other, ".weight."), "base.0.weight: .*other bytes for it without their scales"),
        (without(other, "0.weight.absmax"), "base.0.weight: .*cannot be loaded in part"),
        (SHARDABLE(quant_type="fp4").state_dict(), "cannot be loaded in part"),
        (SHARDABLE(compress_statistics=False).state_dict(), "cannot be loaded in part"),
        ({**other, "base.0.weight": other["base.0.weight"].bfloat16()}, "base.0.weight: is quantized here"),
        ({**other, "base.0.weight.quant_map": other["base.0.weight.quant_map"].half()}, "quant_map: has shape"),
        ({**other, settings: other[settings][:-1]}, "is damaged"),
        ({**other, settings: other[settings.replace("0", "2")]}, "has the settings"),
    ]:
        assert_raises_everywhere(ValueError, message, load, on_main(job.accelerator, state))
    assert_same(job.get(all_processes=True)["model"], before)

    # Earlier releases left the scales out under FSDP2. Such a state fits the base that it was taken from.
    job.train(range(1))
    load(without(before, ".weight."), strict=True)
    assert_same(job.get(all_processes=True)["model"], before)

    loose = torch.nn.ParameterDict({"experts": four_bit().base[0].weight})
    get = partial(job.accelerator.get_state_dict, form="full")
    assert_raises_everywhere(TypeError, "experts: .*its scales have no key", get, loose)


def optimizer_state_is_held_once():
    from bitsandbytes.optim import AdamW

    def build():
        accelerator, model = make_accelerator("single"), torch.nn.Linear(3072, 3072, bias=False)
        return accelerator, *accelerator.prepare(model, AdamW(model.parameters()))

    accelerator, model, optimizer = build()
    accelerator.backward(model.weight.square().sum())
    optimizer.step()
    state, size = accelerator.get_state_dict(optimizer), 2 * model.weight.nbytes
    accelerator, model, optimizer = build()
    # The first load makes the slots, and the second overwrites them.
    for needed in (size, 0):
        peak = HostPeak()
        accelerator.load_from_state_dict(state, optimizer)
        assert peak.rise() < needed + size / 3
        assert_same(accelerator.get_state_dict(optimizer), state)


@unittest.skipUnless(is_bnb_available(), "test requires bitsandbytes")
class BitsAndBytesTest(unittest.TestCase):
    def setUp(self):
        self.folder = temporary_folder(self)

    @tiered(["single", "ddp", "fsdp2"], quick=["fsdp2"])
    def test_resume(self, engine):
        models = ["nf4_shardable"] if engine == "fsdp2" else ["nf4", "int8", "plain"]
        launch(resume, processes_for(engine), engine, models, self.folder)

    @require_peak_memory
    def test_optimizer_state_is_held_once(self):
        launch(optimizer_state_is_held_once, 1)

    @slow
    @require_peft
    def test_qlora(self):
        launch(resume_qlora, 2, self.folder)

    @slow
    def test_fsdp1(self):
        launch(resume, 2, "fsdp1", ["nf4_shardable"], self.folder)

    @slow
    @require_deepspeed
    def test_zero3(self):
        launch(resume, 2, "zero3", ["nf4_shardable"], self.folder)

    @tiered(["single", "fsdp2"], quick=[])
    def test_weights_load_with_their_scales_or_not_at_all(self, engine):
        launch(bad_states, processes_for(engine), engine)
