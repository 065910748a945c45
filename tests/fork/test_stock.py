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
"""Against the pinned release itself: what `import accelerate` costs, and what `get_state_dict(model)` returns."""

import ast
import json
import sys

import pytest
from state_dict.harness import ENGINES, NUM_GPUS, Job, assert_same, launch, make_accelerator, processes_for, tiered

import accelerate.accelerator
from accelerate.test_utils.testing import slow
from tools import tree
from tools.release import Release
from tools.workspace import write_files

from .checkout import run


@slow
def test_importing_loads_no_other_library_and_no_pipeline(tmp_path):
    write_files(tmp_path / "accelerate", Release.pinned().files())
    code = "import accelerate, json, sys; print(json.dumps(list(sys.modules)))"
    stock, fork = (
        set(json.loads(run(sys.executable, "-c", code, cwd=folder).splitlines()[-1]))
        for folder in (tmp_path, tree.PACKAGE.parent)
    )
    assert "accelerate.state_dict.api" in fork - stock
    assert all(name.startswith(("accelerate.state_dict", "accelerate.data_loader_state")) for name in fork - stock)
    assert "accelerate.state_dict.engines" not in fork


def compare_model_calls(engine, compile, source):
    namespace = dict(vars(accelerate.accelerator))
    exec(source, namespace)
    config = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}}
    job = Job(make_accelerator(engine, compile=compile, deepspeed=config))
    accelerator, model = job.accelerator, job.model
    for args, kwargs in [((model,), {}), ((), {"model": model}), ((model, False), {}), ((model,), {"unwrap": False})]:
        ours, stock = (
            accelerator.get_state_dict(*args, **kwargs),
            namespace["get_state_dict"](accelerator, *args, **kwargs),
        )
        assert type(ours) is type(stock) and list(ours or ()) == list(stock or ())
        assert ours or not accelerator.is_main_process
        assert_same(ours, stock)


@tiered([*((engine, False) for engine in ENGINES), ("ddp", True), ("fsdp2", True)], quick=[])
def test_model_call_returns_what_the_releases_method_returns(engine, compile):
    if engine.startswith("fsdp1") and not NUM_GPUS:
        pytest.skip("test requires a GPU")
    module = ast.parse(Release.pinned().files()["accelerator.py"])
    (method,) = [node for node in ast.walk(module) if getattr(node, "name", None) == "get_state_dict"]
    launch(compare_model_calls, processes_for(engine), engine, compile, ast.unparse(method))
