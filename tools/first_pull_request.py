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
Splices the modules in `first_pull_request/` into the release, which gives the hand-written patches for upstream.

Each folder there is one commit, with its `message.txt` and its files at their paths in Accelerate's repository. A file
that Accelerate does not have is added as it is. Any other holds only our lines, under comments that say where they go:

    # splice above: TEXT          TEXT is how a line of the target begins, apart from its indentation.
    # splice below: TEXT          The search starts where the last splice ended.
    # splice instead of: TEXT
    # splice at the end
    # splice nothing              What follows only makes the file valid Python, as does what precedes the first comment.
"""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import ROOT, ForkError
from .release import Release
from .workspace import BUILD, commit_all, emptied, our_files, scratch_git, start_repository, write_files


SOURCE = ROOT / "first_pull_request"
OUTPUT = BUILD / "first-pull-request"
TEST_FILE = "tests/test_state_dict.py"
_MARKER = re.compile(r"^ *# splice (.+?)(?:: (.+))?\n", re.MULTILINE)


class Commit(NamedTuple):
    message: str
    # Every file that this commit or an earlier one has added or changed, by its path in Accelerate's repository.
    files: dict[str, bytes]


def commits(release: Release) -> list[Commit]:
    """The commits of the first pull request, in order."""
    base, found = release.source_tree(), []
    files: dict[str, bytes] = {}
    for message in sorted(SOURCE.glob("*/message.txt")):
        for name, content in our_files(str(message.parent)).items():
            path = (ROOT / name).relative_to(message.parent).as_posix()
            if path != message.name:
                target = files.get(path, base.get(path))
                files[path] = content if target is None else splice(target.decode(), content.decode(), name).encode()
        found.append(Commit(message.read_text(encoding="utf-8"), dict(files)))
    return found


def splice(target: str, ours: str, name: str) -> str:
    """`target` with the lines of `ours`, which is the file `name`."""
    lines, position = target.splitlines(keepends=True), 0
    parts = _MARKER.split(ours)
    for place, anchor, text in zip(parts[1::3], parts[2::3], parts[3::3]):
        if place == "nothing":
            continue
        added = (text.rstrip() + "\n").splitlines(keepends=True)
        if place == "at the end":
            lines += ["\n", "\n", *added]
            continue
        if place not in ("above", "below", "instead of") or anchor is None:
            raise ForkError(f"{name}: `# splice {place}` is none of the comments in tools/first_pull_request.py.")
        index = next((i for i in range(position, len(lines)) if lines[i].lstrip().startswith(anchor)), None)
        if index is None:
            raise ForkError(f"{name}: no line after the last splice begins with {anchor!r}.")
        if place == "above":
            # A new function or paragraph is set off from the next one as that was from the one before.
            added.extend(itertools.takewhile(str.isspace, reversed(lines[:index])))
        start = index + 1 if place == "below" else index
        lines[start : start + 1 if place == "instead of" else start] = added
        position = start + len(added)
    return "".join(lines)


def write_patches(release: Release) -> list[Path]:
    """Writes a patch for each commit, and leaves the release with those commits in `OUTPUT / "tree"`."""
    folder = emptied(OUTPUT) / "tree"
    start_repository(folder, release.source_tree(), release)
    for commit in commits(release):
        write_files(folder, commit.files)
        commit_all(folder, commit.message)
    scratch_git(folder, "format-patch", "--quiet", "--no-signature", f"-o{OUTPUT}", "release")
    return sorted(OUTPUT.glob("*.patch"))


def run_checks(release: Release, pytest_arguments: Sequence[str]) -> None:
    """Applies the patches to the release. Each must pass Accelerate's `make quality`, and its own tests."""
    patches, folder = write_patches(release), OUTPUT / "applied"
    start_repository(folder, release.source_tree(), release)
    for patch in patches:
        scratch_git(folder, "am", "--quiet", "--whitespace=error", str(patch))
        _run(folder, "ruff", "check", "--no-cache", ".")
        _run(folder, "ruff", "format", "--no-cache", "--diff", ".")
        _run(folder, "pytest", "--config-file=pyproject.toml", "-rs", TEST_FILE, *pytest_arguments)


def _run(folder: Path, *command: str) -> None:
    environment = {**os.environ, "PYTHONPATH": str(folder / "src")}
    if subprocess.run([sys.executable, "-m", *command], cwd=folder, env=environment).returncode:
        raise ForkError(f"`{' '.join(command)}` fails in {folder}, which is the release with the patches applied.")
