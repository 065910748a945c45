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
Opens other tools' pickles without running code from them.

A pickle names the classes and functions that rebuild its objects, and unpickling calls them. Here each name that a
format is known to use gives a `Stub`, which only keeps the data, and any other name is refused. So a DeepSpeed checkpoint
also opens where DeepSpeed is not installed.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import torch


# Python 3.11.0 to 3.11.4 pickle an enum's member as a call of this.
ENUM_MEMBER = "builtins.getattr"


class Stub:
    """Stands for an object of another library. It has the object's attributes, and none of its code."""

    # What its class or function was called with, and its state if that was not a dict of attributes.
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


@contextmanager
def allowing(allowed: Iterable[Any]) -> Iterator[None]:
    """Let `torch.load` take more than it does by default. An item is a class, or `(replacement, the name in the file)`."""
    # On leaving the block, torch removes every item that it was given, even an item that the user had allowed before.
    before = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in allowed if item not in before]):
        yield


class PlainUnpickler(pickle.Unpickler):
    """For the pickles that `torch.load` cannot open. `allowed` has what to give for each name that may occur."""

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            raise ValueError(f"It names `{module}.{name}`, which its format does not need. No code runs from a file.")
        return found

    def persistent_load(self, reference: Any) -> Any:
        return reference
