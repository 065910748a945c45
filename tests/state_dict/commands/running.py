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
"""Runs `accelerate checkpoint` in the test's own process, which spares it the imports."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from accelerate.commands import accelerate_cli


STORED = Path(__file__).parents[1] / "format_v2"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def rows(self):
        """The lines of the output, with one space between the cells of a table."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


def checkpoint(*args, status=0):
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.object(sys, "argv", ["accelerate", "checkpoint", *map(str, args)]):
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exited:
            accelerate_cli.main()
    result = Result(exited.value.code, out.getvalue(), err.getvalue())
    assert result.status == status, result
    return result


def error_of(*args, status=2):
    """The one line that a failing command prints, after any warnings."""
    *warnings, line = checkpoint(*args, status=status).err.splitlines()
    assert line.startswith("error: ") and all(each.startswith("warning: ") for each in warnings)
    return line
