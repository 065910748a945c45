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

from tools import tree
from tools.release import Release
from tools.workspace import write_files

from .checkout import Checkout, contents, run


pytestmark = pytest.mark.slow


GUIDE = "# Our guide\n\n## Figures\n\n```\n# a comment\n```\n\n### Detail\n\n42\n\n## Next\n\nMore\n"


@pytest.fixture
def toy(tmp_path):
    fork = Checkout.toy(
        tmp_path, {"a.py": "a = 1\nb = 2\n", "__init__.py": ""}, {"tests/test_theirs.py": "", "pyproject.toml": ""}
    )
    fork.edit("a.py", "a = 1\nours = 3\nb = 2\n")
    fork.write("patches/cover-letter.md", "{{ version }}\n{{ patches }}\n{{ usage_guides/ours.md#Figures }}\n")
    fork.write("src/accelerate/state_dict/__init__.py", "")
    fork.write("src/accelerate/state_dict/geometry/boxes.py", "Box = 1\n")
    fork.write("docs/source/usage_guides/ours.md", GUIDE)
    return fork


def patches_of(fork):
    return sorted((fork.root / "build/series").glob("*.patch"))


def test_patches_have_context_and_each_brings_its_folder(toy):
    assert "1 file changed, 1 insertion" in toy.tools("series")
    geometry, rest, docs = (path.read_text() for path in patches_of(toy))
    assert "+Box = 1\n" in geometry
    assert " a = 1\n+ours = 3\n b = 2\n" in rest
    assert "+# Our guide\n" in docs


def test_the_tests_run_on_the_release_with_the_patches_applied(toy):
    toy.write("tests/state_dict/test_a.py", "from accelerate import a\n\ndef test_a():\n    assert a.ours == 3\n")
    toy.tools("series")
    assert "1 passed" in toy.tools("test-series")
    toy.edit("a.py", "a = 1\nours = 4\nb = 2\n")
    toy.tools("series")
    assert "The tests fail in" in toy.tools("test-series", fails=True)


def test_the_cover_letter_quotes_the_docs(toy):
    toy.tools("series")
    letter = toy.read("build/series/cover-letter.md")
    assert letter.startswith("1.0\n") and letter.endswith("|\n```\n# a comment\n```\n\n### Detail\n\n42\n")
    assert "memory | 1 | 0 | 0 |\n| 3 | Add the docs, examples and benchmark | 0 | 0 | 15 |" in letter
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
        ("tests/test_theirs.py", "would replace files of Accelerate's: tests/test_theirs.py"),
        ("src/accelerate/a.py", "run `make refresh` first"),
    ],
)
def test_a_file_that_the_series_would_get_wrong_is_refused(toy, name, error):
    toy.write(name, "x = 1\n")
    assert error in toy.tools("series", fails=True)


def test_the_real_series_ends_at_the_tree_that_we_ship(tmp_path):
    fork = Checkout.real(tmp_path / "fork")
    # Without the cover letter, so that a renamed heading in the docs does not hide a broken series.
    fork.write("patches/cover-letter.md", "")
    fork.tools("series")

    upstream = Checkout(tmp_path / "upstream", Release.pinned().source_tree())
    source = upstream.root / "src"
    upstream.git("am", "--whitespace=error", *map(str, patches_of(fork)))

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
