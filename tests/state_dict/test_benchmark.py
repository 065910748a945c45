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
"""The benchmark runs, and its peers agree with us. No time is asserted."""

import shutil
import subprocess
import sys
from pathlib import Path

import accelerate
from accelerate.test_utils.testing import slow
from accelerate.utils import is_deepspeed_available


@slow
def test_benchmark_runs_on_a_tiny_model(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "state_dict" / "run.py"
    engines = {"fsdp2": "FSDP2", "zero3": "ZeRO-3"} if is_deepspeed_available() else {"fsdp2": "FSDP2"}
    # Any archive with the package in it can stand for the release.
    stock = shutil.make_archive(tmp_path / "stock", "zip", Path(accelerate.__file__).parents[1], "accelerate")
    options = ["--stock", stock, "--engines", *engines, "--models", "tiny", "--repeats", "1"]
    options += ["--work", *"whole local fresh files snapshot growth bystanders checkpointer".split()]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    # Whole tensors, files, snapshots and the `Checkpointer` each have a row for each engine. Only ZeRO has every cell.
    for label in engines.values():
        rows = [line for line in result.stdout.splitlines() if line.startswith(f"| {label} | tiny |")]
        assert len(rows) == 4 and "".join(rows).count(" – ") == (3 if label == "FSDP2" else 0), result.stdout
    assert "Time for 10x the blocks" in result.stdout and "| `import accelerate`" in result.stdout
