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
What a pickle gets for each name that `torch.load(weights_only=True)` refuses, so that the rest of its file can be read.

A `deque`, a `defaultdict` and NumPy's numbers are rebuilt. An object of any other class becomes an `UnreadableEntry`.
torch adds items only to a true list or dict, so a container of another class is one of those until the file is read, and
holds a `_Pending` that says what it is to become. Such a placeholder cannot be replaced inside an object of a class that the
user has allowed, so a file that leaves any behind is refused.
"""

from __future__ import annotations

import gc
import pickle
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..errors import StateMismatchError
from ..format.layout import Path
from ..format.stored import UnreadableEntry
from ..format.tree import is_sequence, mapping_like, require_shallow, sequence_like
from .numpy_pickles import REPLACEMENTS, Unfinished


TRUST = "If you trust whoever made this checkpoint, pass `weights_only=False`."
# A `defaultdict` calls its factory long after the read, so that is never a function that the file has chosen freely.
_FACTORIES: dict[str, Any] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (bool, int, float, str, tuple, list, set, dict, deque, Counter, OrderedDict)
}


class _Pending:
    """The first item of a list, or the first key of a dict. `finish` makes the real value from the other items."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish


class StandIns:
    def __init__(self, names: Iterable[str], label: str) -> None:
        """`label` is what messages call the file."""
        self._label = label
        # For each class that is known to be a container: the function that makes a true list or dict for its items.
        self._containers: dict[str, Callable[..., Any]] = {
            "collections.deque": _pending_deque,
            "collections.defaultdict": partial(_pending_defaultdict, label),
        }
        self._placeholders: list[weakref.ref[Any]] = []
        # In the form that `torch.serialization.safe_globals` takes.
        self.allowed = [(self._replacement_for(name), name) for name in names]

    def run(self, load: Callable[[], Any]) -> Any:
        """The result of `load`, which unpickles the file. That starts over for each container class that it comes upon."""
        while True:
            self._placeholders.clear()
            try:
                state = _finished(load(), ())
                break
            except pickle.UnpicklingError as error:
                # Only torch's refusal to add items shows that a class is a subclass of `dict` or `list`.
                refused = [name for cls, name in self.allowed if f"but got {cls}" in str(error)]
                if not refused or refused[0] in self._containers:
                    raise
                make = _unreadable_list if "lists, but got" in str(error) else _unreadable_dict
                # Allowing such a class is no cure, since torch would still refuse to add its items.
                self._containers[refused[0]] = partial(make, f"{self._cause(refused[0])} {TRUST}")
        # Only the result is left of what was unpickled, so a placeholder that is still alive is somewhere inside it.
        if self._has_placeholders():
            gc.collect()
        if self._has_placeholders():
            raise StateMismatchError("A container or a NumPy array cannot be rebuilt inside another object.")
        return state

    def _has_placeholders(self) -> bool:
        return any(reference() is not None for reference in self._placeholders)

    def _cause(self, name: str) -> str:
        return f"Cannot read {self._label}: it holds a `{name}`, which is neither a tensor nor a plain value."

    def _replacement_for(self, name: str) -> Any:
        replacement, placeholders = REPLACEMENTS.get(name), self._placeholders
        if not isinstance(replacement, type):
            return replacement or self._class_for(name)

        def new(cls: type, *args: Any) -> Any:
            unfinished: Any = object.__new__(cls)
            placeholders.append(weakref.ref(unfinished))
            return unfinished

        return type(name, (replacement,), {"__new__": new})

    def _class_for(self, name: str) -> type[UnreadableEntry]:
        containers, placeholders = self._containers, self._placeholders

        class StandIn(UnreadableEntry):
            """Whatever it is given is dropped."""

            __slots__ = ()
            reason = f"{self._cause(name)} Allow that with `torch.serialization.add_safe_globals`. {TRUST}"

            def __new__(cls, *args: Any) -> Any:
                if name not in containers:
                    return super().__new__(cls)
                container = containers[name](*args)
                placeholders.append(weakref.ref(next(iter(container))))
                return container

            def __init__(self, *args: Any) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                pass

        StandIn.__qualname__ = name
        return StandIn


def _unreadable_list(reason: str, *args: Any) -> list[Any]:
    return [_Pending(lambda items: UnreadableEntry(reason))]


def _unreadable_dict(reason: str, *args: Any) -> dict[Any, Any]:
    # Unlike a plain dict, an `OrderedDict` takes the object's attributes too.
    return OrderedDict.fromkeys(_unreadable_list(reason))


def _pending_deque(items: Any = (), maxlen: int | None = None) -> list[Any]:
    return [_Pending(partial(deque, maxlen=maxlen)), *items]


def _pending_defaultdict(label: str, factory: Any = None) -> dict[Any, Any]:
    if factory is None:
        return {_Pending(partial(defaultdict, None)): None}
    # torch has given the real class for a name that it allows, such as `set`, and a stand-in for any other.
    for name, known in _FACTORIES.items():
        if factory is known or (isinstance(factory, type) and factory.__qualname__ == name):
            return {_Pending(partial(defaultdict, known)): None}
    return _unreadable_dict(
        f"Cannot read {label}: it holds a `defaultdict` whose factory is not a plain type. {TRUST}"
    )


def _finished(value: Any, path: Path) -> Any:
    """What the pickle has made, with its final value in place of each replacement."""
    require_shallow(path)
    if isinstance(value, Mapping):
        items = {key: _finished(item, (*path, key)) for key, item in value.items() if not isinstance(key, _Pending)}
        first = next(iter(value), None)
        return first.finish(items) if isinstance(first, _Pending) else mapping_like(value, items)
    if is_sequence(value):
        members = [_finished(item, (*path, i)) for i, item in enumerate(value)]
        return (
            members[0].finish(members[1:])
            if members and isinstance(members[0], _Pending)
            else sequence_like(value, members)
        )
    if isinstance(value, Unfinished):
        return value.value
    # A pickle may also hold the class or function itself, without calling it.
    is_stand_in = issubclass(value if isinstance(value, type) else type(value), UnreadableEntry)
    return UnreadableEntry(value.reason) if is_stand_in else value
