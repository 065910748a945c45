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

import pytest

from .checkout import Checkout, contents


pytestmark = pytest.mark.slow


A, B = "src/accelerate/a.py", "src/accelerate/utils/b.py"


@pytest.fixture
def fork(tmp_path):
    return Checkout.toy(tmp_path, {"a.py": "a\n", "utils/b.py": "b\n"})


def pull_a_patch(fork):
    fork.write("patches/a.py.patch", "--- a/src/accelerate/a.py\n+++ b/src/accelerate/a.py\n@@ -1,0 +2 @@\n+pulled\n")


def test_a_refreshed_edit_is_assembled_again(fork):
    fork.edit("utils/b.py", "b\nours\n")
    (fork.root / B).unlink()
    fork.tools("assemble")
    assert fork.read(B) == "b\nours\n"
    assert contents(fork.root / "patches").keys() == {"pin.txt", "utils/b.py.patch"}


def test_undoing_an_edit_removes_its_patch(fork):
    fork.edit("a.py", "a\nours\n")
    fork.edit("a.py", "a\n")
    assert contents(fork.root / "patches").keys() == {"pin.txt"}


def test_assembling_keeps_an_unrefreshed_edit_and_updates_other_files(fork):
    fork.write(B, "b\nours\n")
    pull_a_patch(fork)
    assert f"{B} has edits" in fork.tools("assemble")
    assert (fork.read(A), fork.read(B)) == ("a\npulled\n", "b\nours\n")


def test_removing_a_patch_restores_the_file(fork):
    fork.edit("a.py", "a\nours\n")
    (fork.root / "patches/a.py.patch").unlink()
    fork.tools("assemble")
    assert fork.read(A) == "a\n"


def test_refreshing_a_stale_file_does_not_undo_its_new_patch(fork):
    pull_a_patch(fork)
    fork.tools("refresh")
    assert "+pulled" in fork.read("patches/a.py.patch")
    assert fork.read(A) == "a\npulled\n"


@pytest.mark.parametrize("command", ["assemble", "refresh"])
def test_a_file_and_its_patch_that_both_changed_are_both_kept(fork, command):
    fork.write(A, "a\nours\n")
    pull_a_patch(fork)
    assert A in fork.tools(command, fails=True)
    assert fork.read(A) == "a\nours\n"
    assert "+pulled" in fork.read("patches/a.py.patch")


def test_refreshing_one_file_leaves_the_others(fork):
    fork.write(A, "a\nours\n")
    fork.write(B, "b\nunfinished\n")
    fork.tools("refresh", "a.py")
    assert contents(fork.root / "patches").keys() == {"pin.txt", "a.py.patch"}
    assert fork.read(B) == "b\nunfinished\n"


def test_refresh_refuses_what_it_cannot_record(fork):
    assert "Not in Accelerate's package: c.py" in fork.tools("refresh", "c.py", fails=True)
    fork.write(A, "a\nours")
    assert "must end with a newline" in fork.tools("refresh", fails=True)


def test_a_wheel_with_another_hash_is_refused(fork):
    fork.publish("1.0", {"a.py": "something else\n"})
    assert "is not Accelerate 1.0" in fork.tools("assemble", fails=True)
    assert fork.read(A) == "a\n"
