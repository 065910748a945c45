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
A checksum of every value in a part of a state, to find out whether two processes hold the same.

`sample.py` reads only a few values, which is enough for a warning. What decides how a state is stored must read them all.
"""

from __future__ import annotations

import pickle
import zlib
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ..errors import DamagedCheckpointError
from ..geometry.boxes import split, whole
from ..geometry.shard import Shard, whole_shard
from .tree import is_dense


# A tensor on a device is read through this much host memory at a time.
_CHUNK_BYTES = 8 << 20


class Fingerprint(pickle.Pickler):
    """Pickling reaches into any object, such as a dataclass. The pickle itself is not kept, only its checksum."""

    def __init__(self, value: Any) -> None:
        super().__init__(self)
        # Without this, equal values would pickle differently where two of them are one object, as after a file round trip.
        self.fast = True
        self.of_everything = 0
        # The checksum of each tensor and NumPy array in `value`.
        self.of_tensors: list[int] = []
        # Whether the pickler got to the end. It stops at a cycle, and at a resource such as a lock.
        self.is_complete = False
        try:
            self.dump(value)
        except DamagedCheckpointError:
            raise
        except (pickle.PicklingError, TypeError, ValueError, RecursionError):
            return
        self.is_complete = True

    def write(self, data: Any) -> None:
        self.of_everything = zlib.crc32(data, self.of_everything)

    def reducer_override(self, value: Any) -> Any:
        """Replaces each tensor by its checksum."""
        if isinstance(value, (type, FunctionType)) and value is not str:
            # Code goes by its name, so that a lambda or a local class does not stop the pickler.
            return _standing_for(value.__qualname__)
        if isinstance(value, Shard) and not value.is_complete:
            # The processes' parts of a sharded tensor are meant to differ.
            return _standing_for(f"{value.shape} {value.dtype}")
        if isinstance(value, Shard) or is_dense(value):
            self.of_tensors.append(_checksum(value if isinstance(value, Shard) else whole_shard(value.detach())))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.of_tensors.append(zlib.crc32(value.tobytes()))
        elif isinstance(value, torch.Tensor) and value.is_quantized:
            # torch's own pickle of a quantized or sparse tensor has the tensor's address in it.
            return _standing_for(value.dequantize())
        elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            sparse = value.to_sparse_coo().coalesce()
            return _standing_for(sparse.indices(), sparse.values())
        else:
            return NotImplemented
        return _standing_for(f"{tuple(value.shape)} {value.dtype} {self.of_tensors[-1]}")


def _standing_for(*values: object) -> tuple[type, tuple[object, ...]]:
    """What `reducer_override` returns to have `values` pickled. The pickle is never read, so any callable will do."""
    return str, values


def _checksum(shard: Shard) -> int:
    checksum = 0
    for box in split(whole(shard.shape)[0], _CHUNK_BYTES // shard.dtype.itemsize):
        chunk = torch.empty(box[1], dtype=shard.dtype, device="cpu")
        if chunk.numel():
            checksum = zlib.crc32(chunk.copy_(shard.view(box)).view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
