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
"""Every test is in exactly one tier, however it is marked."""

import re
import sys

from accelerate.test_utils.testing import slow
from tools import ROOT, tree

from .checkout import run


TESTS = """
import unittest

import pytest
from parameterized import parameterized
from state_dict.harness import tiered

from accelerate.test_utils.testing import slow

def test_quick(): pass

@slow
def test_function(tmp_path): pass

@slow
@pytest.mark.parametrize("case", ["a"])
def test_parameters(case): pass

@slow
class Whole(unittest.TestCase):
    def test_in_class(self): pass

class Mixed(unittest.TestCase):
    @slow
    def test_method(self): pass

    @parameterized.expand(["a"])
    @slow
    def test_expanded(self, case): pass

    @tiered(["a", "b"], quick=["b"])
    def test_tiered(self, case): pass
"""
QUICK = {"test_quick", "test_tiered_1_b"}
SLOW = {"test_function", "test_parameters[a]", "test_in_class", "test_method", "test_expanded_0_a", "test_tiered_0_a"}


@slow
def test_the_tiers_share_no_test_and_lose_none(tmp_path):
    (tmp_path / "test_marked.py").write_text(TESTS)

    def outcomes(*options, **environment):
        command = [sys.executable, "-m", "pytest", "-v", "-c", ROOT / "pyproject.toml", "test_marked.py", *options]
        output = run(*command, cwd=tmp_path, PYTHONPATH=tree.PACKAGE.parent, **environment)
        return dict(re.findall(r"::(test_\S+) .*?(PASSED|SKIPPED)", output))

    assert outcomes(RUN_SLOW=0) == dict.fromkeys(QUICK, "PASSED")
    assert outcomes("-m", "slow", RUN_SLOW=1) == dict.fromkeys(SLOW, "PASSED")
