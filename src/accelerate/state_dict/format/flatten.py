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

A safetensors file has only named tensors and metadata of strings. Everything but the tensors therefore goes into one
metadata entry, as the JSON of `{"version": 1, "state": node}`. `nodes.py` says what a node is.
"""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import StateMismatchError
from .layout import FORMAT_VERSION
from .nodes import Decoder, Encoder, Node
from .stored import TENSOR_TYPES


METADATA_KEY = "accelerate_state"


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
            up to 100 deep, of dense tensors, `None`, `bool`, `int`, `float`, `complex`, `str`, `bytes`,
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
    if not isinstance(tensors, Mapping) or not all(isinstance(value, TENSOR_TYPES) for value in tensors.values()):
        raise TypeError("`tensors` must map names to tensors. The call is `unflatten_state_dict(tensors, metadata)`.")
    decoder = Decoder(tensors)
    state = decoder.decode(_read_root(metadata), ())
    if unused := [name for name in tensors if name not in decoder.used]:
        raise ValueError(f"The metadata does not mention the tensors {reprlib.repr(unused)}. Is it from another file?")
    return state


def _read_root(metadata: Mapping[str, str] | None) -> Node:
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
        raise StateMismatchError(
            f"The metadata has format version {version}, and this Accelerate reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if type(version) is not int or version < 1 or "state" not in document:
        raise ValueError(f"The metadata is damaged: {METADATA_KEY!r} must have a version and a state.")
    return document["state"]
