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
"""The commands behind the Makefile."""

import argparse
import fcntl
import sys

from . import ForkError, tree
from .release import Release


def assemble(args: argparse.Namespace) -> None:
    for name in tree.assemble(Release.pinned()):
        print(f"src/accelerate/{name} has edits that are not in its patch yet: run `make refresh`.")


def refresh(args: argparse.Namespace) -> None:
    for name in tree.refresh(Release.pinned(), args.files):
        print(f"Refreshed patches/{name}.patch")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools", description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("assemble").set_defaults(run=assemble)
    command = commands.add_parser("refresh")
    command.add_argument("files", nargs="*")
    command.set_defaults(run=refresh)
    args = parser.parse_args()
    try:
        with open(__file__) as lock:
            # Two refreshes at once could leave one's patch with the other's stamp.
            fcntl.flock(lock, fcntl.LOCK_EX)
            args.run(args)
    except ForkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
