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
"""What a program pays that never calls either method. Each function gives seconds in all, and our share."""

import re
import subprocess
import sys
import tempfile
import timeit

import torch
from torch.utils.data import DataLoader, TensorDataset

from accelerate.data_loader import prepare_data_loader
from accelerate.data_loader_state import rng as dataloader_rng


def import_share() -> tuple[float, float]:
    # The first run fills the bytecode cache, as installing does.
    with tempfile.TemporaryDirectory() as cache:
        code = "import sys; sys.dont_write_bytecode = False; import accelerate"
        command = [sys.executable, "-X", "importtime", "-X", f"pycache_prefix={cache}", "-c", code]
        log = [subprocess.run(command, capture_output=True, text=True, check=True).stderr for _ in range(2)][-1]
    modules = re.findall(r"(\d+) \|\s+(\d+) \|\s+(\S+)", log)
    total = next(int(cumulative) for _, cumulative, name in modules if name == "accelerate")
    ours = ("accelerate.state_dict", "accelerate.data_loader_state")
    return total / 1e6, sum(int(own) for own, _, name in modules if name.startswith(ours)) / 1e6


def batch_costs() -> tuple[float, float]:
    """Our share is the reading of the global generators, which is nearly all that tracking does for a batch."""
    loader = prepare_data_loader(DataLoader(TensorDataset(torch.zeros(8000, 4)), batch_size=4), torch.device("cpu"))
    read_generators, _ = dataloader_rng.watch(loader.base_dataloader)  # type: ignore[attr-defined]
    epoch = min(timeit.repeat(lambda: sum(1 for _ in loader), number=1, repeat=5))
    return epoch / len(loader), min(timeit.repeat(read_generators, number=1000)) / 1000
