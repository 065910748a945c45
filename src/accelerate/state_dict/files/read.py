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
"""`read_state_dict`: finds the reader for a path."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .folder import parse
from .hub import INDEX_SUFFIX, read_hub, read_index
from .own import read_own, what_is_missing
from .parts import consolidate
from .single import read_file


def _refuse(what: str, patterns: list[str], advice: str, folder: Path) -> None:
    if found := sorted(path for pattern in patterns for path in folder.glob(pattern)):
        raise ValueError(f"Cannot read {folder}: it has {found[0].relative_to(folder)}, so it is {what}. {advice}")


# Each returns the state in a folder, or `None` if the folder is not of its kind. The order matters: a folder from
# `save_state` has a `model.safetensors` too, which is only a part of its state.
_READERS: list[Callable[[Path], Any]] = [
    read_own,
    partial(
        _refuse,
        "from `save_state`",
        ["random_states_*.pkl", "optimizer*.bin", "pytorch_model_fsdp*", "checkpoint_*/random_states_*.pkl"],
        "Use `load_state`.",
    ),
    partial(
        _refuse,
        "from DeepSpeed's `save_checkpoint`",
        ["*_model_states.pt", "*_optim_states.pt", "*/*_model_states.pt"],
        "Use the engine's `load_checkpoint`.",
    ),
    partial(_refuse, "from `torch.distributed.checkpoint`", [".metadata", "*.distcp"], "Use `dcp.load`."),
    partial(_refuse, "a PEFT adapter", ["adapter_model.*"], "Use PEFT's `load_adapter`."),
    read_hub,
]
# A folder with these is not one in which nothing has been saved, and a job must not start afresh in it.
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", INDEX_SUFFIX)


def read(path: str | os.PathLike[str], form: str | None) -> Any:
    if form not in (None, "full"):
        raise ValueError(f"`form` must be `None` or 'full', not {form!r}.")
    path = Path(path)
    if path.is_dir():
        state = _read_folder(path)
    elif not os.path.lexists(path):
        raise FileNotFoundError(errno.ENOENT, "Nothing has been saved yet", str(path))
    else:
        state = read_index(path) if path.name.endswith(INDEX_SUFFIX) else read_file(path)
    try:
        return consolidate(state) if form == "full" else state
    except ValueError as error:
        raise ValueError(f"Cannot read {path} in the full form: {error}") from None


def _read_folder(folder: Path) -> Any:
    for reader in _READERS:
        if (state := reader(folder)) is not None:
            return state
    if missing := what_is_missing(folder):
        raise FileNotFoundError(errno.ENOENT, f"No save has been completed yet: {missing}", str(folder))
    if found := [
        name for name in sorted(os.listdir(folder)) if name.endswith(_CHECKPOINT_SUFFIXES) and not parse(name)
    ]:
        raise ValueError(
            f"Cannot read {folder}: it has {found[0]}, but no save, index or model.safetensors. If that file is a whole "
            "checkpoint, pass its path."
        )
    raise FileNotFoundError(errno.ENOENT, "Nothing has been saved yet", str(folder))
