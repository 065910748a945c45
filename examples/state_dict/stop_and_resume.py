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
Shows that a run of `train.py` that stops and resumes has exactly the losses of one that never stopped.

    python examples/state_dict/stop_and_resume.py
    python examples/state_dict/stop_and_resume.py --model distilbert/distilgpt2

Each run has two CPU processes, so this works on any machine. Arguments not listed here go to `train.py`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def train(title: str, *args: str) -> dict[int, str]:
    """Runs `train.py` in new processes, showing its output, and returns the loss that it printed for each step."""
    print(f"\n== {title}", flush=True)
    command = [*LAUNCHER, "--nproc-per-node=2", str(Path(__file__).with_name("train.py")), *args]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "ACCELERATE_USE_CPU": "true"}
    losses = {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if match := re.match(r"step (\d+)/\d+ loss (\S+)", line):
                losses[int(match[1])] = match[2]
    if process.returncode:
        sys.exit(f"train.py failed with exit code {process.returncode}.")
    return losses


def compare(uninterrupted: dict[int, str], stopped: dict[int, str], resumed: dict[int, str]) -> None:
    print(f"\n{'step':>4}  {'uninterrupted':<15}stopped and resumed")
    for step, loss in uninterrupted.items():
        other = resumed.get(step, stopped.get(step))
        print(f"{step:>4}  {loss:<15}{other}{'' if other == loss else '  differs'}")
        if step == max(stopped):
            print("      (new processes)")
    # Lists, so that a run that started again from step 1 does not pass.
    if [*stopped.items(), *resumed.items()] != list(uninterrupted.items()):
        sys.exit("\nThe resumed run does not match the uninterrupted one.")
    print(f"\nAll {len(uninterrupted)} losses are identical.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps in the whole run")
    parser.add_argument("--stop-at", type=int, help="the step to stop after (default: half way)")
    parser.add_argument("--seed", type=int, default=0)
    args, extra = parser.parse_known_args()
    stop_at = args.steps // 2 if args.stop_at is None else args.stop_at
    if not 0 < stop_at < args.steps:
        parser.error("there must be at least one step before the stop and one after it")

    with tempfile.TemporaryDirectory() as folder:
        common = [*extra, f"--steps={args.steps}", f"--seed={args.seed}"]
        uninterrupted = train("Without stopping", *common, f"--checkpoint={folder}/uninterrupted")
        common.append(f"--checkpoint={folder}/checkpoint")
        stopped = train(f"Stopping after step {stop_at}", *common, f"--stop-at={stop_at}")
        # With another seed, anything that the checkpoint missed would change the losses.
        resumed = train("Resuming in new processes, with another seed", *common, f"--seed={args.seed + 1}")
    compare(uninterrupted, stopped, resumed)


if __name__ == "__main__":
    main()
