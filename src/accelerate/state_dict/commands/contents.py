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
Finds the models, optimizers and tensors in a state, without reading any tensor's data.

A state does not say what kind of object each of its entries came from, so that is told by the entry's shape.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..format.layout import HEADER, Path, process_key, show
from ..format.non_reshardable import BOUND
from ..format.stored import TENSOR_TYPES, MappedTensor, StoredTensor, UnreadableEntry
from ..geometry.boxes import whole
from ..geometry.composite import Composite
from ..objects.names import without_wrappers


WEIGHTS, OPTIMIZER, PER_PROCESS, NOT_RESHARDABLE = "weights", "optimizer", "per process", "not reshardable"
SCHEDULER, UNREADABLE, OTHER = "scheduler", "unreadable", "other"
_TENSORS = (*TENSOR_TYPES, Composite)


class Entry(NamedTuple):
    """The state of one object, or a plain value that was saved beside the objects."""

    path: Path
    kind: str
    state: Any


def children(node: Any) -> dict[Any, Any] | None:
    """The items of a container by key or position, or `None` for any other value."""
    if isinstance(node, Composite):
        return node.parts
    if isinstance(node, Mapping):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, (list, tuple, deque)) else None


def tensors_in(node: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor | StoredTensor]]:
    if isinstance(node, TENSOR_TYPES):
        yield path, node
        return
    for key, child in (children(node) or {}).items():
        yield from tensors_in(child, (*path, key))


def size_of(tensor: torch.Tensor | StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def identity(tensor: torch.Tensor | StoredTensor) -> Hashable:
    """What the names of a tied weight have in common. `torch.save` gives each name a tensor on the same memory."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and isinstance(tensor, torch.Tensor):
        if tensor.layout is torch.strided and tensor.numel():
            return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def as_stored(tensor: torch.Tensor | StoredTensor) -> StoredTensor:
    """`tensor` in the one form that can be read a box at a time, wherever it lies."""
    if isinstance(tensor, StoredTensor):
        return tensor
    if isinstance(tensor, MappedTensor):
        return tensor.stored
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    shape = tuple(dense.shape)
    return StoredTensor(shape, dense.dtype, whole(shape), (dense,))


def kind_of(node: Any) -> str:
    if isinstance(node, UnreadableEntry):
        return UNREADABLE
    if not isinstance(node, Mapping):
        return OTHER
    if BOUND in node:
        return NOT_RESHARDABLE
    if "param_groups" in node:
        return OPTIMIZER
    if process_key(0) in node:
        return PER_PROCESS
    # Users also store a `last_epoch` of their own beside a model.
    if "last_epoch" in node and all(math.prod(tensor.shape) == 1 for _, tensor in tensors_in(node)):
        return SCHEDULER
    # A model's state is flat, except for what its modules' `get_extra_state` has returned.
    values = [value for key, value in node.items() if key != HEADER and not str(key).endswith("_extra_state")]
    others = [value for value in values if not isinstance(value, _TENSORS)]
    is_flat = all(children(value) is None for value in others) and all(type(key) is str for key in node)
    return WEIGHTS if is_flat and len(others) < len(values) / 2 else OTHER


def entries_of(node: Any, path: Path = ()) -> list[Entry]:
    """`node` cut into the states of its objects. A container is cut only if it is the root or holds a known kind."""
    kind, items = kind_of(node), children(node)
    if kind == OTHER and items is not None:
        inner = [entry for key, item in items.items() if key != HEADER for entry in entries_of(item, (*path, key))]
        if not path or any(entry.kind != OTHER for entry in inner):
            return inner
    return [Entry(path, kind, node)]


def entry_at(state: Any, key: str) -> Entry:
    """The entry that `key` names, as `inspect` shows it."""

    def search(node: Any, path: Path) -> Iterator[Entry]:
        if show(path) == key:
            yield Entry(path, kind_of(node), node)
        elif not path or key.startswith(f"{show(path)}/"):
            # A key of the state may itself have a slash, so `key` cannot simply be split.
            for name, child in (children(node) or {}).items():
                yield from search(child, (*path, name))

    if (entry := next(search(state, ()), None)) is None:
        known = "only a model's weights" if kind_of(state) == WEIGHTS else _listed(entries_of(state))
        raise ValueError(f"The checkpoint has no {key!r}. It has {known}.")
    return entry


def find_model(state: Any, key: str | None) -> Entry:
    """The weights under `key`, or else the only model that `state` has."""
    entries = entries_of(state) if key is None else [entry_at(state, key)]
    # An average of the weights, or another custom object with tensors, looks like a model too.
    named = [entry for entry in entries if entry.path[:1] in (("model",), ("models",))]
    models = [entry for entry in named or entries if entry.kind == WEIGHTS]
    if len(models) > 1:
        raise ValueError(f"The checkpoint has several models: {_listed(models)}. Choose one with `--key`.")
    if models:
        return models[0]
    for entry in named or entries:
        if entry.kind == UNREADABLE:
            raise ValueError(entry.state.reason)
        if entry.kind == NOT_RESHARDABLE:
            raise ValueError(f"{show(entry.path)!r} loads only on the set-up that saved it: {entry.state[BOUND]}")
    where = "The checkpoint has no" if key is None else f"{key!r} is not a"
    raise ValueError(f"{where} model's weights. Its entries are {_listed(entries_of(state))}.")


def stepped_parameters(state: Any) -> set[Any]:
    """The names, or in torch's own files the numbers, of the parameters that the optimizers in `state` have updated."""
    stepped: set[Any] = set()
    for optimizer in (entry.state for entry in entries_of(state) if entry.kind == OPTIMIZER):
        # The groups may list frozen parameters too, but they are all there is to go by for an optimizer with no slots.
        listed = [key for group in optimizer["param_groups"] for key in group.get("params", ())]
        stepped.update(optimizer.get("state") or listed)
    return stepped


def bare_weights(model: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a model's state, without the prefixes that DDP, `torch.compile` and FSDP leave in other tools' files."""
    weights = {without_wrappers(name): value for name, value in model.items() if name != HEADER}
    if all(name.startswith("module.") for name in weights):
        return {name.removeprefix("module."): value for name, value in weights.items()}
    return weights


def _listed(entries: list[Entry]) -> str:
    return ", ".join(repr(show(entry.path)) for entry in entries) or "none"
