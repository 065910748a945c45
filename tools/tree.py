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
Keeps `src/accelerate` and `patches/` in step.

Each assembled file has a stamp: the hash that it had when it last agreed with its patch. The stamp tells which of the
two has changed since.
"""

from pathlib import Path

from . import ROOT, ForkError, patch
from .release import Release, sha256


PACKAGE = ROOT / "src" / "accelerate"
PATCHES = ROOT / "patches"
STAMPS = PACKAGE / ".assembled"


def patched_names() -> list[str]:
    return [name.removesuffix(".patch") for name in _names(PATCHES) if name.endswith(".patch")]


def patched_files(release: Release) -> dict[str, bytes]:
    """The release's package with the patches applied."""
    files = release.files()
    for name in patched_names():
        if name not in files:
            raise ForkError(f"patches/{name}.patch is for a file that Accelerate {release.version} does not have.")
        files[name] = patch.apply(files[name], _patch_path(name).read_bytes())
    return files


def assemble(release: Release) -> list[str]:
    """Brings `src/accelerate` up to date, and returns the files that it left alone because they have been edited."""
    stamps = {name: (STAMPS / name).read_text() for name in _names(STAMPS)}
    files = patched_files(release)
    edited, conflicts = [], []
    for name in sorted(files.keys() | stamps.keys()):
        wanted, found, stamp = files.get(name), _read(PACKAGE / name), stamps.get(name)
        if found in (wanted, None) or _stamp(found) == stamp:
            _write(PACKAGE / name, wanted)
            _record(name, wanted)
        elif _stamp(wanted) == stamp:
            edited.append(name)
        else:
            conflicts.append(f"src/accelerate/{name}")
    if conflicts:
        raise ForkError(
            f"Edited here while the patch or the pin changed too: {', '.join(conflicts)}. "
            "Move each file away, run `make assemble`, and redo the edit in the new file."
        )
    return edited


def refresh(release: Release, only: list[str]) -> list[str]:
    """Rewrites the patches of the edited files, or of those among `only`, and returns the names of those files."""
    pristine = release.files()
    if unknown := sorted(set(only) - pristine.keys()):
        raise ForkError(f"Not in Accelerate's package: {', '.join(unknown)}. Name a file as in utils/__init__.py.")
    names = [name for name in assemble(release) if not only or name in only]
    for name in names:
        content = (PACKAGE / name).read_bytes()
        if not content.endswith(b"\n"):
            raise ForkError(f"src/accelerate/{name} must end with a newline.")
        write_patch(name, pristine[name], content)
        _record(name, content)
    return names


def require_refreshed(release: Release) -> None:
    if edited := assemble(release):
        raise ForkError(f"Edits to {', '.join(edited)} are not in the patches yet: run `make refresh` first.")
    if marked := [name for name in patched_names() if b"\n+<<<<<<< " in _patch_path(name).read_bytes()]:
        raise ForkError(f"Unresolved conflicts in {', '.join(marked)}: resolve them and run `make refresh` first.")


def write_patch(name: str, pristine: bytes, content: bytes) -> None:
    _write(_patch_path(name), patch.make(name, pristine, content) or None)


def _patch_path(name: str) -> Path:
    return PATCHES / f"{name}.patch"


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _stamp(content: bytes | None) -> str | None:
    return None if content is None else sha256(content)


def _record(name: str, content: bytes | None) -> None:
    _write(STAMPS / name, None if content is None else sha256(content).encode())


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _write(path: Path, content: bytes | None) -> None:
    """Writes `content`, or removes the file for `None`. A file that is already right is not touched."""
    if content is None:
        path.unlink(missing_ok=True)
    elif _read(path) != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
