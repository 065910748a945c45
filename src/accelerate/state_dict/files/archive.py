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
Finds the tensors in the output of a `torch.save`, without reading them and without a process group.

That output is a zip file with a pickle, `data.pkl`, and one uncompressed record for each storage. `torch.load` cannot map
such an archive from the middle of a larger file, and rebuilds a sharded tensor only in the process that it belongs to.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from collections import OrderedDict
from functools import cached_property
from typing import Any

import torch

from ..geometry.boxes import Shape
from ..geometry.extents import Extent
from .blocks import BlockFile
from .pickles import PlainUnpickler, Stub, load_pickle
from .single import reading
from .storage import Location


# The class by which a pickle names the dtype of a storage. Newer dtypes have an untyped storage, and an argument.
_STORAGES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8},
    **{"Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
_ALLOWED = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "collections.OrderedDict": OrderedDict,
    "torch._tensor._rebuild_from_type_v2": Stub,
    "torch._utils._rebuild_wrapper_subclass": Stub,
    # This is how a pickle names a class within a class.
    "__builtin__.getattr": lambda owner, name: Stub,
}


class Archive(io.RawIOBase):
    """The `length` bytes of `file` from `start` on, as a file of their own."""

    def __init__(self, path: Location, file: BlockFile, start: int, length: int) -> None:
        self.path, self.file, self.start, self.length, self.position = path, file, start, length, 0

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self.start + self.position, self.start + min(self.position + len(buffer), self.length))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max((0, self.position, self.length)[whence] + offset, 0)
        return self.position

    def seekable(self) -> bool:
        return True

    def value(self) -> Any:
        """What was saved, in memory."""
        with reading(self.path):
            return load_pickle(bytes(self.file.read(self.start, self.start + self.length)), str(self.path))

    def outline(self) -> Any:
        """What was saved, with an `Extent` for each plain tensor and a `Stub` for each sharded one."""

        def typed(storage: Any, offset: int, shape: Shape, strides: Shape, *_: Any) -> Extent:
            return self._extent(storage[2], storage[1], offset, shape, strides)

        def untyped(storage: Any, offset: int, shape: Shape, strides: Shape, *others: Any) -> Extent:
            return self._extent(storage[2], others[2], offset, shape, strides)

        tensors = {"torch._utils._rebuild_tensor_v2": typed, "torch._utils._rebuild_tensor_v3": untyped}
        with reading(self.path):
            data = self.file.read(*self._range("data.pkl"))
            # After `set_crc32_options(False)`, torch writes 0.
            if self._records["data.pkl"].CRC not in (0, zlib.crc32(data)):
                raise ValueError("It is damaged: a pickle in it does not match its checksum.")
            return PlainUnpickler(data, {**_ALLOWED, **tensors}).load()

    def checksums(self) -> tuple[int, ...]:
        """Equal for two archives of the same value. They are read from the archive, unless it has none."""
        with reading(self.path):
            names = sorted(name for name in self._records if name.startswith("data"))
            return tuple(self._records[name].CRC or zlib.crc32(self.file.read(*self._range(name))) for name in names)

    @cached_property
    def _records(self) -> dict[str, zipfile.ZipInfo]:
        with zipfile.ZipFile(self) as archive:
            return {record.filename.partition("/")[2]: record for record in archive.infolist()}

    def _range(self, name: str) -> tuple[int, int]:
        """Where in `file` the data of a record starts and stops."""
        record = self._records[name]
        # A record's header has 30 bytes, which end in the lengths of two more fields.
        self.seek(record.header_offset + 26)
        start = self.start + record.header_offset + 30 + sum(struct.unpack("<HH", self.read(4)))
        return start, min(start + record.file_size, self.start + self.length)

    def _extent(self, key: str, dtype: torch.dtype, offset: int, shape: Shape, strides: Shape) -> Extent:
        start, stop = self._range(f"data/{key}")
        extent = self.file.extent(min(start + offset * dtype.itemsize, stop), stop, dtype, shape, strides)
        if math.prod(shape) and extent.byte_range()[1] > stop:
            raise ValueError("It is damaged: a tensor has fewer values than its shape needs.")
        return extent
