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
"""Reads `patches/series.toml`, and gives our files as they are after any of its steps."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from string import Template

import tomllib

from . import ForkError, passages
from .passages import Passage
from .tree import PATCHES


# A later step may add only imports and rows of tables to these.
OUR_SOURCE = ("src/accelerate/state_dict/", "src/accelerate/data_loader_state/")


@dataclass(eq=False)
class Step:
    name: str
    message: str
    # For a follow-up, which can be left out: the other follow-ups that it builds on.
    needs: list[str] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    # What it adds to the files of other steps.
    adds: dict[str, list[Passage]] = field(default_factory=dict)


def read_steps(files: dict[str, bytes]) -> list[Step]:
    """Each of `files` goes to the last step that has a pattern for it."""
    plan = tomllib.loads((PATCHES / "series.toml").read_text(encoding="utf-8"))

    def expand(path: str) -> str:
        return Template(path).substitute(plan.get("paths", {}))

    steps: list[Step] = []
    owners: dict[str, Step] = {}
    for entry in plan["step"]:
        step = Step(entry["name"], entry["message"], entry.get("needs"))
        if unknown := set(step.needs or ()) - {earlier.name for earlier in steps}:
            raise ForkError(f"The step {step.name} needs {', '.join(sorted(unknown))}, which is no earlier step.")
        steps.append(step)
        for pattern in map(expand, entry.get("files", ())):
            matches = [name for name in files if fnmatch(name, pattern)]
            if not matches:
                raise ForkError(f"patches/series.toml names {pattern}, which is none of our files.")
            owners.update(dict.fromkeys(matches, step))
        for path, selectors in entry.get("adds", {}).items():
            if (name := expand(path)) not in files:
                raise ForkError(f"patches/series.toml names {name}, which is none of our files.")
            text = files[name].decode()
            step.adds[name] = [passage for selector in selectors for passage in passages.find(name, text, selector)]
            if name.startswith(OUR_SOURCE):
                passages.require_table_lines(name, text, step.adds[name])
    if unassigned := [name for name in files if name not in owners]:
        raise ForkError(f"No step of patches/series.toml takes {', '.join(unassigned)}. Add each to a step's `files`.")
    for name, step in owners.items():
        step.files[name] = files[name]
    return steps


def taken(steps: list[Step], leave: Collection[str]) -> list[Step]:
    """`steps` without the follow-ups in `leave`, and without those that need them."""
    follow_ups = [step.name for step in steps if step.needs is not None]
    if unknown := [name for name in leave if name not in follow_ups]:
        raise ForkError(f"{', '.join(unknown)} cannot be left out. The follow-ups are {', '.join(follow_ups)}.")
    left = set(leave)
    for step in steps:
        if left.intersection(step.needs or ()):
            left.add(step.name)
    return [step for step in steps if step.name not in left]


def files_after(applied: Collection[Step], steps: list[Step]) -> Iterator[tuple[str, bytes]]:
    for name, content in (item for step in applied for item in step.files.items()):
        later = [passage for step in steps if step not in applied for passage in step.adds.get(name, ())]
        yield name, passages.without(content.decode(), later).encode() if later else content
