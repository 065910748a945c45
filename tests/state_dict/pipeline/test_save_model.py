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
"""`save_model` under FSDP and DeepSpeed. Each engine's own gather says what the files must hold."""

import json
import unittest

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from ..checks import trained
from ..harness import HostPeak, assert_same, launch, make_accelerator, require_peak_memory, tiered
from .models import Large


GATHERS = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}}
CASES = [
    *((engine, "bf16") for engine in ["fsdp2", "fsdp1", "fsdp1_flat", "zero2", "zero3"]),
    *((engine, "no") for engine in ["zero0", "zero3"]),
    *((engine, "compiled") for engine in ["fsdp2", "fsdp1"]),
]


def contents(folder):
    readers = {".json": lambda file: json.loads(file.read_text()), ".safetensors": load_file}
    return {file.name: dict(readers.get(file.suffix, torch.load)(file)) for file in sorted(folder.iterdir())}


def gathered(accelerator, model):
    if accelerator.distributed_type != "FSDP" or accelerator.is_fsdp2:
        # Like a copy from a GPU, this drops the padding, which would count towards the size of a file.
        state = accelerator.get_state_dict(model) or {}
        copies = {id(tensor): tensor.clone() for tensor in state.values()}
        return {name: copies[id(tensor)] for name, tensor in state.items()}
    # As Accelerate asks for it, but for the offloading, which crashes on CPU processes.
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=False)):
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def same_files(engine, variant, folder):
    options = {"compile": True} if variant == "compiled" else {"mixed_precision": variant}
    job = trained(engine, 0 if variant == "compiled" else 1, deepspeed=GATHERS, **options)
    accelerator = job.accelerator
    for safe in (True, False):
        ours, theirs = folder / f"ours_{safe}", folder / f"theirs_{safe}"
        for size in (300, 600, "1GB"):
            accelerator.save_model(job.model, ours, size, safe)
            state = gathered(accelerator, job.model)
            if accelerator.is_main_process:
                accelerator._write_model(theirs, size, safe, state)
            accelerator.wait_for_everyone()
            assert len(contents(ours)) > 2 or size == "1GB"
            assert_same(contents(ours), contents(theirs))
            accelerator.wait_for_everyone()


def where_the_engine_fails(engine, folder):
    job = trained(engine, 1)
    accelerator = job.accelerator
    expected = accelerator.get_state_dict(job.model, all_processes=True)
    if engine == "zero3":
        del expected["head.weight"]
    # ZeRO-3 has not been told to gather, and the bare model shows only slices.
    accelerator.save_model(accelerator.unwrap_model(job.model), folder / "bare")
    assert_same(load_file(folder / "bare" / "model.safetensors"), expected)

    (folder / "blocked" / "pytorch_model.bin").mkdir(parents=True, exist_ok=True)
    with pytest.raises(RuntimeError, match="pytorch_model.bin|Is a directory"):
        accelerator.save_model(job.model, folder / "blocked", safe_serialization=False)
    with pytest.raises(NotADirectoryError):
        accelerator.save_model(job.model, folder / "bare" / "model.safetensors" / "below")
    job.train(1)


def on_the_main_process_alone(engine, folder):
    job = trained(engine, 1)
    accelerator = job.accelerator
    model = job.model if engine == "zero2" else nn.Linear(2, 3)
    expected = accelerator.get_state_dict(model, form="full")
    if accelerator.is_main_process:
        accelerator.save_model(model, folder)
        assert_same(load_file(folder / "model.safetensors"), expected)
    job.train(1)


def peak(engine, folder):
    accelerator, model = make_accelerator(engine), Large()
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    meter = HostPeak()
    accelerator.save_model(model, folder, "20MB")
    return meter.rise()


class SaveModelTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.folder = tmp_path

    @tiered(CASES, quick=[("fsdp1", "bf16"), ("zero3", "bf16")])
    def test_writes_what_the_engine_gathers(self, engine, variant):
        launch(same_files, 2, engine, variant, self.folder)

    @tiered(["fsdp1", "zero3"], quick=[])
    def test_works_where_the_engine_fails_and_shares_errors(self, engine):
        launch(where_the_engine_fails, 2, engine, self.folder)

    @tiered(["zero2", "fsdp2"], quick=[])
    def test_whole_models_need_no_other_process(self, engine):
        launch(on_the_main_process_alone, 2, engine, self.folder)

    @tiered(["fsdp2", "zero2", "zero3"], quick=[])
    @require_peak_memory
    def test_memory_is_bounded(self, engine):
        assert max(launch(peak, 2, engine, self.folder)) < (128 + 40) << 20
