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
State that is bound to its partitioning, because the places of its pieces in the whole are not known. Only the sharded
form has it. In place of a target's state it has `{BOUND: reason, "num_processes": 2, "process_0": ...}`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import StateMismatchError
from .layout import HEADER, Path, at, process_key
from .tree import dicts_with, find


BOUND = f"{HEADER}.bound"


def bind(own: Any, reason: str, rank: int, size: int) -> dict[str, Any]:
    return {BOUND: reason, "num_processes": size, process_key(rank): own}


def with_advice(reason: object) -> str:
    """For the message of an `NotReshardableError`."""
    return f"{reason}. Only a state taken with `form='sharded'` resumes it, on the same set-up."


def is_bound(state: Any) -> bool:
    return isinstance(state, Mapping) and BOUND in state


def refusal(state: Mapping[str, Any], path: Path, why: str) -> StateMismatchError:
    return StateMismatchError(
        at(path, f"The state is bound to the partitioning that saved it, and {why} It was bound since: {state[BOUND]}")
    )


def unless_bound(state: Any, path: Path) -> Any:
    for where in dicts_with(state, BOUND):
        raise refusal(find(state, where), (*path, *where), "has no full form.")
    return state
