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
"""
What a get and a load ask of each kind of target.

A get calls `Target.describe`. A load calls `Target.check`, which changes nothing and returns a `LoadPlan`. Once every
target has passed its check, the load calls `allocate` on every plan, and only then moves the data and calls `commit`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import StateMismatchError
from ..format.layout import Path, at, process_key
from ..geometry.shard import Shard
from ..transport.deliver import ReadItem
from .context import Described, GetContext, LoadContext
from .place import place
from .report import describe


class Section(NamedTuple):
    """A target's part of the state being loaded, with a `SavedTensor` for each tensor."""

    state: Any
    # A header is written once, at the top of what was saved, which may be a larger dict than this section.
    header: dict[str, Any]
    # The keys that lead from the dict with that header to this section. They were the target's path when it was saved.
    saved_path: Path


class LoadPlan:
    """How one target is to be loaded. Every plan of a call is allocated before the first one is committed."""

    # Reads whose source is spread over the processes, so that it has to be gathered from their `own_pieces`. They run after
    # the reads that `values_to_check` or `allocate` has just returned.
    gathers: Sequence[ReadItem] = ()

    @property
    def runs_user_code(self) -> bool:
        """Whether `commit` may call the user's own load code, which needs Python's cycle collector running."""
        return True

    def own_pieces(self) -> dict[Path, Shard]:
        """This process's piece of each tensor that any process may gather, under a name that all of them give it."""
        return {}

    def values_to_check(self, ctx: LoadContext) -> list[ReadItem] | None:
        """For a model whose check needs more than shapes: the reads that must come before `finish_check`."""
        return None

    def finish_check(self, ctx: LoadContext) -> None:
        """For a model: report the rest of what does not fit. No target has been written yet."""

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        """Make room without changing the target, and say where each saved tensor is to go."""
        return []

    def has_stale_data(self) -> bool:
        """Whether some tensors turned out not to be usable as they arrived, as master weights of another step are."""
        return False

    def mark_stale(self) -> None:
        """Runs on every process before `commit`, if any of them `has_stale_data`."""

    def commit(self, ctx: LoadContext) -> None:
        """Finish the load, once the tensors have arrived."""
        raise NotImplementedError

    def refresh(self, ctx: LoadContext) -> None:
        """Update what the engine derives from the target. Runs on every process, also after a failed write."""


@dataclass
class CallPlan(LoadPlan):
    """For state with no tensor to move: `function` loads it."""

    function: Callable[[], object]

    def commit(self, ctx: LoadContext) -> None:
        self.function()


@dataclass
class StatePlan(LoadPlan):
    """Hands `state` to `load`, with each tensor placed like its counterpart in `live`, or else on `device`."""

    load: Callable[[Any], object]
    state: Any
    live: Any
    device: torch.device | None = None
    # The object that is loaded. See `place`.
    owner: object = None

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads: list[ReadItem] = []
        self.state = place(self.state, self.live, reads, ctx, self.device, self.owner)
        return reads

    def commit(self, ctx: LoadContext) -> None:
        self.load(self.state)


class Target:
    """One object in one call. It keeps no state: what a load has to remember is in the plan that `check` returns."""

    # What error messages call this kind of target.
    kind = ""
    # The types of its objects. A kind that cannot go by types overrides `takes`.
    types: type | tuple[type, ...] = ()
    # What a user who has passed something else is told to pass.
    passed_as = ""
    # Lower numbers load first: models 0, optimizers 1, schedulers and scalers 2, dataloaders 3, custom 4, RNGs 5.
    load_order = 0
    # Whether the format's header may be added to its state when it is the only target.
    has_header = True
    # Whether `check` gets the saved tensors themselves, and not a `SavedTensor` for each. Only for small state.
    needs_values = False
    # Whether its plan has a `refresh`, a collective that updates the engine's copies after the commit.
    needs_refresh = False
    # The keys of what `describe_local` returns. A kind with none has no state that cannot be resharded.
    local_keys: frozenset[str] = frozenset()
    # The further keys that such state has only at times.
    optional_keys: frozenset[str] = frozenset()

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj = obj
        # The keys that lead to it in the dict of targets, and so to its state in the result.
        self.path = path

    @classmethod
    def takes(cls, obj: object) -> bool:
        return isinstance(obj, cls.types)

    def describe(self, ctx: GetContext) -> Described:
        """The state as this process holds it. Raises `NotReshardableError` if it cannot be mapped to whole tensors."""
        raise NotImplementedError

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        """Report or raise what does not fit, and change nothing. Returns `None` if there is nothing to write."""
        raise NotImplementedError

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        """In place of `describe`, for state that cannot be resharded: this process's own, as it is."""
        raise NotImplementedError

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        """In place of `check`, for what `describe_local` gave this process. `reason` says why it was saved so."""
        raise NotImplementedError

    def check_raw(self, state: Any) -> None:
        """Raise for a `state` that a load must not even start to read."""

    def check_absent(self, header: dict[str, Any], ctx: LoadContext) -> None:
        """Runs in place of `check` if the state has nothing for this target."""
        ctx.report.missing(self.path)

    def per_process_dict(self, state: Any) -> Any:
        """The dict in `state`, if any, of which each process saved only some keys while `check` needs them all."""

    def dict_with(self, section: Section, expected: str) -> Mapping[Any, Any]:
        """The section's state, which must be a dict that has the key `expected`."""
        if not isinstance(section.state, Mapping) or expected not in section.state:
            raise self.wrong_section(section)
        return section.state

    def wrong_section(self, section: Section) -> StateMismatchError:
        return StateMismatchError(
            at(
                self.path,
                f"This is not the state of one {self.kind}, but {describe(section.state)}. If it is a whole "
                f"checkpoint, pass only the {self.kind}'s entry, or pass the targets in a dict with the same keys.",
            )
        )

    def refuse_count(self, reason: str, ctx: LoadContext) -> None:
        """For state that cannot be shared out anew: an error, unless `strict=False` asks to go on without it."""
        if ctx.report.strict:
            ctx.report.mismatch(self.path, f"{reason} Pass `strict=False` to go on without it.")
        else:
            ctx.report.skipped(self.path)


class PerProcessTarget(Target):
    """State with one entry for each process: `{"num_processes": 2, "process_0": ..., "process_1": ...}`."""

    def entry(self, ctx: GetContext) -> Any:
        """This process's state, with a `Leaf` in place of each tensor."""
        raise NotImplementedError

    def describe(self, ctx: GetContext) -> Described:
        # No placements are kept: a full state has only the main process's header, which says nothing about the others.
        return Described({"num_processes": ctx.size, process_key(ctx.rank): self.entry(ctx)}, [self.path])

    def saved_count(self, section: Section) -> int:
        """The number of processes that saved the state."""
        count = self.dict_with(section, "num_processes")["num_processes"]
        if type(count) is not int or count < 1:
            raise StateMismatchError(at((*self.path, "num_processes"), "should be a positive integer."))
        return count

    def saved_entry(self, section: Section, rank: int) -> Any:
        if process_key(rank) not in section.state:
            raise StateMismatchError(at((*self.path, process_key(rank)), "is missing, so the state is damaged."))
        return section.state[process_key(rank)]
