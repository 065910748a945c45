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
"""Other releases of DeepSpeed than the newest. These tests are also run with the oldest one installed."""

import os
import unittest

from accelerate.test_utils.testing import slow

from ...files.other_tools import Case, assert_opens, resume, write
from ...harness import launch, require_deepspeed, temporary_folder
from ...resuming import assert_resumes
from .setups import SETUPS, assert_engine_refused, compare_in_fp32


def resume_on_each_wrapper():
    # DeepSpeed's launcher sets this. Without it, 0.15.4 runs `numactl` to count a CPU's devices.
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
    for name in ("zero0_fp16", "zero1_fp32_gradients", "zero2_fp16", "zero3_bf16"):
        assert_resumes(SETUPS[name].job)
    for name in ("zero2", "zero3"):
        compare_in_fp32(SETUPS[name])


def write_each_layout(cases, folder):
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
    write(cases, folder)


def refusals():
    import deepspeed

    job = SETUPS["zero2"].job()
    engine = job.model
    if hasattr(type(engine), "is_deepcompile_enabled"):
        # Starting DeepCompile needs CUDA. This is what it leaves on an engine of 0.16.9 or 0.17.6.
        vars(engine).pop("_deepcompile_active", None)
        engine._config.compile_config.deepcompile = engine._is_compiled = True
        assert_engine_refused(job.accelerator, engine, job.optimizer, "DeepCompile is not supported")
    deepspeed.__version__ = "0.15.3"
    assert_engine_refused(job.accelerator, engine, job.optimizer, "DeepSpeed 0.15.3 is too old.* from 0.15.4 on")


@require_deepspeed
class ReleasesTest(unittest.TestCase):
    @slow
    def test_resume(self):
        launch(resume_on_each_wrapper, 2)

    @slow
    def test_its_folders_open(self):
        folder = temporary_folder(self)
        setups = ("zero0_fp16", "zero1_fp32_gradients", "zero2_round_robin", "zero2_fp16", "zero3", "zero3_bf16")
        cases = [Case(name, "fsdp2") for name in setups]
        launch(write_each_layout, 2, cases, folder)
        for case in cases:
            assert_opens(case, folder)
        launch(resume, 3, cases, folder)

    def test_refusals(self):
        launch(refusals, 2)
