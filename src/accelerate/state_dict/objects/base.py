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
"""What the two pipelines ask of a target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import StateMismatchError
from ..format.layout import HEADER, Path, at
from .context import GetContext, LoadContext, ReadItem
from .report import describe


class Section(NamedTuple):
    """A target's part of the state being loaded, with a `SavedTensor` for each tensor."""

    state: Any
    # The nearest header at or above it, and the way from there.
    header: dict[str, Any]
    route: Path


class Target:
    """One object in one call. A load runs `check` on all targets, then `allocate` on all, then fills and commits each."""

    kind = ""
    # Targets load in this order.
    load_order = 0
    # Whether its state may carry the header when it is the only target.
    has_header = True
    # Whether its state is small, and `check` needs the tensors themselves in place of a `SavedTensor`.
    small = False

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj = obj
        self.path = path

    def describe(self, ctx: GetContext) -> Any:
        """The state as this process holds it: a `Shard` for each tensor, and a copy of all else."""
        raise NotImplementedError

    def split_entries(self, state: Any) -> Any:
        """The dict in `state`, if any, of which `check` needs the keys that only other processes' sharded dicts have."""

    def check(self, section: Section, ctx: LoadContext) -> bool:
        """Report or raise what does not fit, and change nothing. Returns whether there is anything to load."""
        raise NotImplementedError

    def check_absent(self, header: dict[str, Any], ctx: LoadContext) -> None:
        """Stands in for `check` if the state has nothing for this target."""
        ctx.report.missing(self.path)

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        """Make room, still changing nothing, and say where each saved tensor is to go."""
        return []

    def commit(self, ctx: LoadContext) -> None:
        """Finish the load, once the tensors have arrived."""

    def needs_refresh(self, ctx: LoadContext) -> bool:
        """The same on every process."""
        return False

    def refresh(self, ctx: LoadContext) -> None:
        """Runs on every process after `commit`, even if that failed somewhere, and so may communicate."""

    def own_dict(self, section: Section, expected: str) -> dict[Any, Any]:
        """The section without its header, if it is a dict that has the key `expected`."""
        if not isinstance(section.state, Mapping) or expected not in section.state:
            raise self.wrong_section(section)
        return {key: value for key, value in section.state.items() if key != HEADER}

    def wrong_section(self, section: Section) -> StateMismatchError:
        return StateMismatchError(
            at(
                self.path,
                f"This is not the state of one {self.kind}, but {describe(section.state)}. If it is a whole "
                f"checkpoint, pass only the {self.kind}'s entry, or pass the targets in a dict with the same keys.",
            )
        )
