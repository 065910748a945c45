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
`accelerate checkpoint`: looks at, checks, compares and converts whatever `read_state_dict` opens, with no training job.

    inspect.py, verify.py, diff.py   one command each, with a function `run` that returns the exit status
    export.py                        the fourth command
    adapter.py, config.py, dtypes.py what a Hub folder needs: PEFT's names, the files beside the weights, one dtype
    architecture.py                  whether weights are the whole of the model that their config describes
    contents.py, saves.py            what is in a state, and which saves a folder has
    terminal.py                      all output: text, tables, errors and the exit status

Every `accelerate` command imports this module for its parser, so a command's own module is imported when it runs.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Any


_DESCRIPTION = """Works on any checkpoint that `accelerate.utils.read_state_dict` opens, with no GPU, process group or
DeepSpeed. The exit status is 1 if a checkpoint is damaged or two differ, and 2 if the command could not be carried out."""
_PATH = "A checkpoint's folder, file or URL, or a folder of saves that are named `step_<n>`."


def checkpoint_command(args: argparse.Namespace) -> None:
    from .terminal import exit_status_of

    command = importlib.import_module(f".{args.subcommand}", __name__)
    sys.exit(exit_status_of(lambda: command.run(args)))


def checkpoint_command_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("checkpoint", description=_DESCRIPTION, prog="accelerate checkpoint")
    parser.set_defaults(func=checkpoint_command)
    commands = parser.add_subparsers(title="subcommands", dest="subcommand", required=True)

    def add_command(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary)

    inspect = add_command("inspect", "Show what a checkpoint holds, without reading its tensors.")
    inspect.add_argument("path", help=_PATH)
    inspect.add_argument("--tensors", action="store_true", help="Also list each tensor.")
    inspect.add_argument("--json", action="store_true", help="Print JSON in place of tables.")

    verify = add_command("verify", "Read all of a checkpoint, and compare it with its checksums.")
    verify.add_argument("path", help=_PATH)

    diff = add_command("diff", "Compare the keys, shapes and values of two checkpoints.")
    diff.add_argument("a", help=_PATH)
    diff.add_argument("b", help="The checkpoint to compare it with.")
    diff.add_argument("--key", help="Compare only this entry, such as `models/0`.")

    export = add_command("export", "Write a checkpoint's model as a folder that `from_pretrained` opens.")
    export.add_argument("path", help=_PATH)
    export.add_argument("out", help="The folder or URL to write to. No file in it is replaced.")
    export.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="The dtype to cast the weights to. By default nothing is rounded.",
    )
    export.add_argument("--key", help="Which model to export if there are several, such as `models/0`.")
    export.add_argument("--config", help="The folder to take the config and tokenizer from. Defaults to `path`.")
    export.add_argument("--max_shard_size", default="5GB", help="The size of each file. Defaults to 5GB.")

    for command in (inspect, verify, diff, export):
        command.add_argument(
            "--trust_pickles",
            action="store_true",
            help="Let the pickles in another tool's checkpoint run code. Pass it only for files that you trust.",
        )
    return parser
