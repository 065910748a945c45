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

import subprocess
import sys
from pathlib import Path

from accelerate.test_utils.testing import slow
from accelerate.utils import is_deepspeed_available


@slow
def test_benchmark_runs_on_a_tiny_model():
    script = Path(__file__).parents[2] / "benchmarks" / "state_dict" / "run.py"
    engines = ["fsdp2", "fsdp1", *["zero3"] * is_deepspeed_available()]
    options = ["--engines", *engines, "--models", "tiny", "--repeats", "1", "--simulate", "8"]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert "| FSDP2 | tiny |" in result.stdout and "Planning for a 70B Llama" in result.stdout
