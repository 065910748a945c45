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
"""The names and limits of the stored format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import StateMismatchError


FORMAT_VERSION = 1
# The version of an optimizer's state that was taken in the middle of gradient accumulation. A release that knew nothing of
# its gradients would resume without them, so it has to refuse that state. It can still load any other.
GRADIENTS_VERSION = 2
HEADER = "_accelerate"
# In a header: by their paths, the models of which `trainable_only=True` has left something out.
TRAINABLE_ONLY = "trainable_only"
# Real state nests about 10 deep. The limit also stops a dict that contains itself.
MAX_DEPTH = 100
# What an optimizer's header has of DeepSpeed's loss scaler, under the names of the scaler's own attributes.
LOSS_SCALER = {"cur_scale": float, "cur_iter": int, "last_overflow_iter": int, "cur_hysteresis": int}

Path = tuple[Any, ...]


def show(path: Path) -> str:
    # Not joined by dots, which parameter names are full of.
    return "/".join(map(str, path))


def at(path: Path, message: str) -> str:
    return f"{show(path)}: {message}" if path else message


def process_key(index: int) -> str:
    return f"process_{index}"


def new_header(num_processes: int) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "num_processes": num_processes}


def read_header(state: Mapping[Any, Any], path: Path, newest: int = GRADIENTS_VERSION) -> dict[str, Any]:
    """The header of `state`, or `{}` if it has none."""
    header = state.get(HEADER, {})
    if not isinstance(header, Mapping) or type(header.get("version", FORMAT_VERSION)) is not int:
        raise StateMismatchError(at((*path, HEADER), "is damaged: it should be a dict with an integer `version`."))
    if header.get("version", FORMAT_VERSION) > newest:
        raise StateMismatchError(
            at(
                path,
                f"The state is in format version {header['version']}, and this release reads up to version "
                f"{newest}. Upgrade Accelerate to load it.",
            )
        )
    return dict(header)
