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
"""Each step of the real series stands on the earlier ones alone, whichever follow-up is left out."""

import ast
import importlib.util
import posixpath
import re
import sys
from functools import cache

import pytest

from tools import ROOT
from tools.release import Release
from tools.steps import OUR_SOURCE, files_after, read_steps, taken
from tools.workspace import fork_files, write_files

from .checkout import run


MOST_SOURCE_LINES = 1650
# What nothing may speak of before the step that brings it.
WORDS = {
    "tracking": "batches_yielded|restart_epoch",
    "sharded": "form=.sharded|sharded (form|dict)",
    "streams": "iter_state_dict",
    "flatten": "flatten_state_dict",
    "files": "(read|write)_state_dict",
}


@cache
def steps():
    return read_steps(fork_files(Release.pinned()))


@cache
def trees():
    """The steps and their files: after each step, and at the end without each follow-up."""
    choices = {f"after-{step.name}": steps()[: i + 1] for i, step in enumerate(steps())}
    choices |= {f"without-{step.name}": taken(steps(), [step.name]) for step in steps() if step.needs is not None}
    return {label: (applied, dict(files_after(applied, steps()))) for label, applied in choices.items()}


@cache
def imported_files(name, content):
    package = posixpath.dirname(name).removeprefix("src/").replace("/", ".")
    modules = []
    for node in (node for node in ast.walk(ast.parse(content)) if isinstance(node, ast.ImportFrom)):
        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        modules += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    paths = [module.replace(".", "/") for module in modules]
    return {f"{root}{path}{end}" for path in paths for root in ("", "src/") for end in (".py", "/__init__.py")}


def test_each_step_can_be_read_in_a_sitting_and_has_tests_and_docs():
    for step in steps():
        ours = [content for name, content in step.files.items() if name.startswith(OUR_SOURCE)]
        assert sum(content.count(b"\n") for content in ours) <= MOST_SOURCE_LINES, step.name
        assert any("/test_" in name for name in step.files), step.name
        assert any(name.startswith("docs/") for name in (*step.files, *step.adds)), step.name


def test_save_model_is_stock_without_the_streams():
    def save_model(files):
        text = files["src/accelerate/accelerator.py"].decode()
        return text[text.index("def save_model") : text.index("def register_save_state_pre_hook")]

    assert save_model(trees()["without-streams"][1]) == save_model(Release.pinned().source_tree())


def test_no_file_imports_one_that_is_not_there_yet():
    everything = {name for step in steps() for name in step.files if name.startswith((*OUR_SOURCE, "tests/"))}
    problems = {
        f"{name} imports {absent}": label
        for label, (_, files) in trees().items()
        for name, content in files.items()
        if name.endswith(".py")
        for absent in imported_files(name, content) & everything - files.keys()
    }
    assert problems == {}


def test_nothing_speaks_of_a_feature_that_is_not_there_yet():
    problems = {
        f"{name} has {found[0]}": label
        for label, (applied, files) in trees().items()
        for step in WORDS.keys() - {step.name for step in applied}
        for name, content in files.items()
        if (found := re.search(WORDS[step].encode(), content))
    }
    assert problems == {}


def test_the_links_between_our_pages_lead_somewhere():
    problems = {}
    for label, (_, files) in trees().items():
        pages = {name.removesuffix(".md"): content.decode() for name, content in files.items() if name.endswith(".md")}
        for page, text in pages.items():
            for path, anchor in re.findall(r"\]\((\.\./\w+/state_dict\w*|)(?:#([\w-]+))?\)", text):
                target = pages.get(posixpath.normpath(f"{page}/../{path}") if path else page, "")
                headings = re.findall("^#+ (.*)", target.lower(), re.MULTILINE)
                if not target or anchor not in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]:
                    problems[f"{page} links to {path}#{anchor}"] = label
    assert problems == {}


@pytest.mark.skipif(not importlib.util.find_spec("ruff"), reason="test requires ruff")
def test_the_code_is_clean_after_each_step(tmp_path):
    versions = {}
    for label, (_, files) in trees().items():
        for name in (name for step in steps() for name in step.adds if name in files and name.endswith(".py")):
            versions.setdefault((name, files[name]), f"{label}/{name}")
    write_files(tmp_path, {path: content for (_, content), path in versions.items()})
    for command in (["check", "--output-format=concise"], ["format", "--diff"]):
        run(sys.executable, "-m", "ruff", *command, "--config", ROOT / "pyproject.toml", ".", cwd=tmp_path)
