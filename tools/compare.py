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
"""Runs Accelerate's own tests on the stock release and on the fork, and compares the outcome of each."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from . import ForkError
from .release import Release
from .workspace import BUILD, emptied, write_files


OUTCOMES = {"failure": "failed", "error": "errored", "skipped": "skipped"}


def compare(release: Release, files: dict[str, bytes], pytest_arguments: list[str], together: bool = False) -> None:
    """
    `files` are those that the fork, or a part of it, adds to Accelerate's repository or changes there.

    With `together` both sides run at once, which is right only for tests that listen on no fixed port.
    """
    source = release.source_tree()
    changes = {name: content for name, content in files.items() if name.startswith("src/")}
    sides = {"stock": source, "fork": source | changes}
    with ThreadPoolExecutor(max_workers=len(sides) if together else 1) as pool:
        stock, fork = pool.map(lambda side: _run(side, sides[side], pytest_arguments), sides)

    differences = [
        f"  {test}: {stock.get(test, 'absent')} on stock, {fork.get(test, 'absent')} on the fork"
        for test in sorted(stock.keys() | fork.keys())
        if stock.get(test) != fork.get(test)
    ]
    if differences:
        raise ForkError("\n".join(["The fork changes the outcome of Accelerate's tests:", *differences]))
    if "passed" not in stock.values():
        raise ForkError("No test passed on either side, so the comparison shows nothing. See the logs.")
    print(f"No difference in {len(stock)} tests.")


def _run(side: str, files: dict[str, bytes], pytest_arguments: list[str]) -> dict[str, str]:
    folder = emptied(BUILD / "test-upstream" / side)
    write_files(folder, files | {"seeded.py": Path(__file__).with_name("seeded.py").read_bytes()})
    environment = {
        **os.environ,
        "PYTHONPATH": str(folder / "src"),
        # The tests move the default configuration file, which must not be the user's.
        "HF_HOME": str(folder / "hf-home"),
        # A download that fails on one side only would look like a difference.
        "HF_HUB_OFFLINE": "1",
        # `debug_launcher` forks, and its processes can wait for ever for the threads that earlier tests have started.
        "OMP_NUM_THREADS": "1",
    }
    # Left to search, pytest would find the fork's settings in a folder above.
    options = ["-v", "--config-file=pyproject.toml", "--continue-on-collection-errors", "--junit-xml=report.xml"]
    print(f"{side}: running, with the log in {folder / 'pytest.log'}", flush=True)
    with open(folder / "pytest.log", "w") as log:
        command = [sys.executable, "-m", "pytest", "-p", "seeded", *options, *pytest_arguments]
        status = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT).returncode
    # 1 means that tests failed, as some do on stock: the sdist lacks their data files.
    if status not in (0, 1) or not (folder / "report.xml").exists():
        raise ForkError(f"pytest stopped with status {status}. See {log.name}.")

    outcomes = _read_report(folder / "report.xml")
    print(f"{side}:", ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).most_common()))
    return outcomes


def _read_report(path: Path) -> dict[str, str]:
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        problems = [OUTCOMES[child.tag] for child in case if child.tag in OUTCOMES]
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = problems[0] if problems else "passed"
    return outcomes
