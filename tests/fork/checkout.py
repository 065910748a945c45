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
"""Scratch copies of the fork, so that tests run the real commands and leave this checkout alone."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

from tools.release import WHEEL_VARIABLE, Release, sha256
from tools.workspace import our_files, scratch_git, write_files


def run(*command, cwd, fails=False, **environment):
    """Returns what the command printed. It cannot import this checkout through an inherited setting."""
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", WHEEL_VARIABLE)}
    # Loading the plugins that happen to be installed would take most of a nested pytest's time.
    inherited["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=inherited | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def contents(folder):
    """The files under a folder, apart from hidden ones and bytecode."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    visible = [path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)]
    return {path.as_posix(): (folder / path).read_bytes() for path in visible}


class Checkout:
    def __init__(self, root, files):
        self.root = root
        write_files(root, files)
        self.git("init", "--quiet")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=The fork")

    @classmethod
    def real(cls, root):
        """What a clone of this checkout would hold, with the release already downloaded."""
        checkout = cls(root, our_files())
        (root / ".upstream").mkdir()
        for path in (Release.pinned().wheel(), Release.pinned().sdist()):
            shutil.copy(path, root / ".upstream")
        return checkout

    @classmethod
    def toy(cls, root, package, others=None):
        """The tools alone, on a made-up release 1.0 whose package has the given files."""
        checkout = cls(root, our_files(".gitignore", "pyproject.toml", "tools"))
        hashes = checkout.publish("1.0", package, others)
        checkout.write("patches/pin.txt", f"accelerate===1.0 \\\n    --hash={hashes[0]} \\\n    --hash={hashes[1]}\n")
        checkout.tools("assemble")
        return checkout

    def publish(self, version, package, others=None):
        """Puts a made-up release among the downloads, and returns its hashes."""
        wheel = self.root / ".upstream" / f"accelerate-{version}-py3-none-any.whl"
        sdist = wheel.with_name(f"accelerate-{version}.tar.gz")
        wheel.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in package.items():
                archive.writestr(f"accelerate/{name}", text)
        source = {f"src/accelerate/{name}": text for name, text in package.items()} | (others or {})
        with tarfile.open(sdist, "w:gz") as archive:
            for name, text in source.items():
                item = tarfile.TarInfo(f"accelerate-{version}/{name}")
                item.size = len(text)
                archive.addfile(item, io.BytesIO(text.encode()))
        return [f"sha256:{sha256(path.read_bytes())}" for path in (wheel, sdist)]

    def tools(self, *arguments, **options):
        return run(sys.executable, "-m", "tools", *arguments, cwd=self.root, **options)

    def git(self, *arguments):
        return scratch_git(self.root, "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments)

    def read(self, name):
        return (self.root / name).read_text()

    def write(self, name, text):
        write_files(self.root, {name: text.encode()})

    def edit(self, name, text):
        """Changes a file of the package, and its patch."""
        self.write(f"src/accelerate/{name}", text)
        self.tools("refresh")
