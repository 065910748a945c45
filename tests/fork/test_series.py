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
from tools import passages, tree
from tools.release import Release
from tools.workspace import write_files

from .checkout import Checkout, contents, run


STEPS = """
[[step]]
name = "first"
message = "First"
files = ["src/*"]

[[step]]
name = "second"
needs = []
message = "Second"
files = ["src/accelerate/state_dict/later.py", "docs/*"]
adds = { "src/accelerate/state_dict/__init__.py" = ["Later"] }
"""
TABLE = "from .later import Later\nKINDS = [\n    # Why it is first.\n    Later,\n    int,\n]\n"

GUIDE = "# Our guide\n\n## Figures\n\n```\n# a comment\n```\n\n### Detail\n\n42\n\n## Next\n\nMore\n"

# The number of patches for one process and DDP.
CORE = 6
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
    fork = Checkout.toy(
        tmp_path, {"a.py": "a = 1\nb = 2\n", "__init__.py": ""}, {"tests/test_theirs.py": "", "pyproject.toml": ""}
    )
    fork.edit("a.py", "a = 1\nours = 3\nb = 2\n")
    fork.write("patches/series.toml", STEPS)
    fork.write("patches/cover-letter.md", "{{ version }}\n{{ patches }}\n{{ usage_guides/ours.md#Figures }}\n")
    fork.write("src/accelerate/state_dict/__init__.py", TABLE)
    fork.write("src/accelerate/state_dict/later.py", "Later = 1\n")
    fork.write("docs/source/usage_guides/ours.md", GUIDE)
    return fork


def patches_of(fork):
    return sorted((fork.root / "build/series").glob("*.patch"))


def test_patches_have_context_and_a_row_comes_with_its_step(toy):
    assert "1 file changed, 1 insertion" in toy.tools("series")
    first, second = (path.read_text() for path in patches_of(toy))
    assert " a = 1\n+ours = 3\n b = 2\n" in first
    assert "Later" not in first
    assert "+from .later import Later\n KINDS = [\n+    # Why it is first.\n+    Later,\n     int," in second


def test_a_follow_up_is_left_out_with_those_that_need_it(toy):
    toy.write("patches/series.toml", STEPS + '[[step]]\nname = "third"\nneeds = ["second"]\nmessage = "Third"\n')
    toy.tools("series", "--leave", "second")
    (only,) = patches_of(toy)
    assert "Later" not in only.read_text()
    assert "first cannot be left out" in toy.tools("series", "--leave", "first", fails=True)


def test_a_step_cannot_add_a_statement_to_our_earlier_source(toy):
    toy.write("src/accelerate/state_dict/__init__.py", TABLE + "KINDS.append(Later)\n")
    assert "and not `KINDS.append(Later)`" in toy.tools("series", fails=True)
    toy.write("src/accelerate/state_dict/__init__.py", "")
    assert "names 'Later', which" in toy.tools("series", fails=True)


def test_each_patch_is_tested_without_the_later_ones(toy):
    toy.write("patches/series.toml", STEPS.replace('["src/*"]', '["src/*", "tests/*"]'))
    toy.write("tests/ours/test_first.py", "def test_later():\n    import accelerate.state_dict.later\n")
    toy.tools("series")
    output = toy.tools("test-series", fails=True)
    assert "No module named 'accelerate.state_dict.later'" in output
    assert "have no tests, or fail them: 0001-First.patch, 0002-Second.patch" in output


def test_the_cover_letter_quotes_the_docs(toy):
    toy.tools("series")
    letter = toy.read("build/series/cover-letter.md")
    assert letter.startswith("1.0\n") and letter.endswith("|\n```\n# a comment\n```\n\n### Detail\n\n42\n")
    assert "| 1 | First | 4 | 0 | 0 |  |\n| 2 | Second | 4 | 0 | 15 | `second` |" in letter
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


@pytest.mark.parametrize(
    "name, text, selector, left",
    [
        (
            "a.py",
            "class A:\n    x = 1\n\n    @slow\n    def f(self):\n        pass\n",
            "def f",
            "class A:\n    x = 1\n",
        ),
        ("a.py", "a\nif b:\n    c\nd\n", {"from": "if b", "to": "c", "was": "e\n"}, "a\ne\nd\n"),
        ("a.md", GUIDE, "## Figures", "# Our guide\n\n## Next\n\nMore\n"),
        ("a.md", GUIDE, "## Next", GUIDE.partition("\n## Next")[0]),
        ("a.md", "| a |\n| b |\n| c |\n", "| b", "| a |\n| c |\n"),
        ("a.md", "- a\n  b\n- c\n", "b", "- c\n"),
        ("a.md", "a\n\nb\nc\n\nd\n", "c", "a\n\nd\n"),
    ],
)
def test_passages(name, text, selector, left):
    assert passages.without(text, passages.find(name, text, selector)) == left


@slow
def test_the_real_series_ends_at_the_tree_that_we_ship_and_its_core_works_alone(tmp_path):
    fork = Checkout.real(tmp_path / "fork")
    # Without the cover letter, so that a renamed heading in the docs does not hide a broken series.
    fork.write("patches/cover-letter.md", "")
    fork.tools("series")

    upstream = Checkout(tmp_path / "upstream", Release.pinned().source_tree())
    source = upstream.root / "src"
    for number, patch in enumerate(patches_of(fork), 1):
        upstream.git("am", "--whitespace=error", str(patch))
        if number == CORE:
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
