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
"""Cuts the fork's final code, by folder, into ordinary patches for `git am`, and writes their cover letter."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, ForkError, pages
from .release import Release
from .tree import PATCHES
from .workspace import BUILD, emptied, fork_files, git, scratch_git, write_files


OUTPUT = BUILD / "series"
# The release with one commit for each patch on top of the tag `release`.
TREE = OUTPUT / "tree"
TOCTREE = "docs/source/_toctree.yml"
# The columns of the cover letter's table, with the folders that each counts.
_SIZES = {"Source": ("src/",), "Tests": ("tests/",), "Docs and scripts": ("docs/", "examples/", "benchmarks/")}


def _with_tests(folder: str) -> tuple[str, ...]:
    return f"src/accelerate/state_dict/{folder}/", f"tests/state_dict/{folder}/"


# The subject of each patch, and the folders that it brings. A file goes to the first patch that has its folder.
_FOLDERS = {
    "Add a harness that tests engines in real processes": ("tests/state_dict/harness/",),
    "Describe which part of a tensor a process holds": _with_tests("geometry"),
    "Define the formats of a state": _with_tests("format"),
    "Move state between processes": _with_tests("transport"),
    "Say where each engine keeps its state": _with_tests("engines"),
    "Describe the state of each kind of object": _with_tests("objects"),
    "Write and read state on disk": _with_tests("files"),
    "Track a dataloader's position": ("src/accelerate/data_loader_state/", "tests/state_dict/data_loader_state/"),
    "Get and load training state in memory": ("src/", "tests/"),
    "Add the docs, examples and benchmark": ("docs/", "examples/", "benchmarks/"),
}


def write_patches(release: Release, checkout: Path | None = None) -> None:
    """`checkout` is a clone of Accelerate, for the docs' table of contents, which the sdist lacks."""
    base, files = release.source_tree(), fork_files(release)
    if replaced := [name for name in files if name in {*base, TOCTREE} and not name.startswith("src/")]:
        raise ForkError(f"These would replace files of Accelerate's: {', '.join(replaced)}.")
    if checkout:
        base[TOCTREE] = (checkout / TOCTREE).read_bytes()
        files[TOCTREE] = pages.add_to_toctree(base[TOCTREE].decode()).encode()

    emptied(OUTPUT)
    _start(TREE, base, release)
    for subject, folders in _FOLDERS.items():
        if names := [name for name in files if name.startswith(folders)]:
            write_files(TREE, {name: files.pop(name) for name in names})
            _commit(TREE, subject)
    scratch_git(TREE, "format-patch", "--quiet", "--numbered", "--no-signature", f"-o{OUTPUT}", "release")


def run_tests(release: Release, pytest_arguments: Sequence[str]) -> None:
    """Applies all the patches to the release, and runs our tests there with Accelerate's own pytest settings."""
    folder = emptied(OUTPUT / "applied")
    _start(folder, release.source_tree(), release)
    scratch_git(folder, "am", "--quiet", "--whitespace=error", *map(str, sorted(OUTPUT.glob("*.patch"))))
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "tests/state_dict", *pytest_arguments]
    if subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(folder / "src")}).returncode:
        raise ForkError(f"The tests fail in {folder}, which is the release with the patches applied.")


def edits() -> str:
    """The size of the edits to files that Accelerate already has."""
    return scratch_git(TREE, "diff", "--stat=100", "--diff-filter=M", "release", "HEAD").rstrip()


def write_cover_letter(release: Release) -> None:
    values = {"version": release.version, "patches": _table(), "edits": edits()}

    def fill(match: re.Match[str]) -> str:
        page, _, title = match[1].partition("#")
        return pages.section(page, title) if title else values[match[1]]

    letter = re.sub(r"\{\{ (.+?) \}\}", fill, (PATCHES / "cover-letter.md").read_text(encoding="utf-8"))
    (OUTPUT / "cover-letter.md").write_text(letter, encoding="utf-8")


def _table() -> str:
    """Each patch, with the lines that it adds."""
    rows = [["", "Patch", *_SIZES], ["---"] * (len(_SIZES) + 2)]
    for number, entry in enumerate(scratch_git(TREE, "log", "--reverse", "--format=%H %s", "release..").splitlines()):
        commit, _, subject = entry.partition(" ")
        changes = [
            line.split("\t") for line in scratch_git(TREE, "show", "--numstat", "--format=", commit).splitlines()
        ]
        sizes = [
            sum(int(added) for added, _, name in changes if added.isdigit() and name.startswith(folders))
            for folders in _SIZES.values()
        ]
        rows.append([str(number + 1), subject, *(f"{size:,}" for size in sizes)])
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
