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
Real engines in real processes, with the same test bodies on GPUs and CPUs.

    from .harness import ENGINES, Job, launch, make_accelerator, processes_for, tiered

    def train(engine):  # at module level: it runs in every launched process
        job = Job(make_accelerator(engine))
        losses = job.train(3)
        return losses, job.accelerator.get_state_dict(job.targets)

    class MyTest(unittest.TestCase):
        @tiered(ENGINES, quick=["fsdp2"])
        def test_something(self, engine):
            losses, state = launch(train, processes_for(engine), engine)[0]

`processes` starts the processes, `engines` builds the `Accelerator`, `job` has the standard job and its plain torch
oracle, `compare` compares nested states, `folders` changes shared files between barriers, `memory` reads the peak,
`tiers` says which cases are slow, and `emulated` is the device that `@on_accelerator` gives a test on a machine with no
GPU. The other `require_*` decorators are those of `accelerate.test_utils.testing`.
"""

from accelerate.test_utils.testing import require_deepspeed, require_peft, require_transformers

from .compare import ROUNDING, assert_same
from .engines import (
    ENGINES,
    FORMS,
    ZERO_ENGINES,
    assert_sharded,
    configure_process,
    launcher_environment,
    make_accelerator,
    processes_for,
)
from .folders import change_files, temporary_folder
from .job import Job, Model, PlainJob, global_batch
from .memory import AnonymousPeak, HostPeak, require_peak_memory
from .processes import (
    CAN_EMULATE,
    NUM_GPUS,
    launch,
    launch_outcomes,
    on_accelerator,
    on_emulated_device,
    reserved_port,
    seed_generators,
)
from .tiers import tiered
