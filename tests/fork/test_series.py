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

import sys

import pytest

from accelerate.test_utils.testing import slow
from tools import tree
from tools.prune import without
from tools.release import Release
from tools.workspace import write_files

from .checkout import Checkout, contents, run


STEPS = """
[[step]]
message = "First"
paths = ["src/*"]

[[step]]
message = "Second"
paths = ["src/accelerate/state_dict/later.py", "docs/*"]
"""

GUIDE = "# Our guide\n\n## Figures\n\n```\n# a comment\n```\n\n### Detail\n\n42\n\n## Next\n\nMore\n"

ROUND_TRIP = """
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(2, 2)
accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.load_from_state_dict(accelerator.get_state_dict())
"""


@pytest.fixture
def toy(tmp_path):
    fork = Checkout.toy(tmp_path, {"a.py": "a = 1\nb = 2\n"}, {"tests/test_theirs.py": ""})
    fork.edit("a.py", "a = 1\nours = 3\nb = 2\n")
    fork.write("patches/series.toml", STEPS)
    fork.write("patches/cover-letter.md", "{{ version }}\n{{ patches }}\n{{ usage_guides/ours.md#Figures }}\n")
    fork.write("src/accelerate/state_dict/__init__.py", "from .later import Later\n")
    fork.write("src/accelerate/state_dict/later.py", "Later = 1\n")
    fork.write("docs/source/usage_guides/ours.md", GUIDE)
    return fork


def patches_of(fork):
    return sorted((fork.root / "build/series").glob("*.patch"))


def test_patches_have_context_and_wait_for_the_modules_that_they_import(toy):
    assert "1 file changed, 1 insertion" in toy.tools("series")
    first, second = (path.read_text() for path in patches_of(toy))
    assert " a = 1\n+ours = 3\n b = 2\n" in first
    assert "Later" not in first
    assert "+from .later import Later" in second


def test_the_cover_letter_quotes_the_docs(toy):
    toy.tools("series")
    assert toy.read("build/series/cover-letter.md") == (
        "1.0\n1. First\n1. Second\n```\n# a comment\n```\n\n### Detail\n\n42\n"
    )
    toy.write("docs/source/usage_guides/ours.md", "# Our guide\n")
    assert 'has no section "Figures"' in toy.tools("series", fails=True)


def test_our_pages_join_the_table_of_contents_of_a_clone(toy):
    before = "- sections:\n  - local: usage_guides/checkpoint\n    title: Theirs\n"
    after = "  title: Guides\n"
    toy.write("clone/docs/source/_toctree.yml", before + after)
    toy.tools("series", "clone")
    ours = '  - local: usage_guides/ours\n    title: "Our guide"\n'
    assert toy.read("build/series/tree/docs/source/_toctree.yml") == before + ours + after


@pytest.mark.parametrize(
    "name, error",
    [
        ("examples/stray.py", "No step of patches/series.toml takes examples/stray.py"),
        ("tests/test_theirs.py", "would replace files of Accelerate's: tests/test_theirs.py"),
        ("src/accelerate/a.py", "run `make refresh` first"),
    ],
)
def test_a_file_that_the_series_would_get_wrong_is_refused(toy, name, error):
    toy.write(name, "x = 1\n")
    assert error in toy.tools("series", fails=True)


def test_pruning_takes_whole_statements_with_their_comments():
    source = (
        "from .late import Late\n"
        "def pick(x):\n"
        "    # Why it is late.\n"
        "    if isinstance(x, Late):\n"
        "        return 1\n"
        "    if x:\n"
        "        from . import late\n"
        "        return late.make(\n"
        "            x\n"
        "        )\n"
        "    return 2\n"
    )
    assert without(source, "package", {"package.late"}) == "def pick(x):\n    return 2\n"
    assert without(source, "package", {"package.other"}) == source


@slow
def test_the_real_series_works_after_each_patch_and_ends_at_the_tree_that_we_ship(tmp_path):
    fork = Checkout.real(tmp_path / "fork")
    # Without the cover letter, so that a renamed heading in the docs does not hide a broken series.
    fork.write("patches/cover-letter.md", "")
    fork.tools("series")

    upstream = Checkout(tmp_path / "upstream", Release.pinned().source_tree())
    source = upstream.root / "src"
    for patch in patches_of(fork):
        upstream.git("am", "--whitespace=error", str(patch))
        run(sys.executable, "-c", ROUND_TRIP, cwd=source)

    assert contents(source / "accelerate") == contents(tree.PACKAGE)
    for folder in ("tests/state_dict", "examples", "benchmarks", "docs"):
        assert contents(upstream.root / folder) == contents(fork.root / folder)

    # `make test-series` runs them all. In Accelerate's repository, unlike its sdist, `tests` is a package.
    write_files(upstream.root, {"tests/__init__.py": b""})
    run(sys.executable, "-m", "pytest", "--collect-only", "tests/state_dict", cwd=upstream.root, PYTHONPATH=source)


def test_the_real_cover_letter_is_filled_in(tmp_path):
    fork = Checkout.real(tmp_path)
    fork.tools("series")
    letter = fork.read("build/series/cover-letter.md")
    assert "src/accelerate/accelerator.py" in letter
    assert "{{ " not in letter
