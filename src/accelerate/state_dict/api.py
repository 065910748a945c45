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
"""The small types that users pass and get back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class _Default:
    name: str

    def __repr__(self) -> str:
        return self.name


# Stands for everything prepared or registered. `None` would hide `get_state_dict(accelerator.scaler)` with no scaler.
ALL: Any = _Default("ALL")
# The default of `out`. A loop that reuses its last result starts with `out=None`, and that must be a snapshot too.
NOT_GIVEN: Any = _Default("NOT_GIVEN")


@dataclass
class LoadResult:
    """
    What [`~Accelerator.load_from_state_dict`] returns. A key is a path into the state, such as `"model/head.weight"`.

    Args:
        missing_keys (`list[str]`):
            What the targets have and the state lacks. Only `strict=False` lets a load go on without these.
        unexpected_keys (`list[str]`):
            What the state has and the targets lack. Only `strict=False` lets a load pass over these.
        skipped_keys (`list[str]`):
            What both have but cannot be carried over, such as RNG state from another number of processes.
        values (`dict`):
            The saved bools, numbers, strings and lists of them, under the keys that they have among the targets.
    """

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    skipped_keys: list[str] = field(default_factory=list)
    values: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RNGState:
    """
    A target that stands for each process's global random generators: Python's, NumPy's, torch's and the device's.

    Example:

    ```python
    >>> from accelerate import Accelerator
    >>> from accelerate.utils import RNGState

    >>> accelerator = Accelerator()
    >>> state = accelerator.get_state_dict({"rng": RNGState()})
    >>> result = accelerator.load_from_state_dict(state, {"rng": RNGState()})
    ```
    """


@dataclass(frozen=True, eq=False)
class PerProcess:
    """
    Marks an object whose state belongs to one process. The state gets an entry for each process in its place, and loads
    only on as many. Any other object is compared between the processes, and what differs is kept in the header.

    Args:
        obj (`object`):
            An object with `state_dict` and `load_state_dict` methods.

    Example:

    ```python
    >>> from accelerate.utils import PerProcess

    >>> state = accelerator.get_state_dict({"replay": PerProcess(replay_buffer)})
    >>> accelerator.register_for_checkpointing(PerProcess(running_metric))
    ```
    """

    obj: Any

    def __post_init__(self) -> None:
        if not has_state(self.obj):
            raise TypeError(
                "`PerProcess` takes an object with `state_dict` and `load_state_dict` methods, "
                f"not a `{type(self.obj).__name__}`."
            )

    def state_dict(self) -> Any:
        return self.obj.state_dict()

    def load_state_dict(self, state_dict: Any) -> Any:
        return self.obj.load_state_dict(state_dict)


def has_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
