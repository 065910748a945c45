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
from tools import ROOT, series, tree
from tools.release import Release

from .checkout import Checkout, contents, run
from .test_architecture import FILES, imports


GUIDE = "# Our guide\n\n## Figures\n\n```\n# a comment\n```\n\n### Detail\n\n42\n\n## Next\n\nMore\n"
FIRST = {
    "message.txt": "Add it by hand\n\nIt is small.\n",
    "src/accelerate/a.py": "# splice below: a = 1\nfrom .b import ours\n",
    "src/accelerate/b.py": "# splice below: c = 1\nours = 3\n",
    "tests/test_state_dict.py": "from accelerate import a\n\ndef test_first():\n    assert a.ours == 3\n",
    "docs/source/usage_guides/ours.md": "# A short guide\n",
}
COMMAND_TEST = "tests/state_dict/commands/test_show.py"


@pytest.fixture
def toy(tmp_path):
    package = {"a.py": "a = 1\nb = 2\n", "b.py": "c = 1\n", "__init__.py": ""}
    fork = Checkout.toy(tmp_path, package, {"tests/test_theirs.py": "", "pyproject.toml": ""})
    for name, text in FIRST.items():
        fork.write(f"first_pull_request/1-small/{name}", text)
    fork.edit("a.py", "a = 1\nours = 3\nb = 2\n")
    fork.write("patches/cover-letter.md", "")
    fork.write("src/accelerate/state_dict/__init__.py", "")
    fork.write("tests/state_dict/test_core.py", "def test_core():\n    import accelerate.state_dict\n")
    fork.write("src/accelerate/state_dict/commands/show.py", "shown = 1\n")
    fork.write(COMMAND_TEST, "def test_show():\n    import accelerate.state_dict.commands.show\n")
    fork.write("docs/source/usage_guides/ours.md", GUIDE)
    return fork


def patches_of(fork):
    return sorted((fork.root / "build/series").glob("*.patch"))


def test_no_source_imports_a_later_follow_up():
    def place(name):
        return series.FOLLOW_UPS.index(series.follow_up_of(name))

    def place_of_module(name):
        path = "src/" + name.replace(".", "/")
        # The last part of an imported name is a package, a module, or a name in a module.
        return max(place(f"{path}/"), place(f"{path}.py"), place(f"{path.rpartition('/')[0]}.py"))

    early = [
        name
        for file in FILES
        for name in imports(file)
        if name.startswith("accelerate.") and place_of_module(name) > place(file.relative_to(ROOT).as_posix())
    ]
    # That import runs only in a job on XLA.
    assert early == ["accelerate.state_dict.engines.xla.XLAEngine"]


@slow
def test_the_core_replaces_the_first_pull_request_and_the_others_bring_their_folders(toy):
    assert "1 file changed, 1 insertion" in toy.tools("series")
    first, core, commands, docs = (path.read_text() for path in patches_of(toy))
    assert "Add it by hand" in first and " c = 1\n+ours = 3\n" in first
    assert " a = 1\n-from .b import ours\n+ours = 3\n b = 2\n" in core and " c = 1\n-ours = 3\n" in core
    assert "+shown = 1\n" in commands and COMMAND_TEST in commands
    assert "-# A short guide\n+# Our guide\n" in docs


@slow
def test_an_export_comes_with_the_follow_up_that_it_belongs_to(tmp_path):
    fork = Checkout.real(tmp_path)
    fork.write("patches/cover-letter.md", "")
    fork.tools("series")
    export = "+from ..state_dict.trainer import TrainerResumeMixin\n"
    (patch,) = (path for path in patches_of(fork) if export in path.read_text())
    assert patch.name.endswith("-Add-TrainerResumeMixin.patch")


@slow
def test_each_patch_runs_its_own_tests_and_the_first_ones(toy):
    toy.tools("series")
    output = toy.tools("test-series")
    runs = [output.count(f"{name} .") for name in ("test_state_dict.py", "test_core.py", "test_show.py")]
    assert runs == [4, 1, 1]

    # This test would pass at the end of the series, but comes before the module that it needs.
    toy.write("tests/state_dict/test_core.py", toy.read(COMMAND_TEST))
    toy.tools("series")
    assert "with the patches up to 0002-" in toy.tools("test-series", fails=True)


@slow
def test_only_xla_may_skip_all_of_its_tests(toy):
    skipping = "import pytest\n\npytest.skip(allow_module_level=True)\n"
    toy.write("tests/state_dict/engines/test_xla_spmd.py", skipping)
    toy.write(COMMAND_TEST, skipping)
    toy.tools("series")
    assert "with the patches up to 0004-Add-the-accelerate-checkpoint" in toy.tools("test-series", fails=True)


@slow
def test_a_follow_up_must_not_break_the_first_pull_request(toy):
    toy.edit("a.py", "a = 1\nours = 4\nb = 2\n")
    toy.tools("series")
    assert "with the patches up to 0002-" in toy.tools("test-series", fails=True)


@slow
def test_the_cover_letter_has_the_sizes_and_quotes_the_docs(toy):
    page = "docs/source/usage_guides/ours.md"
    toy.write("patches/cover-letter.md", "{{ version }}\n{{ patch 1 }}\n{{ " + page + "#Figures }}\n")
    toy.tools("series")
    expected = "1.0\n1. Add it by hand | 2 | 4 | 1\n```\n# a comment\n```\n\n### Detail\n\n42\n"
    assert toy.read("build/series/cover-letter.md") == expected
    toy.write(page, "# Our guide\n")
    assert 'has no section "Figures"' in toy.tools("series", fails=True)
    toy.write("patches/cover-letter.md", "{{ patch 5 }}\n")
    assert "asks for {{ patch 5 }}" in toy.tools("series", fails=True)


@slow
def test_our_pages_join_the_table_of_contents_of_a_clone(toy):
    before = "- sections:\n  - local: usage_guides/checkpoint\n    title: Theirs\n"
    after = "  title: Guides\n"
    toy.write("clone/docs/source/_toctree.yml", before + after)
    toy.write("docs/source/usage_guides/ours_too.md", "# More\n")
    toy.write("first_pull_request/1-small/message.txt", FIRST["message.txt"] + "\n---\nPlease list the page.\n")
    toy.tools("series")
    assert "Please list the page" in patches_of(toy)[0].read_text()
    toy.tools("series", "clone")
    assert "Please list the page" not in patches_of(toy)[0].read_text()
    assert '+    title: "A short guide"\n' in patches_of(toy)[0].read_text()
    ours = (
        '  - local: usage_guides/ours\n    title: "Our guide"\n  - local: usage_guides/ours_too\n    title: "More"\n'
    )
    assert toy.read("build/series/tree/docs/source/_toctree.yml") == before + ours + after


@pytest.mark.parametrize(
    "name, error",
    [
        ("tests/test_theirs.py", "would replace files of Accelerate's: tests/test_theirs.py"),
        ("src/accelerate/a.py", "run `make refresh` first"),
    ],
)
@slow
def test_a_file_that_the_series_would_get_wrong_is_refused(toy, name, error):
    toy.write(name, "x = 1\n")
    assert error in toy.tools("series", fails=True)


@slow
def test_the_real_series_ends_at_the_tree_that_we_ship(tmp_path):
    fork = Checkout.real(tmp_path / "fork")
    # Without the cover letter, so that a renamed heading in the docs does not hide a broken series.
    fork.write("patches/cover-letter.md", "")
    fork.tools("series")

    # In Accelerate's repository, unlike its sdist, `tests` is a package.
    upstream = Checkout(tmp_path / "upstream", Release.pinned().source_tree() | {"tests/__init__.py": b""})
    source = upstream.root / "src"
    for patch in patches_of(fork):
        upstream.git("am", "--whitespace=error", str(patch))
        # `make test-series` runs the tests of every patch. Those of the core are the likeliest to import a later one.
        if upstream.git("log", "-1", "--format=%s").strip() in (series.CORE.subject, series.FOLLOW_UPS[-1].subject):
            collect = ("pytest", "--collect-only", "tests/state_dict")
            run(sys.executable, "-m", *collect, cwd=upstream.root, PYTHONPATH=source)

    assert contents(source / "accelerate") == contents(tree.PACKAGE)
    for folder in ("tests/state_dict", "examples", "benchmarks", "docs"):
        assert contents(upstream.root / folder) == contents(fork.root / folder)


@slow
def test_the_real_cover_letter_lists_each_patch_on_two_screens(tmp_path):
    fork = Checkout.real(tmp_path)
    fork.tools("series")
    letter = fork.read("build/series/cover-letter.md")
    assert all(f"\n| {number + 1}. " in letter for number in range(len(patches_of(fork))))
    assert "{{ " not in letter and len(letter.splitlines()) <= 75
