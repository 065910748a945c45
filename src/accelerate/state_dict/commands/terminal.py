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
All that the commands print, and their exit status.

Keys, values and file names come from a checkpoint that anyone may have written, and a terminal obeys the control
characters in what it is sent. So every line goes through `say`, which shows such characters as escapes.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TextIO

from ..errors import DamagedCheckpointError


# As in `cmp` and `diff`, a script can tell a finding from a command that did not get as far as an answer.
SUCCESS, FINDING, FAILURE = 0, 1, 2
# What a shell reports for a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str = "", file: TextIO | None = None) -> None:
    print(printable(line), file=file, flush=True)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], limit: int | None = None) -> None:
    """Print the first `limit` of `rows` in columns, and an empty line. With no rows, print nothing."""
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (headers, *rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    if limit is not None and len(rows) > limit:
        say(f"... and {len(rows) - limit:,} more")
    say()


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def in_units(size: float) -> str:
    """A number of bytes, in the decimal units that `--max-shard-size` takes."""
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if size < 999.5:
            break
        size /= 1000
    else:
        unit = "PB"
    return f"{size:.3g} {unit}"


def abridged(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def one_line(message: object) -> str:
    """A message of the library's, which was written for Python programs, as a command shows it."""
    return " ".join(str(message).splitlines()).replace("`weights_only=False`", "`--trust-pickles`")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warnings.warn(record.getMessage())


def exit_status_of(command: Callable[[], int]) -> int:
    """Run `command`. If it fails, print its error as one line. Otherwise print a line for each of its warnings."""
    # The readers log some warnings, which Python would print as they are.
    logger, handler = logging.getLogger("accelerate"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            status = command()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would complain when it flushes the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        # An error that got past this would end Python with the status 1, which here means a finding.
        is_worded = isinstance(error, (ValueError, OSError))
        say(f"error: {one_line(error if is_worded else f'{type(error).__name__}: {error}')}", sys.stderr)
        return FINDING if isinstance(error, DamagedCheckpointError) else FAILURE
    finally:
        logger.removeHandler(handler)
    for message in dict.fromkeys(one_line(each.message) for each in caught):
        say(f"warning: {message}", sys.stderr)
    return status
