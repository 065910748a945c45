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
`accelerate checkpoint export`: turns the model in any checkpoint into a folder that `from_pretrained` opens.

Each tensor is put together and cast when its turn in a file comes, so the model may be larger than the memory. No file is
ever replaced. The file that makes a folder loadable is written last, and an export that fails takes its files away again.
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from ...utils.constants import SAFE_WEIGHTS_NAME
from ...utils.modeling import convert_file_size_to_int
from ..files.hub_layout import hub_layout
from ..files.progress import progress_bar
from ..files.read import read
from ..files.safetensors_io import Serialized, serialize_plain
from ..files.storage import Location, locate
from ..format.layout import HEADER, TRAINABLE_ONLY, show
from ..format.placements import header_of
from ..format.stored import LIBRARY, PEFT, TENSOR_TYPES, StoredTensor
from ..format.tree import find, is_subclass
from .adapter import adapter_weights
from .config import ADAPTER_CONFIG, CONFIG, companion_files, parsed, with_dtype
from .contents import OPTIMIZER, Entry, as_stored, bare_weights, dtype_name, entries_of, find_model, identity
from .diff import compare_tensors
from .saves import find_saves, opened_folder
from .terminal import SUCCESS, counted, in_units, say


_ADAPTER_NAME, _DIFFUSERS_NAME = "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"
# The files that `from_pretrained` could take for the weights, in place of ours or mixed with them.
_WEIGHTS_FILE = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_USUAL_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
# What bitsandbytes stores beside its 4-bit and 8-bit weights.
_QUANTIZATION_STATE = re.compile(r".*\.(quant_state\.bitsandbytes__\w+|SCB)")
_HEAD = "lm_head.weight"


def run(args: argparse.Namespace) -> int:
    size = args.max_shard_size
    max_shard_size = convert_file_size_to_int(int(size) if size.isdigit() else size)
    source, out = locate(args.path), locate(args.out)

    # 1. Find the model, and the files that go with it.
    kind, state = read(args.path, None, not args.trust_pickles)
    folder = opened_folder(source, find_saves(source)) if kind == "write_state_dict" else source
    companions = companion_files([source.parent] if source.is_file() else [source, folder])
    model = find_model(state, args.key)
    adapter = _adapter_in(model, state, parsed(companions, ADAPTER_CONFIG))
    # Each library takes the other's config as a sign that the folder has its own kind of weights.
    config_name, other_name = (ADAPTER_CONFIG, CONFIG) if adapter else (CONFIG, ADAPTER_CONFIG)
    companions.pop(other_name, None)
    config = parsed(companions, config_name)
    if not config:
        warnings.warn(f"{source} has no {config_name}. `from_pretrained` needs one beside the weights.")
    if not adapter and find(state, (HEADER, TRAINABLE_ONLY)):
        warnings.warn(
            "The checkpoint was saved with `trainable_only=True`, so the export lacks any parameter that was frozen. "
            "Load it over the weights that the run began with, or `from_pretrained` gives those parameters random values."
        )

    # 2. Give the weights one dtype, and split them into files.
    weights = _stored_weights(adapter or bare_weights(model), keep_ties=not adapter)
    dtype = _choose_dtype(weights, config, args.dtype)
    if config.get("tie_word_embeddings"):
        _tie_head(weights)
    _cast(weights, dtype, is_chosen=bool(args.dtype))
    if adapter:
        # PEFT reads no index.
        layout = hub_layout(weights, _ADAPTER_NAME, sys.maxsize)
    else:
        layout = hub_layout(
            weights, _DIFFUSERS_NAME if "_diffusers_version" in config else SAFE_WEIGHTS_NAME, max_shard_size
        )
    if dtype and "model_type" in config:
        companions[CONFIG] = with_dtype(config, dtype_name(dtype))

    # 3. Write them. A folder is not loadable until it has the whole of its index, or of its only file of weights.
    files = {name: _whole(contents) for name, contents in companions.items()}
    for filename, names in layout.files.items():
        files[filename] = serialize_plain({name: weights[name] for name in names})
    if layout.index_file:
        files[layout.index_file[0]] = _whole(layout.index_file[1])
    _require_room(out, files)
    _write_all_or_nothing(out, files)

    what = f"{show(model.path)!r} of {folder}" if model.path else folder
    tensors = counted(len(weights) - len(layout.aliases), "tensor") + (f" in {dtype_name(dtype)}" if dtype else "")
    say(f"Exported {what} to {out}: {tensors}, {in_units(sum(file.size for file in files.values()))}.")
    for alias, name in layout.aliases.items():
        say(f"{alias!r} is tied to {name!r}, and is stored under that name only.")
    return SUCCESS


def _adapter_in(model: Entry, state: Any, config: Mapping[str, Any]) -> dict[str, Any] | None:
    weights = bare_weights(model)
    optimizers = [entry.state for entry in entries_of(state) if entry.kind == OPTIMIZER]
    trained = {name for each in optimizers for group in each["param_groups"] for name in group.get("params", ())}
    if (adapter := adapter_weights(weights, trained, config)) is not None:
        return adapter
    # In a file that PEFT has written, the weights already have the right names.
    return weights if find(header_of(model.state), (LIBRARY,)) == PEFT else None


def _stored_weights(weights: Mapping[str, Any], keep_ties: bool) -> dict[str, StoredTensor]:
    """With `keep_ties`, the names of a tied weight get the same object. PEFT wants each name in its file."""
    by_identity: dict[Hashable, StoredTensor] = {}
    result = {}
    for name, value in weights.items():
        if not isinstance(value, TENSOR_TYPES) or is_subclass(value):
            raise ValueError(
                f"{name!r} is not a plain tensor, so safetensors cannot store it. Load the checkpoint into the model, "
                "and call its `save_pretrained`."
            )
        stored = as_stored(value)
        own = StoredTensor(stored.shape, stored.dtype, stored.boxes, stored.views)
        result[name] = by_identity.setdefault(identity(value), own) if keep_ties else own
    return result


def _tie_head(weights: dict[str, StoredTensor]) -> None:
    """FSDP's files have a tied weight twice, with no sign of the tie. For a config that asks for one, find it again."""
    head = weights.get(_HEAD)
    for name, other in weights.items():
        if head and name != _HEAD and (other.shape, other.dtype) == (head.shape, head.dtype):
            if other is head or not compare_tensors(other, head).unequal:
                # The head goes to the end, since the first name is the one that is stored.
                del weights[_HEAD]
                weights[_HEAD] = other
                return


def _choose_dtype(
    weights: Mapping[str, StoredTensor], config: Mapping[str, Any], asked: str | None
) -> torch.dtype | None:
    """The dtype for the floating-point weights, or `None` to leave each as it is."""
    dtypes = {tensor.dtype for tensor in weights.values() if tensor.dtype.is_floating_point}
    has_float8 = any(dtype.itemsize == 1 for dtype in dtypes)
    if has_float8 or config.get("quantization_config") or any(map(_QUANTIZATION_STATE.fullmatch, weights)):
        if asked:
            raise ValueError("The weights are quantized, and a cast would spoil their scales. Leave out `--dtype`.")
        return None
    if asked:
        return getattr(torch, asked)
    # A job in mixed precision has fp32 masters of the trained weights, beside frozen weights and buffers in 16 bits.
    return reduce(torch.promote_types, usual) if (usual := dtypes & _USUAL_DTYPES) else None


def _cast(weights: Mapping[str, StoredTensor], dtype: torch.dtype | None, is_chosen: bool) -> None:
    """float64 is narrowed only to a `dtype` that the user has chosen."""
    for tensor in weights.values():
        if dtype and (tensor.dtype in _USUAL_DTYPES or (is_chosen and tensor.dtype.is_floating_point)):
            # Reading a `StoredTensor` copies its pieces into a tensor of its dtype.
            tensor.dtype = dtype


def _whole(contents: bytes) -> Serialized:
    return Serialized(len(contents), iter([memoryview(contents)]))


def _require_room(out: Location, names: Iterable[str]) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is not a folder.")
    if find_saves(out):
        raise ValueError(f"{out} has the saves of a training run. Export to a folder of its own.")
    for name in out.names():
        if name in names or _WEIGHTS_FILE.fullmatch(name):
            raise ValueError(f"{out} already has {name}, and nothing is replaced. Export to another folder.")


def _write_all_or_nothing(out: Location, files: Mapping[str, Serialized]) -> None:
    out.make_folder()
    begun = []
    try:
        with progress_bar("Exporting", (file.size for file in files.values())) as advance:
            for name, file in files.items():
                begun.append(out / name)
                begun[-1].write(_reporting(file.chunks, advance), file.size)
        out.sync()
    except BaseException as error:
        # Also after Ctrl-C. A file that has appeared since the check is another program's, and stays.
        for path in reversed(begun[:-1] if isinstance(error, FileExistsError) else begun):
            with suppress(OSError):
                path.remove()
        raise


def _reporting(chunks: Iterator[memoryview], advance: Callable[[int], object]) -> Iterator[memoryview]:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))
