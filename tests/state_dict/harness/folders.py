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
"""A folder for a case, and a safe way to change the files that its processes share."""

import tempfile
from pathlib import Path

from accelerate import PartialState


def temporary_folder(case):
    """A folder for a `unittest` case. Unlike pytest's `tmp_path` it does not outlast the case, as some fill it."""
    folder = tempfile.TemporaryDirectory()
    case.addCleanup(folder.cleanup)
    return Path(folder.name)


def change_files(action, *args):
    """
    Runs `action(*args)` on the main process while the others wait, so every process must call this. The first barrier
    lets the others finish with the files as they were, and the second keeps them from reading a change that is half made.
    """
    state = PartialState()
    state.wait_for_everyone()
    if state.is_main_process:
        action(*args)
    state.wait_for_everyone()
