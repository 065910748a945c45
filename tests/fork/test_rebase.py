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


A = "src/accelerate/a.py"


@pytest.fixture
def fork(tmp_path):
    checkout = Checkout.toy(tmp_path, {"a.py": "1\n2\n3\n4\n", "old.py": "old\n"})
    checkout.edit("a.py", "1\n2\n3\nours\n4\n")
    return checkout


def test_edits_follow_their_context_to_another_release_and_back(fork):
    before = contents(fork.root)
    fork.publish("2.0", {"a.py": "new\nnew\n1\n2\n3\n4\n", "new.py": "new\n"})

    fork.tools("pin", "2.0")
    assert contents(fork.root / "src/accelerate") == {"a.py": b"new\nnew\n1\n2\n3\nours\n4\n", "new.py": b"new\n"}

    fork.tools("pin", "1.0")
    assert contents(fork.root) == before


def test_a_conflict_stops_for_a_resolution(fork):
    fork.publish("2.0", {"a.py": "1\n2\n3\ntheirs\n4\n"})
    assert f"Conflicts in {A}" in fork.tools("pin", "2.0", fails=True)
    assert "<<<<<<< fork\nours\n" in fork.read(A)
    assert "Unresolved conflicts in a.py" in fork.tools("pin", "1.0", fails=True)

    fork.edit("a.py", "1\n2\n3\ntheirs\nours\n4\n")
    assert fork.read("patches/a.py.patch").endswith(".py\n@@ -4,0 +5 @@\n+ours\n")


def test_a_conflict_can_be_abandoned(fork):
    before = contents(fork.root)
    fork.git("add", "patches")
    fork.publish("2.0", {"a.py": "1\n2\n3\ntheirs\n4\n"})
    fork.tools("pin", "2.0", fails=True)

    fork.git("restore", "patches")
    fork.tools("assemble")
    assert contents(fork.root) == before


def test_nothing_moves_while_an_edit_is_unrefreshed(fork):
    fork.publish("2.0", {"a.py": "1\n2\n3\n4\n"})
    fork.write(A, "unrefreshed\n")
    before = contents(fork.root)
    assert "make refresh" in fork.tools("pin", "2.0", fails=True)
    assert contents(fork.root) == before


def test_nothing_moves_when_a_patched_file_is_gone(fork):
    fork.publish("2.0", {"old.py": "old\n"})
    before = contents(fork.root)
    assert "2.0 has no a.py" in fork.tools("pin", "2.0", fails=True)
    assert contents(fork.root) == before
