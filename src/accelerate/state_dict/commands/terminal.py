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
import re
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
    """Print `rows` in columns, and an empty line. A terminal gets the first `limit`, and a pipe or a file all."""
    if not rows:
        return
    limit = limit if sys.stdout.isatty() else None
    cells = [[printable(cell) for cell in row] for row in (headers, *rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    if limit is not None and len(rows) > limit:
        say(f"... and {len(rows) - limit:,} more, which are printed if the output goes to a pipe or a file.")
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
    """A message of the library's, which was written for training scripts, as a command shows it."""
    text = " ".join(str(message).splitlines()).replace("`weights_only=False`", "`--trust-pickles`")
    # The first is advice for a job, and the second a page of torch's on how to call `torch.load`.
    return re.sub(r" To start afresh, [^.]*\.$| Weights only load failed\..*", "", text)


def error_line(error: Exception) -> str:
    return one_line(error if isinstance(error, (ValueError, OSError)) else f"{type(error).__name__}: {error}")


def warn(message: object, *_: object) -> None:
    say(f"warning: {one_line(message)}", sys.stderr)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # That module logs "nothing has been saved" for scripts that swallow the error. A command prints the error.
        if not record.name.endswith(".files.read"):
            warn(record.getMessage())


def exit_status_of(command: Callable[[], int]) -> int:
    """Run `command`, with one line for each warning and log message, and for its error if it fails."""
    logger, handler = logging.getLogger("accelerate"), _LogHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            return command()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would complain when it flushes the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        # An error that got past this would end Python with the status 1, which here means a finding.
        say(f"error: {error_line(error)}", sys.stderr)
        return FINDING if isinstance(error, DamagedCheckpointError) else FAILURE
    finally:
        logger.removeHandler(handler)
