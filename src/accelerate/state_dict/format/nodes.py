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
Stores nested state without a pickle: as JSON, with the tensors set aside under names.

JSON alone would lose tuples, integer keys, infinities and much else. So each value becomes a node, which is either a JSON
scalar that stands for itself, or a list that starts with the value's kind:

    ["tuple", 0.9, 0.999]
    ["dict", key, value, key, value]
    ["tensor", "model/head.weight"]
    ["subclass", the class and settings of a tensor subclass, the tensors inside it]

The JSON comes from a file that anyone may have written, so the decoder bounds its time, memory and recursion.
"""

from __future__ import annotations

import base64
import json
import math
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch

from ..errors import DamagedCheckpointError, StateMismatchError
from .layout import MAX_DEPTH, Path, show
from .stored import MappedTensor, StoredTensor, UnreadableEntry, in_memory
from .subclass import SUBCLASS, UNSUPPORTED, from_stored, put_together, take_apart, to_stored
from .tree import is_composite, is_subclass


Node: TypeAlias = bool | int | float | str | list[Any] | None

_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A table, because `getattr(torch, name)` imports a module for some names.
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# Stands in a path for a key or a member of a set, which has no index of its own.
_KEY = "<key>"
# Python takes quadratic time over keys with equal hashes, and a file can choose numbers that have them.
_MAX_COLLISIONS = 256


def _named(path: Path) -> str:
    return f"`{show(path)}`" if path else "the state"


def _check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"`{show(path[:6])}/...` is nested more than {MAX_DEPTH} levels deep.")


def _collide(keys: Collection[object]) -> bool:
    return len(keys) > _MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > _MAX_COLLISIONS


class Encoder:
    """Turns values into nodes, and collects their tensors in `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        # The ids of the containers around the current value, by which a cycle is noticed.
        self.ancestors: set[int] = set()
        # Tied names share one `StoredTensor`, which is read once.
        self.stored: dict[StoredTensor, Node] = {}
        # The memory that `tensors` already use. safetensors refuses two tensors that share memory.
        self.storages: set[tuple[torch.device, int]] = set()
        # The node of each distinct view of memory, so that a tied weight is stored once. The tensor is kept with its
        # node, or a mapping that makes its tensors on access could give the same address to the next tensor.
        self.views: dict[tuple[object, ...], tuple[torch.Tensor, list[str]]] = {}

    def encode(self, value: Any, path: Path, hashed: bool = False) -> Node:
        """Returns the node for `value`. `hashed` is set inside a key or a member of a set."""
        # Types must match exactly: an enum or a named tuple would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            # Python limits the length of decimal integers, and not that of hexadecimal ones.
            return value if value.bit_length() <= 64 else ["int", hex(value)]
        if kind is float:
            return value if math.isfinite(value) else ["float", str(value)]
        if kind is complex:
            return ["complex", str(value.real), str(value.imag)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value)]
        if kind is torch.Size:
            return ["Size", *value]
        if kind in (torch.Tensor, torch.nn.Parameter, MappedTensor) and not hashed:
            return self.encode_tensor(in_memory(value), path)
        if kind is StoredTensor and not hashed:
            if value not in self.stored:
                self.stored[value] = self.encode_stored(value, path)
            return self.stored[value]
        if kind in _COLLECTIONS.values() or (isinstance(value, Mapping) and not hashed):
            return self.encode_container(value, path, hashed)
        if (is_subclass(value) or is_composite(value)) and not hashed:
            _, *settings, parts = to_stored(value if is_composite(value) else take_apart(value))
            return ["subclass", self.encode(settings, path), self.encode(parts, path)]
        if kind is UnreadableEntry:
            value.refuse()
        what = "a key or set member" if hashed else "a value"
        raise TypeError(
            f"Cannot flatten {_named(path)}: it has {what} of type `{kind.__module__}.{kind.__qualname__}`, and "
            "nothing is pickled. Convert it to plain Python values or tensors."
        )

    def encode_container(self, value: Any, path: Path, hashed: bool) -> list[Any]:
        if id(value) in self.ancestors:
            raise ValueError(f"Cannot flatten {_named(path)}: it contains itself.")
        if isinstance(value, (Mapping, set, frozenset)) and _collide(value):
            raise ValueError(f"Cannot flatten {_named(path)}: more than {_MAX_COLLISIONS} of its keys have one hash.")
        _check_depth(path)
        self.ancestors.add(id(value))
        kind = type(value)
        node: list[Any] = [kind.__name__]
        if isinstance(value, Mapping):
            if kind not in _MAPPINGS.values():
                node = ["dict"]
            for key, item in value.items():
                node += [self.encode(key, (*path, _KEY), hashed=True), self.encode(item, (*path, key))]
        elif kind in (set, frozenset):
            # Sorted, so that equal states give equal files.
            node += sorted((self.encode(item, (*path, _KEY), hashed=True) for item in value), key=json.dumps)
        else:
            node += [self.encode(item, (*path, index), hashed) for index, item in enumerate(value)]
        self.ancestors.remove(id(value))
        return node

    def encode_tensor(self, tensor: torch.Tensor, path: Path) -> list[str]:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise TypeError(
                f"Cannot flatten {_named(path)}: sparse, quantized, nested and meta tensors have no format."
            )
        # `Module.state_dict` gives tied weights as two objects on the same memory. Empty tensors have no address.
        address = (tensor.device, tensor.data_ptr()) if tensor.numel() else id(tensor)
        view = (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        if view not in self.views:
            name = self.new_name(path)
            self.tensors[name] = self.unshared(tensor)
            self.views[view] = (tensor, ["complex_tensor" if tensor.is_complex() else "tensor", name])
        return self.views[view][1]

    def encode_stored(self, stored: StoredTensor, path: Path) -> Node:
        return self.encode_tensor(stored.full_tensor(), path)

    def unshared(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` as safetensors takes it: contiguous, real, and on memory that no earlier tensor uses."""
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if tensor.is_complex():
            # safetensors lacks most complex types.
            tensor = torch.view_as_real(tensor)
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        if storage in self.storages:
            return tensor.clone()
        self.storages.add(storage)
        return tensor

    def new_name(self, path: Path) -> str:
        name = show(path).encode(errors="backslashreplace").decode()
        # Paths can read alike, as the keys 0 and "0" do, and safetensors reserves one name.
        while name in self.tensors or name in ("", "__metadata__"):
            name += f"#{len(self.tensors)}"
        return name


def _damaged(path: Path, node: object) -> ValueError:
    return ValueError(f"The metadata is damaged at {_named(path)}: cannot read {reprlib.repr(node)}.")


class Decoder:
    """Turns nodes back into values. `used` has those of `tensors` that a node has named."""

    def __init__(self, tensors: Mapping[str, torch.Tensor | StoredTensor]) -> None:
        self.tensors = tensors
        self.used: dict[str, torch.Tensor | StoredTensor] = {}

    def decode(self, node: Node, path: Path) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["tensor" | "complex_tensor" as kind, str(name)]:
                return self.decode_tensor(name, kind == "complex_tensor", path)
            case [str(kind), *items] if kind in _MAPPINGS and len(items) % 2 == 0:
                _check_depth(path)
                keys = self.decode_keys(items[::2], path)
                return _MAPPINGS[kind]({key: self.decode(item, (*path, key)) for key, item in zip(keys, items[1::2])})
            case ["set" | "frozenset" as kind, *items]:
                _check_depth(path)
                return _COLLECTIONS[kind](self.decode_keys(items, path))
            case ["list" | "tuple" as kind, *items]:
                _check_depth(path)
                return _COLLECTIONS[kind]([self.decode(item, (*path, index)) for index, item in enumerate(items)])
            case ["subclass", ["list", *_] as settings, ["dict", *_] as parts]:
                return self.decode_subclass(self.decode(settings, path), self.decode(parts, path), path)
        try:
            return _decode_leaf(node)
        except (ValueError, RuntimeError):
            raise _damaged(path, node) from None

    def decode_subclass(self, settings: list[Any], parts: dict[str, Any], path: Path) -> Any:
        try:
            composite = from_stored((SUBCLASS, *settings, parts))
            if any(isinstance(part, StoredTensor) for part in composite.leaves().values()):
                return composite
            # A subclass may use its parts in ways that a `MappedTensor` does not see, so they are checked now.
            return put_together(composite.map(in_memory))
        except StateMismatchError as error:
            raise StateMismatchError(f"The tensor at {_named(path)} {error}") from None
        except DamagedCheckpointError:
            raise
        except UNSUPPORTED as error:
            raise _damaged(path, tuple(settings)) from error

    def decode_keys(self, nodes: list[Node], path: Path) -> list[Any]:
        keys = [self.decode(node, (*path, _KEY)) for node in nodes]
        if not all(map(_is_key, keys)) or _collide(keys) or len(set(keys)) != len(keys):
            raise _damaged(path, nodes)
        return keys

    def decode_tensor(self, name: str, is_complex: bool, path: Path) -> torch.Tensor | StoredTensor:
        if name not in self.tensors:
            raise ValueError(f"The tensor {name!r} for {_named(path)} is missing. Is the metadata from another file?")
        if name not in self.used:
            tensor: Any = in_memory(self.tensors[name]) if is_complex else self.tensors[name]
            if is_complex and tensor.data_ptr() % (2 * tensor.itemsize):
                # A file aligns it for its real dtype only, and torch crashes on a misaligned complex number.
                tensor = tensor.clone()
            try:
                self.used[name] = torch.view_as_complex(tensor) if is_complex else tensor
            except RuntimeError:
                raise _damaged(path, ["complex_tensor", name]) from None
        return self.used[name]


def _is_key(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_key, value))
    return not isinstance(value, (dict, list, set, torch.Tensor, StoredTensor))


def _decode_leaf(node: Node) -> object:
    match node:
        case ["int", str(text)]:
            return int(text, 16)
        case ["float", str(text)]:
            return float(text)
        case ["complex", str(real), str(imag)]:
            return complex(float(real), float(imag))
        case ["bytes", str(text)]:
            return base64.b64decode(text, validate=True)
        case ["dtype", str(text)] if text in _DTYPES:
            return _DTYPES[text]
        case ["device", str(text)]:
            return torch.device(text)
        case ["Size", *sizes] if all(type(size) is int and size.bit_length() < 64 for size in sizes):
            return torch.Size(sizes)
    raise ValueError("unknown node")
