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
"""In a flattened state, a tensor subclass is `["subclass", the rest of its record, its parts]`."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import StateMismatchError
from .layout import Path
from .nodes import BaseDecoder, BaseEncoder, damaged, named
from .subclass import SUBCLASS, UNSUPPORTED, from_stored, put_together, take_apart, to_stored
from .tree import is_subclass


class SubclassEncoder(BaseEncoder):
    def encode_other(self, value: Any, path: Path, hashed: bool) -> Any:
        if hashed or not is_subclass(value):
            return super().encode_other(value, path, hashed)
        *fields, parts = to_stored(take_apart(value))[1:]
        return ["subclass", self.encode(fields, path), self.encode(parts, path)]


class SubclassDecoder(BaseDecoder):
    def decode_other(self, node: Any, path: Path) -> Any:
        match node:
            case ["subclass", ["list", *_] as fields, ["dict", *_] as parts]:
                return _decode_subclass((SUBCLASS, *self.decode(fields, path), self.decode(parts, path)), path)
        return super().decode_other(node, path)


def _decode_subclass(record: tuple[Any, ...], path: Path) -> torch.Tensor:
    try:
        return put_together(from_stored(record))
    except StateMismatchError as error:
        raise ValueError(f"The tensor at {named(path)} {error}") from None
    except UNSUPPORTED as error:
        raise damaged(path, record[1:-1]) from error
