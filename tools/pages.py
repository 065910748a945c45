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
"""Reads our Markdown pages: their entries in a table of contents, and sections for the cover letter."""

import json
import re
import shutil
import textwrap
from pathlib import Path

from . import ROOT, ForkError
from .workspace import emptied


SOURCE = ROOT / "docs" / "source"

# The page of Accelerate's that ours follow in its table of contents, by folder.
NEIGHBOURS = {
    "usage_guides": "usage_guides/checkpoint",
    "concept_guides": "concept_guides/performance",
    "package_reference": "package_reference/accelerator",
}

# Code blocks are matched too, so that a comment in one is not taken for a heading.
HEADING = re.compile(r"^```.*?^```|^(#+) ([^\n]+)", re.MULTILINE | re.DOTALL)


def toctree_entries(source: Path) -> dict[str, str]:
    """The two lines of `_toctree.yml` for each page in the folder `source`."""
    entries = {}
    for path in sorted(source.rglob("*.md")):
        page = path.relative_to(source).with_suffix("").as_posix()
        title = _headings(path.read_text(encoding="utf-8"))[0][2]
        # Quoted, because a colon in the title would be read as YAML.
        entries[page] = f"- local: {page}\n  title: {json.dumps(title, ensure_ascii=False)}\n"
    return entries


def add_to_toctree(toctree: str, source: Path) -> str:
    """Accelerate's `_toctree.yml` with the pages of the folder `source` in it."""
    # Each goes right after its neighbour, so the last one has to go in first.
    for page, entry in reversed(toctree_entries(source).items()):
        neighbour = NEIGHBOURS.get(page.partition("/")[0])
        match = re.search(rf"^( *)- local: {neighbour}\n.*title: .*\n", toctree, re.MULTILINE)
        if not match:
            raise ForkError(f"{page} has no place in the table of contents: see NEIGHBOURS in tools/pages.py.")
        toctree = toctree[: match.end()] + textwrap.indent(entry, match[1]) + toctree[match.end() :]
    return toctree


def stage(folder: Path) -> None:
    """Copies the pages beside a table of contents of their own, which doc-builder needs."""
    shutil.copytree(SOURCE, emptied(folder), dirs_exist_ok=True)
    sections = textwrap.indent("".join(toctree_entries(SOURCE).values()), "  ")
    (folder / "_toctree.yml").write_text(f"- title: State dicts\n  sections:\n{sections}", encoding="utf-8")


def section(page: str, title: str) -> str:
    """The text under a heading, up to the next heading of its level or above. `page` is a path in the repository."""
    path = ROOT / page
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    headings = iter(_headings(text))
    start = next((heading for heading in headings if heading[2] == title), None)
    if not start:
        raise ForkError(f'{page} has no section "{title}", which patches/cover-letter.md includes.')
    end = next((heading.start() for heading in headings if len(heading[1]) <= len(start[1])), len(text))
    return text[start.end() : end].strip()


def _headings(text: str) -> list[re.Match[str]]:
    return [match for match in HEADING.finditer(text) if match[1]]
