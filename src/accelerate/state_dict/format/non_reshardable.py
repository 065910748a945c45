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
The stored form of state that cannot be resharded, which the docs call bound state.

Some state cannot be mapped back to whole tensors, such as 8-bit Adam's on a ZeRO partition. Each process then saves its
own as it is, and only the same layout can load it. Only the sharded form has such state. In place of the target's usual
state it has `{BOUND: reason, "num_processes": 2, "process_0": ...}`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import StateMismatchError
from .layout import HEADER, Path, at, process_key
from .tree import dicts_with, find


BOUND = f"{HEADER}.bound"
# Starts the tuple that stores a `LocalTensor`.
_PIECE = f"{HEADER}.piece"


def per_process_state(own: Any, reason: str, rank: int, size: int) -> dict[str, Any]:
    return {BOUND: reason, "num_processes": size, process_key(rank): own}


def reason_of(state: Any) -> str | None:
    """Why the saved `state` of a target cannot be resharded, or `None` if it can."""
    return str(state[BOUND]) if isinstance(state, Mapping) and BOUND in state else None


def with_advice(reason: object) -> str:
    """Completes the message of a `NotReshardableError`."""
    return f"{reason}. Only a state taken with `form='sharded'` resumes it, on the same set-up."


def refusal(reason: str, path: Path, why: str) -> StateMismatchError:
    return StateMismatchError(
        at(path, f"The state is bound to the partitioning that saved it, and {why} It was bound since: {reason}")
    )


def require_full_form(state: Any, path: Path) -> Any:
    """`state`, if all of it has a full form."""
    for where in dicts_with(state, BOUND):
        raise refusal(find(state, where)[BOUND], (*path, *where), "has no full form.")
    return state


class LocalTensor(NamedTuple):
    """One process's piece of a tensor, saved as if it were a whole tensor."""

    # Whether the process kept it in host memory, and not on its device.
    on_host: bool
    # The engine's plain description of how it was sharded, or `None` if it was not a distributed tensor.
    sharding_spec: Any
    # The shard or composite that stands for its data.
    data: Any

    def to_stored(self) -> tuple[Any, ...]:
        return _PIECE, *self

    @staticmethod
    def is_stored(value: object) -> bool:
        return type(value) is tuple and len(value) == 4 and type(value[0]) is str and value[0] == _PIECE

    @classmethod
    def from_stored(cls, stored: tuple[Any, ...]) -> LocalTensor:
        return cls(*stored[1:])
