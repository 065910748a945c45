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
"""The README's code is the guide's, which `tests/state_dict/test_docs.py` runs, and what it names exists."""

import re

import pytest

from tools import ROOT, pages


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_code_is_that_of_the_guide():
    blocks = python_blocks((ROOT / "README.md").read_text(encoding="utf-8"))
    guide = python_blocks((pages.SOURCE / "usage_guides/state_dict.md").read_text(encoding="utf-8"))
    assert blocks and [code for code in blocks if code not in guide] == []


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", (ROOT / page).read_text(encoding="utf-8"))
    assert links
    for name, anchor in links:
        path = ROOT / (name or page)
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{name}#{anchor}"


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_the_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:^|`)make ([\w-]+)", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE)
    assert named and set(named) <= set(targets)
