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

"""Walks nested state: the dicts, lists and tuples that `state_dict` methods return, and the values in them."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from ..errors import StateMismatchError
from ..geometry.composite import Composite
from ..geometry.shard import CPU, SavedTensor, Shard
from .layout import MAX_DEPTH, Path, at, show


# The immutable values, which need no copy.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_UNINITIALIZED = (UninitializedParameter, UninitializedBuffer)
# Nearly every value of a large state has one of these types, so `rebuild` tests for them first.
_LEAVES = frozenset({Shard, SavedTensor, torch.Tensor})


def rebuild(
    value: Any, leaf: Callable[[Any, Path], Any], path: Path = (), stop: Callable[[Any], bool] | None = None
) -> Any:
    """
    Copy the containers of `value`, with `leaf(x, path)` in place of each `x` that is neither a container nor immutable.
    A tuple or a `Composite` is a container, unless `stop` is true for it.
    """
    kind = type(value)
    if kind in _LEAVES or (stop and kind in (tuple, Composite) and stop(value)):
        return leaf(value, path)
    if kind in ATOMS:
        return value
    require_shallow(path)
    if kind is dict or isinstance(value, Mapping):
        items = {}
        for key, item in value.items():
            if type(item) in _LEAVES:
                items[key] = leaf(item, path + (key,))
            else:
                items[key] = item if type(item) in ATOMS else rebuild(item, leaf, path + (key,), stop)
        return items if kind is dict else mapping_like(value, items)
    if is_sequence(value):
        members = [v if type(v) in ATOMS else rebuild(v, leaf, (*path, i), stop) for i, v in enumerate(value)]
        return sequence_like(value, members)
    if kind is Composite:
        return dataclasses.replace(value, parts=rebuild(value.parts, leaf, path, stop))
    return leaf(value, path)


def require_shallow(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise StateMismatchError(f"{show(path[:6])}/...: is nested more than {MAX_DEPTH} deep, or contains itself.")


def mapping_like(model: Any, items: dict[Any, Any]) -> Any:
    """`items`, which has at least the keys of `model`, in the same kind of dict. Any other mapping becomes a `dict`."""
    if type(model) not in (OrderedDict, Counter, defaultdict):
        return items
    # A copy keeps the default factory, and the `_metadata` of a module's dict.
    same_kind = copy.copy(model)
    for key, item in items.items():
        same_kind[key] = item
    return same_kind


def is_sequence(value: object) -> bool:
    return type(value) in (list, tuple, deque) or (isinstance(value, tuple) and hasattr(value, "_make"))


def sequence_like(model: Any, members: list[Any]) -> Any:
    kind = type(model)
    return deque(members, model.maxlen) if kind is deque else getattr(kind, "_make", kind)(members)


def is_composite(value: object) -> TypeGuard[Composite[Any]]:
    return type(value) is Composite


def find(tree: Any, path: Path) -> Any:
    """The value at `path`, or `None`. A path may also lead to a part of a tensor subclass."""
    for key in path:
        if type(tree) is dict:
            tree = tree.get(key)
        elif isinstance(tree, (list, tuple, deque)):
            tree = tree[key] if type(key) is int and key < len(tree) else None
        elif isinstance(tree, Mapping):
            tree = tree.get(key)
        elif is_subclass(tree):
            tree = getattr(tree, str(key), None)
        else:
            return None
    return tree


def join(ours: Any, theirs: Any) -> None:
    """Add the entries of a dict, or the items of a list, that only `theirs` has."""
    if isinstance(ours, list):
        ours[:] = dict.fromkeys([*ours, *theirs])
    elif isinstance(theirs, dict):
        ours.update({key: value for key, value in theirs.items() if key not in ours})


def dicts_with(tree: Any, key: str, path: Path = ()) -> Iterator[Path]:
    """The paths of the dicts in `tree` that have `key`."""
    if isinstance(tree, Mapping) and key in tree:
        yield path
    if isinstance(tree, (Mapping, list, tuple)) and len(path) < MAX_DEPTH:
        for name, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if type(item) not in ATOMS and type(item) not in _LEAVES:
                yield from dicts_with(item, key, (*path, name))


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that boxes can describe. Other tensors are small or rare, and travel pickled."""
    if type(value) is not torch.Tensor and (not isinstance(value, torch.Tensor) or isinstance(value, _UNINITIALIZED)):
        return False
    return value.layout is torch.strided and not value.is_quantized


def is_subclass(value: Any) -> bool:
    """Whether `value` is a tensor that holds others. DTensors, XLA's among them, are left to the engines."""
    return type(value) is not torch.Tensor and is_subclass_type(type(value))


def is_subclass_type(kind: type) -> bool:
    is_flattenable = issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")
    return is_flattenable and not any(base.__module__.startswith("torch.distributed.") for base in kind.__mro__)


def can_hold(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `tensor` can keep values of `dtype`. One floating-point dtype stands in for another."""
    return tensor.layout is torch.strided and (
        tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)
    )


def is_reusable(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether `tensor`, from an earlier result, can be overwritten with one of `shape` and `dtype`."""
    return (
        type(tensor) is torch.Tensor
        and tensor.shape == shape
        and tensor.dtype == dtype
        and tensor.is_cpu
        and not tensor.is_inference()
    )


def from_numpy(value: Any) -> Any:
    """Turn a NumPy value, which `torch.load(weights_only=True)` refuses, into a tensor or a Python number."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value


def copy_to_cpu(value: Any, path: Path) -> Any:
    """A private copy of an object that `rebuild` does not look into."""
    if isinstance(value, _UNINITIALIZED):
        return type(value)(value.requires_grad, CPU, value.dtype)  # type: ignore[call-arg, arg-type]
    if isinstance(value, torch.Tensor):
        return value.detach().to(CPU, copy=True)
    copies: dict[int, Any] = {}
    result = copy.deepcopy(value, copies)
    for tensor in copies.values():
        if not isinstance(tensor, torch.Tensor):
            continue
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(
                at(
                    path,
                    f"a `{type(value).__name__}` holds a `{type(tensor).__name__}`, which cannot be gathered there. "
                    "Return such tensors in a dict, list or tuple.",
                )
            )
        if tensor.device.type == "xla":
            # An XLA tensor cannot be given data of another device.
            on_host = tensor.detach().cpu().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
            torch.utils.swap_tensors(tensor, on_host)
        else:
            tensor.data = tensor.data.cpu()
    return result
