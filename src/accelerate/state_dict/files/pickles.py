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
format is known to use gives a `Stub`, which only keeps the data. So a DeepSpeed checkpoint also opens where DeepSpeed
is not installed. An object of any other class becomes an `UnreadableEntry`, or else the whole file is refused.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from ...utils.versions import is_torch_version
from ..errors import StateMismatchError
from ..format.stored import UnreadableEntry
from .numpy_pickles import DTYPE_CLASSES
from .stand_ins import TRUST, StandIns


# Set for the whole of one `read_state_dict`, whose readers open pickles in many places.
_weights_only: ContextVar[bool] = ContextVar("weights_only", default=True)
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


_PLAIN_NAMES = {
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **dict.fromkeys(["torch.device", "torch.serialization._get_layout", ENUM_MEMBER], Stub),
    "torch.Size": tuple,
}


@contextmanager
def pickle_policy(weights_only: bool) -> Iterator[None]:
    token = _weights_only.set(weights_only)
    try:
        yield
    finally:
        _weights_only.reset(token)


def load_pickle(file: str | bytes, label: str, allowed: Iterable[Any] = (), mmap: bool = False) -> Any:
    """
    `torch.load`, which also takes the names in `allowed`. An item is a class, or `(replacement, the name in the file)`.
    `file` is a path or the file's bytes, and `label` is what messages call it. Raises `NotImplementedError` for a file
    that may be intact, but is not safe to open.
    """
    if not _weights_only.get():
        replacements = {item[1]: item[0] for item in allowed if isinstance(item, tuple)}

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return replacements.get(f"{module}.{name}") or super().find_class(module, name)

        module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        try:
            return torch.load(_opened(file), map_location="cpu", weights_only=False, mmap=mmap, pickle_module=module)
        except (ImportError, AttributeError) as error:
            raise NotImplementedError(f"It names a class that this program does not have: {error}") from error
    if is_torch_version("<", "2.10.0"):
        raise NotImplementedError(
            "It is a pickle, and before torch 2.10 a crafted pickle can run code even with `weights_only=True` "
            f"(CVE-2026-24747). Upgrade torch. {TRUST}"
        )
    allowed = [*allowed, *(DTYPE_CLASSES if np.dtype in torch.serialization.get_safe_globals() else ())]
    try:
        with _allowing(allowed):
            return torch.load(_opened(file), map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        # torch's text has terminal codes.
        details = re.sub(r"\x1b\[\d*m", "", str(error))

    # Try again, with something harmless for each name that torch has refused.
    try:
        with _allowing(allowed):
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(_opened(file)))
        if names:
            details = f"It names {names}."
        stand_ins = StandIns(names, label)
        with _allowing([*allowed, *stand_ins.allowed]):
            state = stand_ins.run(lambda: torch.load(_opened(file), map_location="cpu", weights_only=True, mmap=mmap))
        if not isinstance(state, UnreadableEntry):
            return state
    except StateMismatchError as error:
        details += f" {error}"
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError, RuntimeError):
        # A refused name's object is a key, or a part of a tensor. The names say more than this error would.
        pass
    raise NotImplementedError(f"It holds more than tensors and plain values. {TRUST}\n{details}")


def _opened(file: str | bytes) -> str | IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else file


def _allowing(items: Iterable[Any]) -> AbstractContextManager[None]:
    # On leaving the block, torch removes every item that it was given, even an item that the user had allowed before.
    before = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in items if item not in before])


class PlainUnpickler(pickle.Unpickler):
    """
    For the pickles of `torch.distributed`, which `torch.load` cannot open. Each class of that package gives a `Stub`,
    and `allowed` has what to give for the other names that may occur.
    """

    def __init__(self, data: bytes | memoryview, allowed: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.allowed = {**_PLAIN_NAMES, **allowed}

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch.distributed."):
            return Stub
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            if _weights_only.get():
                raise NotImplementedError(f"It names `{module}.{name}`, which its format does not need. {TRUST}")
            return super().find_class(module, name)
        return found

    def persistent_load(self, reference: Any) -> Any:
        return reference
