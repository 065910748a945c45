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
Launches processes in which Accelerate runs on XLA's CPU device.

Accelerate decides on import whether it uses XLA, and the harness's server has it off. So these launches go through a
second launcher, with a server of its own.
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from accelerate import Accelerator, DistributedType
from accelerate.utils import patch_environment

from .processes import launch


def launch_xla(fn, *args, processes=1, environment=None, **kwargs):
    """Like `launch`, with the variables of `environment` set before XLA starts."""
    variables = {"USE_TORCH_XLA": "1", "PJRT_DEVICE": "CPU", **(environment or {})}
    return _launcher().submit(_launch, variables, fn, processes, args, kwargs).result()


@functools.cache
def _launcher():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _launch(variables, fn, processes, args, kwargs):
    with patch_environment(**variables):
        return launch(fn, processes, *args, **kwargs)


def on_xla(fn, *args, **kwargs):
    return launch_xla(fn, *args, **kwargs)[0]


def xla_accelerator(**options):
    accelerator = Accelerator(**options)
    assert accelerator.distributed_type == DistributedType.XLA and accelerator.device.type == "xla"
    return accelerator
