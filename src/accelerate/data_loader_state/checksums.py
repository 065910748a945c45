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
"""Notices when a resumed epoch differs from the saved epoch.

A sampler or a dataset may keep its order where no checkpoint sees it, as in a list that it shuffles in place. So an
entry has checksums of the batch that was read ahead, and of such attributes, for the resumed run to compare.
"""

import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from .structure import Structure, attributes, is_a


def checksum(value: object) -> int | None:
    """A checksum of evenly spaced elements of `value`, or `None` if it has no element that can be read.

    It copies no tensor, and runs no method of the user's.
    """
    # A batch can hold anything, such as a dtype that torch cannot index. That must cost the check, and not the save.
    with suppress(Exception):
        return zlib.crc32(sampled) if (sampled := b"".join(_sample_bytes(value, depth=8))) else None
    return None


def _stride(length: int) -> int:
    # An odd stride does not keep landing on one padded column. Stored checksums depend on the stride and on the depth.
    return (length // 256) | 1


def _sample_bytes(value: Any, depth: int) -> Iterator[bytes]:
    if depth < 0:
        return
    if type(value) in (str, bytes, bool, int, float):
        yield value if type(value) is bytes else str(value).encode(errors="replace")
    elif (type(value) is np.ndarray or is_a(value, np.generic)) and not value.dtype.hasobject:
        yield value.flat[:: _stride(value.size)].tobytes()
    elif type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        spaced = torch.arange(0, value.numel(), _stride(value.numel()), device="cpu")
        yield repr(torch.atleast_1d(value)[torch.unravel_index(spaced, value.shape or (1,))].tolist()).encode()
    elif is_a(value, UserDict):
        yield from _sample_bytes(attributes(value).get("data"), depth)
    elif is_a(value, dict):
        # Keys are sorted, since the order of keys that come from a set differs from one run to the next.
        yield from _sample_bytes([item for _, item in sorted(dict.items(value), key=lambda pair: str(pair[0]))], depth)
    elif is_dataclass(type(value)):
        yield from _sample_bytes([attributes(value).get(field.name) for field in fields(value)], depth)
    elif is_a(value, list, tuple):
        items = list((list if is_a(value, list) else tuple).__iter__(value))
        for item in items[:: _stride(len(items))]:
            yield from _sample_bytes(item, depth - 1)


def attribute_checksums(structure: Structure) -> dict[str, int]:
    """Checksums of the attributes in which a sampler or an iterable dataset may keep its order, and that are not saved."""
    found = {}
    for index, owner in enumerate(structure.samplers or structure.ordering):
        has_state_dict = hasattr(type(owner), "state_dict")
        kinds: tuple[type, ...] = () if has_state_dict else (list, dict, np.ndarray, torch.Tensor, float)
        # An iterable dataset may count its own epochs, unless it is told the epoch or torchdata saves its state.
        may_count = not structure.indexed and not hasattr(type(owner), "set_epoch")
        if may_count and not (has_state_dict and hasattr(structure.base, "state_dict")):
            kinds += (int,)
        for name, value in attributes(owner).items():
            if type(value) in kinds and name not in ("data_source", "dataset"):
                found[f"{type(owner).__name__}[{index}].{name}"] = checksum(value)
    return {path: crc for path, crc in found.items() if crc is not None}


def unsaved_changes(structure: Structure, saved: dict[str, int] | None) -> Iterator[str]:
    """A warning, if the `saved` attribute checksums are not the present ones. An attribute that is missing differs."""
    live = attribute_checksums(structure) if saved else {}
    if changed := [path for path, crc in (saved or {}).items() if live.get(path) != crc]:
        yield (
            f"The saved dataloader had other values in {', '.join(changed[:3])}, which are not saved. If the order "
            "depends on them, it differs from the saved run's. Shuffle a copy, or keep them in a `state_dict`."
        )
