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
Takes apart a tensor subclass that holds other tensors, such as a quantized weight, and puts it together again.

torch's `__tensor_flatten__` and `__tensor_unflatten__` do the work. This module turns what they exchange into plain
values, so that a checkpoint needs no pickled class, and it rebuilds only classes that the program has already imported.
"""

from __future__ import annotations

import copy
import dataclasses
import pickle
import sys
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import torch

from ..errors import StateMismatchError
from ..geometry.boxes import Shape
from ..geometry.composite import Composite
from ..geometry.shard import CPU, Shard
from .layout import HEADER, Path, at
from .tree import is_composite, is_subclass, is_subclass_type, rebuild


# A stored subclass is the tuple `(SUBCLASS, kind, shape, stride, dtype, context, parts)`, with the fields of `Composite`.
SUBCLASS = f"{HEADER}.subclass"
# In a context: `(_OBJECT, class, contents)` is a dataclass, a named tuple or a member of an enum.
_OBJECT = f"{HEADER}.object"
# In a context: stands for the device that the parts are on, which may be another after a load.
_DEVICE = f"{HEADER}.device"
META = torch.device("meta")

Part = TypeVar("Part")
Other = TypeVar("Other")


def to_stored(composite: Composite[Any]) -> tuple[Any, ...]:
    """The plain tuple that a checkpoint has for `composite`."""
    parts = {name: to_stored(part) if is_composite(part) else part for name, part in composite.parts.items()}
    return SUBCLASS, composite.kind, composite.shape, composite.stride, composite.dtype, composite.context, parts


def is_stored(value: object) -> bool:
    return type(value) is tuple and len(value) == 7 and type(value[0]) is str and value[0] == SUBCLASS


def from_stored(stored: tuple[Any, ...]) -> Composite[Any]:
    """The reverse of `to_stored`."""
    _, kind, shape, stride, dtype, context, parts = stored
    parts = {name: from_stored(part) if is_stored(part) else part for name, part in parts.items()}
    return Composite(kind, shape, stride, dtype, context, parts)


def take_apart(tensor: Any) -> Composite[torch.Tensor]:
    names, context = tensor.__tensor_flatten__()
    caches = _caches(tensor)
    parts = {name: getattr(tensor, name) for name in names if name not in caches}
    parts = {name: take_apart(part) if is_subclass(part) else part for name, part in parts.items()}
    return Composite(
        _name_of(type(tensor)), tuple(tensor.shape), tensor.stride(), tensor.dtype, _plain(context), parts
    )


def _caches(tensor: Any) -> set[str]:
    """`Module.state_dict` detaches its tensors. A part that this drops, such as a precomputed scale, is not state."""
    return set(tensor.__tensor_flatten__()[0]) - set(tensor.detach().__tensor_flatten__()[0])


def clear_caches(tensor: Any) -> None:
    """Drop what `tensor` has derived from the values that a load has replaced."""
    for name in _caches(tensor):
        setattr(tensor, name, getattr(tensor.detach(), name))


def put_together(composite: Composite[torch.Tensor]) -> torch.Tensor:
    """The reverse of `take_apart`."""
    kind: Any = _tensor_class(composite.kind)
    parts = {name: put_together(p) if isinstance(p, Composite) else p for name, p in composite.parts.items()}
    context = _restored(composite.context, kind, next((part.device for part in parts.values()), CPU))
    return kind.__tensor_unflatten__(parts, context, torch.Size(composite.shape), composite.stride)


def empty(composite: Composite[Any], device: torch.device) -> torch.Tensor:
    """A new tensor of the subclass, with uninitialized parts."""
    return put_together(composite.map(lambda part: torch.empty(part.shape, dtype=part.dtype, device=device)))


def with_tensors(state: Any, path: Path = (), tensor_for: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """
    `state` with `tensor_for(shard)` in place of each shard, and with each composite put together. Composites that have
    the same parts are a tied weight, and become one tensor.
    """
    made: dict[tuple[Any, ...], torch.Tensor] = {}

    def leaf(value: Any, where: Path) -> Any:
        if type(value) is not Composite:
            return tensor_for(value) if type(value) is Shard else value
        key = (value.kind, value.shape, value.stride, value.dtype, *map(id, value.leaves().values()))
        if key not in made:
            try:
                made[key] = put_together(value.map(tensor_for))
            except StateMismatchError as error:
                raise StateMismatchError(at(where, str(error))) from None
        return made[key]

    return rebuild(state, leaf, path, stop=is_composite)


def leaves(value: Part | Composite[Part]) -> dict[Path, Part]:
    """Like `Composite.leaves`, where an ordinary tensor or shard is its own only part."""
    return value.leaves() if isinstance(value, Composite) else {(): value}


def pair_parts(saved: Part | Composite[Part], live: Other | Composite[Other]) -> list[tuple[Part, Other]]:
    """Each part of `saved` with the part of `live` that has its name. The two must have no `difference`."""
    saved_parts = leaves(saved)
    return [(saved_parts[path], part) for path, part in leaves(live).items()]


def layout(composite: Composite[Any]) -> dict[Path, tuple[Shape, torch.dtype]]:
    """The shape and dtype of each part."""
    return {path: (tuple(part.shape), part.dtype) for path, part in composite.leaves().items()}


def difference(saved: Any, live: Any) -> str | None:
    """Why the bytes of `saved` would mean something else in `live`, or `None`. Each is a composite or a tensor."""
    if not (is_composite(saved) and is_composite(live)):
        if is_composite(saved) or is_composite(live) or not hasattr(saved, "shape"):
            return f"is {_in_words(saved)} in the state, and {_in_words(live)} here."
        was, now = ((tuple(part.shape), part.dtype) for part in (saved, live))
        return None if was == now else f"has shape {was[0]} and {was[1]} in the state, and {now[0]} and {now[1]} here."
    if saved.kind != live.kind:
        return f"is a `{saved.kind}` in the state, and a `{live.kind}` here."
    if saved.shape != live.shape:
        return f"has shape {saved.shape} in the state, and {live.shape} here."
    if saved.parts.keys() != live.parts.keys():
        return f"has the parts {list(saved.parts)} in the state, and {list(live.parts)} here."
    for name in live.parts:
        if why := difference(saved.parts[name], live.parts[name]):
            return f"has a part {name!r} that {why}"
    # Some objects in a context have no `__eq__`, so contexts also count as equal if their pickles are.
    if saved.context != live.context and pickle.dumps(saved.context) != pickle.dumps(live.context):
        return f"has the settings {saved.context} in the state, and {live.context} here."
    return None


def _in_words(value: object) -> str:
    if isinstance(value, Composite):
        return f"a `{value.name}`"
    return "a plain tensor" if hasattr(value, "shape") else f"a `{type(value).__name__}`"


def plain_values(composite: Composite[Any]) -> Any:
    """
    The only part of a subclass that merely wraps the tensor's values, as a weight in float8 training does. For any
    other subclass, `None`.
    """
    (name, part), *others = composite.parts.items()
    if others or is_composite(part) or (tuple(part.shape), part.dtype) != (composite.shape, composite.dtype):
        return None
    # The context could still scale or shift the values, so ask the class what a few numbers stand for.
    shape = (1,) * (len(composite.shape) - 1) + (3,)
    numbers = torch.tensor([1.0, 3.0, 0.25], device=CPU).to(composite.dtype).view(shape)
    probe = put_together(dataclasses.replace(composite, shape=shape, stride=numbers.stride(), parts={name: numbers}))
    try:
        return part if torch.equal(torch.empty_like(numbers).copy_(probe), numbers) else None
    except UNSUPPORTED:
        return None


# What subclasses raise for an operation that they lack, or that their blocks do not allow.
UNSUPPORTED = (RuntimeError, AssertionError, TypeError, ValueError, ArithmeticError, AttributeError, LookupError)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_imported(kind: str) -> bool:
    """Whether the program has imported the module of the class that a composite names as its `kind`."""
    return kind.partition(":")[0] in sys.modules


def _tensor_class(name: str) -> type:
    """Looks only among the classes that the program has imported, since no code may run from a checkpoint."""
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
    """A subclass's context in values that `torch.load(weights_only=True)` accepts."""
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
    """The reverse of `_plain`, for a tensor of the class `owner` whose parts are on `device`."""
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
