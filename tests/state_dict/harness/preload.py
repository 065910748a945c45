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
"""
Imported once by the server that forks the launched processes, to spare each of them about ten seconds.

Only a machine with no GPU uses this module: see `_start_server` in `processes.py`.
"""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
from pathlib import Path

from accelerate import state_dict
from accelerate.utils import is_deepspeed_available


LIBRARIES = [
    "bitsandbytes",
    "deepspeed",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "parameterized",
    "peft",
    "pytest",
    "torch._dynamo.backends.debugging",
    "torch.distributed.checkpoint.state_dict",
    "torchao.optim",
    "torchao.prototype.quantized_training",
    "transformers.integrations.deepspeed",
    "transformers.modeling_utils",
]


def _our_modules():
    """What the first get or load would import. The examples run them in interpreters that have imported nothing."""
    package = Path(state_dict.__file__).parent
    for path in sorted(package.rglob("[!_]*.py")):
        name = ".".join(path.relative_to(package.parents[1]).with_suffix("").parts)
        # Importing torch_xla patches torch, which would reach the tests of the other engines.
        if "xla" not in name:
            yield name


# Accelerate parses a library's metadata each time that it asks whether the library is installed, which under FSDP2 is
# for every parameter. That would be a quarter of a small job's time.
importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
importlib.metadata.version = functools.cache(importlib.metadata.version)

for name in [*LIBRARIES, *_our_modules()]:
    # The tests that need a missing library are skipped.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

if is_deepspeed_available():
    # The first access probes the machine.
    importlib.import_module("deepspeed.ops").__compatible_ops__

for name in {library.partition(".")[0] for library in LIBRARIES}:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        importlib.metadata.metadata(name), importlib.metadata.version(name)

# Otherwise each process's first garbage collection copies all of the above.
gc.freeze()
