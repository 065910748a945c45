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
from contextvars import ContextVar
from types import SimpleNamespace
from typing import IO, Any

import torch

from ...utils.versions import is_torch_version


# Set for the whole of one `read_state_dict`, whose readers open pickles in many places.
_weights_only: ContextVar[bool] = ContextVar("weights_only", default=True)
_TRUST = "If you trust whoever made this checkpoint, pass `weights_only=False`."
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
def pickle_policy(weights_only: bool) -> Iterator[None]:
    token = _weights_only.set(weights_only)
    try:
        yield
    finally:
        _weights_only.reset(token)


def load_pickle(file: str | IO[bytes], allowed: Iterable[Any] = (), mmap: bool = False) -> Any:
    """
    `torch.load`, which also takes the names in `allowed`. An item is a class, or `(replacement, the name in the file)`.
    Raises `NotImplementedError` for a file that may be intact, but is not safe to open.
    """
    if not _weights_only.get():
        replacements = {item[1]: item[0] for item in allowed if isinstance(item, tuple)}

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return replacements.get(f"{module}.{name}") or super().find_class(module, name)

        module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        try:
            return torch.load(file, map_location="cpu", weights_only=False, mmap=mmap, pickle_module=module)
        except (ImportError, AttributeError) as error:
            raise NotImplementedError(f"It names a class that this program does not have: {error}") from error
    if is_torch_version("<", "2.10.0"):
        raise NotImplementedError(
            "It is a pickle, and before torch 2.10 a crafted pickle can run code even with `weights_only=True` "
            f"(CVE-2026-24747). Upgrade torch. {_TRUST}"
        )
    # On leaving the block, torch removes every item that it was given, even an item that the user had allowed before.
    before = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([item for item in allowed if item not in before]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise NotImplementedError(f"It holds more than tensors and plain values. {_TRUST}\n{error}") from error


class PlainUnpickler(pickle.Unpickler):
    """For the pickles that `torch.load` cannot open. `allowed` has what to give for each name that may occur."""

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            if _weights_only.get():
                raise NotImplementedError(f"It names `{module}.{name}`, which its format does not need. {_TRUST}")
            return super().find_class(module, name)
        return found

    def persistent_load(self, reference: Any) -> Any:
        return reference
