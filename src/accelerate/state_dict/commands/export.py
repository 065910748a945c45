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
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...utils.constants import SAFE_WEIGHTS_NAME
from ...utils.modeling import convert_file_size_to_int
from ..files.hub import read_hub
from ..files.hub_layout import hub_layout
from ..files.progress import progress_bar
from ..files.safetensors_io import Serialized, serialize_plain
from ..files.storage import Location, locate
from ..format.layout import TRAINABLE_ONLY, show
from ..format.placements import header_of
from ..format.stored import ADAPTER, LIBRARY, PEFT, TENSOR_TYPES, StoredTensor
from ..format.tree import find, is_subclass
from ..transport.heap import trim_heap
from .adapter import adapter_weights, has_adapter, require_known_method
from .architecture import check_shards, find_gaps
from .config import ADAPTER_CONFIG, CONFIG, companion_files, parsed, with_dtype
from .contents import (
    Entry,
    as_stored,
    bare_weights,
    dtype_name,
    find_model,
    identity,
    stepped_parameters,
)
from .diff import compare_tensors
from .dtypes import cast, choose_dtype
from .saves import OWN, find_saves, open_checkpoint, opened_folder
from .terminal import SUCCESS, counted, in_units, say, warn
from .verify import check_archive


_ADAPTER_NAME, _DIFFUSERS_NAME = "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"
# The files that `from_pretrained` could take for the weights, in place of ours or mixed with them.
_WEIGHTS_FILE = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# The kinds of checkpoint whose weights have the dtypes that the model is meant to have.
_FINISHED_KINDS = ("save_pretrained", "diffusers pipeline")
# The kinds in which a library has written the whole model beside its config. They are spared the import of transformers.
_WHOLE_KINDS = (*_FINISHED_KINDS, "Trainer")
_NO_CONFIG = (
    "No config is written, since `from_pretrained` would fill the missing weights with random values. Load the export "
    "over the weights that the run began with."
)
_HEAD = "lm_head.weight"
_TRIM_BYTES = 1 << 20


def run(args: argparse.Namespace) -> int:
    size = args.max_shard_size
    max_shard_size = convert_file_size_to_int(int(size) if size.isdigit() else size)
    source, out = locate(args.path), locate(args.out)

    # 1. Find the model, and the files that go with it.
    kind, state = open_checkpoint(args.path, args.trust_pickles)
    model = find_model(state, args.key)
    folder = opened_folder(source, find_saves(source)) if kind == OWN else _folder_of(model, source)
    companions = companion_files([locate(args.config)] if args.config else [source, folder])
    if args.config and not companions:
        raise ValueError(f"{args.config} has no config or tokenizer.")
    if not source.is_file() and (doubt := check_shards(folder)):
        warn(doubt)

    # 2. Choose what to write: an adapter, or the whole model.
    require_known_method(model.state)
    if has_adapter(model.state) or find(header_of(model.state), (LIBRARY,)) == PEFT:
        config = _keep_config(companions, ADAPTER_CONFIG)
        weights = _adapter(model, state, config, folder if kind == "Trainer" else None)
        # PEFT reads no index.
        filename, max_shard_size = _ADAPTER_NAME, sys.maxsize
    else:
        weights = _stored_weights(bare_weights(model.state), keep_ties=True)
        is_marked = _is_marked_trainable_only(model, state)
        lack = None if kind in _WHOLE_KINDS else _what_is_lacking(weights, parsed(companions, CONFIG), is_marked)
        if lack and (is_marked or not args.config):
            warn(f"{lack} {_NO_CONFIG}")
            companions, config = {}, {}
        else:
            if lack:
                # The user has named this config, and may know better than a comparison of names.
                warn(f"{lack} `from_pretrained` will fill the missing weights with random values.")
            config = _config_of_model(model, state, companions, is_chosen=bool(args.config))
        if config.get("tie_word_embeddings"):
            _tie_head(weights)
        filename = _DIFFUSERS_NAME if "_diffusers_version" in config else SAFE_WEIGHTS_NAME
    if dtype := choose_dtype(weights, config, args.dtype, may_have_masters=kind not in _FINISHED_KINDS):
        weights = cast(weights, dtype, may_round=bool(args.dtype))
        if "model_type" in config:
            companions[CONFIG] = with_dtype(config, dtype_name(dtype))

    # 3. Write the files. A folder is not loadable until it has the whole of its index, or of its only file of weights.
    layout = hub_layout(weights, filename, max_shard_size)
    files = {name: _whole(contents) for name, contents in companions.items()}
    for filename, names in layout.files.items():
        files[filename] = serialize_plain({name: weights[name] for name in names})
    if layout.index_file:
        files[layout.index_file[0]] = _whole(layout.index_file[1])
    _require_room(out, files)
    _check_pickles([] if kind == OWN else _pickled_weights(source))
    _write_all_or_nothing(out, files)

    what = f"{show(model.path)!r} of {source}" if model.path else source
    tensors = counted(len(weights) - len(layout.aliases), "tensor") + (f" in {dtype_name(dtype)}" if dtype else "")
    say(f"Exported {what} to {out}: {tensors}, {in_units(sum(file.size for file in files.values()))}.")
    if kind == OWN and folder != source:
        say(f"The save is that of {folder.name}.")
    if companions:
        say(f"Copied {', '.join(companions)}.")
    for alias, name in layout.aliases.items():
        say(f"{alias!r} is tied to {name!r}, and is stored under that name only.")
    return SUCCESS


def _folder_of(model: Entry, source: Location) -> Location:
    """Where another tool has put the model's config. A named adapter, or a part of a pipeline, has a folder of its own."""
    if source.is_file():
        return source.parent
    name = find(header_of(model.state), (ADAPTER,)) or show(model.path)
    # The name comes from the checkpoint, so it counts only if the folder has an entry that is called just that.
    return source / name if name in source.names() else source


def _keep_config(companions: dict[str, bytes], name: str) -> dict[str, Any]:
    """The config `name`. The other kind is dropped, or its library would look for its own weights in the folder."""
    companions.pop(CONFIG if name == ADAPTER_CONFIG else ADAPTER_CONFIG, None)
    if name not in companions:
        warn(
            f"The checkpoint has no {name}, which `from_pretrained` needs. Name a folder that has one with `--config`."
        )
    return parsed(companions, name)


def _is_marked_trainable_only(model: Entry, state: Any) -> bool:
    # The result of the get, whose header names the model, may lie anywhere in a dict of the user's.
    return any(
        find(header_of(find(state, model.path[:depth])), (TRAINABLE_ONLY, show(model.path[depth:])))
        for depth in range(len(model.path) + 1)
    )


def _what_is_lacking(weights: Mapping[str, Any], config: Mapping[str, Any], is_marked: bool) -> str | None:
    """In words, the sign that `weights` are only a part of their model, if there is any."""
    # The config counts before the mark. DeepSpeed's `exclude_frozen_parameters` leaves no mark, and a state keeps its mark
    # when the user adds the frozen weights.
    gaps = find_gaps(weights, config)
    if gaps and not gaps.missing:
        return None
    if is_marked:
        return "The model was saved with `trainable_only=True`, and lacks its frozen parameters."
    if gaps:
        lacking = counted(len(gaps.missing), "weight")
        return f"The checkpoint lacks {lacking} of the model in {CONFIG}, such as {gaps.missing[0]!r}."
    return None


def _config_of_model(model: Entry, state: Any, companions: dict[str, bytes], is_chosen: bool) -> dict[str, Any]:
    if CONFIG in companions and not is_chosen and model.path[:1] == ("models",) and len(state["models"]) > 1:
        warn(f"The checkpoint has several models and one {CONFIG}. If that is another model's, use `--config`.")
    return _keep_config(companions, CONFIG)


def _adapter(model: Entry, state: Any, config: Mapping[str, Any], beside: Location | None) -> dict[str, StoredTensor]:
    """`beside` is a folder in which PEFT itself may have saved the adapter at the same step."""
    weights = bare_weights(model.state)
    if has_adapter(weights):
        # DeepSpeed's files have the adapter's masters, and only PEFT's have the frozen embeddings that it may need.
        by_peft = read_hub(beside) if beside and beside.glob("adapter_model.*") else None
        adapter = adapter_weights(weights, stepped_parameters(state), config, by_peft)
        if left_out := len(weights) - len(adapter):
            say(f"Only one adapter is exported, and not the model's other {counted(left_out, 'tensor')}.")
        weights = {**(by_peft or {}), **adapter}
    if model.path[:1] == ("models",) and (others := find(state, ("adapters",))):
        say(f"To export another adapter, pass one of these as `--key`: {', '.join(f'adapters/{n}' for n in others)}.")
    return _stored_weights(weights, keep_ties=False)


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


def _pickled_weights(source: Location) -> list[Location]:
    """The files from `torch.save` that the weights of another tool's checkpoint may come from."""
    if source.is_file():
        return [source]
    latest = source / "latest"
    tag = latest.read_bytes().decode(errors="replace").strip() if latest.is_file() else None
    engines = [source / name for name in source.names() if name == tag or name.startswith("pytorch_model")]
    return source.glob("*model*.bin") + [file for folder in (source, *engines) for file in folder.glob("*_states.pt")]


def _check_pickles(paths: list[Location]) -> None:
    """`torch.load` does not compare their checksums, and in the exported files the damage could never be found again."""
    with progress_bar("Checking the checkpoint", (path.open().size for path in paths)) as advance:
        for path in paths:
            check_archive(path, advance)


def _whole(contents: bytes) -> Serialized:
    return Serialized(len(contents), iter([memoryview(contents)]))


def _require_room(out: Location, names: Iterable[str]) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is not a folder.")
    if find_saves(out):
        raise ValueError(f"{out} has the saves of a training run. Export to a folder of its own.")
    for name in out.names():
        # A config that is there already would keep its dtype, and may be of another library.
        if name in (*names, CONFIG, ADAPTER_CONFIG) or _WEIGHTS_FILE.fullmatch(name):
            raise ValueError(f"{out} already has {name}, and nothing is replaced. Export to another folder.")


def _write_all_or_nothing(out: Location, files: Mapping[str, Serialized]) -> None:
    begun = []
    try:
        with progress_bar("Exporting", (file.size for file in files.values())) as advance:
            for name, file in files.items():
                begun.append(out / name)
                begun[-1].parent.make_folder()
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
        if len(chunk) >= _TRIM_BYTES:
            # The C library keeps the memory of freed tensors, and often cannot fit the next tensor into it.
            trim_heap()
