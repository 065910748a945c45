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

import shutil
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

from setuptools import find_packages, setup


sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import tree
from tools.release import Release


# The N of `<release>+statedict.N`. Raise it for each version of the fork that is handed out.
REVISION = 2

release = Release.pinned()
tree.assemble(release)
# setuptools would ship what an earlier build left here, even modules that have since been removed.
shutil.rmtree("build/lib", ignore_errors=True)

upstream = PathDistribution(release.dist_info())
Path("LICENSE.accelerate").write_bytes((release.dist_info() / "licenses" / "LICENSE").read_bytes())


def requirements_of(extra):
    marker = f'extra == "{extra}"'
    return [line.removesuffix(f"; {marker}") for line in upstream.requires if line.endswith(marker)]


setup(
    name="accelerate",
    version=f"{release.version}+statedict.{REVISION}",
    description="A fork of Hugging Face Accelerate that gets and loads training state in memory",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    license_files=["LICENSE", "LICENSE.accelerate", "NOTICE"],
    package_dir={"": "src"},
    packages=find_packages("src"),
    python_requires=upstream.metadata["Requires-Python"],
    install_requires=[line for line in upstream.requires if "extra ==" not in line],
    extras_require={extra: requirements_of(extra) for extra in upstream.metadata.get_all("Provides-Extra")},
    entry_points={"console_scripts": [f"{script.name}={script.value}" for script in upstream.entry_points]},
)
