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
Tensor subclasses that hold other tensors, such as quantized weights. torch's `__tensor_flatten__` takes one apart.

Wherever its parts are not whole tensors yet, a subclass is a record: a plain tuple with the fields of `Record`.
Its parts are tensors like any other, so nothing that moves or stores them has to know of subclasses.
"""

from __future__ import annotations

import copy
import dataclasses
import pickle
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import torch

from ..errors import StateMismatchError
from ..geometry.boxes import Shape
from ..geometry.shard import CPU
from .layout import HEADER, Path, at
from .tree import is_subclass, is_subclass_type, rebuild


SUBCLASS = f"{HEADER}.subclass"
# In a context: `(_OBJECT, class, contents)` is a dataclass, a named tuple or a member of an enum.
_OBJECT = f"{HEADER}.object"
# In a context: wherever the parts are.
_DEVICE = f"{HEADER}.device"
META = torch.device("meta")


class Record(NamedTuple):
    tag: str
    # The class, as `module:name`.
    kind: str
    shape: Shape
    stride: Shape
    dtype: torch.dtype
    # What `__tensor_flatten__` gives beside the names of the parts, in plain values.
    context: Any
    # A tensor, a shard or another record for each name.
    parts: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kind.rpartition(":")[2]


def is_record(value: Any) -> bool:
    return type(value) is tuple and len(value) == 7 and type(value[0]) is str and value[0] == SUBCLASS


def take_apart(tensor: Any, leaf: Callable[[torch.Tensor], Any] = lambda part: part) -> tuple[Any, ...]:
    """The record of `tensor`, with `leaf(part)` for each part."""
    names, context = tensor.__tensor_flatten__()
    caches = _caches(tensor)
    parts = {name: getattr(tensor, name) for name in names if name not in caches}
    parts = {name: take_apart(part, leaf) if is_subclass(part) else leaf(part) for name, part in parts.items()}
    kind = _name_of(type(tensor))
    return SUBCLASS, kind, tuple(tensor.shape), tensor.stride(), tensor.dtype, _plain(context), parts


def _caches(tensor: Any) -> set[str]:
    """`Module.state_dict` detaches its tensors. A part that this drops, such as a precomputed scale, is not state."""
    return set(tensor.__tensor_flatten__()[0]) - set(tensor.detach().__tensor_flatten__()[0])


def clear_caches(tensor: Any) -> None:
    """Drop what `tensor` has derived from the values that a load has replaced."""
    for name in _caches(tensor):
        setattr(tensor, name, getattr(tensor.detach(), name))


def put_together(value: Any, leaf: Callable[[Any], torch.Tensor] = lambda part: part) -> torch.Tensor:
    """The tensor of a record, with `leaf(part)` for each part."""
    record = Record(*value)
    kind: Any = _tensor_class(record.kind)
    parts = {name: put_together(part, leaf) if is_record(part) else leaf(part) for name, part in record.parts.items()}
    context = _restored(record.context, kind, next((part.device for part in parts.values()), CPU))
    return kind.__tensor_unflatten__(parts, context, torch.Size(record.shape), record.stride)


def empty(value: Any, device: torch.device) -> torch.Tensor:
    """A new tensor for a record."""
    return put_together(value, lambda part: torch.empty(part.shape, dtype=part.dtype, device=device))


def with_tensors(state: Any, path: Path = ()) -> Any:
    """`state` with a tensor for each record. Records with the same parts are tied, and get one."""
    made: dict[Any, torch.Tensor] = {}

    def leaf(value: Any, where: Path) -> Any:
        if not is_record(value):
            return value
        key = (*value[1:5], *(id(part) for _, part in leaves(value)))
        if key not in made:
            try:
                made[key] = put_together(value)
            except StateMismatchError as error:
                raise StateMismatchError(at(where, str(error))) from None
        return made[key]

    return rebuild(state, leaf, path, stop=is_record)


def with_records(state: Any) -> Any:
    return rebuild(state, lambda value, _: take_apart(value) if is_subclass(value) else value)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The parts of a record and of the records in it. Anything else is its own only part."""
    if is_record(value):
        for name, part in Record(*value).parts.items():
            yield from leaves(part, (*path, name))
    else:
        yield path, value


def pair_parts(saved: Any, live: Any) -> list[tuple[Any, Any]]:
    theirs = dict(leaves(saved))
    return [(theirs[path], part) for path, part in leaves(live)]


def layout(value: Any) -> dict[Path, Any]:
    """The shape and dtype of each part."""
    return {path: (tuple(part.shape), part.dtype) for path, part in leaves(value)}


def difference(saved: Any, live: Any) -> str | None:
    """Why the bytes of one record or tensor would mean something else in the other."""
    if not (is_record(saved) and is_record(live)):
        if is_record(saved) or is_record(live) or not hasattr(saved, "shape"):
            return f"is {_in_words(saved)} in the state, and {_in_words(live)} here."
        was, now = ((tuple(part.shape), part.dtype) for part in (saved, live))
        return None if was == now else f"has shape {was[0]} and {was[1]} in the state, and {now[0]} and {now[1]} here."
    a, b = Record(*saved), Record(*live)
    if a.kind != b.kind:
        return f"is a `{a.kind}` in the state, and a `{b.kind}` here."
    if a.shape != b.shape:
        return f"has shape {a.shape} in the state, and {b.shape} here."
    if a.parts.keys() != b.parts.keys():
        return f"has the parts {list(a.parts)} in the state, and {list(b.parts)} here."
    for name in b.parts:
        if why := difference(a.parts[name], b.parts[name]):
            return f"has a part {name!r} that {why}"
    # Not every object in a context can be compared.
    if a.context != b.context and pickle.dumps(a.context) != pickle.dumps(b.context):
        return f"has the settings {a.context} in the state, and {b.context} here."
    return None


def record_in_words(value: Any) -> str | None:
    return f"a `{Record(*value).name}`" if is_record(value) else None


def _in_words(value: Any) -> str:
    return record_in_words(value) or ("a plain tensor" if hasattr(value, "shape") else f"a `{type(value).__name__}`")


def plain_values(value: Any) -> Any:
    """The one part of a record that is the tensor's values as they are, as in float8 training. Otherwise `None`."""
    record = Record(*value)
    part, *others = record.parts.values()
    if others or is_record(part) or (tuple(part.shape), part.dtype) != (record.shape, record.dtype):
        return None
    # Its context could still scale or shift them, so ask the class what a few numbers stand for.
    shape = (1,) * (len(record.shape) - 1) + (3,)
    numbers = torch.tensor([1.0, 3.0, 0.25], device=CPU).to(record.dtype).view(shape)
    probe = put_together(record._replace(shape=shape, stride=numbers.stride()), lambda _: numbers)
    try:
        return part if torch.equal(torch.empty_like(numbers).copy_(probe), numbers) else None
    except CANNOT:
        return None


# What subclasses raise for an operation that they lack, or that their blocks do not allow.
CANNOT = (RuntimeError, AssertionError, TypeError, ValueError, ArithmeticError, AttributeError, LookupError)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _tensor_class(name: str) -> type:
    """Only among those that the program has imported, since no code may run from a checkpoint."""
    kinds: list[type] = [torch.Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in reversed(kinds):
        if _name_of(kind) == name and is_subclass_type(kind):
            return kind
    raise _not_imported(name)


def _not_imported(name: str) -> StateMismatchError:
    module, _, kind = name.partition(":")
    return StateMismatchError(
        f"needs the class `{kind}`, which this program has not imported. Import `{module}` first."
    )


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind is torch.device:
        return _DEVICE
    if kind is dict:
        return {key: _plain(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(_plain, value))
    if isinstance(value, Enum):
        return _OBJECT, _name_of(kind), value.name
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return _OBJECT, _name_of(kind), _plain(list(value))
    if dataclasses.is_dataclass(kind):
        return _OBJECT, _name_of(kind), {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(kind)}
    if isinstance(value, torch.Tensor):
        raise TypeError("is a tensor subclass whose `__tensor_flatten__` has a tensor that is not among its parts.")
    return copy.deepcopy(value)


def _restored(value: Any, owner: type, device: torch.device) -> Any:
    if type(value) is str:
        return device if value == _DEVICE else value
    if type(value) is dict:
        return {key: _restored(item, owner, device) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    if not (len(value) == 3 and type(value[0]) is str and value[0] == _OBJECT):
        return type(value)(_restored(item, owner, device) for item in value)
    kind, contents = _context_class(value[1], owner), _restored(value[2], owner, device)
    if issubclass(kind, Enum):
        return kind[contents]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, contents)
    restored = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(restored, field.name, contents[field.name])
    return restored


def _context_class(name: str, owner: type) -> Any:
    """A class of plain data from the library of the tensor's class `owner`, or one that torch has been told to trust."""
    module, _, inner = name.partition(":")
    kind: Any = sys.modules.get(module)
    for attribute in inner.split("."):
        kind = getattr(kind, "__dict__", {}).get(attribute)
    if not isinstance(kind, type):
        raise _not_imported(name)
    is_data = issubclass(kind, (Enum, tuple)) or dataclasses.is_dataclass(kind)
    is_own = kind.__module__.partition(".")[0] == owner.__module__.partition(".")[0]
    if not (is_data and (is_own or kind in torch.serialization.get_safe_globals())):
        raise StateMismatchError(
            f"needs an object of the class `{name}`. Only the dataclasses, enums and named tuples of the tensor's own "
            "library are made, and those that were passed to `torch.serialization.add_safe_globals`."
        )
    return kind
