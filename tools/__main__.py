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
"""The commands behind the Makefile, which describes them."""

import argparse
import fcntl
import sys
from pathlib import Path

from . import ForkError, compare, first_pull_request, pages, rebase, series, tree
from .release import PIN, Release
from .workspace import fork_files


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("assemble")
    commands.add_parser("download")
    commands.add_parser("refresh").add_argument("files", nargs="*")
    commands.add_parser("pin").add_argument("version")
    commands.add_parser("series").add_argument("checkout", nargs="?", type=Path)
    commands.add_parser("test-series").add_argument("pytest_arguments", nargs="*")
    commands.add_parser("compare").add_argument("pytest_arguments", nargs="*")
    commands.add_parser("first-pull-request")
    commands.add_parser("test-first-pull-request").add_argument("pytest_arguments", nargs="*")
    commands.add_parser("compare-first-pull-request").add_argument("pytest_arguments", nargs="*")
    commands.add_parser("stage-docs").add_argument("folder", type=Path)
    return parser.parse_args()


def run(args: argparse.Namespace) -> None:
    release = Release.pinned()
    match args.command:
        case "assemble":
            for name in tree.assemble(release):
                print(f"src/accelerate/{name} has edits that are not in its patch yet: run `make refresh`.")
        case "download":
            print(release.wheel(), release.sdist(), sep="\n")
        case "refresh":
            with PIN.open() as lock:
                # Two refreshes at once could leave one's patch with the other's stamp.
                fcntl.flock(lock, fcntl.LOCK_EX)
                for name in tree.refresh(release, args.files):
                    print(f"Refreshed patches/{name}.patch")
        case "pin":
            rebase.move_pin(release, Release.published(args.version))
            print(f"Moved the pin from {release.version} to {args.version}.")
        case "series":
            series.write_patches(release, args.checkout)
            print(
                *sorted(series.OUTPUT.glob("*.patch")), "\nEdits to Accelerate's own files:", series.edits(), sep="\n"
            )
            series.write_cover_letter(release)
            if not args.checkout:
                print("\nThe docs' table of contents is left out. For it, pass UPSTREAM=<a clone of Accelerate>.")
        case "test-series":
            series.run_tests(release, args.pytest_arguments)
        case "compare":
            compare.compare(release, fork_files(release), args.pytest_arguments)
        case "first-pull-request":
            print(*first_pull_request.write_patches(release), sep="\n")
        case "test-first-pull-request":
            first_pull_request.run_checks(release, args.pytest_arguments)
        case "compare-first-pull-request":
            files = first_pull_request.commits(release)[-1].files
            compare.compare(release, files, args.pytest_arguments, together=True)
        case "stage-docs":
            pages.stage(args.folder)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except ForkError as error:
        sys.exit(f"error: {error}")
