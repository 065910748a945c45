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
"""The source keeps to the picture and the rules in CONTRIBUTING.md."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest


ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "src/accelerate/state_dict"
FILES = sorted(PACKAGE.rglob("*.py"))
# Accelerate's own, a named tuple's, NumPy's global generator, and `os._exit`.
NOT_AN_ENGINES = {
    *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "_set_sync_gradients"),
    *("_save_model_state_pre_hook", "_gradients_pending", "_initial_options", "_steps_taken"),
    *("_replace", "_rand", "_exit"),
}


@pytest.fixture(scope="module")
def picture():
    block = (
        (ROOT / "CONTRIBUTING.md").read_text().partition("\nsrc/accelerate/state_dict/\n")[2].partition("\nsrc/")[0]
    )
    return re.findall(r"^    (\S+)", block, re.MULTILINE)


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def imports(file):
    package = ".".join(file.parent.relative_to(ROOT / "src").parts)
    for node in nodes(file, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{origin}.{alias.name}" for alias in node.names)


def test_the_picture_is_the_folder_listing(picture):
    # From the source files, since git leaves a removed folder behind if it holds bytecode.
    tops = {PACKAGE / file.relative_to(PACKAGE).parts[0] for file in FILES} - {PACKAGE / "__init__.py"}
    listing = [f"{path.name}/" if path.is_dir() else path.name for path in tops]
    assert sorted(picture) == sorted(listing)


def test_imports_go_down_the_picture(picture):
    level = {name.rstrip("/").removesuffix(".py"): i for i, name in enumerate(["__init__", *picture])}
    upward = [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for file in FILES
        for name in imports(file)
        if name.startswith("accelerate.state_dict.")
        and level[name.split(".")[2]] < level[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_only_adapters_use_private_names():
    found = []
    for file in (file for file in FILES if not file.name.endswith("adapter.py")):
        names = [node.attr for node in nodes(file, ast.Attribute) if ast.unparse(node.value) != "self"]
        names += [part for name in imports(file) for part in name.split(".")]
        private = {name for name in names if re.match("_[^_]", name)} - NOT_AN_ENGINES
        found += [f"{file.relative_to(PACKAGE)}: {name}" for name in private]
    assert found == []
