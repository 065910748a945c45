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
"""Shows a progress bar once a read or a write has taken long enough for a user to wonder."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ...state import PartialState, is_initialized
from ...utils.tqdm import tqdm


_DELAY_SECONDS = 3


def process_index() -> int:
    # Making a `PartialState` would start a process group, which reading and writing files must not do.
    return PartialState().process_index if is_initialized() else 0  # type: ignore[has-type]


@contextmanager
def progress_bar(description: str, sizes: Iterable[int]) -> Iterator[Callable[[int], object]]:
    """For work on the sum of `sizes` bytes. Gives the function to call with each number of bytes that are done."""
    if process_index() or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    options = {"unit": "B", "unit_scale": True, "delay": _DELAY_SECONDS, "leave": False, "main_process_only": False}
    with tqdm(desc=description, total=sum(sizes), **options) as bar:  # type: ignore[arg-type]
        yield bar.update
