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
"""Throwaway source trees under `build/`, and the git commands that work on them."""

import os
import shutil
import subprocess
from pathlib import Path

from . import ROOT, tree
from .release import Release


BUILD = ROOT / "build"


def git(folder: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True)


def scratch_git(folder: Path, *arguments: str) -> str:
    """Runs git without the user's settings, which could sign commits or change the format of patches."""
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=environment, text=True)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def start_repository(folder: Path, files: dict[str, bytes], release: Release) -> None:
    """Makes `folder` a repository whose first commit has `files` and the tag `release`."""
    write_files(folder, files)
    scratch_git(folder, "init", "--quiet")
    for key, field in (("user.name", "%an"), ("user.email", "%ae")):
        last_author = git(ROOT, "log", "-1", f"--format={field}").strip()
        scratch_git(folder, "config", key, git(ROOT, "config", f"--default={last_author}", key).strip())
    commit_all(folder, f"Accelerate {release.version}")
    scratch_git(folder, "tag", "release")


def commit_all(folder: Path, message: str) -> None:
    scratch_git(folder, "add", "--all")
    scratch_git(folder, "commit", "--quiet", "--message", message)


def our_files(*paths: str) -> dict[str, bytes]:
    """The files of this checkout that git does not ignore, whether committed or not."""
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths).split("\0")
    return {name: (ROOT / name).read_bytes() for name in sorted(names) if (ROOT / name).is_file()}


def fork_files(release: Release) -> dict[str, bytes]:
    """Every file that the fork adds to Accelerate's repository or changes there, by its path there."""
    tree.require_refreshed(release)
    patched = {f"src/accelerate/{name}": (tree.PACKAGE / name).read_bytes() for name in tree.patched_names()}
    return patched | our_files("src", "tests", "examples", "benchmarks", "docs", ":!tests/fork")
