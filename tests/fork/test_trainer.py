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

import json
import sys
from pathlib import Path

from accelerate.test_utils.testing import slow
from tools import tree
from tools.release import Release
from tools.workspace import write_files

from .checkout import contents, run


def train(folder, package):
    folder.mkdir()
    script = Path(__file__).with_name("train_with_trainer.py")
    run(sys.executable, script, cwd=folder, PYTHONPATH=package.parent, OMP_NUM_THREADS=1)
    result = json.loads((folder / "result.json").read_text())
    assert Path(result["accelerate"]).parent == package
    return result["losses"]


@slow
def test_trainer_trains_saves_and_resumes_as_on_stock(tmp_path):
    write_files(tmp_path / "release/accelerate", Release.pinned().files())
    stock = train(tmp_path / "stock", tmp_path / "release/accelerate")
    fork = train(tmp_path / "fork", tree.PACKAGE)

    assert len(stock["resumed"]) == 9
    assert fork == stock
    for checkpoint in ("whole/checkpoint-4", "whole/checkpoint-9", "resumed/checkpoint-9"):
        expected, saved = contents(tmp_path / "stock" / checkpoint), contents(tmp_path / "fork" / checkpoint)
        assert saved.keys() == expected.keys()
        for name in ("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
            assert saved[name] == expected[name], f"{checkpoint}/{name} differs"
