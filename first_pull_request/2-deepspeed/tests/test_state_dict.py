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
"""Runs the same checks under ZeRO."""

# splice instead of: from accelerate.test_utils.testing import AccelerateTestCase
from accelerate.test_utils.testing import AccelerateTestCase, require_deepspeed


# splice nothing
def new_accelerator(**kwargs):
    # splice instead of: return Accelerator(**kwargs)
    accelerator = Accelerator(**kwargs)
    if accelerator.state.deepspeed_plugin is not None:
        # DeepSpeed would take this from a dataloader.
        accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 2
    return accelerator


# splice nothing
class DistributedStateDictTester:
    # splice below: self.launch(**options, fsdp_version=2

    @run_first
    @require_deepspeed
    @require_multi_device
    def test_deepspeed(self):
        for stage in (1, 2, 3):
            self.launch(use_deepspeed=True, zero_stage=stage)
