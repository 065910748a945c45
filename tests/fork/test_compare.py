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

import pytest

from .checkout import Checkout


pytestmark = pytest.mark.slow


TESTS = """
from accelerate import VALUE

def test_value():
    assert VALUE == 1

def test_broken_on_stock_too():
    assert VALUE is None
"""


@pytest.fixture
def fork(tmp_path):
    return Checkout.toy(tmp_path, {"__init__.py": "VALUE = 1\n"}, {"pyproject.toml": "", "tests/test_toy.py": TESTS})


def test_a_failure_on_both_sides_is_no_difference(fork):
    fork.edit("__init__.py", "VALUE = 1\nOURS = 2\n")
    output = fork.tools("compare", "tests")
    assert "fork: 1 passed, 1 failed" in output
    assert "No difference in 2 tests" in output


def test_a_changed_outcome_is_named(fork):
    fork.edit("__init__.py", "VALUE = 2\n")
    assert "test_value: passed on stock, failed on the fork" in fork.tools("compare", "tests", fails=True)


def test_a_fork_that_does_not_import_is_a_difference(fork):
    fork.edit("__init__.py", "import a_missing_module\n")
    assert "test_value: passed on stock, absent on the fork" in fork.tools("compare", "tests", fails=True)


def test_a_run_in_which_nothing_passes_is_no_evidence(fork):
    assert "No test passed" in fork.tools("compare", "--", "tests", "-k", "broken", fails=True)
