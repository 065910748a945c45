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
"""Turns the fork into ordinary patches for `git am`, one for each step of `patches/series.toml`."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path

from . import ROOT, ForkError, pages
from .release import Release
from .steps import Step, files_after, read_steps, taken
from .tree import PATCHES
from .workspace import BUILD, emptied, fork_files, git, scratch_git, write_files


OUTPUT = BUILD / "series"
# The release with one commit for each step on top of the tag `release`.
TREE = OUTPUT / "tree"
TOCTREE = "docs/source/_toctree.yml"
# The columns of the cover letter's table, with the folders that each counts.
_SIZES = {"Source": ("src/",), "Tests": ("tests/",), "Docs and scripts": ("docs/", "examples/", "benchmarks/")}


def write_patches(release: Release, checkout: Path | None = None, leave: Collection[str] = ()) -> list[Step]:
    """`checkout` is a clone of Accelerate, for the docs' table of contents, which the sdist lacks."""
    base, files = release.source_tree(), fork_files(release)
    if replaced := [name for name in files if name in {*base, TOCTREE} and not name.startswith("src/")]:
        raise ForkError(f"These would replace files of Accelerate's: {', '.join(replaced)}.")
    if checkout:
        base[TOCTREE] = (checkout / TOCTREE).read_bytes()
    steps = read_steps(files)
    chosen = taken(steps, leave)

    emptied(OUTPUT)
    _start(TREE, base, release)
    for count, step in enumerate(chosen, 1):
        present = dict(files_after(chosen[:count], steps))
        if checkout:
            present[TOCTREE] = pages.add_to_toctree(base[TOCTREE].decode(), present).encode()
        write_files(TREE, present)
        _commit(TREE, step.message)
    scratch_git(TREE, "format-patch", "--quiet", "--numbered", "--no-signature", f"-o{OUTPUT}", "release")
    return chosen


def run_tests(release: Release, pytest_arguments: Sequence[str], first: int, xla_python: str) -> None:
    """Applies the patches to the release in turn. After each, runs the test files that it has added or changed."""
    folder, failed = emptied(OUTPUT / "applied"), []
    _start(folder, release.source_tree(), release)
    for number, patch in enumerate(sorted(OUTPUT.glob("*.patch")), 1):
        scratch_git(folder, "am", "--quiet", "--whitespace=error", str(patch))
        if number < first:
            continue
        changed = scratch_git(folder, "diff", "--name-only", "HEAD~").split()
        tests = [name for name in changed if fnmatch(name, "tests/*/test_*.py")]
        print(f"\n{patch.name}", flush=True)
        by_python = defaultdict(list)
        for name in tests:
            by_python[xla_python if "xla" in name else sys.executable].append(name)
        environment = {**os.environ, "PYTHONPATH": str(folder / "src")}
        pytest = ["-m", "pytest", "-c", "pyproject.toml", "-q", *pytest_arguments]
        runs = [
            subprocess.run([python, *pytest, *names], cwd=folder, env=environment)
            for python, names in by_python.items()
        ]
        if not runs or any(run.returncode for run in runs):
            failed.append(patch.name)
    if failed:
        raise ForkError(f"These patches have no tests, or fail them: {', '.join(failed)}.")


def edits() -> str:
    """The size of the edits to files that Accelerate already has."""
    return scratch_git(TREE, "diff", "--stat=100", "--diff-filter=M", "release", "HEAD").rstrip()


def write_cover_letter(release: Release, steps: list[Step]) -> None:
    values = {
        "version": release.version,
        "patches": _table(steps),
        "edits": edits(),
    }

    def fill(match: re.Match[str]) -> str:
        page, _, title = match[1].partition("#")
        return pages.section(page, title) if title else values[match[1]]

    letter = re.sub(r"\{\{ (.+?) \}\}", fill, (PATCHES / "cover-letter.md").read_text(encoding="utf-8"))
    (OUTPUT / "cover-letter.md").write_text(letter, encoding="utf-8")


def _table(steps: list[Step]) -> str:
    """Each patch, with the lines that it adds and the follow-ups that it builds on."""
    numbers = {step.name: str(number) for number, step in enumerate(steps, 1)}
    rows = [["", "Patch", *_SIZES, "Follow-up"], ["---"] * (len(_SIZES) + 3)]
    for step, commit in zip(steps, scratch_git(TREE, "rev-list", "--reverse", "release..").split()):
        changes = [
            line.split("\t") for line in scratch_git(TREE, "show", "--numstat", "--format=", commit).splitlines()
        ]
        sizes = [
            sum(int(added) for added, _, name in changes if added.isdigit() and name.startswith(folders))
            for folders in _SIZES.values()
        ]
        needs = ", ".join(numbers[name] for name in step.needs or ())
        follow_up = "" if step.needs is None else f"`{step.name}`" + f", on {needs}" * bool(needs)
        rows.append([numbers[step.name], step.message.splitlines()[0], *(f"{n:,}" for n in sizes), follow_up])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _start(folder: Path, files: dict[str, bytes], release: Release) -> None:
    write_files(folder, files)
    scratch_git(folder, "init", "--quiet")
    for key, field in (("user.name", "%an"), ("user.email", "%ae")):
        last_author = git(ROOT, "log", "-1", f"--format={field}").strip()
        scratch_git(folder, "config", key, git(ROOT, "config", f"--default={last_author}", key).strip())
    _commit(folder, f"Accelerate {release.version}")
    scratch_git(folder, "tag", "release")


def _commit(folder: Path, message: str) -> None:
    scratch_git(folder, "add", "--all")
    scratch_git(folder, "commit", "--quiet", "--message", message)
