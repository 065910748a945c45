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
"""Another tool's checkpoint lacks some kinds of state, and says which in its header. Those are skipped."""

from __future__ import annotations

from typing import Any

from ..format.layout import Path
from ..format.stored import OPTIONAL
from ..targets import leaves
from .source import BaseSource


_NOT_IN_FILES = "was skipped and stays as it is, since this kind of checkpoint has no state that it can take."
_NO_TARGET = "was skipped, since this job has no such target. DeepSpeed takes the scheduler of its config by itself."


class OptionalKeysSource(BaseSource):
    def note_absent(self, node: Any, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        if saved_path[0] in header.get(OPTIONAL, ()):
            self.outline.skipped.update({target.path: _NOT_IN_FILES for target in leaves(node)})
        else:
            super().note_absent(node, path, header, saved_path)

    def note_unexpected(self, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        if saved_path[0] in header.get(OPTIONAL, ()):
            self.outline.skipped[path] = _NO_TARGET
        else:
            super().note_unexpected(path, header, saved_path)
