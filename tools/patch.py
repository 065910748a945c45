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
"""Unified diffs without context lines. They are exact, because the file that they apply to is fixed by hash."""

import difflib
import re


HUNK_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+\S+ @@\n", re.MULTILINE)


def make(name: str, old: bytes, new: bytes) -> bytes:
    a, b = (f"{side}/src/accelerate/{name}".encode() for side in "ab")
    return b"".join(difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), a, b, n=0))


def apply(old: bytes, patch: bytes) -> bytes:
    lines = old.splitlines(True)
    parts = HUNK_HEADER.split(patch)
    # Last hunk first, so that the line numbers of the others stay true.
    for line, length, body in reversed(list(zip(parts[1::3], parts[2::3], parts[3::3]))):
        count = int(length or 1)
        # A hunk that removes nothing names the line before it.
        start = int(line) - 1 if count else int(line)
        lines[start : start + count] = [text[1:] for text in body.splitlines(True) if text.startswith(b"+")]
    return b"".join(lines)
