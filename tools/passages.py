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
Finds what a step of the series adds to a file that an earlier step has brought. The step names each passage:

    "StagesGet"                     every line that has this text, with the comment above it
    "def iter_state_dict"           a function or a method
    "## Streams"                    in a page: the section under this heading
    "| FSDP2 |"                     in a page: each table row, list item or paragraph that has this text
    { from = "...", to = "..." }    a run of lines. Until the step, `was` stands in their place, if it is given.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import ForkError, pages


Selector = str | dict[str, str]
# An import, a row of a table, a comment, a constant, or an item of a list in a docstring.
_TABLE_LINE = re.compile(r"from \S+ import .*|\s*(.*,|#.*|- .*)|[A-Z_]+ = .*")


class Passage(NamedTuple):
    lines: range
    was: str = ""


def find(name: str, text: str, selector: Selector) -> list[Passage]:
    lines = text.splitlines()
    if isinstance(selector, dict):
        found = [Passage(run, selector.get("was", "")) for run in _runs(lines, selector["from"], selector["to"])]
    elif name.endswith(".md"):
        found = list(map(Passage, _sections(text, selector) if selector.startswith("#") else _blocks(lines, selector)))
    else:
        found = list(
            map(Passage, _functions(text, selector) if selector.startswith("def ") else _rows(lines, selector))
        )
    if not found:
        raise ForkError(f"patches/series.toml names {selector!r}, which {name} does not have.")
    return found


def require_table_lines(name: str, text: str, passages: Iterable[Passage]) -> None:
    lines = text.splitlines()
    for line in (lines[i] for passage in passages for i in passage.lines):
        if not _TABLE_LINE.fullmatch(line):
            raise ForkError(
                f"A step may add only imports and rows of tables to {name}, and not `{line.strip()}`. Move that code to "
                "a file of the step's own."
            )


def without(text: str, passages: Iterable[Passage]) -> str:
    lines = text.splitlines(keepends=True)
    for passage in passages:
        lines[passage.lines.start : passage.lines.stop] = [passage.was, *[""] * (len(passage.lines) - 1)]
    return "".join(lines)


def _runs(lines: list[str], first: str, last: str) -> Iterator[range]:
    for start in (i for i, line in enumerate(lines) if first in line):
        if (end := next((i for i in range(start, len(lines)) if last in lines[i]), None)) is not None:
            yield range(start, end + 1)


def _rows(lines: list[str], text: str) -> Iterator[range]:
    for i in (i for i, line in enumerate(lines) if text in line):
        start = i
        while start and lines[start - 1].lstrip().startswith("#"):
            start -= 1
        yield range(start, i + 1)


def _functions(text: str, selector: str) -> Iterator[range]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and f"def {node.name}" == selector:
            start = min((each.lineno for each in node.decorator_list), default=node.lineno) - 1
            yield _with_blanks_above(text.splitlines(), start, node.end_lineno or 0)


def _sections(text: str, heading: str) -> Iterator[range]:
    if span := pages.span(text, heading.lstrip("# ")):
        start, end = (text.count("\n", 0, position) for position in (span[0], len(text[: span[1]].rstrip())))
        yield _with_blanks_above(text.splitlines(), start, end + 1)


def _blocks(lines: list[str], text: str) -> Iterator[range]:
    def starts_block(i: int) -> bool:
        return i == len(lines) or not (lines[i] and lines[i - 1]) or lines[i].startswith(("|", "- "))

    for i in (i for i, line in enumerate(lines) if text in line):
        start = next(j for j in range(i, -1, -1) if j == 0 or starts_block(j))
        end = next(j for j in range(i + 1, len(lines) + 1) if starts_block(j))
        is_paragraph = not lines[start].startswith(("|", "- "))
        yield _with_blanks_above(lines, start, end) if is_paragraph else range(start, end)


def _with_blanks_above(lines: list[str], start: int, end: int) -> range:
    while start and not lines[start - 1]:
        start -= 1
    return range(start, end)
