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
"""Imported once by the server that forks the launched processes, to spare each of them about ten seconds."""

import contextlib
import gc
import importlib
from pathlib import Path

from accelerate import state_dict
from accelerate.utils import is_deepspeed_available

from .processes import NUM_GPUS


MODULES = [
    "parameterized",
    "pytest",
    "torch._dynamo.backends.debugging",
    "torch.distributed.checkpoint.state_dict",
    "transformers.modeling_utils",
    "transformers.integrations.deepspeed",
]
# Importing these can initialize CUDA, which a forked process could then not use.
if not NUM_GPUS:
    MODULES += [
        "bitsandbytes",
        "torchao.optim",
        "torchao.prototype.quantized_training",
        "peft",
        "deepspeed",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ]
    # The first get or load imports these. The examples run them in interpreters that have not.
    package = Path(state_dict.__file__).parent
    ours = [".".join(path.relative_to(package.parents[1]).with_suffix("").parts) for path in package.rglob("[!_]*.py")]
    # Importing torch_xla patches torch, which would reach the tests of the other engines.
    MODULES += sorted(name for name in ours if "xla" not in name)

for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

if not NUM_GPUS and is_deepspeed_available():
    # The first access probes the machine.
    importlib.import_module("deepspeed.ops").__compatible_ops__

# Otherwise each process's first garbage collection copies all of the above.
gc.freeze()
