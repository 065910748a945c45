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
"""The Accelerate release that the fork is built on: its pin, its download and its contents."""

import hashlib
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from . import ROOT, ForkError


PIN = ROOT / "patches" / "pin.txt"
CACHE = ROOT / ".upstream"
WHEEL_VARIABLE = "ACCELERATE_UPSTREAM_WHEEL"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Release:
    version: str
    hashes: tuple[str, ...]

    @classmethod
    def pinned(cls) -> "Release":
        text = PIN.read_text()
        return cls(re.findall(r"===(\S+)", text)[0], tuple(re.findall(r"sha256:(\w+)", text)))

    def wheel(self) -> Path:
        if local := os.environ.get(WHEEL_VARIABLE):
            return self._verified(Path(local))
        path = CACHE / f"accelerate-{self.version}-py3-none-any.whl"
        if not path.exists():
            _download("--only-binary=accelerate", "--require-hashes", "-r", str(PIN))
        return self._verified(path)

    def files(self) -> dict[str, bytes]:
        """The contents of the `accelerate` package, by path inside it."""
        with zipfile.ZipFile(self.wheel()) as wheel:
            names = [name for name in wheel.namelist() if name.startswith("accelerate/")]
            return {name.removeprefix("accelerate/"): wheel.read(name) for name in names}

    def dist_info(self) -> zipfile.Path:
        return zipfile.Path(self.wheel(), f"accelerate-{self.version}.dist-info/")

    def _verified(self, path: Path) -> Path:
        if sha256(path.read_bytes()) not in self.hashes:
            raise ForkError(f"{path} is not Accelerate {self.version}: its hash is not in {PIN}.")
        return path


def _download(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(CACHE), *arguments]
    # The user's constraints are meant for the fork, and could rule out its base.
    subprocess.run(command, env={**os.environ, "PIP_CONSTRAINT": os.devnull}, check=True)
