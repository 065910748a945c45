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
"""Reads one file, of whichever kind its first bytes say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import safe_open

from ..format.flatten import METADATA_KEY, unflatten_state_dict
from .contents import FILE_KEY, decode
from .pickles import allowing


class _Unreadable(ValueError):
    """Its message names the file already."""


def unreadable(path: Path, why: object) -> ValueError:
    return _Unreadable(f"Cannot read {path}: {why}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames `path` for what fails inside. Never lets `FileNotFoundError` out, which means that nothing was saved."""
    try:
        yield
    except (_Unreadable, PermissionError, MemoryError, Warning):
        raise
    except Exception as error:
        # On a damaged file, these libraries raise errors of a dozen types, and none names the file.
        raise unreadable(path, error if type(error) is ValueError else f"{type(error).__name__}: {error}") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise unreadable(path, "it is missing, or is not a file.")


def inside(listing: Path, name: str) -> Path:
    """The path for a `name` that the file `listing` gives."""
    # By the name alone, since the Hub's cache is made of links that lead outside. This class knows both separators.
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise unreadable(listing, f"it names {name!r}, which is outside its folder.")
    return listing.parent / name


def read_file(path: Path, label: Mapping[str, str] | None = None, allowed: Iterable[Any] = ()) -> Any:
    """`label` is the metadata that it must have, and `allowed` what a pickle may name beyond torch's own list."""
    require_file(path)
    with reading(path):
        with open(path, "rb") as file:
            start = file.read(9)
        if start[8:] == b"{":
            return _read_safetensors(path, label or {})
        if label is None and start.startswith((b"PK", b"\x80")):
            # torch's format from before 1.6 is a bare pickle, which cannot be mapped.
            with allowing(allowed):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
        raise ValueError("It is damaged, or is neither safetensors nor from `torch.save`.")


def _read_safetensors(path: Path, label: Mapping[str, str]) -> Any:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.keys()}
    if FILE_KEY in metadata:
        state = decode(tensors, metadata)
    else:
        state = unflatten_state_dict(tensors, metadata) if METADATA_KEY in metadata else tensors
    if not label.items() <= metadata.items():
        raise ValueError("It is not the file that its name says, so the folder is mixed from different saves.")
    return state
