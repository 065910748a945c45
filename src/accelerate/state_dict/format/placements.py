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
How the DTensors in a state were sharded, for a load that has no live tensor to go by. A header has it as
`"placements": ((placement, (path, ...)), ...)`. The slots and weights of parameters are left out: they follow the model.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import StateMismatchError
from ..geometry.boxes import alike
from ..geometry.shard import Placement
from ..torch_adapter import module_versions, with_module_versions
from .layout import HEADER, Path, at
from .tree import find


PLACEMENTS = "placements"


def as_header(placements: Mapping[Path, Placement]) -> dict[str, Any]:
    paths = list(placements)
    groups = tuple((key, tuple(paths[i] for i in group)) for key, group in alike(placements.values()).items())
    return {PLACEMENTS: groups} if groups else {}


def with_header(state: Any, header: dict[str, Any]) -> Any:
    """
    A full state with `header` added to its own. A dict that may not gain a key has it where torch has module versions.
    Any other kind of container is its object's choice, and stays as it is.
    """
    if not header or type(state) not in (dict, OrderedDict):
        return state
    if HEADER in state:
        return {**state, HEADER: {**state[HEADER], **header}}
    versions = module_versions(state) or {}
    return with_module_versions(state, {**versions, HEADER: {**versions.get(HEADER, {}), **header}})


def header_of(state: Any) -> Any:
    """The header that `with_header` has added to."""
    return find(state, (HEADER,)) or find(module_versions(state), (HEADER,))


def read_placements(header: Any, state: Any, path: Path) -> Iterator[tuple[Any, Placement]]:
    """Each tensor of `state` that `header` lists, with its placement."""
    try:
        for (names, sizes, splits), paths in find(header, (PLACEMENTS,)) or ():
            splits = tuple(split and (int(split[0]), int(split[1])) for split, _ in zip(splits, sizes, strict=True))
            placement = tuple(map(str, names)), tuple(map(int, sizes)), splits
            for tensor in (find(state, where) for where in paths):
                if hasattr(tensor, "shape"):
                    if not all(s is None or (0 <= s[0] < len(tensor.shape) and s[1] > 0) for s in splits):
                        raise ValueError
                    yield tensor, placement
    except (TypeError, ValueError, LookupError, OverflowError, RuntimeError):
        raise StateMismatchError(at((*path, HEADER, PLACEMENTS), "is damaged.")) from None
