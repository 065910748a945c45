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
A pytest plugin, named in `pyproject.toml`, that lets each tier of the tests run without the other.

Accelerate's `@slow` only skips, and with `RUN_SLOW` it leaves no trace to select by. Here it also sets the mark `slow`:

    pytest                        the quick tier
    RUN_SLOW=1 pytest -m slow     the rest
    RUN_SLOW=1 pytest             both
"""

import pytest

from accelerate import test_utils
from accelerate.test_utils import testing


_skip_unless_run_slow = testing.slow


def _slow(test):
    if test is None:
        raise TypeError("Put `@slow` below `@parameterized.expand`. Above it, it reaches none of the cases.")
    # Given a lambda, a mark takes it for an argument, and what it returns would pass as a test without running.
    marked = pytest.mark.slow(_skip_unless_run_slow(test))
    if isinstance(marked, pytest.MarkDecorator):
        raise TypeError("`@slow` needs a named function or a class.")
    return marked


# On import, because pytest loads a plugin before any file that could import the decorator.
testing.slow = test_utils.slow = _slow


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: set by Accelerate's `@slow`")


def pytest_collection_modifyitems(config, items):
    if testing.parse_flag_from_env("RUN_SLOW"):
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    items[:] = [item for item in items if not item.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=slow)


def pytest_terminal_summary(terminalreporter):
    if not testing.parse_flag_from_env("RUN_SLOW"):
        terminalreporter.write_line("The slow tests were left out. `make test-slow` runs them.")
