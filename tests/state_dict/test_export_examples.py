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
"""Runs the example that hands a sharded model's weights to something else."""

import re
import unittest

import pytest

from .harness import launch, launcher_environment, tiered
from .scripts import run_script


class ExportExamplesTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.folder = tmp_path

    @tiered(["fsdp2", "zero3"], quick=[])
    def test_the_generator_follows_the_trained_model(self, engine):
        environment = launcher_environment(engine, self.folder)
        output = launch(run_script, 2, "sync_generator.py", engine, environment, ["--steps=3"])[0]
        losses = re.findall(r"loss (\S+) generator (\S+)", output)
        assert len(set(losses)) == 3 and all(trained == generator for trained, generator in losses)
