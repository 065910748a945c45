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

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import tomllib

from . import ROOT, ForkError, pages, prune
from .release import Release
from .tree import PATCHES
from .workspace import BUILD, emptied, fork_files, git, scratch_git, write_files


OUTPUT = BUILD / "series"
# The release with one commit for each step on top of the tag `release`.
TREE = OUTPUT / "tree"
TOCTREE = "docs/source/_toctree.yml"


@dataclass
class Step:
    message: str
    paths: list[str]


def write_patches(release: Release, checkout: Path | None = None) -> None:
    """`checkout` is a clone of Accelerate, for the docs' table of contents, which the sdist lacks."""
    base, files = release.source_tree(), fork_files(release)
    if replaced := [name for name in files if name in {*base, TOCTREE} and not name.startswith("src/")]:
        raise ForkError(f"These would replace files of Accelerate's: {', '.join(replaced)}.")
    if checkout:
        base[TOCTREE] = (checkout / TOCTREE).read_bytes()
        files[TOCTREE] = pages.add_to_toctree(base[TOCTREE].decode()).encode()
    steps = [Step(**step) for step in tomllib.loads((PATCHES / "series.toml").read_text())["step"]]
    step_of = _assign(list(files), steps)

    emptied(OUTPUT)
    write_files(TREE, base)
    scratch_git(TREE, "init", "--quiet")
    for key, field in (("user.name", "%an"), ("user.email", "%ae")):
        last_author = git(ROOT, "log", "-1", f"--format={field}").strip()
        scratch_git(TREE, "config", key, git(ROOT, "config", f"--default={last_author}", key).strip())
    _commit(f"Accelerate {release.version}")
    scratch_git(TREE, "tag", "release")
    for index in sorted(set(step_of.values())):
        absent = {_module(name) for name in files if step_of[name] > index and name not in base}
        write_files(TREE, {name: _pruned(name, files[name], absent) for name in files if step_of[name] <= index})
        _commit(steps[index].message)
    scratch_git(TREE, "format-patch", "--quiet", "--numbered", "--no-signature", f"-o{OUTPUT}", "release")


def edits() -> str:
    """The size of the edits to files that Accelerate already has."""
    return scratch_git(TREE, "diff", "--stat=100", "--diff-filter=M", "release", "HEAD").rstrip()


def write_cover_letter(release: Release) -> None:
    values = {
        "version": release.version,
        "patches": scratch_git(TREE, "log", "--reverse", "--format=1. %s", "release..").strip(),
        "edits": edits(),
    }

    def fill(match: re.Match[str]) -> str:
        page, _, title = match[1].partition("#")
        return pages.section(page, title) if title else values[match[1]]

    letter = re.sub(r"\{\{ (.+?) \}\}", fill, (PATCHES / "cover-letter.md").read_text(encoding="utf-8"))
    (OUTPUT / "cover-letter.md").write_text(letter, encoding="utf-8")


def _assign(names: list[str], steps: list[Step]) -> dict[str, int]:
    """Each file goes to the last step that has a pattern for it."""
    step_of = {
        name: index
        for index, step in enumerate(steps)
        for name in names
        if any(fnmatch(name, pattern) for pattern in step.paths)
    }
    if unassigned := [name for name in names if name not in step_of]:
        raise ForkError(f"No step of patches/series.toml takes {', '.join(unassigned)}. Add each to a step's `paths`.")
    return step_of


def _module(name: str) -> str:
    return name.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _pruned(name: str, content: bytes, absent: set[str]) -> bytes:
    if not fnmatch(name, "src/*.py"):
        return content
    return prune.without(content.decode(), _module(str(PurePosixPath(name).parent)), absent).encode()


def _commit(message: str) -> None:
    scratch_git(TREE, "add", "--all")
    scratch_git(TREE, "commit", "--quiet", "--message", message)
