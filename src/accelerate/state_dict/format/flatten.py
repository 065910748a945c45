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
Turns a nested state into what a safetensors file holds, and back.

Everything but the tensors goes into one metadata entry, the JSON of `{"version": 1, "state": node}`. A node is a JSON
scalar that stands for itself, or `[kind, *items]`: `["tuple", 0.9, 0.999]`, `["dict", key, value, key, value]`,
`["tensor", "model/head.weight"]`. A tensor subclass is `["subclass", the rest of its record, its parts]`.
"""

import base64
import json
import math
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..errors import StateMismatchError
from .layout import FORMAT_VERSION, MAX_DEPTH, Path, show
from .subclass import CANNOT, SUBCLASS, is_subclass, put_together, take_apart


METADATA_KEY = "accelerate_state"

_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A table, because `getattr(torch, name)` imports a module for some names.
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# Stands in a path for a key or a member of a set, which has no index of its own.
_KEY = "<key>"
# Python takes quadratic time over keys with equal hashes, and a file can choose numbers that have them.
_MAX_COLLISIONS = 256


def flatten_state_dict(state: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """
    Splits a nested state into the tensors and the metadata that `safetensors.torch.save_file` takes. Nothing is
    pickled. [`~utils.unflatten_state_dict`] puts them together again.

    A tensor is named after its path, such as `"optimizer/state/head.weight/exp_avg"`, so the tensors of a model's
    dict keep their names. Tied tensors are stored once, under the first name. A tensor is copied only if it is not
    contiguous or shares memory with another, so flatten a snapshot if training goes on while the file is written.

    Args:
        state (`Any`):
            Usually a result of [`Accelerator.get_state_dict`]. It may hold mappings, lists, tuples and sets, nested
            up to 100 deep, of dense tensors, subclasses with `__tensor_flatten__`, `None`,
            `bool`, `int`, `float`, `complex`, `str`, `bytes`,
            `torch.dtype`, `torch.device` and `torch.Size`. Mappings other than `OrderedDict` and `Counter` come back
            as `dict`, and parameters as tensors.

    Returns:
        `tuple[dict[str, torch.Tensor], dict[str, str]]`: The tensors and the metadata. You may add metadata entries
        of your own.

    Raises:
        `TypeError`: If a value has any other type.
        `ValueError`: If the state contains itself, is nested too deeply, or has hundreds of keys with one hash.

    Example:

    ```python
    >>> from safetensors.torch import save_file
    >>> from accelerate.utils import flatten_state_dict

    >>> state = accelerator.get_state_dict()
    >>> if accelerator.is_main_process:
    ...     tensors, metadata = flatten_state_dict(state)
    ...     save_file(tensors, "checkpoint.safetensors", metadata)
    ```
    """
    encoder = Encoder()
    document = {"version": FORMAT_VERSION, "state": encoder.encode(state, ())}
    # transformers looks for `format` in the files that it reads.
    return encoder.tensors, {"format": "pt", METADATA_KEY: json.dumps(document, separators=(",", ":"))}


def unflatten_state_dict(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> Any:
    """
    Rebuilds the state that [`~utils.flatten_state_dict`] was given. The result holds the tensors themselves, not
    copies. Reading the metadata runs no code from it, and takes memory in proportion to its length.

    Args:
        tensors (`Mapping[str, torch.Tensor]`):
            The tensors by name, on any device.
        metadata (`Mapping[str, str]`):
            The metadata that was saved with them. Entries that `flatten_state_dict` did not write are ignored.

    Returns:
        `Any`: The nested state.

    Raises:
        `ValueError`: If the metadata is absent, damaged, of a newer format, or does not belong to these tensors.

    Example:

    ```python
    >>> from safetensors import safe_open
    >>> from accelerate.utils import unflatten_state_dict

    >>> with safe_open("checkpoint.safetensors", framework="pt") as file:
    ...     tensors = {name: file.get_tensor(name) for name in file.keys()}
    ...     state = unflatten_state_dict(tensors, file.metadata())
    >>> accelerator.load_from_state_dict(state)
    ```
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise TypeError("`tensors` must map names to tensors. The call is `unflatten_state_dict(tensors, metadata)`.")
    decoder = Decoder(tensors)
    state = decoder.decode(_read_root(metadata), ())
    if unused := [name for name in tensors if name not in decoder.used]:
        raise ValueError(f"The metadata does not mention the tensors {reprlib.repr(unused)}. Is it from another file?")
    return state


def _show(path: Path) -> str:
    return f"`{show(path)}`" if path else "the state"


def _check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"`{show(path[:6])}/...` is nested more than {MAX_DEPTH} levels deep.")


def _collide(keys: Collection[Any]) -> bool:
    return len(keys) > _MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > _MAX_COLLISIONS


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.ancestors: set[int] = set()
        self.storages: set[tuple[torch.device, int]] = set()
        # Holds each original, so that its address is not reused by a tensor that a mapping makes on access.
        self.views: dict[Any, tuple[torch.Tensor, list[str]]] = {}

    def encode(self, value: Any, path: Path, hashed: bool = False) -> Any:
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
        if kind in (torch.Tensor, torch.nn.Parameter) and not hashed:
            return self.encode_tensor(value, path)
        if is_subclass(value) and not hashed:
            *fields, parts = take_apart(value)[1:]
            return ["subclass", self.encode(fields, path), self.encode(parts, path)]
        if kind in _COLLECTIONS.values() or (isinstance(value, Mapping) and not hashed):
            return self.encode_container(value, path, hashed)
        what = "a key or set member" if hashed else "a value"
        raise TypeError(
            f"Cannot flatten {_show(path)}: it has {what} of type `{kind.__module__}.{kind.__qualname__}`, and "
            "nothing is pickled. Convert it to plain Python values or tensors."
        )

    def encode_container(self, value: Any, path: Path, hashed: bool) -> list[Any]:
        if id(value) in self.ancestors:
            raise ValueError(f"Cannot flatten {_show(path)}: it contains itself.")
        if isinstance(value, (Mapping, set, frozenset)) and _collide(value):
            raise ValueError(f"Cannot flatten {_show(path)}: more than {_MAX_COLLISIONS} of its keys have one hash.")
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
                f"Cannot flatten {_show(path)}: sparse, quantized, nested and meta tensors have no format."
            )
        # `Module.state_dict` gives tied weights as two objects on the same memory. Empty tensors have no address.
        address = (tensor.device, tensor.data_ptr()) if tensor.numel() else id(tensor)
        view = (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        if view not in self.views:
            name = self.new_name(path)
            self.tensors[name] = self.unshared(tensor)
            self.views[view] = (tensor, ["complex_tensor" if tensor.is_complex() else "tensor", name])
        return self.views[view][1]

    def unshared(self, tensor: torch.Tensor) -> torch.Tensor:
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


def _read_root(metadata: Mapping[str, str] | None) -> Any:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` must be a mapping of strings, not `{type(metadata).__name__}`.")
    if metadata is None or METADATA_KEY not in metadata:
        raise ValueError(
            f"The metadata has no {METADATA_KEY!r} entry. Pass the metadata from `flatten_state_dict` to `save_file`. "
            "A plain file of weights needs no unflattening: give its tensors to `load_from_state_dict`."
        )
    try:
        document = json.loads(metadata[METADATA_KEY])
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The metadata is damaged: {METADATA_KEY!r} cannot be read as JSON ({error}).") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"The metadata has format version {version}, and this Accelerate reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if type(version) is not int or version < 1 or "state" not in document:
        raise ValueError(f"The metadata is damaged: {METADATA_KEY!r} must have a version and a state.")
    return document["state"]


def _damaged(path: Path, node: Any) -> ValueError:
    return ValueError(f"The metadata is damaged at {_show(path)}: cannot read {reprlib.repr(node)}.")


class Decoder:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = tensors
        self.used: dict[str, torch.Tensor] = {}

    def decode(self, node: Any, path: Path) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["tensor" | "complex_tensor" as kind, str(name)]:
                return self.decode_tensor(name, kind == "complex_tensor", path)
            case ["subclass", ["list", *_] as fields, ["dict", *_] as parts]:
                return _decode_subclass((SUBCLASS, *self.decode(fields, path), self.decode(parts, path)), path)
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
        try:
            return _decode_leaf(node)
        except (ValueError, RuntimeError):
            raise _damaged(path, node) from None

    def decode_keys(self, nodes: list[Any], path: Path) -> list[Any]:
        keys = [self.decode(node, (*path, _KEY)) for node in nodes]
        if not all(map(_is_key, keys)) or _collide(keys) or len(set(keys)) != len(keys):
            raise _damaged(path, nodes)
        return keys

    def decode_tensor(self, name: str, is_complex: bool, path: Path) -> torch.Tensor:
        if name not in self.tensors:
            raise ValueError(f"The tensor {name!r} for {_show(path)} is missing. Is the metadata from another file?")
        if name not in self.used:
            tensor = self.tensors[name]
            if is_complex and tensor.data_ptr() % (2 * tensor.itemsize):
                # A file aligns it for its real dtype only, and torch crashes on a misaligned complex number.
                tensor = tensor.clone()
            try:
                self.used[name] = torch.view_as_complex(tensor) if is_complex else tensor
            except RuntimeError:
                raise _damaged(path, ["complex_tensor", name]) from None
        return self.used[name]


def _decode_subclass(record: tuple[Any, ...], path: Path) -> torch.Tensor:
    try:
        return put_together(record)
    except StateMismatchError as error:
        raise ValueError(f"The tensor at {_show(path)} {error}") from None
    except CANNOT as error:
        raise _damaged(path, record[1:-1]) from error


def _is_key(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_key, value))
    return not isinstance(value, (dict, list, set, torch.Tensor))


def _decode_leaf(node: Any) -> Any:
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
