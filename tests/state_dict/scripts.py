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
"""Runs a script of `examples/state_dict` inside a launched process."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import torch

from .harness import configure_process


EXAMPLES = Path(__file__).parents[2] / "examples" / "state_dict"


def run_script(script, engine, environment, args):
    configure_process(engine)
    os.environ.update(environment)
    torch.use_deterministic_algorithms(True)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [script, *args]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return output.getvalue()
