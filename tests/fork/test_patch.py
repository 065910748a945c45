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

from hypothesis import given, settings
from hypothesis import strategies as st

from tools import patch


# Among them are lines that look like parts of a patch.
LINES = [b"a\n", b"b\n", b"\n", b"c\r\n", b"\x0c\n", b"++ b/x\n", b"-- a/x\n", b"@@ -1 +1 @@\n", "é\n".encode()]
files = st.lists(st.sampled_from(LINES)).map(b"".join)


@settings(derandomize=True, deadline=None, database=None)
@given(files, files)
def test_applying_a_patch_gives_the_file_that_it_was_made_from(old, new):
    assert patch.apply(old, patch.make("x.py", old, new)) == new


def test_a_patch_holds_no_unchanged_line():
    made = patch.make("x.py", b"theirs\ntheirs too\n", b"theirs\nours\ntheirs too\n")
    assert made == b"--- a/src/accelerate/x.py\n+++ b/src/accelerate/x.py\n@@ -1,0 +2 @@\n+ours\n"
