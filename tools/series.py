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
Makes the patches for upstream, and their cover letter: the hand-written first pull request, and then the follow-ups.

A follow-up is a set of whole files from the fork's final code, and at most the line that exports its class. So a part can
be a follow-up of its own only if no earlier part needs its files to import or to pass its tests.
"""

import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from . import ForkError, first_pull_request, pages
from .first_pull_request import TEST_FILE, Commit
from .release import Release
from .tree import PATCHES
from .workspace import BUILD, commit_all, emptied, fork_files, scratch_git, start_repository, write_files


OUTPUT = BUILD / "series"
TREE = OUTPUT / "tree"
TOCTREE = "docs/source/_toctree.yml"
EXPORTS = "src/accelerate/utils/__init__.py"
# pytest's exit status if it has skipped every file, as it does XLA's without torch_xla.
_NO_TESTS_COLLECTED = 5
# The folders whose added lines the cover letter gives for each patch.
_SIZE_COLUMNS = (["src"], ["tests"], ["docs", "examples", "benchmarks"])


class FollowUp(NamedTuple):
    subject: str
    body: str
    # Paths in Accelerate's repository. A `*` also matches slashes, and a file belongs to the last follow-up that matches.
    patterns: tuple[str, ...]
    # Its line in `EXPORTS`, which the earlier patches leave out.
    export: bytes = b""


CORE = FollowUp(
    "Rebuild state dicts for speed, files and dataloaders",
    "One transport now moves the state of every engine in bounded buckets, and replaces the internals of the previous "
    "patches. Their API, their stored format and their tests stay. This also adds the sharded form, dataloaders, "
    "quantized and model-parallel state, `write_state_dict` and `read_state_dict`.",
    ("*",),
)
XLA = FollowUp(
    "Get and load state dicts on XLA",
    "XLA has collectives and a generator of its own, so it needs an engine and a transport of its own. The previous "
    "patches import both only in a job on XLA.",
    ("src/accelerate/state_dict/engines/xla.py", "src/accelerate/state_dict/transport/xla/*", "tests/*/test_*xla*.py"),
)
FOLLOW_UPS = (
    CORE,
    XLA,
    FollowUp(
        "Add the `accelerate checkpoint` commands",
        "They inspect, verify, compare and export whatever `read_state_dict` opens, with no GPU, process group or "
        "DeepSpeed.",
        ("src/accelerate/state_dict/commands/*", "src/accelerate/commands/*", "tests/state_dict/commands/*"),
    ),
    FollowUp(
        "Add `Checkpointer`",
        "A job that may be pre-empted has to name its saves, keep the last few, save on a signal and pass over a "
        "damaged one. `Checkpointer` does that on top of the two methods.",
        ("src/accelerate/state_dict/checkpointer/*", "src/accelerate/__init__.py", "tests/state_dict/checkpointer/*"),
    ),
    FollowUp(
        "Add `TrainerResumeMixin`",
        "The `Trainer` of transformers loads a checkpoint with the code of the running engine, so it cannot resume on "
        "another engine. The mixin sends the same folder through `read_state_dict` and `load_from_state_dict`.",
        ("src/accelerate/state_dict/trainer/*", "tests/state_dict/trainer/*"),
        export=b"from ..state_dict.trainer import TrainerResumeMixin\n",
    ),
    FollowUp(
        "Add the manual, the examples and the benchmark of state dicts",
        "They come last because they use every earlier patch. The guide's code blocks run as tests.",
        (
            "docs/*",
            "examples/*",
            "benchmarks/*",
            "tests/state_dict/test_docs.py",
            "tests/state_dict/test_*examples.py",
            "tests/state_dict/test_benchmark.py",
        ),
    ),
)


def follow_up_of(name: str) -> FollowUp:
    return next(each for each in reversed(FOLLOW_UPS) if any(fnmatchcase(name, glob) for glob in each.patterns))


def commits(release: Release) -> Iterator[Commit]:
    """The commits of the whole series, in order."""
    base, final = release.source_tree(), fork_files(release)
    if replaced := [name for name in final if name in {*base, TOCTREE} and not name.startswith("src/")]:
        raise ForkError(f"These would replace files of Accelerate's: {', '.join(replaced)}.")
    first = first_pull_request.commits(release)
    yield from first

    # The core replaces the first pull request's source, so the files that the fork leaves alone go back to the release's.
    # The first pull request adds no source file.
    files = {name: base[name] if name.startswith("src/") else content for name, content in first[-1].files.items()}
    for index, follow_up in enumerate(FOLLOW_UPS):
        if own := {name: content for name, content in final.items() if follow_up_of(name) == follow_up}:
            files = files | own
            if EXPORTS in final:
                later = {each.export for each in FOLLOW_UPS[index + 1 :]}
                lines = final[EXPORTS].splitlines(keepends=True)
                files[EXPORTS] = b"".join(line for line in lines if line not in later)
            yield Commit(f"{follow_up.subject}\n\n{textwrap.fill(follow_up.body, 72)}\n", files)


def write_patches(release: Release, checkout: Path | None = None) -> None:
    """`checkout` is a clone of Accelerate, for the docs' table of contents, which the sdist lacks."""
    toctree = {TOCTREE: (checkout / TOCTREE).read_bytes()} if checkout else {}
    emptied(OUTPUT)
    start_repository(TREE, release.source_tree() | toctree, release)
    for commit in commits(release):
        write_files(TREE, commit.files)
        if toctree:
            listed = pages.add_to_toctree(toctree[TOCTREE].decode(), TREE / "docs" / "source")
            write_files(TREE, {TOCTREE: listed.encode()})
        # A note below `---`, which `git am` drops, asks for the lines of the table of contents if the patch lacks them.
        commit_all(TREE, commit.message.partition("\n---\n")[0] if toctree else commit.message)
    scratch_git(TREE, "format-patch", "--quiet", "--numbered", "--no-signature", f"-o{OUTPUT}", "release")


def run_tests(release: Release, pytest_arguments: Sequence[str]) -> None:
    """Applies one patch after another. Each must pass the first pull request's tests, and those that it adds itself."""
    folder = emptied(OUTPUT / "applied")
    start_repository(folder, release.source_tree(), release)
    for patch in sorted(OUTPUT.glob("*.patch")):
        print(f"\n{patch.name}", flush=True)
        scratch_git(folder, "am", "--quiet", "--whitespace=error", str(patch))
        added = scratch_git(folder, "diff", "--name-only", "HEAD~", "--", "tests/state_dict").splitlines()
        own = [name for name in added if Path(name).match("test_*.py")]
        status = _pytest(folder, TEST_FILE)
        if own and not status:
            status = _pytest(folder, *own, *pytest_arguments)
            if status == _NO_TESTS_COLLECTED and follow_up_of(own[0]) == XLA:
                continue
        if status:
            raise ForkError(f"The tests fail in {folder}, which is the release with the patches up to {patch.name}.")


def _pytest(folder: Path, *arguments: str) -> int:
    """Runs with Accelerate's own pytest settings, and returns the exit status."""
    command = [sys.executable, "-m", "pytest", "--config-file=pyproject.toml", *arguments]
    return subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(folder / "src")}).returncode


def edits() -> str:
    """The size of the edits to files that Accelerate already has, at the end of the series."""
    return scratch_git(TREE, "diff", "--shortstat", "--diff-filter=M", "release", "HEAD").strip()


def write_cover_letter(release: Release) -> None:
    """Fills in `{{ version }}`, `{{ edits }}`, `{{ patch N }}` and `{{ FILE#Heading }}`, which quotes a section."""
    values = {"version": release.version, "edits": edits()}
    for number, commit in enumerate(scratch_git(TREE, "rev-list", "--reverse", "release..").split(), start=1):
        subject = scratch_git(TREE, "log", "-1", "--format=%s", commit).strip()
        sizes = [f"{_lines_added(commit, folders):,}" for folders in _SIZE_COLUMNS]
        values[f"patch {number}"] = " | ".join([f"{number}. {subject}", *sizes])

    def fill(match: re.Match[str]) -> str:
        page, _, title = match[1].partition("#")
        if title:
            return pages.section(page, title)
        if match[1] not in values:
            raise ForkError(f"patches/cover-letter.md asks for {match[0]}, which the series does not have.")
        return values[match[1]]

    letter = re.sub(r"\{\{ (.+?) \}\}", fill, (PATCHES / "cover-letter.md").read_text(encoding="utf-8"))
    (OUTPUT / "cover-letter.md").write_text(letter, encoding="utf-8")


def _lines_added(commit: str, folders: Sequence[str]) -> int:
    changes = scratch_git(TREE, "show", "--numstat", "--format=", commit, "--", *folders).splitlines()
    # git gives a dash for a binary file.
    return sum(int(added) for added, *_ in map(str.split, changes) if added != "-")
