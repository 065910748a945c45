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
"""Moves the pin to another release. The patches have no context, so each is carried over by a three-way merge."""

import subprocess
import tempfile
from pathlib import Path

from . import ForkError, tree
from .release import Release
from .workspace import write_files


def move_pin(old: Release, new: Release) -> None:
    tree.require_refreshed(old)
    base, ours, theirs = old.files(), tree.patched_files(old), new.files()
    names = tree.patched_names()
    if gone := [name for name in names if name not in theirs]:
        raise ForkError(f"Accelerate {new.version} has no {', '.join(gone)}. Move those edits elsewhere first.")

    merges = {name: _merge(ours[name], base[name], theirs[name]) for name in names}
    new.pin()
    for name, (content, _) in merges.items():
        tree.write_patch(name, theirs[name], content)
    tree.assemble(new)

    if conflicts := [f"src/accelerate/{name}" for name, (_, clean) in merges.items() if not clean]:
        raise ForkError(
            f"Conflicts in {', '.join(conflicts)}. Resolve the marked lines and run `make refresh`, "
            "or go back with `git restore patches && make assemble`."
        )


def _merge(ours: bytes, base: bytes, theirs: bytes) -> tuple[bytes, bool]:
    """The merged file, with markers around any conflict, and whether it is free of them."""
    sides = {"fork": ours, "old-release": base, "new-release": theirs}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), sides)
        result = subprocess.run(["git", "merge-file", "--diff3", *sides], cwd=folder)
        return Path(folder, "fork").read_bytes(), result.returncode == 0
