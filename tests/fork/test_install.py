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
"""Builds and installs the fork as users do, with no package index."""

import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tools import tree
from tools.release import WHEEL_VARIABLE, Release

from .checkout import Checkout, contents, run


pytestmark = pytest.mark.slow


RELEASE = Release.pinned()
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A checkout whose `dist` has an sdist, and a wheel built from that."""
    fork = Checkout.real(tmp_path_factory.mktemp("fork"))
    offline = {"PIP_NO_INDEX": 1, WHEEL_VARIABLE: RELEASE.wheel().resolve()}
    run(sys.executable, "-m", "build", "--no-isolation", cwd=fork.root, **offline)
    return fork


@pytest.fixture(scope="module")
def wheel(built):
    (path,) = built.root.glob("dist/*.whl")
    return zipfile.Path(path)


def shipped(fork):
    ours = {
        f"{package}/{name}": content
        for package in ("state_dict", "data_loader_state")
        for name, content in contents(fork.root / "src/accelerate" / package).items()
    }
    return tree.patched_files(RELEASE) | ours


def test_the_wheel_is_the_patched_release_and_our_package(built, wheel):
    names = [name for name in wheel.root.namelist() if ".dist-info/" not in name and not name.endswith("/")]
    assert {name.removeprefix("accelerate/"): wheel.root.read(name) for name in names} == shipped(built)


def test_the_wheel_has_the_metadata_of_the_release(wheel):
    (dist_info,) = [path for path in wheel.iterdir() if path.name.endswith(".dist-info")]
    ours, theirs = PathDistribution(dist_info), PathDistribution(RELEASE.dist_info())
    assert Version(ours.version).public == theirs.version
    assert Version(ours.version).local.startswith("statedict.")
    assert set(map(Requirement, ours.requires)) == set(map(Requirement, theirs.requires))
    assert set(ours.entry_points) == set(theirs.entry_points)
    for field in ("Name", "Requires-Python", "Provides-Extra"):
        assert ours.metadata.get_all(field) == theirs.metadata.get_all(field)
    assert ours.read_text("licenses/LICENSE.accelerate") == theirs.read_text("licenses/LICENSE")


def test_the_sdist_holds_none_of_accelerates_files(built):
    (path,) = built.root.glob("dist/*.tar.gz")
    with tarfile.open(path) as sdist:
        names = {name.partition("/src/accelerate/")[2] for name in sdist.getnames()}
    assert "state_dict/__init__.py" in names
    assert not names & RELEASE.files().keys()


def test_a_git_install_finds_the_release_beside_our_own_wheel_and_despite_constraints(built, wheel, tmp_path):
    version = wheel.filename.name.split("-")[1]
    (tmp_path / "constraints.txt").write_text(f"accelerate=={version}\n")
    run(
        *PIP_INSTALL,
        "--target=site",
        f"git+{built.root.as_uri()}",
        cwd=tmp_path,
        PIP_NO_INDEX=1,
        PIP_FIND_LINKS=f"{(built.root / 'dist').as_uri()} {(built.root / '.upstream').as_uri()}",
        PIP_CONSTRAINT=tmp_path / "constraints.txt",
    )
    assert contents(tmp_path / "site/accelerate") == shipped(built)
