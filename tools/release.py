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
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from . import ROOT, ForkError


PIN = ROOT / "patches" / "pin.txt"
CACHE = ROOT / ".upstream"
WHEEL_VARIABLE = "ACCELERATE_UPSTREAM_WHEEL"

# How a file's name ends, and the option that makes pip choose it.
WHEEL = ("-py3-none-any.whl", "--only-binary=accelerate")
SDIST = (".tar.gz", "--no-binary=accelerate")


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

    @classmethod
    def published(cls, version: str) -> "Release":
        """Downloads a release that is not pinned yet, and takes its hashes on trust."""
        paths = [_download(version, kind, f"accelerate==={version}") for kind in (WHEEL, SDIST)]
        return cls(version, tuple(sha256(path.read_bytes()) for path in paths))

    def pin(self) -> None:
        # `===`, because `==` would also match the fork's own wheel in a wheelhouse.
        lines = [f"accelerate==={self.version}", *(f"    --hash=sha256:{digest}" for digest in self.hashes)]
        PIN.write_text(" \\\n".join(lines) + "\n")

    def wheel(self) -> Path:
        local = os.environ.get(WHEEL_VARIABLE)
        return self._verified(Path(local) if local else _download(self.version, WHEEL, f"--requirement={PIN}"))

    def sdist(self) -> Path:
        return self._verified(_download(self.version, SDIST, f"--requirement={PIN}"))

    def files(self) -> dict[str, bytes]:
        """The contents of the `accelerate` package, by path inside it."""
        with zipfile.ZipFile(self.wheel()) as wheel:
            names = [name for name in wheel.namelist() if name.startswith("accelerate/")]
            return {name.removeprefix("accelerate/"): wheel.read(name) for name in names}

    def source_tree(self) -> dict[str, bytes]:
        """The contents of the sdist, which adds the top-level tests, by path in Accelerate's repository."""
        with tarfile.open(self.sdist()) as sdist:
            return {item.name.partition("/")[2]: file.read() for item in sdist if (file := sdist.extractfile(item))}

    def dist_info(self) -> zipfile.Path:
        return zipfile.Path(self.wheel(), f"accelerate-{self.version}.dist-info/")

    def _verified(self, path: Path) -> Path:
        if sha256(path.read_bytes()) not in self.hashes:
            raise ForkError(f"{path} is not Accelerate {self.version}: its hash is not in {PIN}.")
        return path


def _download(version: str, kind: tuple[str, str], requirement: str) -> Path:
    suffix, option = kind
    path = CACHE / f"accelerate-{version}{suffix}"
    if not path.exists():
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", f"--dest={CACHE}", option, requirement]
        # The user's constraints are meant for the fork, and could rule out its base.
        if subprocess.run(command, env={**os.environ, "PIP_CONSTRAINT": os.devnull}).returncode:
            raise ForkError(
                f"pip could not download {path.name}. Without a package index, put that file in {CACHE}; "
                f"{WHEEL_VARIABLE} can name the wheel instead."
            )
    return path
